"""The benchmark problems of linear layers, with and without the quantizer."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from blockfp8.backends.base import Backend, Packed
from blockfp8.backends.variants import Gemm, Operands, Work
from blockfp8.formats import fp8
from blockfp8.formats.fp8 import WEIGHT_BLOCK, quantize
from blockfp8.measure.bench import (
    BackendCandidates,
    Peer,
    Problem,
    backends_to_time,
    launches_to_time,
)
from blockfp8.measure.peers import LINEAR_PEERS, LinearPeer
from blockfp8.measure.timing import Call, Effort


class LinearWorkload(NamedTuple):
    features: int
    depth: int
    token_counts: Sequence[int]
    peers: Mapping[str, LinearPeer]

    @property
    def name(self) -> str:
        return f"Linear, N={self.features}, K={self.depth}"

    def problems(self, device: torch.device, effort: Effort) -> Iterator[Problem]:
        features, depth = self.features, self.depth
        weight = quantize(torch.randn(features, depth, device=device), WEIGHT_BLOCK, pow2=False)
        others = {name: peer.on(weight, effort) for name, peer in self.peers.items()}
        packed = {backend: backend.pack(weight) for backend in backends_to_time(device)}
        copies = {
            b: [p._replace(codes=c) for c in effort.copies(p.codes)] for b, p in packed.items()
        }
        for tokens in self.token_counts:
            x = torch.randn(tokens, depth, device=device, dtype=torch.bfloat16)
            yield Problem(
                self.name,
                tokens,
                operations=2 * tokens * features * depth,
                moved_bytes=features * depth + 2 * tokens * (features + depth),
                ours={b.name: linear_candidates(b, each, x) for b, each in copies.items()},
                peers={
                    name: Peer(partial(calls, x), self.peers[name].is_gemm_alone)
                    for name, calls in others.items()
                },
            )


def linear_candidates(backend: Backend, weights: list[Packed], x: Tensor) -> BackendCandidates:
    encoding = weights[0].encoding
    operands = Operands(encoding, encoding.format.activations(), x.dtype)
    gemm = Gemm.of(operands, weights[0].codes.shape)
    launches = launches_to_time(backend, x.device, Work.LINEAR, [gemm], len(x))
    # Only FP8 activations can be quantized beforehand on every backend.
    is_timed_alone = operands.activations is fp8.E4M3

    def calls(variant: str, is_alone: bool = is_timed_alone) -> list[Call]:
        given = backend.quantize(x, operands.activations) if is_alone else x
        return [partial(backend.linear, given, each, launches[variant][0]) for each in weights]

    return BackendCandidates(
        whole=partial(calls, "", False),
        variants={variant: partial(calls, variant) for variant in launches if variant},
        gemm=partial(calls, "") if is_timed_alone else None,
    )


_DEEPSEEK_V3 = [
    (7168, 16384),
    (2112, 7168),
    (24576, 1536),
    (32768, 512),
    (4096, 7168),
    (7168, 2048),
]
_QWEN3_8B = [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)]
_CPU_TOKENS = (1, 2, 3, 4, 5, 7, 8, 13, 16, 32, 64, 128, 256, 512)
_GPU_TOKENS = (1, 16, 64, 128, 512, 4096, 4097)
WORKLOADS = {
    "cpu": [LinearWorkload(8192, 2048, _CPU_TOKENS, LINEAR_PEERS["cpu"])],
    "cuda": [
        LinearWorkload(*shape, _GPU_TOKENS, LINEAR_PEERS["cuda"])
        for shape in _DEEPSEEK_V3 + _QWEN3_8B
    ],
}
