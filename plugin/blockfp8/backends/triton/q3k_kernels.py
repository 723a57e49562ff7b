"""What the Triton kernels do differently for Q3_K: 8-bit activations, and integer dot products."""

import triton
import triton.language as tl

from blockfp8.formats import q3k

COLUMNS = tl.constexpr(q3k.COLUMNS)
CODE_BYTES = tl.constexpr(q3k.CODE_BYTES)
HIGH_BITS = tl.constexpr(q3k.HIGH_BITS)
LOW_BITS = tl.constexpr(q3k.LOW_BITS)
RUN_SCALES = tl.constexpr(q3k.RUN_SCALES)
RUN = tl.constexpr(q3k.RUN)
QUANT_BIAS = tl.constexpr(q3k.QUANT_BIAS)
SCALE_BIAS = tl.constexpr(q3k.SCALE_BIAS)
GROUP = tl.constexpr(q3k.ACTIVATION_GROUP)
HALF_GROUPS = tl.constexpr(q3k.COLUMNS // 2 // q3k.ACTIVATION_GROUP)


@triton.jit
def encode_int8(x: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2^23 rounds to even, and leaves the integer in the low bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.uint8)


@triton.jit
def run_scale(block: tl.tensor, half: tl.tensor, index: tl.constexpr) -> tl.tensor:
    """Of run 8 * half + index."""
    low = tl.load(block + RUN_SCALES + index).to(tl.int32) >> (4 * half)
    high = tl.load(block + RUN_SCALES + 8 + index % 4).to(tl.int32) >> (4 * half + index // 4 * 2)
    return ((low & 15) | ((high & 3) << 4)) - SCALE_BIAS


@triton.jit
def multiply_q3k_halves(
    codes: tl.tensor,
    scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    first_half: tl.tensor,
    half_count: tl.tensor,
    pitch: tl.tensor,
    total: tl.tensor,
    SWAP: tl.constexpr,
) -> tl.tensor:
    """Adds halves of blocks to `total`. The pointers are vectors, each at the start of a row."""
    column = tl.arange(0, GROUP)[None, :]
    for step in range(half_count):
        index = first_half + step
        block, half = weight + index // 2 * CODE_BYTES, (index % 2).to(tl.int32)
        low = tl.load(block[:, None] + LOW_BITS + half * GROUP + column).to(tl.int32)
        high = tl.load(block[:, None] + HIGH_BITS + column).to(tl.int32) >> (4 * half)
        weight_scale = tl.load(weight_scales + index // 2).to(tl.float32)
        for i in tl.static_range(HALF_GROUPS):
            stored = ((low >> (2 * i)) & 3) | (((high >> i) & 1) << 2)
            first, second = run_scale(block, half, 2 * i), run_scale(block, half, 2 * i + 1)
            multiplier = tl.where(column < RUN, first[:, None], second[:, None])
            # Negated, since -4 * -32 is the one product that int8 cannot hold.
            b = ((stored - QUANT_BIAS) * -multiplier).to(tl.int8)
            group = index * HALF_GROUPS + i
            a = tl.load(codes[:, None] + group * GROUP + column).to(tl.int8, bitcast=True)
            scale = tl.load(scales + group * pitch)[:, None] * weight_scale[None, :]
            if SWAP:
                total -= tl.dot(b, a.T).to(tl.float32) * scale.T
            else:
                total -= tl.dot(a, b.T).to(tl.float32) * scale
    return total
