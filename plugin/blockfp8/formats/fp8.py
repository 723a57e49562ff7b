"""Block-scaled FP8: the definition, in plain torch, that every backend is held to."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad, silu

from blockfp8.formats.base import ActivationFormat, Block, Encoding, Format

GROUP = 128
WEIGHT_BLOCK: Block = (GROUP, GROUP)
ACTIVATION_BLOCK: Block = (1, GROUP)
CHANNEL_BLOCK: Block = (1, -1)
TENSOR_BLOCK: Block = (-1, -1)
FP8 = torch.float8_e4m3fn
REAL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MAX_VALUE = 448.0
MIN_AMAX = 1e-10
_CODE_OF_256 = 0x78

# Experts compute down(activation(gate(x)) * up(x)).
GATE_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
}


@dataclass(frozen=True, eq=False)
class E4m3Tensor:
    """What FP8 and MXFP8 share. They differ only in how a scale is stored."""

    values: Tensor
    scales: Tensor
    block: Block

    def __post_init__(self) -> None:
        check_tensor("values", self.values, (FP8,))
        check_tensor("scales", self.scales, (self.encoding.format.scale_dtype,))
        object.__setattr__(self, "block", check_block(self.block))
        grid = grid_shape(self.values.shape, self.block)
        if self.scales.shape != grid:
            raise ValueError(
                f"values of shape {tuple(self.values.shape)} in blocks of {self.block} "
                f"need scales of shape {grid}, not {tuple(self.scales.shape)}"
            )
        if self.scales.device != self.values.device:
            raise ValueError(f"values are on {self.values.device}, scales on {self.scales.device}")

    @property
    @abstractmethod
    def encoding(self) -> Encoding: ...

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    def dequantize(self) -> Tensor:
        """The real numbers, in float32."""
        blocks = _to_blocks(self.values.float(), self.block)
        scales = self.encoding.format.real_scales(self.scales)
        return _from_blocks(blocks * scales[..., None, :, None], self.values.shape)


@dataclass(frozen=True, eq=False)
class FP8Tensor(E4m3Tensor):
    """`real = value * scale`, with one scale for each `block` of the last two axes.

    A block size of -1 spans its axis. Blocks at the edges are partial. Leading axes are a batch.
    """

    block: Block = WEIGHT_BLOCK

    @property
    def encoding(self) -> Encoding:
        return Encoding(FORMAT, self.block)


def quantize(x: Tensor, block: Block, pow2: bool) -> FP8Tensor:
    """Gives the same bits on every device."""
    blocks = _to_blocks(x.float(), block)
    amax = blocks.abs().amax(dim=(-3, -1))
    # On a GPU, torch divides by a Python number by multiplying with its reciprocal.
    scales = amax.clamp(min=MIN_AMAX) / amax.new_full((), MAX_VALUE)
    if pow2:
        scales = round_up_to_power_of_two(scales)
    values = (blocks / scales[..., None, :, None]).clamp_(-MAX_VALUE, MAX_VALUE)
    return FP8Tensor(_from_blocks(values, x.shape).to(FP8).contiguous(), scales, block)


def keep_finite(quantized: FP8Tensor, dtype: torch.dtype) -> None:
    """Under scales that are powers of two, rounds down the values that left the range of `dtype`.

    Such a value was rounded up to the power of two just past that range, and so its code is 256.
    """
    overflows = quantized.scales * 256 > torch.finfo(dtype).max
    if overflows.is_cpu and not overflows.any():  # to ask a GPU would make the host wait
        return
    shape = quantized.shape
    for axis, size in zip((-2, -1), block_extent(shape, quantized.block), strict=True):
        blocks = torch.arange(shape[axis], device=quantized.device) // size
        overflows = overflows.index_select(axis, blocks)
    codes = quantized.values.view(torch.uint8)
    codes -= (overflows & (codes & 0x7F == _CODE_OF_256)).view(torch.uint8)


def _in_groups(x: Tensor, pow2: bool) -> tuple[Tensor, Tensor]:
    quantized = quantize(x, ACTIVATION_BLOCK, pow2)
    return quantized.values, quantized.scales


def _with_unit_scales(x: Tensor) -> tuple[Tensor, Tensor]:
    return x, x.new_ones(grid_shape(x.shape, ACTIVATION_BLOCK), dtype=torch.float32)


E4M3 = ActivationFormat("e4m3", FP8, GROUP, GROUP, partial(_in_groups, pow2=False))
E4M3_POW2 = ActivationFormat("e4m3-pow2", FP8, GROUP, GROUP, partial(_in_groups, pow2=True), True)
UNQUANTIZED = ActivationFormat("unquantized", None, GROUP, GROUP, _with_unit_scales)


class E4m3Format(Format):
    dtype, has_scale_tensor = FP8, True
    columns = stored_bytes = code_bytes = GROUP

    def holds_nan(self, stored: Tensor) -> bool:
        # The NaN codes, 0x7F and 0xFF, are the largest of each byte type.
        return bool(stored.view(torch.int8).max() == 0x7F or stored.view(torch.uint8).max() == 0xFF)

    def to_stored(self, weight: E4m3Tensor) -> tuple[Tensor, Tensor]:
        return weight.values, weight.scales

    def split(self, weight: E4m3Tensor) -> tuple[Tensor, Tensor]:
        return weight.values.view(torch.uint8), weight.scales

    def join(self, codes: Tensor, scales: Tensor, block: Block) -> Any:
        return self.from_stored(codes.view(FP8), scales, block)

    def decode(self, codes: Tensor) -> Tensor:
        return codes.view(FP8)


class _Fp8(E4m3Format):
    name, scale_dtype = "FP8", torch.float32
    blocks = WEIGHT_BLOCK, CHANNEL_BLOCK, ACTIVATION_BLOCK

    def activations(self, pow2: bool = False, weight_only: bool = False) -> ActivationFormat:
        return UNQUANTIZED if weight_only else E4M3_POW2 if pow2 else E4M3

    def from_stored(self, weight: Tensor, scales: Tensor, block: Block) -> FP8Tensor:
        return FP8Tensor(weight, scales, block)

    def random(self, shape: tuple[int, ...], block: Block, size: float, device: Any = None) -> Any:
        codes = torch.randint(256, shape, dtype=torch.uint8, device=device)
        codes &= 0xF7  # which leaves no NaN, and a root mean square of about 64
        exponents = 4 * torch.rand(grid_shape(shape, block), dtype=torch.float32, device=device) - 2
        return self.join(codes, 2**exponents * (size / 64), block)


FORMAT = _Fp8()
BLOCKWISE, PER_CHANNEL, PER_GROUP = (Encoding(FORMAT, block) for block in FORMAT.blocks)


def grid_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    """The shape of the scales for values of `shape`."""
    if len(shape) < 2:
        raise ValueError(f"blocks need two axes or more, but the shape is {tuple(shape)}")
    height, width = block_extent(shape, block)
    return (*shape[:-2], ceil_div(shape[-2], height), ceil_div(shape[-1], width))


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def check_tensor(name: str, tensor: object, dtypes: tuple[torch.dtype, ...]) -> None:
    found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
    if found not in dtypes:
        raise TypeError(f"{name} must be a tensor of {' or '.join(map(str, dtypes))}, not {found}")


def check_block(block: object) -> Block:
    match block:
        case (int(height), int(width)) if all(size > 0 or size == -1 for size in (height, width)):
            return height, width
    raise ValueError(f"block must be two sizes, each positive or -1, not {block!r}")


def block_extent(shape: tuple[int, ...], block: Block) -> Block:
    """The rows and columns of a whole block."""
    rows, columns = max(shape[-2], 1), max(shape[-1], 1)
    return rows if block[0] == -1 else block[0], columns if block[1] == -1 else block[1]


def are_powers_of_two(scales: Tensor) -> bool:
    """Or zero, as those of padding are. So e8m0 holds each of them."""
    return not (scales.view(torch.int32) & ~0x7F800000).any()


def _to_blocks(x: Tensor, block: Block) -> Tensor:
    """[..., rows, columns] -> [..., grid rows, height, grid columns, width], padded with zeros."""
    *batch, grid_rows, grid_columns = grid_shape(x.shape, block)
    height, width = block_extent(x.shape, block)
    padding = (0, -x.shape[-1] % width, 0, -x.shape[-2] % height)
    whole = pad(x, padding) if any(padding) else x
    return whole.reshape(*batch, grid_rows, height, grid_columns, width)


def _from_blocks(blocks: Tensor, shape: tuple[int, ...]) -> Tensor:
    return blocks.flatten(-2).flatten(-3, -2)[..., : shape[-2], : shape[-1]]


def round_up_to_power_of_two(scales: Tensor) -> Tensor:
    # On the bits, since log2 rounds: any fraction at all carries into the exponent.
    rounded = ((scales.view(torch.int32) + 0x007FFFFF) & 0x7F800000).view(torch.float32)
    return torch.where(scales.isnan(), scales, rounded)
