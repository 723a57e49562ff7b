"""The arithmetic in plain torch, on any device. Slow."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockfp8.backends.base import Backend, ExpertsChunk, Ops, Packed, scale_pitch
from blockfp8.formats import fp8
from blockfp8.formats.base import Format
from blockfp8.formats.fp8 import GATE_ACTIVATIONS, GROUP


def _quantize(
    x: Tensor, lead: int, pow2: bool, variant: str = "", format: Format = fp8.FORMAT
) -> tuple[Tensor, Tensor]:
    tokens, columns = x.shape
    padded = pad(x, (lead, -(lead + columns) % format.columns, 0, scale_pitch(tokens) - tokens))
    values, scales = format.quantize_activations(padded, pow2)
    codes = values.view(torch.uint8) if format.activation_dtype else values
    return codes[:tokens], scales.T.clone(memory_format=torch.contiguous_format)


def _quantize_rows(x: Tensor, pow2: bool, variant: str = "") -> tuple[Tensor, Tensor]:
    quantized = fp8.quantize(x, fp8.CHANNEL_BLOCK, pow2)
    return quantized.values.view(torch.uint8), quantized.scales


def _gemm(
    codes: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    dtype: torch.dtype,
    variant: str = "",
) -> Tensor:
    (tokens, depth), features = codes.shape, weight.shape[0]
    format = Packed(weight, weight_scales).format if codes.dtype == torch.uint8 else fp8.WEIGHT_ONLY
    if weight_scales.shape[0] != features:
        weight_scales = weight_scales.repeat_interleave(GROUP, dim=0)[:features]
    weight_scales = weight_scales.expand(features, depth // format.columns).float()

    size = format.activation_group
    operands = codes.view(format.activation_dtype or codes.dtype), format.decode(weight)
    total = codes.new_zeros((tokens, features), dtype=torch.float32)
    for start in range(0, depth, size):
        a, b = (matrix.narrow(1, start, size).double() for matrix in operands)
        product = (a @ b.T).float()  # so nearly exact that the batch cannot change it
        scale = scales[start // size, :tokens, None] * weight_scales[:, start // format.columns]
        total += product * scale
    return total.to(dtype)


def _experts(chunk: ExpertsChunk) -> None:
    """Every expert sees every token, so that no shape depends on the ids and graphs can replay."""
    x, ids, dtype = chunk.x, chunk.ids, chunk.x.dtype
    activations = _quantize(x, 0, chunk.pow2, format=chunk.format_of(chunk.gate_up))
    by_route = x.new_zeros((*ids.shape, chunk.out.shape[1]), dtype=torch.float32)
    for expert in range(len(chunk.down.codes)):
        gate_up, down = ((w.codes[expert], w.scales[expert]) for w in (chunk.gate_up, chunk.down))
        gate, up = _gemm(*activations, *gate_up, dtype).float().chunk(2, dim=1)
        gated = GATE_ACTIVATIONS[chunk.activation](gate) * up
        gated = gated.to(dtype) if chunk.weight_only else gated
        inputs = _quantize(gated, 0, chunk.pow2, format=chunk.format_of(chunk.down))
        product = _gemm(*inputs, *down, dtype)
        weighted = chunk.weights[..., None] * product[:, None]
        by_route = torch.where(ids[..., None] == expert, weighted, by_route)
    is_bad = (ids < -1) | (ids >= len(chunk.down.codes))
    chunk.out.copy_(by_route.masked_fill(is_bad[..., None], torch.nan).sum(dim=1))


class Reference(Backend):
    name = "reference"
    ops = Ops(name)
    ops.implement(_quantize, _quantize_rows, _gemm, _experts)

    def needs_startup_check(self, device: torch.device) -> bool:
        return False

    def variants(self, device: torch.device) -> list[str]:
        return ["torch"]
