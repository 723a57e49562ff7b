import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Column, Table

from blockfp8._units import in_units
from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.cli.output import errors_as_messages, plain_console, printable
from blockfp8.cli.progress import stages
from blockfp8.cli.report import write_report
from blockfp8.cli.signals import treat_termination_as_interrupt
from blockfp8.measure.compare import Comparison, Reference
from blockfp8.measure.compare.advice import Advice, advise
from blockfp8.measure.compare.divergence import Divergence, Estimate
from blockfp8.measure.compare.errors import CompareError
from blockfp8.text.prompts import SAMPLE, Prompt, TextError, read_prompts

LAYERS_SHOWN = 15


class Request(NamedTuple):
    model: str
    baseline: str | None
    arguments: Sequence[str]
    prompts: Path | None
    tokens: int
    max_kl: float
    layer_tokens: int  # 0 to rank no layers
    budget: int | None


def run(request: Request, json_file: Path | None, plot_file: Path | None) -> int:
    treat_termination_as_interrupt()
    with errors_as_messages(CompareError, TextError, CheckpointError, OSError, status=2):
        prompts = read_prompts(request.prompts or SAMPLE)
        with stages() as progress:
            comparison = Comparison(request.model, request.baseline, request.arguments, progress)
            reference = comparison.run_baseline(prompts, request.tokens, request.layer_tokens)
            divergence = comparison.run_ours(reference)
        advice = advise(reference.errors, comparison.checkpoint, comparison.source, request.budget)
        has_passed = divergence.mean_kl.value <= request.max_kl

        console = plain_console()
        state = "dequantized" if comparison.source.scheme else "unquantized"
        console.print(f"Model     {printable(request.model)}")
        console.print(f"Baseline  {printable(request.baseline or 'the same')}, {state}")
        console.print(
            f"Scored    {divergence.tokens} tokens of {_describe(request.prompts, prompts)}"
        )
        console.print("", _table(divergence), soft_wrap=False)
        if request.layer_tokens:
            _print_layers(console, reference)
            console.print("", *_advice_lines(advice), sep="\n")
        verdict = "Passed: within" if has_passed else "FAILED: past"
        console.print(f"\n{verdict} a mean KL divergence of {request.max_kl:g} (--max-kl).")

        _write(json_file, request, reference, divergence, advice, has_passed)
        if plot_file:
            from blockfp8.cli.picture import write_picture
            from blockfp8.measure.compare.plot import plot_errors

            title = f"{printable(request.model)}: mean KL {divergence.mean_kl.value:.3g} in all"
            advised = advice.errors if advice else []
            write_picture(plot_file, lambda: plot_errors(title, reference.errors, advised))
    return int(not has_passed)


def _describe(file: Path | None, prompts: Sequence[Prompt]) -> str:
    if not file:
        return "the built-in text"
    is_plain = prompts[0].place == str(file)
    return f"{printable(file)}, read as {'plain text' if is_plain else f'{len(prompts)} records'}"


def _table(found: Divergence) -> Table:
    table = Table("", Column("", justify="right"), "95% interval", box=None, pad_edge=False)
    for name, estimate, style in [
        ("KL divergence, mean", found.mean_kl, "#.3g"),
        ("KL divergence, 99th percentile", found.p99_kl, "#.3g"),
        ("Top-1 agreement", found.top1_agreement, ".1%"),
        ("Perplexity, baseline", found.baseline_perplexity, ".2f"),
        ("Perplexity, blockfp8", found.perplexity, ".2f"),
        ("Perplexity, change", Estimate(*(each - 1 for each in found.perplexity_ratio)), "+.1%"),
    ]:
        value, low, high = (format(each, style) for each in estimate)
        table.add_row(name, value, f"{low} to {high}")
    return table


def _print_layers(console: Console, reference: Reference) -> None:
    numbers = (Column(name, justify="right") for name in ("KL it adds", "share", "finer costs"))
    table = Table(Column("layer", overflow="fold"), *numbers, box=None, pad_edge=False)
    total = sum(error.kl for error in reference.errors) or 1
    for layer, kl in reference.errors[:LAYERS_SHOWN]:
        cost = in_units(layer.extra_bytes)
        table.add_row(printable(layer.name), f"{kl:.2e}", f"{kl / total:.1%}", cost)
    console.print("", table, soft_wrap=False)
    if rest := reference.errors[LAYERS_SHOWN:]:
        share = sum(error.kl for error in rest) / total
        console.print(f"The other {len(rest)} add {share:.0%}; --json lists them.")
    if unprobed := reference.unprobed:
        console.print(
            f"{len(unprobed)} are not ranked, such as {printable(unprobed[0].name)}: vLLM did not "
            "run them as layers."
        )


def _advice_lines(advice: Advice | None) -> list[str]:
    if advice is None:
        return ["There is no advice, since the baseline's weights are no finer than these."]
    if not advice.errors:
        return [f"No layer that adds an error fits --budget {in_units(advice.budget)}."]
    if advice.option == "ignore":
        options = {"blockfp8": {"ignore": advice.modules}}
        command, words = "vllm serve", ["--additional-config", json.dumps(options)]
    else:
        command = "blockfp8 convert"
        words = [word for module in advice.modules for word in (advice.option, module)]
    return [
        f"{len(advice.errors)} layers have {advice.share:.0%} of the error, and a finer format for "
        f"them takes {in_units(advice.extra_bytes)} more. Add to `{command}`:",
        printable(shlex.join(words)),
    ]


def _write(
    json_file: Path | None,
    request: Request,
    reference: Reference,
    divergence: Divergence,
    advice: Advice | None,
    has_passed: bool,
) -> None:
    figures = {
        name: each._asdict() if isinstance(each, Estimate) else each
        for name, each in asdict(divergence).items()
    }
    write_report(
        *(json_file, "compare"),
        model=request.model,
        baseline=request.baseline,
        prompts=request.prompts and str(request.prompts),
        divergence=figures,
        max_kl=request.max_kl,
        passed=has_passed,
        layers=[
            {"modules": layer.modules, "kl": kl, "extra_bytes": layer.extra_bytes}
            for layer, kl in [*reference.errors, *((layer, None) for layer in reference.unprobed)]
        ],
        advice=advice
        and {"option": advice.option, "modules": advice.modules, "extra_bytes": advice.extra_bytes},
    )
