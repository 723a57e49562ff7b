"""Queries, keys and values that one tensor holds in another order than vLLM's layer does.

A model's code then moves rows across the edges of blocks. So each row is first given a copy of its
scales, which moves with it. No value changes, but kernels get a scale for each row.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blockfp8.checkpoint.scales import count_grids, find_block, read_scales
from blockfp8.formats.base import Block, Encoding
from blockfp8.formats.fp8 import CHANNEL_BLOCK, FP8
from blockfp8.formats.grid import repeat_scales
from blockfp8.serving.source import Source

Tensors = Iterable[tuple[str, Tensor]]

_INTERLEAVED_SCALE = re.compile(r"query_key_value\.weight_scale(_inv)?$")
_CHUNKED = re.compile(r"(?P<module>.*qkv_proj)\.(?P<kind>weight(_scale(_inv)?)?)")
_LAYER = re.compile(r"(mtp\.)?layers\.\d+\.")


class _Qkv(NamedTuple):
    """The whole tensor of one layer."""

    sizes: tuple[int, int, int]
    columns: int
    blocks: list[Block]  # that its scales may be stored in
    row: Encoding  # in which the layer takes them

    @classmethod
    def of(cls, layer: Any, source: Source) -> "_Qkv":
        heads, kv_heads, size = layer.total_num_heads, layer.total_num_kv_heads, layer.head_size
        sizes = heads * size, kv_heads * size, kv_heads * layer.v_head_size
        row = Encoding.for_kernels({*source.stored, source.encoding._replace(block=CHANNEL_BLOCK)})
        return cls(sizes, layer.input_size, sorted(each.block for each in source.stored), row)

    def for_each_row(self, name: str, scales: Tensor, chunks: int = 1) -> Tensor:
        """vLLM may bring the result here again, at the next level of the model."""
        whole = sum(self.sizes), self.columns
        grids = count_grids(scales.shape, whole, self.blocks, chunks)
        scales, shape = read_scales(name, scales), (whole[0] // grids, self.columns)
        pieces = scales.chunk(grids) if grids > 1 else [scales]
        block = find_block(name, pieces[0].shape, shape, [*self.blocks, self.row.block])
        return torch.cat([repeat_scales(each, shape, block, self.row.block) for each in pieces])


class InterleavedQkv:
    """Falcon and Bloom store theirs head by head. vLLM sorts its rows, and its scales' too."""

    def __init__(self) -> None:
        self._qkv: _Qkv | None = None  # all layers are alike

    def adopt(self, layer: Any, prefix: str, source: Source) -> Source:
        source = replace(source, scales_move_with_rows=True)
        if all(height > 0 and layer.head_size % height == 0 for _, (height, _) in source.stored):
            return source
        self._qkv = _Qkv.of(layer, source)
        return replace(source, stored=frozenset([self._qkv.row]))

    def __call__(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            if self._qkv and _INTERLEAVED_SCALE.search(name):
                tensor = self._qkv.for_each_row(name, tensor)
            yield name, tensor


class ChunkedQkv:
    """MiMo-V2 stores a q, a k and a v for each of some ranks, each rank's on a grid of its own.

    vLLM's code for that copies past our loader, and rounds again on most numbers of ranks. So it is
    given three plain tensors instead.
    """

    def __init__(self, chunks: int) -> None:
        self._chunks = chunks
        self._layers: dict[str | None, _Qkv] = {}

    def adopt(self, layer: Any, prefix: str, source: Source) -> Source:
        self._layers[_layer_of(prefix)] = qkv = _Qkv.of(layer, source)
        return replace(source, stored=frozenset([qkv.row]))

    def __call__(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            found = _CHUNKED.fullmatch(name)
            qkv = self._layers.get(_layer_of(name)) if found else None
            if not (found and qkv) or (found["kind"] == "weight" and tensor.dtype != FP8):
                yield name, tensor
                continue
            if found["kind"] != "weight":
                tensor = qkv.for_each_row(name, tensor, self._chunks)
            sizes = [size // self._chunks for size in qkv.sizes]
            parts = tensor.unflatten(0, (self._chunks, -1)).split(sizes, dim=1)
            for letter, part in zip("qkv", parts, strict=True):
                yield name.replace("qkv_proj", f"{letter}_proj"), part.flatten(0, 1)


def _layer_of(name: str) -> str | None:
    """The same under whichever prefix a model has put its layers."""
    found = _LAYER.search(name)
    return found and found[0]
