"""Times `Linear`, quantizer included, beside its peers."""

from collections.abc import Iterator
from copy import copy
from functools import partial

import torch
from torch import Tensor

from blockfp8.backends.base import Backend
from blockfp8.measure.bench import Entry, Measurement, Problem, backends_to_time, race
from blockfp8.measure.peers import Ceiling, copies, peers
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


def bench_linear(
    shape: tuple[int, int], device: torch.device, ceiling: Ceiling
) -> Iterator[Measurement]:
    torch.manual_seed(0)
    features, depth = shape
    weight = quantize(torch.randn(shape, device=device))
    others = peers(weight)
    layers = {
        backend: _copies_of(Linear(weight, backend=backend.name, dtype=torch.bfloat16))
        for backend in backends_to_time(device)
    }
    for tokens in TOKEN_COUNTS[device.type]:
        x = torch.randn(tokens, depth, device=device, dtype=torch.bfloat16)
        problem = Problem(
            f"Linear, N={features}, K={depth}",
            tokens,
            operations=2 * tokens * features * depth,
            moved_bytes=features * depth + 2 * tokens * (features + depth),
        )
        ours = {backend.name: _entry(backend, each, x) for backend, each in layers.items()}
        peer_calls = {name: partial(peer, x) for name, peer in others.items()}
        yield from race(problem, ours, peer_calls, device, ceiling)


def _copies_of(layer: Linear) -> list[Linear]:
    layers = []
    for codes in copies(layer.packed.codes):
        layers.append(copy(layer))
        layers[-1].packed = layer.packed._replace(codes=codes)
    return layers


def _entry(backend: Backend, layers: list[Linear], x: Tensor) -> Entry:
    op = backend.ops.linear
    return Entry(
        module=[partial(layer, x) for layer in layers],
        variants={
            variant: [partial(op, x, *layer.packed, 0, False, variant) for layer in layers]
            for variant in backend.variants(x.device)
        },
    )
