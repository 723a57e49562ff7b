"""The arithmetic in plain torch, on any device. Slow."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockfp8.backends.base import Activations, Backend, Input, Packed, Routes, scale_pitch
from blockfp8.backends.variants import Launch, Variant, Work
from blockfp8.formats import fp8
from blockfp8.formats.base import ActivationFormat
from blockfp8.formats.grid import repeat_scales


class Reference(Backend):
    name = "reference"

    def needs_startup_check(self, device: torch.device) -> bool:
        return False

    def variants(self, device: torch.device) -> list[Variant]:
        return [Variant(name="torch", work=Work.LINEAR | Work.GROUPED)]

    def quantize(
        self, x: Tensor, format: ActivationFormat, lead: int = 0, variant: str = ""
    ) -> Activations:
        tokens, columns = x.shape
        padding = lead, -(lead + columns) % format.columns, 0, scale_pitch(tokens) - tokens
        values, scales = format.quantize(pad(x, padding))
        codes = values.view(torch.uint8) if format.dtype else values
        by_group = scales.T.clone(memory_format=torch.contiguous_format)
        return Activations(codes[:tokens], by_group, format)

    def quantize_rows(self, x: Tensor, pow2: bool, variant: str = "") -> tuple[Tensor, Tensor]:
        quantized = fp8.quantize(x, fp8.CHANNEL_BLOCK, pow2)
        return quantized.values.view(torch.uint8), quantized.scales

    def linear(self, x: Input, weight: Packed, launch: Launch, lead: int = 0) -> Tensor:
        codes, scales, (format, block) = self.in_rows(weight)
        x = self.quantized(x, launch, lead)
        (tokens, depth), size = x.codes.shape, min(x.format.group, format.blocks[0][1])
        x_scales = x.scales.repeat_interleave(x.format.group // size, dim=0)
        scales = repeat_scales(scales, (len(codes), depth), block, (1, size))
        scales = format.real_scales(scales)
        operands = x.codes.view(x.format.dtype or x.codes.dtype), format.decode(codes)
        total = codes.new_zeros((tokens, len(codes)), dtype=torch.float32)
        for group in range(depth // size):
            a, b = (matrix.narrow(1, group * size, size).double() for matrix in operands)
            product = (a @ b.T).float()  # so nearly exact that the batch cannot change it
            total += product * (x_scales[group, :tokens, None] * scales[:, group])
        return total.to(launch.operands.dtype)

    def grouped_gemm(
        self, x: Input, weights: Packed, routes: Routes, launch: Launch, out: Tensor
    ) -> None:
        """Every expert sees every row, so no shape depends on the ids and graphs can replay."""
        x = self.quantized(x, launch)
        ids = routes.ids.view(len(x.codes), -1, 1)
        by_row = out.view(*ids.shape[:2], -1)
        for expert, (codes, scales) in enumerate(zip(weights.codes, weights.scales, strict=True)):
            product = self.linear(x, Packed(codes, scales, weights.encoding), launch)
            torch.where(ids == expert, product[:, None], by_row, out=by_row)
