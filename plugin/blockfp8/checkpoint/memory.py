"""What each tensor-parallel rank would hold of a checkpoint, by vLLM's usual rules of sharding."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.model import Checkpoint, ModelConfig
from blockfp8.checkpoint.roles import is_embedding_or_head, is_router
from blockfp8.checkpoint.weights import Weight
from blockfp8.formats.fp8 import GROUP, Block, ceil_div, grid_shape
from blockfp8.formats.grid import cover, kernel_block, layer_number, stack_rows, whole_blocks

_BY_COLUMN = {"o_proj", "out_proj", "down_proj", "wo", "w2", "fc2", "dense", "dense_4h_to_h"}
_BY_COLUMN |= {"output_linear"}
_BY_KV_HEAD = {"k_proj", "v_proj", "wk", "wv"}
_REPLICATED = re.compile(r"\.(q_a_proj|kv_a_proj_with_mqa|wq_a|wkv_a_with_mqa|indexer\.\w+)$")
_FUSED = [
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("wq", "wk", "wv"),
    ("w1", "w3"),
]
UNQUANTIZED_BYTES = 2


class Footprint(NamedTuple):
    total: int  # bytes, with the padding
    padding: int = 0


def rank_footprints(
    checkpoint: Checkpoint,
    blocks: Mapping[str, Block],
    ranks: int,
    row_multiple: Callable[[Block], int],
) -> list[Footprint]:
    """`blocks` has the weights that run in FP8. Draft layers, loaded on demand, are left out."""
    config = checkpoint.config
    heads = config.count("num_attention_heads", "n_heads") or ranks
    kv_heads = config.count("num_key_value_heads", "n_kv_heads") or heads
    if heads % ranks or max(kv_heads, ranks) % min(kv_heads, ranks):
        raise CheckpointError(
            f"{heads} attention heads, with {kv_heads} for keys, do not divide among {ranks} ranks"
        )

    layers = defaultdict(list)
    for weight in checkpoint.weights.values():
        if not _is_draft(weight.name, config):
            layers[_fused_name(weight)].append(weight)
    counted = {name for w in checkpoint.weights.values() for name in (w.name, w.scale)}
    rest = sum(
        math.prod(header.shape) * UNQUANTIZED_BYTES
        for name, header in checkpoint.headers.items()
        if name not in counted and not _is_draft(name, config)
    )

    footprints = []
    for rank in range(ranks):
        sizer = _Rank(rank, ranks, heads, kv_heads, row_multiple)
        parts = [part for layer in layers.values() for part in sizer.layer(layer, blocks)]
        footprints.append(
            Footprint(rest + sum(p.total for p in parts), sum(p.padding for p in parts))
        )
    return footprints


class _Rank(NamedTuple):
    rank: int
    ranks: int
    heads: int
    kv_heads: int
    row_multiple: Callable[[Block], int]

    def layer(self, weights: list[Weight], blocks: Mapping[str, Block]) -> Iterator[Footprint]:
        fp8 = [weight for weight in weights if weight.name in blocks]
        for weight in weights:
            if weight.name not in blocks:
                yield Footprint(self._elements(weight) * UNQUANTIZED_BYTES)
            if weight.projection in ("kv_b_proj", "wkv_b"):  # MLA keeps a copy of its own
                yield Footprint(self._elements(weight) * UNQUANTIZED_BYTES)
        if fp8:
            block = kernel_block({blocks[weight.name] for weight in fp8})
            yield from self._experts(fp8, block) if fp8[0].is_expert else self._dense(fp8, block)

    def _elements(self, weight: Weight) -> int:
        if weight.is_expert or is_embedding_or_head(weight.module):
            return ceil_div(math.prod(weight.header.shape), self.ranks)
        return sum(size for _, size in self._rows(weight)) * self._columns(weight)[1]

    def _dense(self, weights: list[Weight], block: Block) -> Iterator[Footprint]:
        order = [name for names in _FUSED for name in names]
        weights.sort(key=lambda w: order.index(w.projection) if w.projection in order else 0)
        shards = [shard for weight in weights for shard in self._rows(weight)]
        first_column, columns = self._columns(weights[0])
        height = stack_rows(shards, block[0])[-1] + shards[-1][1]
        real = sum(size for _, size in shards) * columns
        yield self._packed(1, (height, cover(first_column, columns).lead + columns), real, block)

    def _experts(self, weights: list[Weight], block: Block) -> Iterator[Footprint]:
        downs = [weight for weight in weights if weight.projection in _BY_COLUMN] or weights
        experts = sum(w.header.shape[0] if w.is_stack else 1 for w in downs)
        hidden, width = downs[0].matrix_shape
        own = whole_blocks(width, self.rank, self.ranks, layer_number(downs[0].module))
        padded = (own.stop - own.start) * GROUP
        real = hidden * len(range(width)[own.start * GROUP : own.stop * GROUP])
        yield self._packed(experts, (2 * padded, hidden), 2 * real, block)
        yield self._packed(experts, (hidden, padded), real, block)

    def _packed(self, count: int, shape: tuple[int, int], real: int, block: Block) -> Footprint:
        rows = shape[0] + -shape[0] % self.row_multiple(block)
        codes = rows * ceil_div(shape[1], GROUP) * GROUP
        scales = 4 * math.prod(grid_shape((rows, shape[1]), block))
        return Footprint(count * (codes + scales), count * (codes - real))

    def _columns(self, weight: Weight) -> tuple[int, int]:
        columns = weight.matrix_shape[1]
        return self._share(0, columns, self.ranks if weight.projection in _BY_COLUMN else 1)

    def _rows(self, weight: Weight) -> list[tuple[int, int]]:
        """The first row and the size of its share of each part of `weight`."""
        rows, name, kv_ways = (
            weight.matrix_shape[0],
            weight.projection,
            min(self.ranks, self.kv_heads),
        )
        if name in _BY_COLUMN or _REPLICATED.search(weight.module) or is_router(weight.module):
            return [(0, rows)]
        if name == "gate_up_proj":
            return [self._share(start, rows // 2, self.ranks) for start in (0, rows // 2)]
        if name == "qkv_proj":
            keys = rows * self.kv_heads // (self.heads + 2 * self.kv_heads)
            shares = [self._share(rows - n * keys, keys, kv_ways) for n in (2, 1)]
            return [self._share(0, rows - 2 * keys, self.ranks), *shares]
        return [self._share(0, rows, kv_ways if name in _BY_KV_HEAD else self.ranks)]

    def _share(self, start: int, size: int, ways: int) -> tuple[int, int]:
        each = ceil_div(size, ways)
        return start + each * (self.rank * ways // self.ranks), each


def _fused_name(weight: Weight) -> str:
    if weight.is_expert:
        return weight.module
    first = next((names[0] for names in _FUSED if weight.projection in names), weight.projection)
    return weight.module.removesuffix(weight.projection) + first


def _is_draft(name: str, config: ModelConfig) -> bool:
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    layers = config.count("num_hidden_layers")
    return name.startswith("mtp.") or bool(layer and layers and int(layer[1]) >= layers)
