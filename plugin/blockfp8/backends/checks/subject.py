"""What the checks of every op have in common."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from blockfp8.backends.base import Backend, Packed
from blockfp8.formats import fp8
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

    def pack(self, weight: FP8Tensor) -> Packed:
        values, scales = weight.values.to(self.device), weight.scales.to(self.device)
        return self.backend.pack(FP8Tensor(values, scales, weight.block))

    def tolerance(self, dtype: torch.dtype) -> float:
        is_coarse = self.backend.uses_fp8_tensor_cores(self.variant)
        return FP8_TENSOR_CORE_TOLERANCE if is_coarse else TOLERANCE[dtype]


def random_values(shape: tuple[int, ...], block: Block) -> Tensor:
    """Blocks differ widely in size, so that a misplaced scale shows."""
    sizes = 2 ** (4 * torch.rand(fp8.grid_shape(shape, block)) - 2)
    return torch.randn(shape) * FP8Tensor(torch.ones(shape).to(FP8), sizes, block).dequantize()


def row_errors(got: Tensor, want: Tensor) -> Tensor:
    """`got` may have columns of padding."""
    difference = got.cpu()[:, : want.shape[1]].double() - want
    return difference.norm(dim=1) / want.norm(dim=1).clamp(min=1e-30)


def within(error: Tensor, limit: float) -> float:
    if not error <= limit:  # also when it is NaN
        raise Fault(f"the error is {error:.1e}, over the limit of {limit:.0e}")
    return float(error)


def captured(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Replays `call` from a CUDA graph, on whatever its inputs hold by then."""
    call()  # compiles outside the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()

    def replay() -> Tensor:
        graph.replay()
        return out

    return replay
