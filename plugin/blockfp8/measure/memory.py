"""What each tensor-parallel rank would hold of a checkpoint, by vLLM's usual rules of sharding."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.model import Checkpoint, ModelConfig
from blockfp8.checkpoint.roles import fused_with, is_cut_by_column, is_embedding_or_head, is_router
from blockfp8.checkpoint.weights import Weight, joint_encoding
from blockfp8.formats.base import Encoding
from blockfp8.formats.fp8 import ceil_div, grid_shape
from blockfp8.formats.grid import cover, expert_share, stack_rows

_BY_KV_HEAD = {"k_proj", "v_proj", "wk", "wv"}
_REPLICATED = re.compile(r"\.(q_a_proj|kv_a_proj_with_mqa|wq_a|wkv_a_with_mqa|indexer\.\w+)$")
UNQUANTIZED_BYTES = 2


class Footprint(NamedTuple):
    total: int  # bytes, with the padding
    padding: int = 0


def rank_footprints(
    checkpoint: Checkpoint,
    weights: list[Weight],
    ranks: int,
    row_multiple: Callable[[Encoding], int],
) -> list[Footprint]:
    """`weights` are as they are served. Draft layers, loaded on demand, are left out."""
    config = checkpoint.config
    heads = config.count("num_attention_heads", "n_heads") or ranks
    kv_heads = config.count("num_key_value_heads", "n_kv_heads") or heads
    if heads % ranks or max(kv_heads, ranks) % min(kv_heads, ranks):
        raise CheckpointError(
            f"{heads} attention heads, with {kv_heads} for keys, do not divide among {ranks} ranks"
        )

    layers, rest = defaultdict(list), 0
    by_name, scales = {w.name: w for w in weights}, {weight.scale for weight in weights}
    for name, header in checkpoint.headers.items():
        if name in scales or _is_draft(name, config):
            continue
        if weight := by_name.get(name):
            layers[weight.layer].append(weight)
        else:
            rest += math.prod(header.shape) * UNQUANTIZED_BYTES

    footprints = []
    for rank in range(ranks):
        sizer = _Rank(rank, ranks, heads, kv_heads, row_multiple)
        parts = [part for layer in layers.values() for part in sizer.layer(layer)]
        total, padding = (sum(each) for each in zip(Footprint(rest), *parts, strict=True))
        footprints.append(Footprint(total, padding))
    return footprints


class _Rank(NamedTuple):
    rank: int
    ranks: int
    heads: int
    kv_heads: int
    row_multiple: Callable[[Encoding], int]

    def layer(self, weights: list[Weight]) -> Iterator[Footprint]:
        for weight in weights:
            # MLA keeps an unquantized copy of this projection.
            copies = (not weight.encoding) + (weight.projection in ("kv_b_proj", "wkv_b"))
            yield Footprint(copies * self._elements(weight) * UNQUANTIZED_BYTES)
        if quantized := [weight for weight in weights if weight.encoding]:
            yield from (self._experts if quantized[0].is_expert else self._dense)(quantized)

    def _elements(self, weight: Weight) -> int:
        if weight.is_expert or is_embedding_or_head(weight.module):
            return ceil_div(math.prod(weight.header.shape), self.ranks)
        return sum(size for _, size in self._rows(weight)) * self._columns(weight)[1]

    def _dense(self, weights: list[Weight]) -> Iterator[Footprint]:
        encoding = joint_encoding(weights)
        weights.sort(key=lambda weight: fused_with(weight.projection).index(weight.projection))
        shards = [shard for weight in weights for shard in self._rows(weight)]
        first_column, columns = self._columns(weights[0])
        height = stack_rows(shards, encoding.block[0])[-1] + shards[-1][1]
        lead = cover(first_column, columns, encoding.format.columns).lead
        real = sum(size for _, size in shards) * columns
        yield self._packed(1, (height, lead + columns), real, encoding)

    def _experts(self, weights: list[Weight]) -> Iterator[Footprint]:
        downs = [weight for weight in weights if is_cut_by_column(weight.projection)] or weights
        gates = [weight for weight in weights if not is_cut_by_column(weight.projection)] or weights
        first, second = joint_encoding(gates), joint_encoding(downs)
        experts = sum(w.shape[0] if w.is_stack else 1 for w in downs)
        (hidden, width), unit = downs[0].matrix_shape, second.format.columns
        own = len(expert_share(downs[0].module, width, self.rank, self.ranks, unit))
        padded, real = ceil_div(own, unit) * unit, hidden * own
        yield self._packed(experts, (2 * padded, hidden), 2 * real, first)
        yield self._packed(experts, (hidden, padded), real, second)

    def _packed(
        self, count: int, shape: tuple[int, int], real: int, encoding: Encoding
    ) -> Footprint:
        (format, block), rows = encoding, shape[0] + -shape[0] % self.row_multiple(encoding)
        codes = rows * ceil_div(shape[1], format.columns) * format.code_bytes
        scales = format.scale_dtype.itemsize * math.prod(grid_shape((rows, shape[1]), block))
        padding = codes - real * format.code_bytes // format.columns
        return Footprint(count * (codes + scales), count * padding)

    def _columns(self, weight: Weight) -> tuple[int, int]:
        columns = weight.matrix_shape[1]
        return self._share(0, columns, self.ranks if is_cut_by_column(weight.projection) else 1)

    def _rows(self, weight: Weight) -> list[tuple[int, int]]:
        """The first row and the size of its share of each part of `weight`."""
        rows, name = weight.matrix_shape[0], weight.projection
        kv_ways = min(self.ranks, self.kv_heads)
        if is_cut_by_column(name) or _REPLICATED.search(weight.module) or is_router(weight.module):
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


def _is_draft(name: str, config: ModelConfig) -> bool:
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    layers = config.count("num_hidden_layers")
    return name.startswith("mtp.") or bool(layer and layers and int(layer[1]) >= layers)
