"""Checks of the experts op."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from blockfp8.formats import Quantized, q3k
from blockfp8.formats.fp8 import ACTIVATION_BLOCK, GATE_ACTIVATIONS, WEIGHT_BLOCK, Block
from blockfp8.selftest.subject import (
    Case,
    Fault,
    Subject,
    random_values,
    random_weight,
    rounded_inputs,
    row_errors,
    within,
)

# A last-bit difference in the first product can move one of the second's inputs by a whole code, or
# change its group's scale. So a typical row is held to a few products' error, and the worst to what
# rounding anew can cost. A misplaced scale or route gives several times more.
TYPICAL_ROW_PRODUCTS = 3
WORST_ROW_TOLERANCE = 0.12


class _Layer(NamedTuple):
    gate_up: Quantized
    down: Quantized
    activation: str
    pow2: bool
    weight_only: bool = False

    def define(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        def product(rows: Tensor, stack: Quantized, matrix: Tensor) -> Tensor:
            inputs = (
                rows.to(x.dtype) if self.weight_only else rounded_inputs(rows, stack, self.pow2)
            )
            return (inputs.double() @ matrix.double().T).to(x.dtype).float()

        total = torch.zeros(x.shape, dtype=torch.float64)
        stacks = zip(self.gate_up.dequantize(), self.down.dequantize(), strict=True)
        for expert, (gate_up, down) in enumerate(stacks):
            token, choice = (ids == expert).nonzero().T
            gate, up = product(x[token], self.gate_up, gate_up).chunk(2, dim=1)
            y = product(GATE_ACTIVATIONS[self.activation](gate) * up, self.down, down)
            total.index_add_(0, token, y.double() * weights[token, choice, None])
        return total


def _random_layer(
    experts: int,
    hidden: int,
    width: int,
    activation: str = "silu",
    pow2: bool = False,
    blocks: tuple[Block, Block] = (WEIGHT_BLOCK, WEIGHT_BLOCK),
) -> _Layer:
    gate_up, down = (
        random_weight((experts, *shape), block, size=shape[1] ** -0.5 / 2)
        for shape, block in zip(((2 * width, hidden), (hidden, width)), blocks, strict=True)
    )
    return _Layer(gate_up, down, activation, pow2)


def _random_batch(layer: _Layer, tokens: int, top_k: int, dtype: torch.dtype) -> list[Tensor]:
    """Routing is uneven: some ids are -1, and the second expert gets no token."""
    experts, hidden, _ = layer.down.shape
    ids = (torch.rand(tokens, top_k) ** 2 * experts).int()
    ids[(ids == 1) | (torch.rand(ids.shape) < 0.1)] = -1
    x = random_values((tokens, hidden), ACTIVATION_BLOCK).to(dtype)
    return [x, ids, torch.rand(ids.shape) + 0.5]


class ExpertsChecks(Subject):
    def short_cases(self) -> Iterator[Case]:
        yield self._case("uneven routing", _random_layer(5, 208, 256), tokens=70, top_k=3)
        if self.takes(q3k.BLOCK):
            layer = _random_layer(5, 256, 256, blocks=(q3k.BLOCK, q3k.BLOCK))
            yield self._case("Q3_K", layer, tokens=20, top_k=2)
        if self.has_weight_only:
            layer = _random_layer(3, 130, 128)._replace(weight_only=True)
            yield self._case("weight-only", layer, tokens=12, top_k=2)
        if self.device.type == "cuda":
            # Over two tiles for each SM, and more experts than a warp schedules at once.
            experts = max(35, self.sm_count + 3)
            layer = _random_layer(experts, 144, 128)
            yield self._case("many tiles", layer, tokens=4 * experts, top_k=4)
            yield Case("experts, CUDA graph captured on ids of -1", self._graph_replay)

    def further_cases(self) -> Iterator[Case]:
        small = partial(_random_layer, 3, 130, 128)
        yield self._case("one token", _random_layer(9, 256, 384), tokens=1, top_k=8)
        yield self._case("in chunks", small(), tokens=23, top_k=2, chunk=7)
        yield self._case("gelu, pow2", small("gelu", pow2=True), tokens=9, top_k=2)
        yield self._case("gelu_tanh", small("gelu_tanh"), tokens=9, top_k=1)
        for dtype in torch.float16, torch.float32:
            if not self.backend.declines(WEIGHT_BLOCK, dtype):
                yield self._case(str(dtype), small(), tokens=9, top_k=2, dtype=dtype)
        if self.takes((1, -1)):
            yield self._case("per-channel scales", small(blocks=((1, -1),) * 2), tokens=9, top_k=2)
        if self.takes(q3k.BLOCK):
            for name, layer in [
                ("Q3_K and then FP8", _random_layer(3, 512, 128, blocks=(q3k.BLOCK, WEIGHT_BLOCK))),
                ("FP8 and then Q3_K", _random_layer(3, 130, 512, blocks=(WEIGHT_BLOCK, q3k.BLOCK))),
            ]:
                yield self._case(name, layer, tokens=9, top_k=2)
        yield Case("experts, skipped and bad ids", partial(self._without_experts, small()))

    def _case(
        self,
        name: str,
        layer: _Layer,
        tokens: int,
        top_k: int,
        chunk: int = 1024,
        dtype: torch.dtype = torch.bfloat16,
    ) -> Case:
        def run() -> float:
            batch = _random_batch(layer, tokens, top_k, dtype)
            call = self._call(layer, batch, chunk)
            got = call()
            error = self._error(got, layer, batch)
            if not torch.equal(got, call()):
                raise Fault("two runs gave different results")
            return error

        return Case(f"experts, {name}", run)

    def _without_experts(self, layer: _Layer) -> float:
        x, ids, weights = _random_batch(layer, 4, 2, torch.bfloat16)
        ids[:] = torch.tensor([[-1, -1], [0, 3], [-2, 2], [2, -1]])
        weights[ids == -1] = torch.nan
        got = self._call(layer, [x, ids, weights])().cpu()
        if got[0].any() or not got[1:3].isnan().all():
            raise Fault("ids of -1 must add nothing, and other bad ids give NaN")
        if self._call(layer, [x[:0], ids[:0], weights[:0]])().numel():
            raise Fault("no tokens gave a result")
        return self._error(got[3:], layer, [x[3:], ids[3:], weights[3:]])

    def _graph_replay(self) -> float:
        layer = _random_layer(5, 208, 256)
        x, ids, weights = batch = _random_batch(layer, 20, 3, torch.bfloat16)
        placeholder = torch.full_like(ids, -1, device=self.device)
        replay = self.captured(self._call(layer, [x, placeholder, weights]))
        if replay().any():
            raise Fault("ids of -1 added something")
        placeholder.copy_(ids)
        return self._error(replay(), layer, batch)

    def _call(self, layer: _Layer, batch: list[Tensor], chunk: int = 1024) -> partial[Tensor]:
        ops = self.backend.ops
        return partial(
            self.launch,
            ops.weight_only_experts if layer.weight_only else ops.experts,
            *(tensor.to(self.device) for tensor in batch),
            *(*self.pack(layer.gate_up), *self.pack(layer.down)),
            *(layer.activation, *([] if layer.weight_only else [layer.pow2]), chunk),
        )

    def _error(self, got: Tensor, layer: _Layer, batch: list[Tensor]) -> float:
        errors = row_errors(got, layer.define(*batch))
        worst = within(errors.max(), WORST_ROW_TOLERANCE)
        if len(errors) < 8:  # too few for any to be typical
            return worst
        return within(errors.median(), TYPICAL_ROW_PRODUCTS * self.tolerance(got.dtype))
