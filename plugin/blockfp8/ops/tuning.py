"""Times a layer's most promising launches on this card, so that its speed rests on no guess."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any

import torch

from blockfp8.backends.base import Packed
from blockfp8.ops.choice import Launches, Timings, cost_of, name_of
from blockfp8.ops.warmup import Warmup

logger = logging.getLogger(__name__)

# No new timing begins after so long. One takes well under a second.
SECONDS = 18.0
MOST_CHEAPEST, MOST_COST_RATIO = 4, 1.6
ROUNDS = 3
# Calls in one sample: many where they take microseconds, so that they overlap as in a model.
MANY_CALLS, FEW_CALLS, MOST_SHORT_TOKENS = 8, 2, 512

Weights = Sequence[Sequence[Packed]]  # of each layer that a job stands for


def token_buckets(most_tokens: int) -> list[int]:
    return [1 << power for power in range((most_tokens - 1).bit_length())] + [most_tokens]


def promising(ranked: list[Launches]) -> list[Launches]:
    """The cheapest few, and the cheapest of each other kind that comes near them.

    The cost model is surer within a kind of kernel than between two.
    """
    limit = MOST_COST_RATIO * cost_of(ranked[0])
    near = [each for each in ranked if cost_of(each) <= limit]
    kinds = {(type(each[0].variant), each[0].quantizes): each for each in reversed(near)}
    return list(dict.fromkeys([*near[:MOST_CHEAPEST], *kinds.values()]))


def measure(
    jobs: Mapping[Warmup, Weights], most_tokens: int, seconds: float = SECONDS
) -> dict[Warmup, Timings]:
    """Few tokens go first, since decoding has most to gain. What is left has no timing."""
    deadline = time.monotonic() + seconds
    timings: dict[Warmup, Timings] = {job: {} for job in jobs}
    for tokens in token_buckets(most_tokens):
        for job, weights in jobs.items():
            candidates = promising(job.chooser.candidates(tokens))
            if time.monotonic() < deadline and weights and candidates[1:]:
                try:
                    with torch.cuda.device(job.chooser.device):
                        timings[job][tokens] = _time(job, weights, tokens, candidates)
                except RuntimeError as error:  # which is all that our ops say of a lack of memory
                    logger.warning("blockfp8: not tuning a layer at %d tokens: %s", tokens, error)
    torch.cuda.empty_cache()
    return timings


def _time(
    job: Warmup, weights: Weights, tokens: int, candidates: list[Launches]
) -> dict[str, float]:
    """Seconds a call. Each of a sample's calls has another layer's weights, and finds L2 cold."""
    layers = weights[: MANY_CALLS if tokens <= MOST_SHORT_TOKENS else FEW_CALLS]
    call, pool = job.on_random_input(tokens), torch.cuda.graph_pool_handle()
    graphs = {name_of(each): _capture(call, layers, each, pool) for each in candidates}
    l2_bytes = torch.cuda.get_device_properties(job.chooser.device).L2_cache_size
    filler = torch.zeros(2 * l2_bytes // 4, dtype=torch.float32, device=job.chooser.device)

    events: dict[str, list[tuple[torch.cuda.Event, ...]]] = {name: [] for name in graphs}
    for _ in range(ROUNDS):  # in turns, so that a change of clock speed falls on all alike
        for name, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            filler.sum()  # which also keeps the GPU busy while the graph is submitted
            start.record()
            graph.replay()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: median(start.elapsed_time(end) for start, end in pairs) / 1e3 / len(layers)
        for name, pairs in events.items()
    }


def _capture(
    call: Callable[[Sequence[Packed], Launches], object],
    layers: Weights,
    launches: Launches,
    pool: Any,
) -> torch.cuda.CUDAGraph:
    call(layers[0], launches)  # loads or compiles its kernels outside the capture
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as NCCL's watchdog, must stay free to call CUDA.
    with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
        for weights in layers:
            call(weights, launches)
    return graph
