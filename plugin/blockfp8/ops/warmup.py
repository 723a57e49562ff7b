"""Calls a layer as a server will, to compile its kernels or to time them.

A job holds shapes only. Layers that are alike give equal jobs, and need only one of them run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import torch

from blockfp8.backends.base import ExpertsCall, Packed, Routes
from blockfp8.backends.pipeline import Middle, run_experts
from blockfp8.backends.triton import MOST_COMBINED_TOKENS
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
    has_steps: bool = False  # of its own between the GEMMs, which then fuse nothing

    def run(self) -> None:
        chosen = (self.chooser.choose(1 << power) for power in range(18))
        # Only the number of splits is no part of a compiled kernel.
        distinct = {
            tuple((one.variant, one.splits > 1, *one[4:]) for one in each): each for each in chosen
        }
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
        return lambda packed, launches: self._run_experts(
            ExpertsCall(x, routes, weights, packed[0], packed[1], activation, launches, out)
        )

    def _run_experts(self, call: ExpertsCall) -> None:
        stand_in = Middle(lambda products: products[:, : call.down.depth].contiguous(), len)
        run_experts(self.chooser.backend, call, middle=stand_in if self.has_steps else None)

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
        gate_up, down = map(self._unread, gemms)
        no_expert = x.new_full((1,), -1, dtype=torch.int32)
        for tokens, expert_map in product((1, MOST_COMBINED_TOKENS + 1), (None, no_expert)):
            routes = Routes(no_expert.repeat(tokens, 1), gemms[0].experts, expert_map)
            inputs = x.repeat(tokens, 1), routes, x.new_zeros((tokens, 1), dtype=torch.float32)
            out = x.new_empty((tokens, gemms[1].features))
            self._run_experts(ExpertsCall(*inputs, gate_up, down, self.activation, launches, out))

    def _unread(self, gemm: Gemm) -> Packed:
        """A stack that takes no memory."""
        format, block = encoding = gemm.operands.weight
        rows, device = (gemm.experts, gemm.features), self.chooser.device
        grid = grid_shape((*rows, gemm.depth), block)
        like = format.pack_scales(torch.empty(grid, dtype=format.scale_dtype, device="meta"))
        zero = torch.zeros(1, dtype=like.dtype, device=device)
        codes = zero.byte().expand(*rows, gemm.depth // format.columns * format.code_bytes)
        return Packed(codes, zero.expand(like.shape), encoding)
