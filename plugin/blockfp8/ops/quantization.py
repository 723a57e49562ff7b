import math

import torch
from torch import Tensor

from blockfp8.backends.cpu import Cpu
from blockfp8.backends.selection import choose
from blockfp8.formats import fp8, q3k
from blockfp8.formats.fp8 import (
    ACTIVATION_BLOCK,
    FP8,
    REAL_DTYPES,
    TENSOR_BLOCK,
    WEIGHT_BLOCK,
    Block,
    FP8Tensor,
)
from blockfp8.formats.q3k import Q3KTensor


# torch.compile would fuse the definition's steps and could round them otherwise.
@torch.library.custom_op("blockfp8::quantize", mutates_args=())
def _quantize(x: Tensor, height: int, width: int, pow2: bool) -> tuple[Tensor, Tensor]:
    block = height, width
    has_kernels = block in (ACTIVATION_BLOCK, TENSOR_BLOCK) or (x.is_cpu and x.dim() == 2)
    if has_kernels and x.numel():
        backend = choose(x.device, WEIGHT_BLOCK, x.dtype, name=None).backend
        grid = fp8.grid_shape(x.shape, block)
        if block == ACTIVATION_BLOCK:
            rows = x.flatten(0, -2)
            codes, scales = backend.ops.quantize(rows, 0, pow2)
            values = codes[:, : x.shape[-1]].contiguous().view(FP8).view(x.shape)
            return values, scales[:, : len(rows)].T.contiguous().view(grid)
        if block == TENSOR_BLOCK:
            rows = x.contiguous().view(-1, x.shape[-2] * x.shape[-1])
            codes, scales = backend.ops.quantize_rows(rows, pow2)
            return codes.view(FP8).view(x.shape), scales.view(grid)
        if isinstance(backend, Cpu):
            return backend.quantize_matrix(x, block, pow2)
    quantized = fp8.quantize(x, block, pow2)
    return quantized.values, quantized.scales.contiguous()


@_quantize.register_fake
def _(x: Tensor, height: int, width: int, pow2: bool) -> tuple[Tensor, Tensor]:
    grid = fp8.grid_shape(x.shape, (height, width))
    return x.new_empty(x.shape, dtype=FP8), x.new_empty(grid, dtype=torch.float32)


def quantize(x: Tensor, block: Block = WEIGHT_BLOCK, pow2: bool = False) -> FP8Tensor:
    """Quantizes the last two axes of `x` with one scale for each `block`; -1 spans an axis.

    With `pow2`, scales are rounded up to powers of two (UE8M0).
    """
    fp8.check_tensor("x", x, REAL_DTYPES)
    block = fp8.check_block(block)
    fp8.grid_shape(x.shape, block)  # refuses fewer than two axes
    values, scales = _quantize(x.detach(), *block, pow2)
    return FP8Tensor(values, scales, block)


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
