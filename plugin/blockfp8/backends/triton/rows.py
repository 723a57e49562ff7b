"""The Triton quantizer with one scale for each row. A whole tensor is a single long row.

A row is shared among programs, each of which leaves its maximum for the second kernel. So nothing
is zeroed beforehand, and nothing waits for the host.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockfp8.backends.triton.quantize_kernels import MAX_VALUE, encode, magnitude_bits, scale_for
from blockfp8.formats.fp8 import ceil_div

TILE = tl.constexpr(2048)
MAX_SHARES = tl.constexpr(1024)


@triton.jit(do_not_specialize=["shares"])
def find_maxima_kernel(x: tl.tensor, maxima: tl.tensor, columns: tl.tensor, shares: int) -> None:
    program = tl.program_id(0).to(tl.int64)
    x += program // shares * columns
    amax = tl.zeros((TILE,), tl.int32)
    for tile in range(program % shares, (columns - 1) // TILE + 1, shares):
        column = tile * TILE + tl.arange(0, TILE)
        values = tl.load(x + column, mask=column < columns, other=0.0).to(tl.float32)
        amax = tl.maximum(amax, magnitude_bits(values))
    tl.store(maxima + program, tl.max(amax))


@triton.jit(do_not_specialize=["shares"])
def convert_rows_kernel(
    x: tl.tensor,
    maxima: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    columns: tl.tensor,
    shares: int,
    POW2: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    row, share = program // shares, tl.arange(0, MAX_SHARES)
    amax = tl.max(tl.load(maxima + row * shares + share, mask=share < shares, other=0))
    scale = scale_for(amax, MAX_VALUE, POW2)
    tl.store(scales + row, scale, mask=program % shares == 0)
    x += row * columns
    codes += row * columns
    for tile in range(program % shares, (columns - 1) // TILE + 1, shares):
        column = tile * TILE + tl.arange(0, TILE)
        values = tl.load(x + column, mask=column < columns, other=0.0).to(tl.float32)
        tl.store(codes + column, encode(tl.div_rn(values, scale)), mask=column < columns)


def quantize_rows(x: Tensor, pow2: bool) -> tuple[Tensor, Tensor]:
    if not (x.numel() and x.is_contiguous()):
        raise RuntimeError("x must be contiguous, and not empty")
    (rows, columns), codes = x.shape, torch.empty_like(x, dtype=torch.uint8)
    scales = x.new_empty((rows, 1), dtype=torch.float32)
    shares = min(ceil_div(columns, TILE.value), ceil_div(MAX_SHARES.value, rows))
    maxima = x.new_empty(rows * shares, dtype=torch.int32)
    with torch.cuda.device_of(x):
        find_maxima_kernel[(len(maxima),)](x, maxima, columns, shares)
        convert_rows_kernel[(len(maxima),)](x, maxima, codes, scales, columns, shares, POW2=pow2)
    return codes, scales
