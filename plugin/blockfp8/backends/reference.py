"""The arithmetic in plain torch, on any device. Slow."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockfp8.backends.base import Backend, Ops, scale_pitch
from blockfp8.formats import fp8
from blockfp8.formats.fp8 import ACTIVATION_BLOCK, FP8, GROUP


def _quantize(x: Tensor, lead: int, pow2: bool, variant: str = "") -> tuple[Tensor, Tensor]:
    tokens, columns = x.shape
    padded = pad(x, (lead, -(lead + columns) % GROUP, 0, scale_pitch(tokens) - tokens))
    quantized = fp8.quantize(padded, ACTIVATION_BLOCK, pow2)
    scales = quantized.scales.T.clone(memory_format=torch.contiguous_format)
    return quantized.values[:tokens].view(torch.uint8), scales


def _gemm(
    codes: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    dtype: torch.dtype,
    variant: str = "",
) -> Tensor:
    tokens, features, groups = codes.shape[0], weight.shape[0], scales.shape[0]
    if weight_scales.shape[0] != features:
        weight_scales = weight_scales.repeat_interleave(GROUP, dim=0)[:features]
    weight_scales = weight_scales.expand(features, groups)

    total = codes.new_zeros((tokens, features), dtype=torch.float32)
    for group in range(groups):
        a, b = (matrix.narrow(1, group * GROUP, GROUP).view(FP8) for matrix in (codes, weight))
        with torch.autocast(codes.device.type, enabled=False):
            product = a.float() @ b.float().T
        total += product * (scales[group, :tokens, None] * weight_scales[:, group])
    return total.to(dtype)


class Reference(Backend):
    name = "reference"
    ops = Ops(name)
    ops.implement(_quantize, _gemm)

    def needs_startup_check(self, device: torch.device) -> bool:
        return False

    def variants(self, device: torch.device) -> list[str]:
        return ["torch"]
