from pathlib import Path
from typing import NamedTuple

import torch
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from blockfp8._units import in_units
from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.cli.output import errors_as_messages, plain_console, printable
from blockfp8.cli.signals import treat_termination_as_interrupt
from blockfp8.convert import Conversion
from blockfp8.convert.target import Calibration, Format, Request
from blockfp8.formats.fp8 import TENSOR_BLOCK, WEIGHT_BLOCK
from blockfp8.text.calibration import built_in_prompts
from blockfp8.text.prompts import TextError, read_prompts

BLOCKS = {"128x128": WEIGHT_BLOCK, "tensor": TENSOR_BLOCK, None: None}
MAX_WORKERS = 4  # each holds one matrix
CALIBRATION_TOKENS = 32768


class Options(NamedTuple):
    format: Format
    block: str | None
    pow2: bool
    ignore: list[str]
    keep_fp8: list[str]
    calibrate: bool | None  # None if neither flag was given
    text: Path | None
    tokens: int | None
    size: int | None


def run(source: str, destination: Path, options: Options) -> None:
    treat_termination_as_interrupt()
    workers = min(MAX_WORKERS, torch.get_num_threads())
    errors = plain_console(stderr=True)
    columns = BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn()
    with errors_as_messages(CheckpointError, TextError, OSError):
        conversion = Conversion(source, destination, _request(options))
        for note in conversion.output.target.notes:
            errors.print(f"note: {printable(note)}")
        # A calibrated matrix can take minutes.
        progress = Progress(
            *columns, TimeRemainingColumn(), console=errors, speed_estimate_period=600
        )
        task = progress.add_task("", total=conversion.bytes_to_read)

        def advance(size: int) -> None:
            progress.start()  # not before, since downloads draw bars of their own
            progress.advance(task, size)

        try:
            worst, notes, distance = conversion.run(workers, advance)
        finally:
            if progress.live.is_started:
                progress.stop()
    for note in notes:
        errors.print(f"note: {printable(note)}")

    console = plain_console()
    console.print(
        f"Wrote {in_units(conversion.output.size)} to {printable(destination)}, "
        f"from {in_units(conversion.source_size)}."
    )
    console.print(f"Weight matrices: {conversion.output.contents}.")
    if worst and worst.relative_norm:
        console.print(f"Worst error: {worst.relative_norm:.2%}, in {printable(worst.weight)}.")
    else:
        console.print("Worst error: 0, since no value changed.")
    if distance:
        console.print(
            f"Calibrated on {distance.calibration_tokens} tokens. On {distance.tokens} others, "
            f"against the source: mean KL divergence {distance.mean_kl:.3f}, top-1 agreement "
            f"{distance.top1_agreement:.1%}, perplexity {distance.perplexity:.2f} for "
            f"{distance.source_perplexity:.2f}."
        )


def _request(options: Options) -> Request:
    given = {"--calibrate": options.calibrate, "--tokens": options.tokens, "--size": options.size}
    asked = [option for option, value in given.items() if value]
    calibration = None
    if options.format == "q3k" and options.calibrate is not False:
        prompts = read_prompts(options.text) if options.text else built_in_prompts()
        tokens = options.tokens or CALIBRATION_TOKENS
        calibration = Calibration(prompts, tokens, options.size, is_required=bool(asked))
    elif asked:
        other = "--no-calibrate" if options.format == "q3k" else f"--format {options.format}"
        raise CheckpointError(f"{asked[0]} does not apply to {other}")
    lists = tuple(options.ignore), tuple(options.keep_fp8)
    return Request(options.format, BLOCKS[options.block], options.pow2, *lists, calibration)
