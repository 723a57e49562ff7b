"""Times `Linear`, quantizer included, beside its peers."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from blockfp8.backends.base import Backend
from blockfp8.backends.selection import BACKENDS, available_backends
from blockfp8.formats.fp8 import FP8Tensor
from blockfp8.measure.peers import Ceiling, Rival, copies, peers
from blockfp8.measure.timing import Call, interleaved_medians, sampler
from blockfp8.ops import Linear, quantize

# (features, depth). Those for GPUs are DeepSeek-V3's.
SHAPES = {
    "cpu": [(8192, 2048)],
    "cuda": [(2112, 7168), (24576, 1536), (7168, 16384), (4096, 7168), (7168, 2048)],
}
TOKEN_COUNTS = {
    "cpu": [1, 2, 3, 4, 5, 7, 8, 13, 16, 32, 64, 128, 256, 512],
    "cuda": [1, 16, 64, 128, 512, 4096, 4097],
}


@dataclass(frozen=True)
class Measurement:
    tokens: int
    features: int
    depth: int
    backend: str
    seconds: float
    tflops: float
    gigabytes_per_second: float
    of_ceiling: float  # the roofline's time over ours
    speedups: dict[str, float]  # each peer's time over ours
    gemm_seconds: float  # without the quantizer
    variant_seconds: dict[str, float]  # with each kernel forced
    failures: dict[str, str]  # rivals that could not run


def backends_to_time(device: torch.device) -> list[Backend]:
    backends = [BACKENDS[name] for name in available_backends() if name != "reference"]
    return [backend for backend in backends if backend.is_for(device)]


def bench(
    device: torch.device, ceiling: Ceiling, features: int, depth: int, token_counts: Sequence[int]
) -> Iterator[Measurement]:
    torch.manual_seed(0)
    weight = quantize(torch.randn(features, depth, device=device))
    ours = backends_to_time(device)
    others = peers(weight)
    rivals = dict(others)
    for backend in ours:
        rivals |= _our_rivals(backend, weight)

    for tokens in token_counts:
        x = torch.randn(tokens, depth, device=device, dtype=torch.bfloat16)
        seconds, failures = _race(rivals, x)
        operations = 2 * tokens * features * depth
        moved_bytes = features * depth + 2 * tokens * (features + depth)
        for backend in ours:
            own = seconds[backend.name]
            yield Measurement(
                *(tokens, features, depth, backend.name, own),
                tflops=operations / own / 1e12,
                gigabytes_per_second=moved_bytes / own / 1e9,
                of_ceiling=ceiling.seconds(moved_bytes, operations) / own,
                speedups={name: seconds[name] / own for name in others if name in seconds},
                gemm_seconds=seconds[f"{backend.name} gemm"],
                variant_seconds={
                    v: seconds[f"{backend.name} {v}"] for v in backend.variants(device)
                },
                failures=failures,
            )


def _our_rivals(backend: Backend, weight: FP8Tensor) -> dict[str, Rival]:
    layer = Linear(weight, backend=backend.name, dtype=torch.bfloat16)
    layers = []
    for codes in copies(layer.packed.codes):
        layers.append(copy(layer))
        layers[-1].packed = layer.packed._replace(codes=codes)

    def gemm_alone(x: Tensor) -> list[Call]:
        activations = backend.ops.quantize(x, 0, False)
        return [partial(backend.ops.gemm, *activations, *each.packed, x.dtype) for each in layers]

    def forced(variant: str, x: Tensor) -> list[Call]:
        return [partial(backend.ops.linear, x, *each.packed, 0, False, variant) for each in layers]

    return {
        backend.name: lambda x: [partial(each, x) for each in layers],
        f"{backend.name} gemm": gemm_alone,
        **{f"{backend.name} {v}": partial(forced, v) for v in backend.variants(layer.device)},
    }


def _race(rivals: dict[str, Rival], x: Tensor) -> tuple[dict[str, float], dict[str, str]]:
    samplers, failures = {}, {}
    for name, rival in rivals.items():
        try:
            samplers[name] = sampler(rival(x), x.device)
        except (RuntimeError, ValueError) as error:
            if name.partition(" ")[0] in BACKENDS:
                raise
            failures[name] = str(error).partition("\n")[0]
    return interleaved_medians(samplers), failures
