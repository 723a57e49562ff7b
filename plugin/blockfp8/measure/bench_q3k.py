"""The benchmark problems of Q3_K: against our own FP8 kernels, and against reading its bytes."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from blockfp8.backends.base import Backend, Packed
from blockfp8.formats import Quantized, q3k
from blockfp8.formats.fp8 import WEIGHT_BLOCK, quantize
from blockfp8.measure.bench import Peer, Problem, backends_to_time
from blockfp8.measure.bench_linear import linear_candidates
from blockfp8.measure.timing import Effort


class Q3KWorkload(NamedTuple):
    features: int
    depth: int
    token_counts: Sequence[int]

    @property
    def name(self) -> str:
        return f"Q3_K linear, N={self.features}, K={self.depth}"

    def problems(self, device: torch.device, effort: Effort) -> Iterator[Problem]:
        features, depth, token_counts = self

        def copies(backend: Backend, weight: Quantized) -> list[Packed]:
            codes, scales, encoding = backend.pack(weight)
            return [Packed(each, scales.clone(), encoding) for each in effort.copies(codes)]

        backends = backends_to_time(device)
        weight = q3k.FORMAT.random((features, depth), q3k.BLOCK, 1, device)
        ours = {
            backend: copies(backend, weight)
            for backend in backends
            if any(q3k.ENCODING in variant.weights for variant in backend.variants(device))
        }
        reals = torch.randn(features, depth, device=device)
        fp8 = copies(backends[0], quantize(reals, WEIGHT_BLOCK, pow2=False))
        buffers = effort.copies(torch.randn(weight.blocks.nbytes // 4, device=device))
        for tokens in token_counts:
            x = torch.randn(tokens, depth, device=device, dtype=torch.bfloat16)
            yield Problem(
                self.name,
                tokens,
                operations=2 * tokens * features * depth,
                moved_bytes=weight.blocks.nbytes + 2 * tokens * (features + depth),
                ours={b.name: linear_candidates(b, each, x) for b, each in ours.items()},
                peers={
                    "our fp8": Peer(linear_candidates(backends[0], fp8, x).whole),
                    "torch.sum": Peer(lambda: [partial(torch.sum, each) for each in buffers]),
                },
            )


WORKLOADS = {
    "cpu": [Q3KWorkload(8192, 2048, (1, 4, 16, 64, 512))],
    "cuda": [Q3KWorkload(7168, 16384, (1, 16, 128, 4096))],
}
