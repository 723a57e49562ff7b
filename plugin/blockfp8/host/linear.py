"""Unquantized linear layers: every layer of a 16-bit model, and a quantized model's output head."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

DEPTH_MULTIPLE = 16  # see csrc/host/linear_kernel.h


def adopt_layers(model: Any) -> None:
    """vLLM leaves each unquantized layer's product in `cpu_linear`, for its platform to choose."""
    for layer in model.modules():
        if getattr(layer, "cpu_linear", None) and layer.weight.ndim == 2 and layer.weight.numel():
            layer.cpu_linear = linear


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    fits = weight.shape[1] % DEPTH_MULTIPLE == 0 and weight.is_contiguous()
    # For one token, ours reads a 16-bit weight faster than oneDNN does.
    is_single = x.numel() == x.shape[-1] and weight.dtype != torch.float32
    if not (fits and (weight.dtype in _SLOW_IN_TORCH or is_single)):
        return nn.functional.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    return torch.ops.blockfp8_host.linear(rows, weight, bias).view(*x.shape[:-1], len(weight))


@cache
def register_fake() -> None:
    """For torch.compile, once the host library is loaded."""
    torch.library.register_fake(
        "blockfp8_host::linear", lambda x, weight, bias: x.new_empty((x.shape[0], weight.shape[0]))
    )


# Without oneDNN's kernels for a type, torch multiplies in it at a seventh of its float32 speed.
# On AVX-512 without bfloat16 instructions it has kernels that emulate them, at a third of ours.
_IS_EMULATED = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
_SLOW_IN_TORCH = {
    dtype
    for dtype, is_fast in [
        (torch.bfloat16, torch.ops.mkldnn._is_mkldnn_bf16_supported() and not _IS_EMULATED),
        (torch.float16, torch.ops.mkldnn._is_mkldnn_fp16_supported()),
    ]
    if not is_fast
}
