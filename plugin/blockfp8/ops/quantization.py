import math

import torch
from torch import Tensor

from blockfp8.backends.cpu import Cpu
from blockfp8.backends.variants import Operands, Work
from blockfp8.formats import fp8, mxfp8, q3k
from blockfp8.formats.fp8 import ACTIVATION_BLOCK, FP8, REAL_DTYPES, Block, FP8Tensor
from blockfp8.formats.mxfp8 import MXFP8Tensor
from blockfp8.formats.q3k import Q3KTensor
from blockfp8.ops.selection import BACKENDS, NoBackend, choose

# The definition takes several times the memory of its input, so a stack goes through in pieces.
PIECE_ELEMENTS = 1 << 18


# torch.compile would fuse the definition's steps and could round them otherwise.
@torch.library.custom_op("blockfp8::quantize", mutates_args=())
def _quantize(x: Tensor, height: int, width: int, pow2: bool) -> tuple[Tensor, Tensor]:
    block = height, width
    quantized = FP8Tensor(*_values_and_scales(x, block, pow2), block)
    if pow2:
        fp8.keep_finite(quantized, x.dtype)
    return quantized.values, quantized.scales


def _values_and_scales(x: Tensor, block: Block, pow2: bool) -> tuple[Tensor, Tensor]:
    grid = fp8.grid_shape(x.shape, block)
    if block in (ACTIVATION_BLOCK, fp8.TENSOR_BLOCK) and x.numel():
        try:
            operands = Operands(fp8.BLOCKWISE, fp8.E4M3, x.dtype)
            backend = choose(x.device, Work.LINEAR, [operands]).backend
        except NoBackend:  # the definition gives the same bits, and this serves no request
            backend = BACKENDS["reference"]
        if block == ACTIVATION_BLOCK:
            rows = x.flatten(0, -2)
            codes, scales, _ = backend.quantize(rows, fp8.FORMAT.activations(pow2))
            values = codes[:, : x.shape[-1]].contiguous().view(FP8).view(x.shape)
            return values, scales[:, : len(rows)].T.contiguous().view(grid)
        rows = x.contiguous().view(-1, x.shape[-2] * x.shape[-1])
        codes, scales = backend.quantize_rows(rows, pow2)
        return codes.view(FP8).view(x.shape), scales.view(grid)

    # A stack of whole rows of blocks is one tall matrix.
    is_one_matrix = x.dim() == 2 or (block[0] > 0 and x.shape[-2] % block[0] == 0)
    if is_one_matrix and x.is_cpu and x.numel() and not Cpu().load():
        values, scales = Cpu.quantize_matrix(x.flatten(0, -2), block, pow2)
        return values.view(x.shape), scales.view(grid)
    if x.dim() == 2 or x.numel() <= PIECE_ELEMENTS:
        quantized = fp8.quantize(x, block, pow2)
        return quantized.values, quantized.scales.contiguous()

    values, scales = x.new_empty(x.shape, dtype=FP8), x.new_empty(grid, dtype=torch.float32)
    step = PIECE_ELEMENTS // x[0].numel()
    for first in range(0, len(x), step or 1):
        piece = slice(first, first + step) if step else first
        values[piece], scales[piece] = _values_and_scales(x[piece], block, pow2)
    return values, scales


@_quantize.register_fake
def _(x: Tensor, height: int, width: int, pow2: bool) -> tuple[Tensor, Tensor]:
    grid = fp8.grid_shape(x.shape, (height, width))
    return x.new_empty(x.shape, dtype=FP8), x.new_empty(grid, dtype=torch.float32)


def quantize(x: Tensor, block: Block = fp8.WEIGHT_BLOCK, pow2: bool = False) -> FP8Tensor:
    """Quantizes the last two axes of `x` with one scale for each `block`; -1 spans an axis.

    With `pow2`, scales are rounded up to powers of two (UE8M0).
    """
    fp8.check_tensor("x", x, REAL_DTYPES)
    block = fp8.check_block(block)
    fp8.grid_shape(x.shape, block)  # refuses fewer than two axes
    values, scales = _quantize(x.detach(), *block, pow2)
    return FP8Tensor(values, scales, block)


def quantize_mxfp8(x: Tensor) -> MXFP8Tensor:
    """Gives each 32 values of a row the least power of two under which they fit."""
    quantized = quantize(x, mxfp8.BLOCK, pow2=True)
    scales = quantized.scales.nan_to_num(torch.inf, torch.inf)  # whose exponent is e8m0's NaN
    return MXFP8Tensor(quantized.values, mxfp8.FORMAT.own_scales("x", scales))


def quantize_q3k(x: Tensor) -> Q3KTensor:
    """Quantizes each row of `x` to ggml's Q3_K. The search for the scales runs on the CPU."""
    fp8.check_tensor("x", x, REAL_DTYPES)
    if x.dim() < 2 or x.shape[-1] % q3k.COLUMNS:
        raise ValueError(f"x must be [..., rows, a multiple of {q3k.COLUMNS}], not {list(x.shape)}")
    if problem := Cpu().load():
        raise RuntimeError(problem)
    quantized, error = Cpu.quantize_q3k(x.detach().cpu())
    if math.isnan(error):
        raise ValueError(f"x holds {q3k.UNFIT_VALUES}")
    return Q3KTensor(quantized.blocks.to(x.device))
