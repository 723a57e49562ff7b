"""The benchmark problems of the quantizers, on a large input, beside a plain copy of it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from blockfp8.backends.base import Backend
from blockfp8.formats import fp8
from blockfp8.formats.fp8 import ACTIVATION_BLOCK, TENSOR_BLOCK, Block
from blockfp8.measure.bench import BackendCandidates, Candidate, Peer, Problem, backends_to_time
from blockfp8.measure.timing import Effort


class QuantizerWorkload(NamedTuple):
    block: Block
    rows: int
    columns: int

    @property
    def name(self) -> str:
        kind = "tensor-wide" if self.block == TENSOR_BLOCK else "1x128"
        return f"Quantizer, {kind}, K={self.columns}"

    def problems(self, device: torch.device, effort: Effort) -> Iterator[Problem]:
        block, rows, columns = self
        inputs = effort.copies(torch.randn(rows, columns, device=device, dtype=torch.bfloat16))

        def candidate(function: Callable[..., object], *arguments: object) -> Candidate:
            return lambda: [partial(function, *arguments, x) for x in inputs]

        reads = 2 if block == TENSOR_BLOCK else 1
        yield Problem(
            self.name,
            rows,
            operations=0,
            moved_bytes=rows * columns * (reads * inputs[0].itemsize + 1),
            ours={
                backend.name: BackendCandidates(candidate(_quantize, backend, block), variants={})
                for backend in backends_to_time(device)
            },
            peers={
                "copy": Peer(candidate(torch.empty_like(inputs[0]).copy_)),
                "torch ops": Peer(candidate(lambda x: fp8.quantize(x, block, pow2=False))),
            },
        )


def _quantize(backend: Backend, block: Block, x: Tensor) -> object:
    if block == TENSOR_BLOCK:
        return backend.quantize_rows(x.view(1, -1), False)
    return backend.quantize(x, fp8.E4M3)


WORKLOADS = {
    device: [QuantizerWorkload(block, rows, 7168) for block in (ACTIVATION_BLOCK, TENSOR_BLOCK)]
    for device, rows in [("cpu", 1024), ("cuda", 8192)]
}
