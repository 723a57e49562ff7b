"""Whether a model fits a layout of GPUs, and the smallest layout that it does fit."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from blockfp8.measure.kv_cache import CacheDtype, KVCache, UnknownCache
from blockfp8.measure.memory import Batch, Footprint, WeightSizer, workspace
from blockfp8.measure.sharding import Layout, Sharding

UTILIZATION = 0.92  # vLLM's default for --gpu-memory-utilization
NODE_SIZES = 1, 2, 4, 8  # tensor parallelism stays within a node
MAX_NODES = 16


class Fit(NamedTuple):
    layout: Layout
    ranks: list[Footprint]  # their weights
    fullest: int  # the rank
    workspace: int  # of that rank
    request_bytes: int | None  # of KV cache, for one request of the full length; None if unknown
    kv_tokens: int | None  # for each data-parallel replica; None without a GPU's memory, too
    fits: bool | None  # with one such request, as vLLM demands; None without a GPU's memory


class Fitter(NamedTuple):
    sharding: Sharding
    sizer: WeightSizer
    gpu_memory: int | None
    kv_cache_dtype: CacheDtype
    max_model_len: int

    def fit(self, layout: Layout) -> Fit:
        config, batch = self.sharding.checkpoint.config, Batch.default(self.gpu_memory or 0)
        ranks, footprints, workspaces = layout.ranks(), [], []
        for rank in ranks:
            shards = list(self.sharding.shards(rank))
            footprints.append(self.sizer.footprint(rank, shards))
            workspaces.append(workspace(shards, config, batch, layout.dp))
        used = [weights.total + more for weights, more in zip(footprints, workspaces, strict=True)]
        fullest = used.index(max(used))
        free = [int(UTILIZATION * (self.gpu_memory or 0))] * layout.pp
        for stage in range(layout.pp):
            free[stage] -= max(n for n, rank in zip(used, ranks, strict=True) if rank.pp == stage)

        request_bytes = tokens = None
        with suppress(UnknownCache):
            cache = KVCache(self.sharding, layout, self.kv_cache_dtype)
            request_bytes = cache.request_bytes(self.max_model_len, batch.tokens)
            tokens = cache.tokens(free, self.max_model_len, batch.tokens)
        verdict = (tokens, min(free) > 0 and tokens != 0) if self.gpu_memory else (None, None)
        return Fit(layout, footprints, fullest, workspaces[fullest], request_bytes, *verdict)

    def smallest(self) -> Fit | None:
        """On the fewest GPUs of one node, or else on the fewest nodes."""
        return next((fit for fit in map(self.fit, self._layouts()) if fit.fits), None)

    def _layouts(self) -> Iterator[Layout]:
        sizes = [tp for tp in NODE_SIZES if not self.sharding.objection(Layout(tp))]
        shapes = [(tp, 1) for tp in sizes] + [(sizes[-1], pp) for pp in range(2, MAX_NODES + 1)]
        # Nothing is served in under a fifth of its size on disk, which spares most of the search.
        least = sum(weight.header.size for weight in self.sharding.weights) // 5
        for tp, pp in shapes:
            for layout in Layout(tp, pp), Layout(tp, pp, ep=True):
                has_room = layout.gpus * (self.gpu_memory or 0) > least
                if has_room and not self.sharding.objection(layout):
                    yield layout
