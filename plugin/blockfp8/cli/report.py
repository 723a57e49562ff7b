"""The JSON form of a command's report."""

import json
from pathlib import Path

from blockfp8.measure.machine import describe_machine


def write_report(file: Path | None, command: str, **sections: object) -> None:
    if file:
        report = {"command": f"blockfp8 {command}", "machine": describe_machine(), **sections}
        file.write_text(json.dumps(report, indent=1) + "\n")
