from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from blockfp8.cli.report import write_report
from blockfp8.measure.verify import verify
from blockfp8.ops.selection import BACKENDS

STYLES = {"passed": "green", "failed": "bold red", "absent": "dim"}


def run(json_file: Path | None) -> int:
    console = Console()
    table = Table("backend", "device", "variant", "cases", "worst error", "result", box=None)
    findings = []
    with console.status("Checking kernels") as status:
        for finding in verify(BACKENDS.values()):
            findings.append(finding)
            # Each time, so that an interrupted run leaves its part.
            write_report(json_file, "verify", findings=list(map(asdict, findings)))
            status.update(f"Checked {finding.backend} {finding.variant}")
            errors = finding.errors.values()
            result = ": ".join(filter(None, [finding.status, finding.reason]))
            table.add_row(
                *(finding.backend, finding.device, finding.variant),
                *((str(len(errors)), f"{max(errors):.1e}") if errors else ("", "")),
                Text(result, STYLES[finding.status]),
            )
    console.print(table)
    return int(any(finding.status == "failed" for finding in findings))
