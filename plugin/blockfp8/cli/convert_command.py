from pathlib import Path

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
from blockfp8.convert.target import Format, Request
from blockfp8.formats.fp8 import TENSOR_BLOCK, WEIGHT_BLOCK

BLOCKS = {"128x128": WEIGHT_BLOCK, "tensor": TENSOR_BLOCK, None: None}
MAX_WORKERS = 4  # each holds one matrix


def run(
    source: str,
    destination: Path,
    format: Format,
    block: str | None,
    pow2: bool,
    ignore: list[str],
    keep_fp8: list[str],
) -> None:
    treat_termination_as_interrupt()
    workers = min(MAX_WORKERS, torch.get_num_threads())
    torch.set_num_threads(torch.get_num_threads() // workers)

    errors = plain_console(stderr=True)
    columns = BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn()
    with errors_as_messages(CheckpointError, OSError):
        request = Request(format, BLOCKS[block], pow2, tuple(ignore), tuple(keep_fp8))
        conversion = Conversion(source, destination, request)
        for note in conversion.notes:
            errors.print(f"note: {printable(note)}")
        progress = Progress(*columns, TimeRemainingColumn(), console=errors)
        task = progress.add_task("", total=conversion.bytes_to_read)

        def advance(size: int) -> None:
            progress.start()  # not before, since downloads draw bars of their own
            progress.advance(task, size)

        try:
            worst, notes = conversion.run(workers, advance)
        finally:
            if progress.live.is_started:
                progress.stop()
    for note in notes:
        errors.print(f"note: {printable(note)}")

    console = plain_console()
    console.print(
        f"Wrote {in_units(conversion.size)} to {printable(destination)}, "
        f"from {in_units(conversion.source_size)}."
    )
    console.print(f"Weight matrices: {conversion.contents}.")
    if worst and worst.relative_norm:
        console.print(f"Worst error: {worst.relative_norm:.2%}, in {printable(worst.weight)}.")
    else:
        console.print("Worst error: 0, since no value changed.")
