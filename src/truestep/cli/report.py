"""`truestep report`: one page for several runs."""

from dataclasses import dataclass
from pathlib import Path

from truestep.config.values import setting


@dataclass
class Report:
    folders: list[str]
    output: str | None = setting(None, "File to write. Unset: the run's own report.html, or report.html for several.")

    def run(self) -> int:
        from truestep.tracking.console import printable
        from truestep.tracking.report import write_report

        folders = [Path(folder).expanduser() for folder in self.folders]
        path = Path(self.output).expanduser() if self.output else Path(*folders * (len(folders) == 1), "report.html")
        write_report(folders, path)
        print(printable(str(path)))
        return 0
