"""What the checks of every op have in common."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockfp8.backends.base import Backend, Packed
from blockfp8.backends.variants import Gemm, Launch, Operands, Variant, sm_count
from blockfp8.formats import Quantized
from blockfp8.formats.base import ActivationFormat
from blockfp8.formats.fp8 import GROUP, ceil_div, round_up_to_power_of_two

# The most that ‖got - want‖ / ‖want‖ may be in a row of one product, against float64.
TOLERANCE = {torch.bfloat16: 6e-3, torch.float16: 1e-3, torch.float32: 1e-5}
FP8_TENSOR_CORE_TOLERANCE = 1e-2


class Fault(Exception):
    """A kernel gave a wrong result."""


class Case(NamedTuple):
    name: str
    run: Callable[[], float]  # returns the error, or raises Fault


class Subject(NamedTuple):
    backend: Backend
    variant: Variant
    device: torch.device
    # Entered for as long as a kernel runs, which is all that has a time limit.
    timed: Callable[[], AbstractContextManager] = nullcontext

    def usual_operands(self) -> Iterator[Operands]:
        """For each weight format that it takes, with and without rounded activations."""
        for format in dict.fromkeys(encoding.format for encoding in self.variant.weights):
            weight = next(each for each in self.variant.weights if each.format is format)
            pow2 = self.variant.needs_pow2
            for each in dict.fromkeys([format.activations(pow2), format.activations(pow2, True)]):
                if each in self.variant.activations:
                    yield Operands(weight, each, torch.bfloat16, pow2)

    def other_operands(self) -> Iterator[Operands]:
        """Each block size and each dtype, beside those of `usual_operands`."""
        for usual in self.usual_operands():
            for weight, dtype in product(self.variant.weights, self.variant.dtypes):
                is_one_change = (weight == usual.weight) != (dtype == usual.dtype)
                if weight.format is usual.weight.format and is_one_change:
                    yield usual._replace(weight=weight, dtype=dtype)

    def launches(
        self, operands: Operands, weight: Packed, tokens: int, is_gated: bool = False
    ) -> list[Launch]:
        """The one that its cost model prefers, and then the one that divides the work furthest."""
        gemm = Gemm.of(operands, weight.codes.shape, max(1, tokens))._replace(is_gated=is_gated)
        every = list(self.variant.launches(gemm, sm_count(self.device)))
        best, furthest = min(every, key=lambda one: one.cost), max(every, key=lambda one: one[3:])
        return list(dict.fromkeys([best, furthest]))

    def run(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Runs kernels, and waits for them."""
        with self.timed():
            result = function(*arguments)
            if self.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize(self.device)
        return result

    def captured(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """Replays `call` from a CUDA graph, on whatever its inputs hold by then."""
        call()  # compiles outside the capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = call()

        def replay() -> Any:
            self.run(graph.replay)
            return out

        return replay

    def pack(self, weight: Quantized) -> Packed:
        return self.backend.arrange(Packed.of(weight).to(self.device))

    def tolerance(self, dtype: torch.dtype) -> float:
        return FP8_TENSOR_CORE_TOLERANCE if self.variant.uses_fp8_tensor_cores else TOLERANCE[dtype]


def random_weight(operands: Operands, shape: tuple[int, ...], size: float = 1) -> Quantized:
    weight = operands.weight.format.random(shape, operands.weight.block, size)
    if operands.is_pow2:
        weight.scales.copy_(round_up_to_power_of_two(weight.scales))
    return weight


def random_input(tokens: int, columns: int, dtype: torch.dtype) -> Tensor:
    """Groups differ widely in size, so that a misplaced scale shows."""
    sizes = 2 ** (4 * torch.rand(tokens, ceil_div(columns, GROUP)) - 2)
    return (torch.randn(tokens, columns) * sizes.repeat_interleave(GROUP, 1)[:, :columns]).to(dtype)


def rounded(x: Tensor, columns: int, format: ActivationFormat) -> Tensor:
    """As a weight of so many `columns` multiplies them, in float64."""
    values, scales = format.quantize(pad(x, (0, columns - x.shape[1] + -columns % format.columns)))
    return (values.double() * scales.repeat_interleave(format.group, dim=1))[:, :columns]


def error_within(results: Iterable[Tensor], want: Tensor, limit: float, rank: float = 1) -> float:
    """Of the worst row, or of the one at that `rank` from 0 to 1. Results may have padding."""
    got = torch.stack([each.cpu()[:, : want.shape[1]].double() for each in results])
    errors = (got - want).norm(dim=2) / want.norm(dim=1).clamp(min=1e-30)
    if not (error := float(errors.amax(dim=0).quantile(rank))) <= limit:  # also when it is NaN
        raise Fault(f"the error is {error:.1e}, over the limit of {limit:.0e}")
    return error
