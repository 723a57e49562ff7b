"""The Triton quantizer. Codes are passed as uint8, since Ampere has no e4m3 type.

`FORMAT` is the name of an `ActivationFormat`.
"""

import triton
import triton.language as tl

from blockfp8.backends.triton.q3k_kernels import encode_int8
from blockfp8.formats import fp8, mxfp8, q3k

GROUP = tl.constexpr(fp8.GROUP)
MAX_VALUE = tl.constexpr(fp8.MAX_VALUE)
MAX_INT8 = tl.constexpr(q3k.MAX_ACTIVATION)
MIN_AMAX = tl.constexpr(fp8.MIN_AMAX)
INFINITY_BITS = tl.constexpr(0x7F800000)
SMALLEST_NORMAL_EXPONENT = tl.constexpr(127 - 6)  # of e4m3, as float32 biases it
SPAN = tl.constexpr(mxfp8.SPAN)  # of MXFP8, and of Q3_K's activations
ROWS = tl.constexpr(16)  # that a program quantizes or adds up at a time


@triton.jit
def encode(x: tl.tensor) -> tl.tensor:
    """float32 to the nearest code. Triton's own cast rounds twice on sm89 and is absent on sm80."""
    bits = x.to(tl.int32, bitcast=True)
    magnitude = tl.minimum(tl.abs(x), MAX_VALUE)
    exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23, SMALLEST_NORMAL_EXPONENT)
    # Added to 2^20 times its binade, a value keeps three fraction bits: the adder rounds for us.
    anchor = (exponent + 20) << 23
    steps = (magnitude + anchor.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchor
    code = tl.where(x != x, 0x7F, (exponent - SMALLEST_NORMAL_EXPONENT) * 8 + steps)
    return (code | ((bits >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def as_operand(codes: tl.tensor, DECODE: tl.constexpr) -> tl.tensor:
    if DECODE:
        # With the sign in bit 15 and its other bits in 13..7, a code is a float16, 256 times too
        # small. It is scaled here because some matrix units flush subnormals.
        wide = codes.to(tl.uint16)
        halves = ((wide & 0x80) << 8) | ((wide & 0x7F) << 7)
        operand = halves.to(tl.float16, bitcast=True) * 256.0
    else:
        operand = codes.to(tl.float8e4nv, bitcast=True)
    return operand


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """Maxima are taken on these, because the float maximum drops NaN."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(amax_bits: tl.tensor, LARGEST: tl.constexpr, POW2: tl.constexpr) -> tl.tensor:
    amax = amax_bits.to(tl.float32, bitcast=True)
    # Triton's `/` is approximate.
    scale = tl.div_rn(tl.where(amax < MIN_AMAX, MIN_AMAX, amax), LARGEST)
    if POW2:
        rounded = (scale.to(tl.uint32, bitcast=True) + 0x007FFFFF) & INFINITY_BITS
        scale = tl.where(scale != scale, scale, rounded.to(tl.float32, bitcast=True))
    return scale


@triton.jit
def quantize_tile(values: tl.tensor, FORMAT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """From float32 [rows, GROUP], codes of that shape and scales [rows, each row's].

    MXFP8 comes back as real values under scales of one. They are exact in bfloat16, and the GEMM
    is spared decoding them for every tile.
    """
    SIZE: tl.constexpr = SPAN if FORMAT == "int8" or FORMAT == "mxfp8" else GROUP
    spans = values.reshape(values.shape[0], GROUP // SIZE, SIZE)
    amax_bits = tl.max(magnitude_bits(spans), 2)
    if FORMAT == "unquantized":
        codes = spans
    elif FORMAT == "int8":
        scales = scale_for(amax_bits, MAX_INT8, POW2=False)
        codes = encode_int8(tl.div_rn(spans, scales[:, :, None]))
    else:
        scales = scale_for(amax_bits, MAX_VALUE, POW2=FORMAT != "e4m3")
        codes = encode(tl.div_rn(spans, scales[:, :, None]))
    if FORMAT == "mxfp8":
        codes = as_operand(codes, DECODE=True).to(tl.float32) * scales[:, :, None]
    if FORMAT == "mxfp8" or FORMAT == "unquantized":
        scales = tl.full((values.shape[0], 1), 1, tl.float32)
    return codes.reshape(values.shape), scales


@triton.jit
def store_quantized(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    group: tl.tensor,
    has_codes: tl.tensor,
    has_scales: tl.tensor,
    pitch: tl.tensor,
    depth: tl.tensor,
    FORMAT: tl.constexpr,
) -> None:
    tile_codes, tile_scales = quantize_tile(values, FORMAT)
    span = group * tile_scales.shape[1] + tl.arange(0, tile_scales.shape[1])
    tl.store(scales + span[None, :] * pitch + row[:, None], tile_scales, mask=has_scales[:, None])
    codes += row[:, None] * depth + (group * GROUP + tl.arange(0, GROUP))[None, :]
    tl.store(codes, tile_codes.to(codes.dtype.element_ty), mask=has_codes[:, None])


@triton.jit
def quantize_group(
    program: tl.tensor,
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    pitch: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    lead: tl.tensor,
    FORMAT: tl.constexpr,
) -> None:
    """Each program has one group of ROWS tokens."""
    group = program % (depth // GROUP)
    token = program // (depth // GROUP) * ROWS + tl.arange(0, ROWS)
    source = group * GROUP + tl.arange(0, GROUP) - lead
    values = tl.load(
        x + token[:, None] * row_stride + source[None, :] * column_stride,
        mask=(token < tokens)[:, None] & ((source >= 0) & (source < columns))[None, :],
        other=0.0,
    ).to(tl.float32)
    store_quantized(
        values, codes, scales, token, group, token < tokens, token < pitch, pitch, depth, FORMAT
    )


@triton.jit
def clear(counters: tl.tensor, count: tl.tensor) -> None:
    """All programs share the work. It spares the next kernel a memset."""
    for first in range(tl.program_id(0) * GROUP, count, tl.num_programs(0) * GROUP):
        index = first + tl.arange(0, GROUP)
        tl.store(counters + index, 0, mask=index < count)


@triton.jit(do_not_specialize=["arrival_count", "tokens", "pitch"])
def quantize_kernel(
    arrivals: tl.tensor,
    arrival_count: int,
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    tokens: int,
    pitch: int,
    columns: int,
    depth: int,
    # Not `int`, which would fix them at 32 bits and hide a stride of one from the vectoriser.
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    lead: int,
    FORMAT: tl.constexpr,
) -> None:
    clear(arrivals, arrival_count)
    program = tl.program_id(0).to(tl.int64)
    quantize_group(
        program,
        x,
        codes,
        scales,
        tokens,
        pitch,
        columns,
        depth,
        row_stride,
        column_stride,
        lead,
        FORMAT,
    )
