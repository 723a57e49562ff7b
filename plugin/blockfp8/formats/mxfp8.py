"""MXFP8, of the Open Compute Project: e4m3 values under a power of two for each 32 of them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockfp8.formats import fp8
from blockfp8.formats.base import ActivationFormat, Block, Encoding
from blockfp8.formats.fp8 import FP8, GROUP, E4m3Format, E4m3Tensor

SPAN = 32
BLOCK: Block = (1, SPAN)
SQUARE_BLOCK: Block = (SPAN, SPAN)  # of some checkpoints; kernels get its scales repeated
NAN_EXPONENT = 0xFF


@dataclass(frozen=True, eq=False)
class MXFP8Tensor(E4m3Tensor):
    """`real = value * 2 ** (scale - 127)`. The scales are uint8, as checkpoints hold them."""

    block: Block = BLOCK

    @property
    def encoding(self) -> Encoding:
        return Encoding(FORMAT, self.block)


def _in_spans(x: Tensor) -> tuple[Tensor, Tensor]:
    quantized = fp8.quantize(x, BLOCK, pow2=True)
    return quantized.values, quantized.scales


ACTIVATIONS = ActivationFormat("mxfp8", FP8, SPAN, GROUP, _in_spans, pow2=True)


class _Mxfp8(E4m3Format):
    name, scale_dtype = "MXFP8", torch.uint8
    blocks, needs_pow2 = (BLOCK,), True

    def activations(self, pow2: bool = False, weight_only: bool = False) -> ActivationFormat:
        return fp8.UNQUANTIZED if weight_only else ACTIVATIONS

    def from_stored(self, weight: Tensor, scales: Tensor, block: Block) -> MXFP8Tensor:
        return MXFP8Tensor(weight, scales, block)

    def random(self, shape: tuple[int, ...], block: Block, size: float, device: Any = None) -> Any:
        weight = fp8.FORMAT.random(shape, block, size, device)
        return MXFP8Tensor(weight.values, _exponents(weight.scales), block)

    def real_scales(self, scales: Tensor) -> Tensor:
        # Exponent 0 is float32's one subnormal power of two that e8m0 has.
        reals = (scales.int() << 23).clamp_(min=1 << 22).view(torch.float32)
        return reals.masked_fill_(scales == NAN_EXPONENT, torch.nan)

    def own_scales(self, name: str, reals: Tensor) -> Tensor:
        if not (reals.is_meta or fp8.are_powers_of_two(reals.clamp(min=2.0**-126))):
            raise ValueError(f"{name} holds a scale that is no power of two, as MXFP8's must be")
        return _exponents(reals)

    def pack_scales(self, scales: Tensor) -> Tensor:
        """As int32 [groups, rows]: Blackwell's tensor cores take a group's four in one word."""
        spans = pad(scales, (0, -scales.shape[-1] % (GROUP // SPAN)))
        words = spans.flatten().view(torch.int32)
        return words.view(*spans.shape[:-1], spans.shape[-1] * SPAN // GROUP).mT.contiguous()

    def unpack_scales(self, words: Tensor) -> Tensor:
        *stack, groups, rows = words.shape
        return words.mT.flatten().view(torch.uint8).view(*stack, rows, groups * GROUP // SPAN)


FORMAT = _Mxfp8()
ENCODING = Encoding(FORMAT, BLOCK)


def _exponents(reals: Tensor) -> Tensor:
    return (reals.view(torch.int32) >> 23).to(torch.uint8)
