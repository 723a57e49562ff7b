"""Rewrites a checkpoint in another format, a few tensors at a time."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from blockfp8._threads import map_in_threads
from blockfp8._units import in_units
from blockfp8.backends.cpu import Cpu
from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.files import Folder, Hub
from blockfp8.checkpoint.model import Checkpoint, config_name, read_checkpoint, read_description
from blockfp8.checkpoint.shards import transformers_entry
from blockfp8.convert.access import limit_access
from blockfp8.convert.budget import modules_to_keep_fp8
from blockfp8.convert.card import write_card
from blockfp8.convert.config import WEIGHTS_KEY
from blockfp8.convert.destination import check_destination, staged
from blockfp8.convert.output import Output
from blockfp8.convert.reader import Matrix
from blockfp8.convert.side_files import carry_over
from blockfp8.convert.steps import Planner, RoundingError, Step
from blockfp8.convert.target import Request
from blockfp8.convert.writer import Shards
from blockfp8.formats.q3k import Q3KTensor

if TYPE_CHECKING:
    from blockfp8.convert.calibration import Calibrator, Distance

Advance = Callable[[int], None]  # takes a number of the source's bytes that are done with


class Outcome(NamedTuple):
    worst: RoundingError | None  # if anything was rounded
    notes: list[str]
    distance: "Distance | None"  # if it was calibrated


class Conversion:
    """Building one makes every check that needs only the headers, and writes nothing."""

    def __init__(self, model: str, destination: Path, request: Request) -> None:
        if problem := Cpu().load():
            raise CheckpointError(problem)
        self._destination = Path(os.path.realpath(os.path.expanduser(destination)))  # noqa: PTH111 (Path's raises on an unknown user)
        check_destination(self._destination)
        files, layout, config, scheme = read_description(model)
        self._entry = transformers_entry(files, layout, config.fields.get(WEIGHTS_KEY))
        self._source = read_checkpoint(files, layout, config, scheme, self._entry)
        self._shards = shards = {header.file for header in self._source.headers.values()}
        self._own_files = sorted({config_name(layout), *filter(None, [self._entry]), *shards})
        self._request, self.source_size = request, self._source.size
        self.output = Output(self._source, request)  # with a size to fill, `run` revises it
        self.bytes_to_read = self.output.bytes_to_read
        self._size = request.calibration.size if request.calibration else None
        if self._size is not None:
            if self._size < self.output.size:
                raise CheckpointError(
                    f"--size is {in_units(self._size)}, and the model takes at least "
                    f"{in_units(self.output.size)} ({self.output.size} bytes)"
                )
            self.bytes_to_read += sum(each.header.size for each in self.output.new_q3k.values())

    def run(self, workers: int, advance: Advance) -> Outcome:
        """Whatever else can fail comes before the weights are downloaded or read."""
        layout = self._source.layout
        with staged(self._destination, last=config_name(layout)) as folder:
            notes = carry_over(self._source, self._own_files, folder)
            write_card(folder, self.output.scheme, self.output.contents)
            self._require_space(folder)
            source = self._on_disk()
            calibrator = self._calibrator(source, folder, notes)
            if calibrator and self._size:
                notes.append(self._fill(source, calibrator, self._size, advance))
                write_card(folder, self.output.scheme, self.output.contents)
                self._require_space(folder)
            worst, distance = self._write_weights(source, folder, calibrator, workers, advance)
            assert isinstance(source.files, Folder)
            for name in self._own_files:
                source.files.require_unchanged(name)
            # Last, so that even the staging folder is no model until it is whole.
            text = json.dumps(self.output.config, indent=2, ensure_ascii=False) + "\n"
            (folder / config_name(layout)).write_text(text, "utf-8", errors="backslashreplace")
            if isinstance(self._source.files, Folder):
                limit_access(folder, self._source.files, self._shards)
        return Outcome(worst, notes, distance)

    def _require_space(self, folder: Path) -> None:
        if (free := shutil.disk_usage(folder).free) < (size := self.output.size):
            raise CheckpointError(
                f"{self._destination} needs {size:,} bytes, and its disk has {free:,} free"
            )

    def _on_disk(self) -> Checkpoint:
        source = self._source
        if not isinstance(source.files, Hub):
            return source
        folder = source.files.download(self._own_files)
        return read_checkpoint(folder, source.layout, source.config, source.scheme, self._entry)

    def _calibrator(
        self, source: Checkpoint, folder: Path, notes: list[str]
    ) -> "Calibrator | None":
        if not (calibration := self._request.calibration) or not self.output.new_q3k:
            return None
        # It imports transformers, which takes seconds.
        from blockfp8.convert.calibration import Calibrator, CannotCalibrate

        try:
            return Calibrator(source, folder, calibration, self.output.new_q3k)
        except CannotCalibrate as error:
            if calibration.is_required:
                raise CheckpointError(f"cannot calibrate: {error}") from error
            notes.append(f"It is not calibrated, and so less accurate: {error}.")
            return None

    def _fill(
        self, source: Checkpoint, calibrator: "Calibrator", size: int, advance: Advance
    ) -> str:
        """Revises the output to keep more layers in FP8, and says which."""
        divergences = calibrator.divergences(advance)
        modules = modules_to_keep_fp8(source, self.output, divergences, size)
        if {weight.module for weight in self.output.new_q3k.values()} <= set(modules):
            raise CheckpointError("--size has room for every layer in FP8. Use --format fp8.")
        exactly = (f"re:{re.escape(module)}$" for module in modules)
        request = replace(self._request, keep_fp8=(*self._request.keep_fp8, *exactly))
        self.output = Output(source, request)
        return f"--size keeps these in FP8: {', '.join(modules) or 'none'}."

    def _write_weights(
        self,
        source: Checkpoint,
        folder: Path,
        calibrator: "Calibrator | None",
        workers: int,
        advance: Advance,
    ) -> "tuple[RoundingError | None, Distance | None]":
        planner = Planner(source, self.output.target)
        groups = list(planner.groups())
        shards = Shards(folder, source.layout, groups)
        calibrated: dict[Matrix | None, RoundingError] = {}

        def store(matrix: Matrix, rounded: Q3KTensor, error: float) -> None:
            planner.write_q3k(matrix, rounded, shards.write)
            calibrated[matrix] = RoundingError(error, matrix.weight.name)
            advance(matrix.header.size)

        def take(step: Step) -> RoundingError | None:
            error = step.run(shards.write)
            advance(step.bytes_read)
            return error

        distance = calibrator.run(self.output.target, store) if calibrator else None
        steps = [step for group in groups for step in group.steps if step.rounds not in calibrated]
        with _threads_shared_by(workers):
            errors = [*calibrated.values(), *filter(None, map_in_threads(take, steps, workers))]
        shards.write_index()
        return max(errors, default=None), distance


@contextmanager
def _threads_shared_by(workers: int) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // workers))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
