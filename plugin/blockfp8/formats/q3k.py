"""ggml's Q3_K, and the 8-bit activations that are multiplied by it: the definition, in plain torch.

A block holds 256 weights of a row in 110 bytes. `real = (scale * run_scale) * quant`, with

    bytes 0 to 31     the high bit of each quant, which is stored plus 4
    bytes 32 to 95    its two low bits
    bytes 96 to 107   a 6-bit scale for each run of 16 weights, stored plus 32
    bytes 108, 109    the block's scale, in float16
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from blockfp8.formats.base import ActivationFormat, Block, Encoding, Format
from blockfp8.formats.fp8 import MIN_AMAX, check_tensor, grid_shape

COLUMNS = 256
BLOCK: Block = (1, COLUMNS)
RUN = 16
HIGH_BITS, LOW_BITS, RUN_SCALES, CODE_BYTES, BLOCK_BYTES = 0, 32, 96, 108, 110
QUANT_BIAS, SCALE_BIAS = 4, 32
UNFIT_VALUES = (
    f"NaN, infinity or a magnitude over Q3_K's limit of {65504 * SCALE_BIAS * QUANT_BIAS}"
)
ACTIVATION_GROUP = 32
MAX_ACTIVATION = 127.0


@dataclass(frozen=True, eq=False)
class Q3KTensor:
    """`blocks` are uint8 [..., rows, columns / 256 * 110], exactly as a GGUF file holds them."""

    blocks: Tensor

    def __post_init__(self) -> None:
        check_tensor("blocks", self.blocks, (torch.uint8,))
        if self.blocks.dim() < 2 or self.blocks.shape[-1] % BLOCK_BYTES:
            raise ValueError(
                f"blocks must be [..., rows, a multiple of {BLOCK_BYTES}], "
                f"not {list(self.blocks.shape)}"
            )

    @property
    def encoding(self) -> Encoding:
        return ENCODING

    @property
    def shape(self) -> torch.Size:
        return torch.Size(FORMAT.weight_shape(self.blocks.shape))

    @property
    def device(self) -> torch.device:
        return self.blocks.device

    def dequantize(self) -> Tensor:
        """The real numbers, in float32."""
        run_scales, quants = _unpack(_cut(self.blocks, BLOCK_BYTES))
        scales = block_scales(self.blocks).float()[..., None] * run_scales
        return (scales[..., None] * quants).view(self.shape)


def block_scales(blocks: Tensor) -> Tensor:
    pairs = _cut(blocks, BLOCK_BYTES)[..., CODE_BYTES:]
    return pairs.clone(memory_format=torch.contiguous_format).view(torch.float16).squeeze(-1)


def _in_groups(x: Tensor) -> tuple[Tensor, Tensor]:
    groups = _cut(x.float(), ACTIVATION_GROUP)
    amax = groups.abs().amax(dim=-1)
    scales = amax.clamp(min=MIN_AMAX) / amax.new_full((), MAX_ACTIVATION)
    # A NaN has no code, but its scale spoils the row.
    values = (groups / scales[..., None]).round().nan_to_num()
    return values.to(torch.int8).flatten(-2), scales


INT8 = ActivationFormat("int8", torch.int8, ACTIVATION_GROUP, COLUMNS, _in_groups)


class _Q3K(Format):
    name = "Q3_K"
    dtype, has_scale_tensor, scale_dtype = torch.uint8, False, torch.float16
    blocks = (BLOCK,)
    columns, stored_bytes, code_bytes = COLUMNS, BLOCK_BYTES, CODE_BYTES

    def holds_nan(self, stored: Tensor) -> bool:
        return not block_scales(stored).isfinite().all()

    def activations(self, pow2: bool = False, weight_only: bool = False) -> ActivationFormat:
        return INT8

    def from_stored(self, weight: Tensor, scales: Any, block: Block) -> Q3KTensor:
        return Q3KTensor(weight)

    def to_stored(self, weight: Q3KTensor) -> tuple[Tensor, None]:
        return weight.blocks, None

    def random(self, shape: tuple[int, ...], block: Block, size: float, device: Any = None) -> Any:
        grid = grid_shape(shape, BLOCK)
        codes = torch.randint(256, (*grid, CODE_BYTES), dtype=torch.uint8, device=device)
        scales = torch.randn(grid, dtype=torch.float16, device=device) * (size / SCALE_BIAS)
        return self.join(codes.flatten(-2), scales, BLOCK)

    def split(self, weight: Q3KTensor) -> tuple[Tensor, Tensor]:
        codes = _cut(weight.blocks, BLOCK_BYTES)[..., :CODE_BYTES]
        return codes.flatten(-2).clone(), block_scales(weight.blocks)

    def join(self, codes: Tensor, scales: Tensor, block: Block) -> Q3KTensor:
        parts = _cut(codes, CODE_BYTES), scales[..., None].contiguous().view(torch.uint8)
        return Q3KTensor(torch.cat(parts, dim=-1).flatten(-2))

    def decode(self, codes: Tensor) -> Tensor:
        run_scales, quants = _unpack(_cut(codes, CODE_BYTES))
        return (run_scales[..., None].short() * quants).flatten(-3)


FORMAT = _Q3K()
ENCODING = Encoding(FORMAT, BLOCK)


def _cut(rows: Tensor, size: int) -> Tensor:
    return rows.unflatten(-1, (rows.shape[-1] // size, size))


def _unpack(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Each block's 16 run scales, and its 16 x 16 quants, as int8."""

    def fields(start: int, size: int, bits: int) -> Tensor:
        """The lowest field of each byte, then the next of each, and so on."""
        data = blocks[..., start : start + size]
        return torch.cat([data >> shift for shift in range(0, 8, bits)], dim=-1) & (2**bits - 1)

    low = torch.cat([fields(LOW_BITS, 32, 2), fields(LOW_BITS + 32, 32, 2)], dim=-1)
    quants = (low | fields(HIGH_BITS, 32, 1) << 2).view(torch.int8) - QUANT_BIAS
    run_scales = fields(RUN_SCALES, 8, 4) | fields(RUN_SCALES + 8, 4, 2) << 4
    return run_scales.view(torch.int8) - SCALE_BIAS, _cut(quants, RUN)
