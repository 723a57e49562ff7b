"""The memory that a rank takes before it has a KV cache."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from blockfp8.checkpoint.model import ModelConfig
from blockfp8.checkpoint.roles import is_embedding_or_head
from blockfp8.formats.base import Encoding
from blockfp8.formats.fp8 import ceil_div, grid_shape
from blockfp8.measure.sharding import ExpertsShard, Matrix, Rank, Shard, Sharding, experts_per_token
from blockfp8.ops.experts import SCRATCH_BYTES

UNQUANTIZED_BYTES = 2
# For what no header tells: CUDA graphs, and the buffers of attention and of collectives.
ALLOWANCE = 2 << 30
HIDDEN_STATES = 4  # alive at once: a layer's input, the residual, and the next of each
LOGIT_BYTES = 10  # in 16 bits, and twice in float32 while they are sampled from


class Batch(NamedTuple):
    """The largest that a server runs."""

    tokens: int
    requests: int

    @classmethod
    def default(cls, gpu_memory: int) -> "Batch":
        """As `vllm serve` chooses it, except that it gives any A100 the smallest."""
        if gpu_memory < 70 << 30:
            return cls(2048, 256)
        return cls(8192 if gpu_memory < 160 << 30 else 16384, 1024)


class Footprint(NamedTuple):
    total: int  # bytes, with the padding
    padding: int = 0


class WeightSizer:
    def __init__(self, sharding: Sharding, row_multiple: Callable[[Encoding], int]) -> None:
        self._sharding, self._row_multiple = sharding, row_multiple
        checkpoint = sharding.checkpoint
        counted = {name for w in checkpoint.weights.values() for name in (w.name, w.scale)}
        self._rest = {  # norms, biases and the like
            name: math.prod(header.shape) * UNQUANTIZED_BYTES
            for name, header in checkpoint.headers.items()
            if name not in counted and not sharding.is_draft(name)
        }

    def footprint(self, rank: Rank, shards: Sequence[Shard]) -> Footprint:
        parts = [Footprint(n) for name, n in self._rest.items() if self._sharding.holds(rank, name)]
        for shard in shards:
            if isinstance(shard, ExpertsShard):
                parts += [self._packed(each, shard.experts) for each in (shard.gate_up, shard.down)]
                continue
            parts.append(self._packed(shard.matrix))
            if shard.modules[0].endswith((".kv_b_proj", ".wkv_b")):  # MLA keeps a copy of its own
                parts.append(self._packed(shard.matrix._replace(encoding=None)))
        return Footprint(sum(part.total for part in parts), sum(part.padding for part in parts))

    def _packed(self, matrix: Matrix, count: int = 1) -> Footprint:
        real, (rows, columns) = math.prod(matrix.shape), matrix.padded
        if not matrix.encoding:
            return Footprint(count * real * UNQUANTIZED_BYTES)
        format, block = matrix.encoding
        rows += -rows % self._row_multiple(matrix.encoding)
        codes = rows * ceil_div(columns, format.columns) * format.code_bytes
        scales = format.scale_dtype.itemsize * math.prod(grid_shape((rows, columns), block))
        padding = codes - real * format.code_bytes // format.columns
        return Footprint(count * (codes + scales), count * padding)


def workspace(shards: Sequence[Shard], config: ModelConfig, batch: Batch, replicas: int) -> int:
    """An estimate of what the largest step holds. Experts get the tokens of all `replicas`."""
    hidden = config.count("hidden_size", "dim", "n_embd") or 0
    peaks = [batch.requests * (config.count("vocab_size") or 0) * LOGIT_BYTES]
    for shard in shards:
        if isinstance(shard, ExpertsShard):
            tokens = batch.tokens * replicas
            each_route = _token_bytes(shard.gate_up) + _token_bytes(shard.down)
            scratch = min(SCRATCH_BYTES, tokens * (experts_per_token(config) or 1) * each_route)
            peaks.append(scratch + 2 * tokens * hidden * UNQUANTIZED_BYTES)
        elif not is_embedding_or_head(shard.modules[0]):
            peaks.append(batch.tokens * _token_bytes(shard.matrix))
    return max(peaks) + HIDDEN_STATES * batch.tokens * hidden * UNQUANTIZED_BYTES + ALLOWANCE


def _token_bytes(matrix: Matrix) -> int:
    """A token's input, that input's codes, and its result."""
    rows, columns = matrix.padded
    return (rows + columns) * UNQUANTIZED_BYTES + columns
