"""Rewrites a checkpoint in another format, a few tensors at a time."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from blockfp8.backends.cpu import Cpu
from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.files import Folder, Hub
from blockfp8.checkpoint.model import Checkpoint, config_name, read_checkpoint, read_description
from blockfp8.checkpoint.servable import check_servable
from blockfp8.checkpoint.shards import transformers_entry
from blockfp8.checkpoint.weights import Weight, find_weights
from blockfp8.convert.access import limit_access
from blockfp8.convert.card import write_card
from blockfp8.convert.config import ONLY_AS_STACKS, WEIGHTS_KEY, skip_list, with_scheme
from blockfp8.convert.destination import check_destination, staged
from blockfp8.convert.readers import needs_a_stack
from blockfp8.convert.side_files import carry_over
from blockfp8.convert.steps import Planner, RoundingError
from blockfp8.convert.target import Request, choose_target
from blockfp8.convert.writer import write_shards
from blockfp8.formats import BLOCK_NAMES


class Outcome(NamedTuple):
    worst: RoundingError | None  # if anything was rounded
    notes: list[str]  # on the files beside the weights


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
        _check_readable(self._source.weights.values())
        self._shards = shards = {header.file for header in self._source.headers.values()}
        self._own_files = sorted({config_name(layout), *filter(None, [self._entry]), *shards})
        self._target = target = choose_target(self._source, request)

        groups = list(Planner(self._source, target).groups())
        outputs = {name: header for group in groups for name, header in group.outputs.items()}
        written = find_weights(outputs, target.scheme, config.qkv_chunks).values()
        _check_order(written)
        self._scheme = target.scheme
        if target.scheme:
            check_servable(written, config)
            self._scheme = replace(target.scheme, skipped=skip_list(written, target.scheme, config))
        self._config = with_scheme(config, self._scheme)
        if any(needs_a_stack(weight, config) for weight in written):
            self._config.setdefault(WEIGHTS_KEY, ONLY_AS_STACKS)
        self.notes = target.notes
        counts = Counter(map(_format_name, written)).most_common()
        self.contents = ", ".join(f"{count} in {name}" for name, count in counts)
        self.source_size = self._source.size
        self.size = sum(header.size for header in outputs.values())
        self.bytes_to_read = sum(step.bytes_read for group in groups for step in group.steps)

    def run(self, workers: int, advance: Callable[[int], None]) -> Outcome:
        """Whatever else can fail comes before the weights are downloaded or read."""
        layout = self._source.layout
        with staged(self._destination, last=config_name(layout)) as folder:
            notes = carry_over(self._source, self._own_files, folder)
            write_card(folder, self._scheme, self.contents)
            if (free := shutil.disk_usage(folder).free) < self.size:
                raise CheckpointError(
                    f"{self._destination} needs {self.size:,} bytes, and its disk has {free:,} free"
                )
            source = self._on_disk()
            groups = list(Planner(source, self._target).groups())
            errors = write_shards(folder, layout, groups, workers, advance)
            assert isinstance(source.files, Folder)
            for name in self._own_files:
                source.files.require_unchanged(name)
            # Last, so that even the staging folder is no model until it is whole.
            text = json.dumps(self._config, indent=2, ensure_ascii=False) + "\n"
            (folder / config_name(layout)).write_text(text, "utf-8", errors="backslashreplace")
            if isinstance(self._source.files, Folder):
                limit_access(folder, self._source.files, self._shards)
        return Outcome(max(errors, default=None), notes)

    def _on_disk(self) -> Checkpoint:
        source = self._source
        if not isinstance(source.files, Hub):
            return source
        folder = source.files.download(self._own_files)
        return read_checkpoint(folder, source.layout, source.config, source.scheme, self._entry)


def _check_readable(weights: Iterable[Weight]) -> None:
    for weight in weights:
        if weight.is_fnuz:
            raise CheckpointError(f"{weight.name} is e4m3fnuz, which only `vllm serve` reads")
        _check_order([weight])


def _check_order(weights: Iterable[Weight]) -> None:
    for weight in weights:
        if weight.chunks and weight.encoding:
            raise CheckpointError(
                f"vLLM takes the rows of {weight.name} in one order in FP8, and in another "
                "unquantized. Serve an FP8 model as it is; for another, add `--ignore qkv_proj`."
            )


def _format_name(weight: Weight) -> str:
    if not weight.encoding:
        return weight.header.dtype
    return f"{weight.encoding.format.name} ({BLOCK_NAMES[weight.encoding.block]})"
