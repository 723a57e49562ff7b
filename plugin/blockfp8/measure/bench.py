"""Races our backends, and each of their variants, against peers on one problem."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from blockfp8.backends.base import Backend
from blockfp8.backends.selection import BACKENDS, available_backends
from blockfp8.measure.peers import Ceiling
from blockfp8.measure.timing import Call, interleaved_medians, sampler


class Problem(NamedTuple):
    layer: str
    tokens: int
    operations: int
    moved_bytes: int


class Entry(NamedTuple):
    """The ways to run one backend. Each has a call for every copy of the weights."""

    module: list[Call]  # as users call it
    variants: dict[str, list[Call]]  # its op, with each kernel forced


@dataclass(frozen=True)
class Measurement:
    layer: str
    tokens: int
    backend: str
    seconds: float
    tflops: float
    gigabytes_per_second: float
    of_ceiling: float  # the roofline's time over ours
    speedups: dict[str, float]  # each peer's time over ours
    variant_seconds: dict[str, float]
    failures: dict[str, str]  # peers that could not run


def backends_to_time(device: torch.device) -> list[Backend]:
    backends = [BACKENDS[name] for name in available_backends() if name != "reference"]
    return [backend for backend in backends if backend.is_for(device)]


def race(
    problem: Problem,
    ours: Mapping[str, Entry],
    peers: Mapping[str, Callable[[], list[Call]]],
    device: torch.device,
    ceiling: Ceiling,
) -> Iterator[Measurement]:
    samplers, failures = {}, {}
    for name, calls in peers.items():
        try:
            samplers[name] = sampler(calls(), device)
        except (RuntimeError, ValueError) as error:
            failures[name] = str(error).partition("\n")[0]
    for name, entry in ours.items():
        samplers[name] = sampler(entry.module, device)
        samplers |= {f"{name} {v}": sampler(calls, device) for v, calls in entry.variants.items()}
    seconds = interleaved_medians(samplers)

    for name, entry in ours.items():
        own = seconds[name]
        yield Measurement(
            *(problem.layer, problem.tokens, name, own),
            tflops=problem.operations / own / 1e12,
            gigabytes_per_second=problem.moved_bytes / own / 1e9,
            of_ceiling=ceiling.seconds(problem.moved_bytes, problem.operations) / own,
            speedups={peer: seconds[peer] / own for peer in peers if peer in seconds},
            variant_seconds={variant: seconds[f"{name} {variant}"] for variant in entry.variants},
            failures=failures,
        )
