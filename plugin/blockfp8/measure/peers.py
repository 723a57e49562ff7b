"""What else could run a linear layer on this device, and what the device can do at best."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from blockfp8.formats import fp8
from blockfp8.formats.fp8 import ACTIVATION_BLOCK, FP8, FP8Tensor, ceil_div
from blockfp8.measure.timing import Call, interleaved_medians, sampler

# Several times the last cache of a CPU or a GPU, so that no weight is still there at its next turn.
ROTATION_BYTES = 512 << 20

# Given the activations, one call for each copy of the weight.
Rival = Callable[[Tensor], list[Call]]


def copies(weight: Tensor) -> list[Tensor]:
    return [weight.clone() for _ in range(max(2, ceil_div(ROTATION_BYTES, weight.nbytes)))]


def peers(weight: FP8Tensor) -> dict[str, Rival]:
    if weight.values.is_cuda:
        return {"bf16": _matmul(weight, torch.bfloat16), "cublas fp8": _cublas_fp8(weight)}
    return {
        "bf16": _matmul(weight, torch.bfloat16),
        "float32": _matmul(weight, torch.float32),
        "torch.sum": _read(weight),
    }


def _matmul(weight: FP8Tensor, dtype: torch.dtype) -> Rival:
    weights = copies(weight.dequantize().to(dtype))

    def calls(x: Tensor) -> list[Call]:
        x = x.to(dtype)
        return [partial(linear, x, copy) for copy in weights]

    return calls


def _read(weight: FP8Tensor) -> Rival:
    """Only reads as many bytes as the weight has."""
    buffers = copies(torch.randn(weight.values.numel() // 4))
    return lambda x: [partial(torch.sum, buffer) for buffer in buffers]


def _cublas_fp8(weight: FP8Tensor) -> Rival:
    """cuBLASLt's block-scaled GEMM, on activations that are already quantized."""
    weights = copies(weight.values)
    groups = weight.scales.shape[1]
    weight_scales = pad(weight.scales, (0, -groups % 4))[:, :groups].T

    def calls(x: Tensor) -> list[Call]:
        a = fp8.quantize(pad(x, (0, 0, 0, -len(x) % 4)), ACTIVATION_BLOCK, pow2=False)
        scales = a.scales.T.contiguous().T
        multiply = partial(torch._scaled_mm, out_dtype=torch.bfloat16)
        return [partial(multiply, a.values, copy.T, scales, weight_scales) for copy in weights]

    return calls


class Ceiling(NamedTuple):
    bytes_per_second: float
    flops: float

    def seconds(self, moved_bytes: int, operations: int) -> float:
        return max(moved_bytes / self.bytes_per_second, operations / self.flops)


def measure_ceiling(device: torch.device) -> Ceiling:
    """The rates of torch.sum over a large buffer, and of torch's fastest large square matmul."""
    size = 8192 if device.type == "cuda" else 1024
    buffer = torch.randn(4 * ROTATION_BYTES // 4, device=device)
    a, b = torch.randn(2, size, size, device=device)
    products: dict[str, Call] = {"bf16": partial(linear, a.bfloat16(), b.bfloat16())}
    if device.type == "cpu":
        products["float32"] = partial(linear, a, b)
    elif not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9):
        one = torch.ones((), device=device)
        products["fp8"] = partial(
            torch._scaled_mm, a.to(FP8), b.to(FP8).T, one, one, out_dtype=torch.bfloat16
        )
    calls: dict[str, Call] = {"read": partial(torch.sum, buffer), **products}
    seconds = interleaved_medians({name: sampler([call], device) for name, call in calls.items()})
    return Ceiling(buffer.nbytes / seconds.pop("read"), 2 * size**3 / min(seconds.values()))
