"""What the commands here share: their arguments, their tables and their records."""

import json
import re
import shlex
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

RESULTS = Path(__file__).with_name("results")


def parser(description: str | None) -> ArgumentParser:
    result = ArgumentParser(
        description=description, epilog="Other arguments go to `vllm serve`.", allow_abbrev=False
    )
    result.add_argument("model", help="a folder, or an id on the Hugging Face Hub")
    result.add_argument("--output", type=Path, help=f"by default, a file in evals/{RESULTS.name}")
    return result


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, ready for a pull request."""
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print()
    for row in cells:
        print("|", " | ".join(map(str.ljust, row, widths)), "|")


def record(
    name: str, model: str, file: Path | None, packages: Sequence[str], **body: object
) -> None:
    from blockfp8.measure.machine import describe_machine

    label = re.sub(r"[^\w.-]", "_", Path(model).resolve().name)
    file = file or RESULTS / f"{name}-{label}.json"
    report = {
        "command": shlex.join(["python", "-m", f"evals.{name.replace('-', '_')}", *sys.argv[1:]]),
        "model": model,
        "versions": {package: version(package) for package in ("blockfp8", "vllm", *packages)},
        "machine": describe_machine(),
    }
    # A list of answers takes one line, not a thousand.
    text = json.dumps(report | body, indent=1, ensure_ascii=False)
    text = re.sub(r'(?<=",)\n {3,}(?="[^"\n]*"[,\n])', " ", text)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text + "\n", "utf-8")
    print(f"\nRecorded in {file}")
