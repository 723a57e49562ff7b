"""The `blockfp8` command. A command's module, and so torch, is imported only when it is run."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _in_a_folder(file: Path | None) -> Path | None:
    """Said at once, not after minutes of measuring."""
    if file and not file.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {file.parent}")
    return file


JsonFile = Annotated[
    Path | None,
    typer.Option(
        "--json",
        metavar="FILE",
        help="Also write the full report here.",
        dir_okay=False,
        writable=True,
        callback=_in_a_folder,
    ),
]


@app.callback()
def main() -> None:
    """Block-scaled FP8 kernels for vLLM."""


@app.command()
def verify(json_file: JsonFile = None) -> None:
    """Check every kernel that this machine can run against the reference."""
    from blockfp8.cli.verify_command import run

    raise typer.Exit(run(json_file))


@app.command()
def bench(json_file: JsonFile = None) -> None:
    """Time the kernels beside their peers, on the GPU if there is one."""
    from blockfp8.cli.bench_command import run

    raise typer.Exit(run(json_file))
