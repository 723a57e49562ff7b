from dataclasses import dataclass

import torch
from torch import Tensor

from blockfp8.backends.variants import Operands
from blockfp8.checkpoint.scales import find_block
from blockfp8.checkpoint.scheme import Scheme
from blockfp8.formats import format_of
from blockfp8.formats.base import Encoding, Format
from blockfp8.formats.fp8 import WEIGHT_BLOCK, Block
from blockfp8.formats.grid import kernel_block, repeat_scales


@dataclass(frozen=True)
class Source:
    """How one layer's weights arrive, and the block size in which its kernels get them."""

    scheme: Scheme | None = None  # None if they are quantized as they load
    block: Block = WEIGHT_BLOCK
    scale_name: str = "weight_scale_inv"
    unquantized_parts: frozenset[str] = frozenset()  # as far as is known before they arrive

    def operands(self, dtype: torch.dtype) -> Operands:
        scheme = self.scheme or Scheme()
        activations = self.format.activations(scheme.pow2, scheme.is_weight_only)
        return Operands(Encoding(self.format, self.block), activations, dtype)

    @property
    def format(self) -> Format:
        return format_of(self.block)

    @property
    def stored_blocks(self) -> list[Block]:
        """Those that a checkpoint's scales for this layer may be in."""
        declared = self.scheme.blocks if self.scheme else (WEIGHT_BLOCK,)
        return [block for block in declared if kernel_block([block, self.block]) == self.block]

    def scale_grid(self, module: str, scales: Tensor, weight_shape: tuple[int, ...]) -> Tensor:
        """A checkpoint's scales, repeated to have one for each of the kernels' blocks."""
        name = f"{module}.{self.scale_name}"
        stored = find_block(name, scales.shape, weight_shape, self.stored_blocks)
        return repeat_scales(scales, weight_shape, stored, self.block)
