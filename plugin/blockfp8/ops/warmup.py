"""Calls a layer as a server will, to compile its kernels or to time them.

A job holds shapes only. Layers that are alike give equal jobs, and need only one of them run.
"""

from collections.abc import Callable, Sequence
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
    top_k: int = 1

    def run(self) -> None:
        chosen = (self.chooser.choose(1 << power) for power in range(18))
        # A split changes the type of the GEMM's result, and so is another kernel.
        distinct = {tuple((one.variant, one.splits > 1) for one in each): each for each in chosen}
        for launches in distinct.values():
            self._call(launches)

    def on_random_input(self, tokens: int) -> Callable[[Sequence[Packed], Launches], object]:
        """Routing is even. torch's own random numbers are left as they were."""
        backend, device, gemms = self.chooser.backend, self.chooser.device, self.chooser.gemms
        generator = torch.Generator(device).manual_seed(0)
        x = torch.empty(tokens, self.columns, dtype=gemms[0].operands.dtype, device=device)
        x.normal_(generator=generator)
        if not (activation := self.activation):
            return lambda packed, launches: backend.linear(x, packed[0], launches[0], self.lead)

        experts = gemms[0].experts
        on_all_ranks = round(experts * self.top_k / gemms[0].routes_per_token)
        scores = x.new_empty((tokens, on_all_ranks), dtype=torch.float32)
        weights, ids = scores.uniform_(generator=generator).topk(self.top_k)
        routes = Routes(ids.where(ids < experts, -1).int(), experts)
        out = x.new_empty((tokens, gemms[1].features))
        return lambda packed, launches: run_experts(
            backend,
            ExpertsCall(x, routes, weights, packed[0], packed[1], activation, launches, out),
        )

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
        ids = x.new_full((1, 1), -1, dtype=torch.int32)
        weights, out = x.new_zeros((1, 1), dtype=torch.float32), x.new_empty((1, gemms[1].features))
        gate_up, down = map(self._unread, gemms)
        for expert_map in None, ids[0]:
            routes = Routes(ids, gemms[0].experts, expert_map)
            run_experts(
                backend,
                ExpertsCall(x, routes, weights, gate_up, down, self.activation, launches, out),
            )

    def _unread(self, gemm: Gemm) -> Packed:
        """A stack that takes no memory."""
        format, block = encoding = gemm.operands.weight
        zero = torch.zeros(1, dtype=format.scale_dtype, device=self.chooser.device)
        rows = gemm.experts, gemm.features
        codes = zero.byte().expand(*rows, gemm.depth // format.columns * format.code_bytes)
        return Packed(codes, zero.expand(grid_shape((*rows, gemm.depth), block)), encoding)
