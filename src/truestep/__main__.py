"""The command, as a process of its own."""

import sys
import traceback
import warnings

from truestep.cli.allocator import tune_allocator
from truestep.cli.main import main
from truestep.tracking.secrets import hidden


def run() -> int:
    tune_allocator()
    _hide_secrets_from_python()
    return main()


def _hide_secrets_from_python() -> None:
    """Hide secrets in the tracebacks and warnings that Python prints by itself."""
    format_warning = warnings.formatwarning
    warnings.formatwarning = lambda *parts, **named: hidden(format_warning(*parts, **named))
    sys.excepthook = lambda *error: print(hidden("".join(traceback.format_exception(*error))), end="", file=sys.stderr)


if __name__ == "__main__":
    raise SystemExit(run())
