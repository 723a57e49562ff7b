"""What else could run a linear layer on this device."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from blockfp8.formats import fp8
from blockfp8.formats.fp8 import ACTIVATION_BLOCK, FP8Tensor
from blockfp8.measure import vllm_peers
from blockfp8.measure.timing import Call, Effort

# Given the activations, one call for each copy of the weight.
Calls = Callable[[Tensor], Sequence[Call]]


class LinearPeer(NamedTuple):
    prepare: Callable[[FP8Tensor, Effort], Calls]
    is_gemm_alone: bool = False  # it is timed on activations that are already quantized

    def on(self, weight: FP8Tensor, effort: Effort) -> Calls:
        """Prepares at the first use, which is where a failure is caught."""
        prepared = cache(partial(self.prepare, weight, effort))
        return lambda x: prepared()(x)


def _matmul(dtype: torch.dtype, weight: FP8Tensor, effort: Effort) -> Calls:
    weights = effort.copies(weight.dequantize().to(dtype))

    def calls(x: Tensor) -> list[Call]:
        x = x.to(dtype)
        return [partial(linear, x, copy) for copy in weights]

    return calls


def _read(weight: FP8Tensor, effort: Effort) -> Calls:
    """Only reads as many bytes as the weight has."""
    buffers = effort.copies(torch.randn(weight.values.numel() // 4))
    return lambda x: [partial(torch.sum, buffer) for buffer in buffers]


def _cublas_fp8(weight: FP8Tensor, effort: Effort) -> Calls:
    """cuBLASLt's block-scaled GEMM."""
    weights = effort.copies(weight.values)
    groups = weight.scales.shape[1]
    weight_scales = pad(weight.scales, (0, -groups % 4))[:, :groups].T

    def calls(x: Tensor) -> list[Call]:
        a = fp8.quantize(pad(x, (0, 0, 0, -len(x) % 4)), ACTIVATION_BLOCK, pow2=False)
        scales = a.scales.T.contiguous().T
        multiply = partial(torch._scaled_mm, out_dtype=torch.bfloat16)
        return [partial(multiply, a.values, copy.T, scales, weight_scales) for copy in weights]

    return calls


_BF16 = LinearPeer(partial(_matmul, torch.bfloat16))
LINEAR_PEERS = {
    "cpu": {
        "bf16": _BF16,
        "float32": LinearPeer(partial(_matmul, torch.float32)),
        "torch.sum": LinearPeer(_read),
    },
    "cuda": {
        "bf16": _BF16,
        "cublas fp8": LinearPeer(_cublas_fp8, is_gemm_alone=True),
        "vllm cutlass": LinearPeer(vllm_peers.cutlass, is_gemm_alone=True),
        "deepgemm": LinearPeer(vllm_peers.deep_gemm, is_gemm_alone=True),
        "marlin": LinearPeer(vllm_peers.marlin),
    },
}
