"""The tests that are marked `cuda`, with each outcome reported as it comes."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(report, part, parts):
    """Runs every `parts`-th test. Other files are left unread, as they import libraries that may be missing."""
    files = [str(it) for it in sorted(ROOT.glob("tests/**/test_*.py")) if "pytest.mark.cuda" in it.read_text("utf-8")]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ["-m", "cuda", "--tb=short", "--capture=sys", "-p", "no:cacheprovider", f"--basetemp={Path.cwd()}/tests"]
    status = pytest.main([*files, *options, "--continue-on-collection-errors"], [_Recorder(report, part, parts)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise RuntimeError(f"pytest ended with {status!r}")


class _Recorder:
    def __init__(self, report, part, parts):
        self._report, self._own, self._tests = report, slice(part, None, parts), {}

    @pytest.hookimpl(trylast=True)  # after the selection by marker
    def pytest_collection_modifyitems(self, items):
        items[:] = items[self._own]
        self._tests |= {item.nodeid: {"outcome": "unfinished"} for item in items}
        self._report(tests=self._tests)

    def pytest_collectreport(self, report):
        if report.failed:
            self._record(report)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._record(report)

    def _record(self, report):
        self._tests[report.nodeid] = {"outcome": report.outcome, "text": report.longreprtext[-4000:]}
        self._report(tests=self._tests)
