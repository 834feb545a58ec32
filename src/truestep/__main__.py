"""The command, as a process of its own."""

from truestep.cli.allocator import tune_allocator
from truestep.cli.main import main


def run() -> int:
    tune_allocator()
    return main()


if __name__ == "__main__":
    raise SystemExit(run())
