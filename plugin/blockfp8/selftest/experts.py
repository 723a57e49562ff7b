"""Checks of a layer of experts."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from blockfp8.backends.base import ExpertsCall, Routes
from blockfp8.backends.pipeline import run_experts
from blockfp8.backends.variants import Operands, sm_count
from blockfp8.formats import Quantized, fp8
from blockfp8.formats.fp8 import GATE_ACTIVATIONS
from blockfp8.selftest.subject import (
    Case,
    Fault,
    Subject,
    error_within,
    random_input,
    random_weight,
    rounded,
)

# A last-bit difference in the first product can move one of the second's inputs by a whole code, or
# change its group's scale. So a typical row is held to a few products' error, and the worst to what
# rounding anew can cost. A misplaced scale or route gives several times more.
TYPICAL_ROW_PRODUCTS = 3
WORST_ROW_TOLERANCE = 0.12


class _Layer(NamedTuple):
    operands: Operands
    gate_up: Quantized
    down: Quantized
    activation: str

    def define(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        def product(rows: Tensor, matrix: Tensor) -> Tensor:
            format = self.operands.activations
            rows = rows if format.dtype else rows.to(x.dtype)
            inputs = rounded(rows, matrix.shape[1], format)
            return (inputs @ matrix.double().T).to(x.dtype).float()

        total = torch.zeros(x.shape, dtype=torch.float64)
        stacks = zip(self.gate_up.dequantize(), self.down.dequantize(), strict=True)
        for expert, (gate_up, down) in enumerate(stacks):
            token, choice = (ids == expert).nonzero().T
            gate, up = product(x[token], gate_up).chunk(2, dim=1)
            y = product(GATE_ACTIVATIONS[self.activation](gate) * up, down)
            total.index_add_(0, token, y.double() * weights[token, choice, None])
        return total

    def random_batch(self, tokens: int, top_k: int) -> list[Tensor]:
        """Routing is uneven: some ids are -1, and the second expert gets no token."""
        experts, hidden, _ = self.down.shape
        ids = (torch.rand(tokens, top_k) ** 2 * experts).int()
        ids[(ids == 1) | (torch.rand(ids.shape) < 0.1)] = -1
        x = random_input(tokens, hidden, self.operands.dtype)
        return [x, ids, torch.rand(ids.shape) + 0.5]


def _random_layer(
    operands: Operands,
    experts: int = 3,
    hidden: int = 130,
    width: int = 1,
    activation: str = "silu",
) -> _Layer:
    """`width` counts whole blocks."""
    width *= operands.weight.format.columns
    shapes = (experts, 2 * width, hidden), (experts, hidden, width)
    gate_up, down = (random_weight(operands, shape, shape[2] ** -0.5 / 2) for shape in shapes)
    return _Layer(operands, gate_up, down, activation)


class ExpertsChecks(Subject):
    def short_cases(self) -> Iterator[Case]:
        for operands in self.usual_operands():
            yield self._case("uneven routing", _random_layer(operands, 5, 208, 2), 70, top_k=3)
            if self.device.type == "cuda":
                # Over two tiles for each SM, and more experts than a warp schedules at once.
                experts = max(35, sm_count(self.device) + 3)
                yield self._case("many tiles", _random_layer(operands, experts), 4 * experts, 4)
                # Few tiles and a long depth, which is split among SMs.
                yield self._case("long rows", _random_layer(operands, 3, 2100), 2, top_k=2)
                replay = partial(self._graph_replay, _random_layer(operands, 5, 208, 2))
                yield Case("experts, CUDA graph captured on ids of -1", replay)

    def further_cases(self) -> Iterator[Case]:
        for operands in self.usual_operands():
            yield self._case("one token", _random_layer(operands, 9, 256, 3), 1, top_k=8)
            for activation in "gelu", "gelu_tanh":
                yield self._case(activation, _random_layer(operands, activation=activation), 9, 1)
            without = partial(self._without_experts, _random_layer(operands))
            yield Case(f"experts, skipped and bad ids, {operands}", without)
        pow2 = Operands(fp8.BLOCKWISE, fp8.E4M3_POW2, torch.bfloat16)
        for operands in filter(self.variant.takes, [*self.other_operands(), pow2]):
            yield self._case("few tokens", _random_layer(operands), 9, top_k=2)

    def _case(self, name: str, layer: _Layer, tokens: int, top_k: int) -> Case:
        def run() -> float:
            batch = layer.random_batch(tokens, top_k)
            call = self._call(layer, batch)
            if not torch.equal(got := call(), call()) and not got.isnan().any():
                raise Fault("two runs gave different results")
            return self._error(got, layer, batch)

        return Case(f"experts, {name}, {layer.operands}", run)

    def _without_experts(self, layer: _Layer) -> float:
        x, ids, weights = layer.random_batch(4, 2)
        ids[:] = torch.tensor([[-1, -1], [0, 3], [-2, 2], [2, -1]])
        weights[ids == -1] = torch.nan
        got = self._call(layer, [x, ids, weights])().cpu()
        if got[:, 0].any() or not got[:, 1:3].isnan().all():
            raise Fault("ids of -1 must add nothing, and other bad ids give NaN")
        return self._error(got[:, 3:], layer, [x[3:], ids[3:], weights[3:]])

    def _graph_replay(self, layer: _Layer) -> float:
        x, ids, weights = batch = layer.random_batch(20, 3)
        placeholder = torch.full_like(ids, -1, device=self.device)
        replay = self.captured(self._call(layer, [x, placeholder, weights]))
        if replay().any():
            raise Fault("ids of -1 added something")
        placeholder.copy_(ids)
        return self._error(replay(), layer, batch)

    def _call(self, layer: _Layer, batch: list[Tensor]) -> Callable[[], Tensor]:
        """Gives a stack of results, one for each pair of `launches`."""
        x, ids, weights = (tensor.to(self.device) for tensor in batch)
        gate_up, down = self.pack(layer.gate_up), self.pack(layer.down)
        first, second = (
            self.launches(layer.operands, w, len(x), w is gate_up) for w in (gate_up, down)
        )
        pairs = dict.fromkeys([(first[0], second[0]), (first[-1], second[-1])])
        inputs = x, Routes(ids, len(down.codes)), weights, gate_up, down, layer.activation

        def call() -> Tensor:
            results = x.new_empty((len(pairs), len(x), down.codes.shape[1]))
            for pair, out in zip(pairs, results, strict=True):
                self.run(run_experts, self.backend, ExpertsCall(*inputs, pair, out))
            return results

        return call

    def _error(self, results: Tensor, layer: _Layer, batch: list[Tensor]) -> float:
        want = layer.define(*batch)
        worst = error_within(results, want, WORST_ROW_TOLERANCE)
        typical = TYPICAL_ROW_PRODUCTS * self.tolerance(results.dtype)
        # Of a few rows, none is typical.
        return worst if len(want) < 8 else error_within(results, want, typical, rank=0.5)
