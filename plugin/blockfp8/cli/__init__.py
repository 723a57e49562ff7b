"""The `blockfp8` command. A command's module, and so torch, is imported only when it is run."""

from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from blockfp8._units import parse_size

PICTURES = ".png", ".svg", ".pdf"
MAX_GPUS = 1024
_BUILT_IN = "\0"  # for the built-in text, since no file can have this name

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


def _is_a_picture(file: Path | None) -> Path | None:
    if file and file.suffix.lower() not in PICTURES:
        raise typer.BadParameter(f"the name must end in one of {', '.join(PICTURES)}")
    if file and not find_spec("matplotlib"):
        raise typer.BadParameter("it needs matplotlib: pip install 'blockfp8[plot]'")
    return _in_a_folder(file)


PlotFile = Annotated[
    Path | None,
    typer.Option(
        "--plot",
        metavar="FILE",
        help="Also draw a picture here: .png, .svg or .pdf.",
        dir_okay=False,
        writable=True,
        callback=_is_a_picture,
    ),
]


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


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


MODEL_HELP = "A folder, or a model's id on the Hugging Face Hub."
Model = Annotated[str, typer.Argument(help=MODEL_HELP)]
TensorParallel = Annotated[int, typer.Option(min=1, max=MAX_GPUS, help="The tensor-parallel size.")]


@app.command()
def bench(
    model: Annotated[str | None, typer.Argument(help=f"{MODEL_HELP} Times its layers.")] = None,
    tp: TensorParallel = 1,
    json_file: JsonFile = None,
    plot_file: PlotFile = None,
) -> None:
    """Time the kernels beside their peers, on the GPU if there is one."""
    if model is not None:
        from blockfp8.cli import bench_model_command

        raise typer.Exit(bench_model_command.run(model, tp, json_file, plot_file))
    if tp > 1:
        raise typer.BadParameter("it needs a MODEL", param_hint="--tp")
    from blockfp8.cli.bench_command import run

    raise typer.Exit(run(json_file, plot_file))


@app.command()
def inspect(
    model: Model,
    tp: TensorParallel = 1,
    pp: Annotated[int, typer.Option(min=1, max=MAX_GPUS, help="The pipeline-parallel size.")] = 1,
    dp: Annotated[int, typer.Option(min=1, max=MAX_GPUS, help="The data-parallel size.")] = 1,
    ep: Annotated[bool, typer.Option("--ep", help="With expert parallelism.")] = False,
    gpu_memory: Annotated[
        int | None,
        typer.Option(
            metavar="SIZE",
            parser=_size,
            help="Of each GPU, such as 80GB.",
            show_default="this machine's GPU",
        ),
    ] = None,
    kv_cache_dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2"],
        typer.Option(help="As for `vllm serve`."),
    ] = "auto",
    max_model_len: Annotated[
        int | None,
        typer.Option(min=1, help="The longest request, in tokens.", show_default="the model's"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Show how a checkpoint would be served and what it fits."""
    if tp * pp * dp > MAX_GPUS:
        raise typer.BadParameter(f"--tp, --pp and --dp make over {MAX_GPUS} GPUs")
    from blockfp8.cli.inspect_command import Layout, run

    run(model, Layout(tp, pp, dp, ep), gpu_memory, kv_cache_dtype, max_model_len, as_json)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def compare(
    context: typer.Context,
    model: Model,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE",
            help="The model that it was made from.",
            show_default="MODEL itself, unquantized",
        ),
    ] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Plain text, JSONL or chat logs.",
            show_default="a built-in text",
            exists=True,
            dir_okay=False,
        ),
    ] = None,
    tokens: Annotated[int, typer.Option(min=32, help="Score no more tokens than this.")] = 16384,
    max_kl: Annotated[
        float, typer.Option(min=0, help="Exit with 1 past this mean KL divergence, in nats.")
    ] = 0.1,
    layers: Annotated[
        bool, typer.Option("--layers", help="Rank the layers, and say which to keep finer.")
    ] = False,
    layer_tokens: Annotated[
        int, typer.Option(min=32, help="With --layers, the tokens to rank them on.")
    ] = 1024,
    budget: Annotated[
        int | None,
        typer.Option(
            metavar="SIZE",
            parser=_size,
            help="The memory that the advice may add, such as 500MiB.",
            show_default="a tenth of what all layers would",
        ),
    ] = None,
    json_file: JsonFile = None,
    plot_file: PlotFile = None,
) -> None:
    """Measure how far blockfp8 moves a model's predictions.

    --budget and --plot imply --layers. Other options are those of `vllm serve`, such as
    --tensor-parallel-size. The exit status is 1 past --max-kl, and 2 after an error.
    """
    if model.startswith("-"):
        raise typer.BadParameter(f"name it before {model}", param_hint="MODEL")
    if prompts and json_file and json_file.exists() and json_file.samefile(prompts):
        raise typer.BadParameter("it would write over the prompts", param_hint="--json")
    from blockfp8.cli.compare_command import Request, run

    ranks_layers = layers or budget is not None or plot_file is not None
    request = Request(
        *(model, baseline, context.args, prompts, tokens, max_kl),
        *(layer_tokens if ranks_layers else 0, budget),
    )
    raise typer.Exit(run(request, json_file, plot_file))


class _ConvertCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer has no options whose value may be left out, so a bare `--calibrate` gets one."""
        filled = []
        for word, following in zip_longest(args, args[1:], fillvalue="-"):
            is_bare = word == "--calibrate" and following.startswith("-")
            filled.append(f"{word}={_BUILT_IN}" if is_bare else word)
        return super().parse_args(ctx, filled)


@app.command(cls=_ConvertCommand)
def convert(
    src: Model,
    dst: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    format: Annotated[Literal["fp8", "compressed-tensors", "mxfp8", "q3k", "bf16"], typer.Option()],
    block: Annotated[
        Literal["128x128", "tensor"] | None,
        typer.Option(help="What shares a scale.", show_default="128x128, or as in an FP8 source"),
    ] = None,
    pow2: Annotated[
        bool,
        typer.Option(
            "--pow2", help="Make scales powers of two (UE8M0). It rounds FP8 a second time."
        ),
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
    calibrate: Annotated[
        str | None,
        typer.Option(
            metavar="[FILE]",
            help="With --format q3k, round by what the layers do on this text, JSONL or chat log.",
            show_default="a built-in text, if the model can be run",
        ),
    ] = None,
    no_calibrate: Annotated[
        bool, typer.Option("--no-calibrate", help="Round by the weights alone, which is quicker.")
    ] = False,
    tokens: Annotated[
        int | None,
        typer.Option(min=2048, help="Calibrate on no more than this.", show_default="32768"),
    ] = None,
    size: Annotated[
        int | None,
        typer.Option(
            "--size",
            metavar="SIZE",
            parser=_size,
            help="With --format q3k, keep the layers that gain most in FP8, up to this size.",
        ),
    ] = None,
) -> None:
    """Rewrite a checkpoint in another format, a few tensors at a time."""
    if calibrate is not None and no_calibrate:
        raise typer.BadParameter("it contradicts --no-calibrate", param_hint="--calibrate")
    from blockfp8.cli.convert_command import Options, run

    calibrates = None if calibrate is None and not no_calibrate else not no_calibrate
    text = None if calibrate is None or calibrate == _BUILT_IN else Path(calibrate)
    formats = format, block, pow2, ignore or [], keep_fp8 or []
    run(src, dst, Options(*formats, calibrates, text, tokens, size))
