"""Calls a layer as a server will, so that its kernels are compiled before any request comes.

A job holds shapes only. Layers that are alike give equal jobs, and need only one of them run.
"""

from dataclasses import dataclass

import torch

from blockfp8.backends.base import ExpertsCall, Packed, Routes
from blockfp8.backends.pipeline import run_experts
from blockfp8.backends.variants import Gemm
from blockfp8.formats.fp8 import grid_shape
from blockfp8.ops.choice import Chooser, Launches


@dataclass(frozen=True)
class Warmup:
    chooser: Chooser
    columns: int  # of the layer's input
    lead: int = 0
    activation: str | None = None  # of a layer of experts

    def run(self) -> None:
        chosen = (self.chooser.choose(1 << power) for power in range(18))
        # A split changes the type of the GEMM's result, and so is another kernel.
        distinct = {tuple((one.variant, one.splits > 1) for one in each): each for each in chosen}
        for launches in distinct.values():
            self._call(launches)

    def _call(self, launches: Launches) -> None:
        backend, gemms = self.chooser.backend, self.chooser.gemms
        dtype, device = gemms[0].operands.dtype, self.chooser.device
        x = torch.zeros(1, self.columns, dtype=dtype, device=device)
        if self.activation is None:
            codes, scales, encoding = self._unread(gemms[0])
            weight = Packed(codes[0].contiguous(), scales[0].contiguous(), encoding)
            backend.linear(x, weight, launches[0], self.lead)
            return
        # With no route to any expert, no weight is read.
        routes = Routes(x.new_full((1, 1), -1, dtype=torch.int32), gemms[0].experts)
        weights, out = x.new_zeros((1, 1), dtype=torch.float32), x.new_empty((1, gemms[1].features))
        gate_up, down = map(self._unread, gemms)
        call = ExpertsCall(x, routes, weights, gate_up, down, self.activation, launches, out)
        run_experts(backend, call)

    def _unread(self, gemm: Gemm) -> Packed:
        """A stack that takes no memory."""
        format, block = encoding = gemm.operands.weight
        zero = torch.zeros(1, dtype=format.scale_dtype, device=self.chooser.device)
        rows = gemm.experts, gemm.features
        codes = zero.byte().expand(*rows, gemm.depth // format.columns * format.code_bytes)
        return Packed(codes, zero.expand(grid_shape((*rows, gemm.depth), block)), encoding)
