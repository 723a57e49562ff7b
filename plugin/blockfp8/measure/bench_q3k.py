"""The benchmark problems of Q3_K: against our own FP8 kernels, and against reading its bytes."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from blockfp8.backends.variants import Operands, Work
from blockfp8.formats import q3k
from blockfp8.formats.fp8 import WEIGHT_BLOCK, quantize
from blockfp8.measure.bench import Peer, Problem, backends_taking, backends_to_time
from blockfp8.measure.bench_linear import linear_candidates, rotation
from blockfp8.measure.timing import Effort
from blockfp8.ops.selection import USUAL_OPERANDS


class Q3KWorkload(NamedTuple):
    features: int
    depth: int
    token_counts: Sequence[int]

    @property
    def name(self) -> str:
        return f"Q3_K linear, N={self.features}, K={self.depth}"

    def problems(self, device: torch.device, effort: Effort) -> Iterator[Problem]:
        features, depth, token_counts = self

        operands = Operands(q3k.ENCODING, q3k.INT8, torch.bfloat16)
        weight = q3k.FORMAT.random((features, depth), q3k.BLOCK, 1, device)
        ours = {
            backend: rotation(backend.pack(weight), effort)
            for backend in backends_taking(device, Work.LINEAR, operands)
        }
        best = backends_to_time(device)[0]
        reals = torch.randn(features, depth, device=device)
        fp8 = rotation(best.pack(quantize(reals, WEIGHT_BLOCK, pow2=False)), effort)
        buffers = effort.copies(torch.randn(weight.blocks.nbytes // 4, device=device))
        for tokens in token_counts:
            x = torch.randn(tokens, depth, device=device, dtype=torch.bfloat16)
            yield Problem(
                self.name,
                tokens,
                operations=2 * tokens * features * depth,
                moved_bytes=weight.blocks.nbytes + 2 * tokens * (features + depth),
                ours={b.name: linear_candidates(b, w, x, operands) for b, w in ours.items()},
                peers={
                    "our fp8": Peer(linear_candidates(best, fp8, x, USUAL_OPERANDS).whole),
                    "torch.sum": Peer(lambda: [partial(torch.sum, each) for each in buffers]),
                },
            )


WORKLOADS = {
    "cpu": [Q3KWorkload(8192, 2048, (1, 4, 16, 64, 512))],
    "cuda": [Q3KWorkload(7168, 16384, (1, 16, 128, 4096))],
}
