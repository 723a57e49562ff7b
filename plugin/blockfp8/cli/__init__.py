"""The `blockfp8` command. A command's module, and so torch, is imported only when it is run."""

from pathlib import Path
from typing import Annotated, Literal

import typer

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would double the time that --help takes
)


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


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"blockfp8 {version('blockfp8')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version)
    ] = False,
) -> None:
    """Block-scaled FP8 kernels for vLLM."""


@app.command()
def verify(json_file: JsonFile = None) -> None:
    """Check this machine's kernels against the reference."""
    from blockfp8.cli.verify_command import run

    raise typer.Exit(run(json_file))


@app.command()
def bench(json_file: JsonFile = None) -> None:
    """Time the kernels beside their peers, on the GPU if there is one."""
    from blockfp8.cli.bench_command import run

    raise typer.Exit(run(json_file))


Model = Annotated[str, typer.Argument(help="A folder, or a model's id on the Hugging Face Hub.")]


@app.command()
def inspect(
    model: Model,
    tp: Annotated[int, typer.Option(min=1, max=1024, help="The tensor-parallel size.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Show how a checkpoint would be served, without loading it."""
    from blockfp8.cli.inspect_command import run

    run(model, tp, as_json)


@app.command()
def convert(
    src: Model,
    dst: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    format: Annotated[Literal["fp8", "compressed-tensors", "q3k", "bf16"], typer.Option()],
    block: Annotated[
        Literal["128x128", "tensor"] | None,
        typer.Option(help="What shares a scale.", show_default="128x128, or as in an FP8 source"),
    ] = None,
    pow2: Annotated[
        bool, typer.Option("--pow2", help="Make scales powers of two (UE8M0).")
    ] = False,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODULE",
            help="Leave a module unquantized: a name, a glob or re:PATTERN. Repeatable.",
        ),
    ] = None,
    keep_fp8: Annotated[
        list[str] | None,
        typer.Option(
            "--keep-fp8",
            metavar="MODULE",
            help="With --format q3k, a module that is FP8 instead. Repeatable.",
        ),
    ] = None,
) -> None:
    """Rewrite a checkpoint in another format, a few tensors at a time."""
    from blockfp8.cli.convert_command import run

    run(src, dst, format, block, pow2, ignore or [], keep_fp8 or [])
