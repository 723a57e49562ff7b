"""What the checks of every op have in common."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockfp8.backends.base import Backend, Packed
from blockfp8.formats import Quantized, format_of, fp8, q3k
from blockfp8.formats.fp8 import FP8, Block, FP8Tensor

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
    variant: str
    device: torch.device
    # Entered for as long as a kernel runs, which is all that has a time limit.
    timed: Callable[[], AbstractContextManager] = nullcontext

    def launch(self, op: Callable[..., Any], *arguments: object) -> Any:
        """Runs an op of the backend on this variant, and waits for it."""
        return self._wait_for(partial(op, *arguments, self.variant))

    def captured(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """Replays `call` from a CUDA graph, on whatever its inputs hold by then."""
        call()  # compiles outside the capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = call()

        def replay() -> Any:
            self._wait_for(graph.replay)
            return out

        return replay

    def _wait_for(self, kernels: Callable[[], Any]) -> Any:
        with self.timed():
            result = kernels()
            if self.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize(self.device)
        return result

    @property
    def sm_count(self) -> int:
        return torch.cuda.get_device_properties(self.device).multi_processor_count

    def pack(self, weight: Quantized) -> Packed:
        format = format_of(weight.block)
        codes, scales = (part.to(self.device) for part in format.split(weight))
        return self.backend.pack(format.join(codes, scales, weight.block))

    def takes(self, block: Block) -> bool:
        return not self.backend.declines(block, torch.bfloat16)

    @property
    def has_weight_only(self) -> bool:
        coarse = self.backend.uses_fp8_tensor_cores(self.variant)
        return self.backend.has_weight_only_ops and not coarse

    def tolerance(self, dtype: torch.dtype) -> float:
        is_coarse = self.backend.uses_fp8_tensor_cores(self.variant)
        return FP8_TENSOR_CORE_TOLERANCE if is_coarse else TOLERANCE[dtype]


def random_values(shape: tuple[int, ...], block: Block) -> Tensor:
    """Blocks differ widely in size, so that a misplaced scale shows."""
    sizes = 2 ** (4 * torch.rand(fp8.grid_shape(shape, block)) - 2)
    return torch.randn(shape) * FP8Tensor(torch.ones(shape).to(FP8), sizes, block).dequantize()


def random_weight(shape: tuple[int, ...], block: Block, size: float = 1.0) -> Quantized:
    if block != q3k.BLOCK:
        return fp8.quantize(random_values(shape, block) * size, block, pow2=False)
    return q3k.random_tensor(shape, size)


def rounded_inputs(x: Tensor, weight: Quantized, pow2: bool = False) -> Tensor:
    """As the weight's format multiplies them, in float64."""
    format, columns = format_of(weight.block), weight.shape[-1]
    whole = pad(x, (0, columns - x.shape[1] + -columns % format.columns))
    values, scales = format.quantize_activations(whole, pow2)
    reals = values.double() * scales.repeat_interleave(format.activation_group, dim=1)
    return reals[:, :columns]


def row_errors(got: Tensor, want: Tensor) -> Tensor:
    """`got` may have columns of padding."""
    difference = got.cpu()[:, : want.shape[1]].double() - want
    return difference.norm(dim=1) / want.norm(dim=1).clamp(min=1e-30)


def within(error: Tensor, limit: float) -> float:
    if not error <= limit:  # also when it is NaN
        raise Fault(f"the error is {error:.1e}, over the limit of {limit:.0e}")
    return float(error)
