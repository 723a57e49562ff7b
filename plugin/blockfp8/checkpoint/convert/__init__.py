"""Rewrites a checkpoint in another format, a few tensors at a time."""

import json
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from blockfp8.backends.cpu import Cpu
from blockfp8.checkpoint.convert.config import skip_list, with_scheme
from blockfp8.checkpoint.convert.destination import check_destination, staged
from blockfp8.checkpoint.convert.side_files import choose_side_files
from blockfp8.checkpoint.convert.steps import RoundingError, plan_steps
from blockfp8.checkpoint.convert.target import Request, choose_target
from blockfp8.checkpoint.convert.writer import write_shards
from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.files import Folder, Hub
from blockfp8.checkpoint.model import config_name, open_checkpoint, read_checkpoint
from blockfp8.checkpoint.servable import check_servable
from blockfp8.checkpoint.weights import find_weights


class Conversion:
    """Building one checks all that can be checked, and writes nothing."""

    def __init__(self, model: str, destination: Path, request: Request) -> None:
        if problem := Cpu().load():
            raise CheckpointError(problem)
        self._destination = destination = destination.absolute()
        check_destination(destination, size=0)
        source = open_checkpoint(model)
        target = choose_target(source, request)
        self._side_files, left_out = choose_side_files(source)
        if isinstance(source.files, Hub):
            shards = {header.file for header in source.headers.values()}
            index = f"{source.layout}.safetensors.index.json"
            folder = source.files.download({index, *shards, *self._side_files})
            source = read_checkpoint(folder, source.layout, source.config, source.scheme)
        assert isinstance(source.files, Folder)
        self._source, self._folder = source, source.files

        self._groups, warnings = plan_steps(source, source.files, target)
        outputs = {name: h for group in self._groups for name, h in group.outputs.items()}
        written = find_weights(outputs, target.scheme).values()
        self._scheme = target.scheme
        if target.scheme:
            check_servable(written, source.config)
            skipped = skip_list([weight for weight in written if not weight.block], target.scheme)
            self._scheme = replace(target.scheme, skipped=skipped)
        self.source_size, self.size = source.size, sum(header.size for header in outputs.values())
        self.warnings = [*target.warnings, *warnings, *left_out]
        check_destination(destination, self.size)

    @property
    def bytes_to_read(self) -> int:
        return sum(step.bytes_read for group in self._groups for step in group.steps)

    def run(self, workers: int, advance: Callable[[int], None]) -> RoundingError | None:
        """Returns the worst error, if anything was rounded."""
        with staged(self._destination) as folder:
            errors = write_shards(folder, self._source.layout, self._groups, workers, advance)
            for name in self._side_files:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._folder.path(name), folder / name)
            # Last, so that even the staging folder is no model until it is whole.
            text = json.dumps(
                with_scheme(self._source.config, self._scheme), indent=2, ensure_ascii=False
            )
            config_file = folder / config_name(self._source.layout)
            config_file.write_text(text + "\n", "utf-8", errors="backslashreplace")
        return max(errors, default=None)
