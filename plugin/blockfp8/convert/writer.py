"""Writes safetensors shards piece by piece. The library's writer needs all of one at once."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from blockfp8.checkpoint.files import Header
from blockfp8.checkpoint.shards import INDEX_SUFFIX
from blockfp8.convert.steps import Group

SHARD_BYTES = 4 << 30


class Shards:
    """Creates the files at their full size. Their pieces may then be written in any order."""

    def __init__(self, folder: Path, stem: str, groups: Sequence[Group]) -> None:
        self._folder, self._stem = folder, stem
        self._places: dict[str, Header] = {}
        shards = list(_fill_shards(groups))
        for number, outputs in enumerate(shards, start=1):
            suffix = f"-{number:05}-of-{len(shards):05}" if shards[1:] else ""
            self._places |= _start_shard(folder / f"{stem}{suffix}.safetensors", outputs)

    def write(self, name: str, offset: int, tensor: Tensor) -> None:
        data, place = tensor.contiguous().view(-1).view(torch.uint8).numpy(), self._places[name]
        assert offset + data.size <= place.size
        with (self._folder / place.file).open("r+b") as file:
            file.seek(place.start + offset)
            file.write(data.data)

    def write_index(self) -> None:
        """Without one, vLLM would load every safetensors file here, such as a LoRA's."""
        if len(list(self._folder.glob("*.safetensors"))) > 1:
            index = {
                "metadata": {"total_size": sum(place.size for place in self._places.values())},
                "weight_map": {name: self._places[name].file for name in sorted(self._places)},
            }
            text = json.dumps(index, indent=2) + "\n"
            (self._folder / f"{self._stem}{INDEX_SUFFIX}").write_text(text)


def _fill_shards(groups: Sequence[Group]) -> Iterator[dict[str, Header]]:
    shard: dict[str, Header] = {}
    filled = 0
    for group in groups:
        size = sum(header.size for header in group.outputs.values())
        if shard and filled + size > SHARD_BYTES:
            yield shard
            shard, filled = {}, 0
        shard |= group.outputs
        filled += size
    yield shard


def _start_shard(path: Path, outputs: dict[str, Header]) -> dict[str, Header]:
    """Writes the header, and returns where each tensor goes."""

    def element_size(name: str) -> int:
        return outputs[name].size // max(1, math.prod(outputs[name].shape))

    entries: dict[str, dict[str, Any]] = {}
    end = 0
    for name in sorted(outputs, key=element_size, reverse=True):  # so that all are aligned
        dtype, shape, size, *_ = outputs[name]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (end, end := end + size)}
    header = json.dumps(
        {"__metadata__": {"format": "pt"}} | entries, separators=(",", ":")
    ).encode()
    header += b" " * (-len(header) % 8)
    with path.open("xb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        os.posix_fallocate(file.fileno(), 0, file.tell() + end)  # a quota is met now, not later
    starts = {name: 8 + len(header) + entry["data_offsets"][0] for name, entry in entries.items()}
    return {name: outputs[name]._replace(file=path.name, start=starts[name]) for name in outputs}
