"""Times candidates in turns, so that a change in clock speed or load falls on all of them alike."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, islice
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from blockfp8.formats.fp8 import ceil_div

Call = Callable[[], object]
Sampler = Callable[[], float]  # seconds a call

LEAST_ROUNDS, MOST_ROUNDS = 3, 41
SAMPLE_SECONDS = 0.02


class Effort(NamedTuple):
    rotation_bytes: int  # of copies of a weight, so that none is still in a cache at its next turn
    candidate_seconds: (
        float  # after which a candidate stops: the slowest are a hundred times slower
    )

    def copies(self, weight: Tensor) -> list[Tensor]:
        return [weight.clone() for _ in range(max(2, ceil_div(self.rotation_bytes, weight.nbytes)))]


# Several times the last cache of any CPU or GPU. A GPU's own clock needs few samples.
EFFORTS = {"cpu": Effort(512 << 20, 1.5), "cuda": Effort(512 << 20, 0.02)}


def sampler(calls: Sequence[Call], device: torch.device) -> Sampler:
    """`calls` do the same work, each on its own copy of the weights, and are taken in rotation."""
    return _graph_sampler(calls) if device.type == "cuda" else _clock_sampler(calls)


def interleaved_medians(
    samplers: Mapping[str, Sampler], candidate_seconds: float
) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    spent = dict.fromkeys(samplers, 0.0)
    for round_number in range(MOST_ROUNDS):
        # A candidate's time depends a little on who ran before it.
        for name, sample in random.Random(round_number).sample(
            list(samplers.items()), len(samplers)
        ):
            if round_number < LEAST_ROUNDS or spent[name] < candidate_seconds:
                start = time.perf_counter()
                samples[name].append(sample())
                spent[name] += time.perf_counter() - start
    return {name: median(seconds) for name, seconds in samples.items()}


def _clock_sampler(calls: Sequence[Call]) -> Sampler:
    rotation = cycle(calls)

    def sample(count: int) -> float:
        start = time.perf_counter()
        for call in islice(rotation, count):
            call()
        return (time.perf_counter() - start) / count

    count = max(1, round(SAMPLE_SECONDS / min(sample(1), sample(1))))
    return lambda: sample(count)


def _graph_sampler(calls: Sequence[Call]) -> Sampler:
    """A CUDA graph leaves out Python and launch time, as it does in a server."""
    calls[0]()  # compiles outside the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()

    def sample() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the GPU busy while the timed replay is submitted
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / len(calls)

    torch.cuda.synchronize()  # so that a fault shows while it is known whose it is

    return sample
