"""The Triton quantizer and GEMM. Codes are passed as uint8, since Ampere has no e4m3 type."""

import triton
import triton.language as tl

from blockfp8.backends.triton.q3k_kernels import (
    CODE_BYTES,
    COLUMNS,
    encode_int8,
    multiply_q3k_halves,
)
from blockfp8.formats import fp8, q3k

GROUP = tl.constexpr(fp8.GROUP)
MAX_VALUE = tl.constexpr(fp8.MAX_VALUE)
MAX_INT8 = tl.constexpr(q3k.MAX_ACTIVATION)
MIN_AMAX = tl.constexpr(fp8.MIN_AMAX)
INFINITY_BITS = tl.constexpr(0x7F800000)
SMALLEST_NORMAL_EXPONENT = tl.constexpr(127 - 6)  # of e4m3, as float32 biases it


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
def quantize_tile(
    values: tl.tensor, CODE: tl.constexpr, Q3K: tl.constexpr, POW2: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The codes and scales of one group of some tokens, from float32."""
    amax_bits = tl.max(magnitude_bits(values), 1)
    if CODE.is_floating():  # a weight-only layer
        codes, scale = values.to(CODE), tl.full(amax_bits.shape, 1, tl.float32)
    elif Q3K:
        scale = scale_for(amax_bits, MAX_INT8, POW2=False)
        codes = encode_int8(tl.div_rn(values, scale[:, None]))
    else:
        scale = scale_for(amax_bits, MAX_VALUE, POW2)
        codes = encode(tl.div_rn(values, scale[:, None]))
    return codes, scale


@triton.jit(do_not_specialize=["tokens", "pitch"])
def quantize_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    tokens: int,
    pitch: int,
    columns: int,
    groups: int,
    # Not `int`, which would fix them at 32 bits and hide a stride of one from the vectoriser.
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    lead: int,
    Q3K: tl.constexpr,
    SIZE: tl.constexpr,
    POW2: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    group = program % groups
    token = program // groups * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    column = group * SIZE + tl.arange(0, SIZE)
    source = column - lead
    is_token = (token < tokens)[:, None]
    values = tl.load(
        x + token[:, None] * row_stride + source[None, :] * column_stride,
        mask=is_token & ((source >= 0) & (source < columns))[None, :],
        other=0.0,
    ).to(tl.float32)

    tile_codes, scale = quantize_tile(values, codes.dtype.element_ty, Q3K, POW2)
    tl.store(scales + group * pitch + token, scale, mask=token < pitch)
    tl.store(codes + token[:, None] * (groups * SIZE) + column[None, :], tile_codes, mask=is_token)


@triton.jit
def row_bytes(depth: tl.tensor, Q3K: tl.constexpr) -> tl.tensor:
    return depth // COLUMNS * CODE_BYTES if Q3K else depth


@triton.jit
def multiply_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    token_row: tl.tensor,
    first_feature: tl.tensor,
    first_group: tl.tensor,
    group_count: tl.tensor,
    pitch: tl.tensor,
    features: tl.tensor,
    depth: tl.tensor,
    scale_columns: tl.tensor,
    Q3K: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    DECODE: tl.constexpr,
    SWAP: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
) -> tl.tensor:
    """The float32 product of some rows of `codes` with a tile of features, over some groups."""
    tl.static_assert(GROUP % TILE_FEATURES == 0)
    # Rows past the edge read the last one, so the loop needs no masks. The store drops them.
    weight_row = tl.minimum(first_feature + tl.arange(0, TILE_FEATURES), features - 1)
    codes += token_row * depth
    scales += token_row
    weight += weight_row * row_bytes(depth, Q3K)
    weight_scales += (weight_row if PER_CHANNEL else first_feature // GROUP) * scale_columns

    # Matrix units want 64 rows or more on the left, so few tokens go on the right.
    total = tl.zeros(
        (TILE_FEATURES, TILE_TOKENS) if SWAP else (TILE_TOKENS, TILE_FEATURES), tl.float32
    )
    if Q3K:
        total = multiply_q3k_halves(
            codes, scales, weight, weight_scales, first_group, group_count, pitch, total, SWAP
        )
    else:
        scale_step = (scale_columns > 1).to(tl.int32)
        column = first_group * GROUP + tl.arange(0, GROUP)
        a_codes, b_codes = codes[:, None] + column[None, :], weight[:, None] + column[None, :]
        scales += first_group * pitch
        for step in range(group_count):
            a, b = tl.load(a_codes), tl.load(b_codes)
            if a.dtype.is_floating():  # a weight-only layer. Each such type holds every code.
                b = as_operand(b, DECODE=True).to(a.dtype)
            else:
                a, b = as_operand(a, DECODE), as_operand(b, DECODE)
            token_scale = tl.load(scales)
            # Indexed, since Triton 3.6 cannot carry a scalar pointer round a loop on AMD.
            weight_scale = tl.load(weight_scales + (first_group + step) * scale_step)
            if PER_CHANNEL:
                scale = token_scale[:, None] * weight_scale[None, :]
            else:
                scale = (token_scale * weight_scale)[:, None]
            # Else Triton would round float32 operands to TF32.
            if SWAP:
                total += tl.dot(b, a.T, input_precision="ieee") * scale.T
            else:
                total += tl.dot(a, b.T, input_precision="ieee") * scale
            a_codes += GROUP
            b_codes += GROUP
            scales += pitch
    if SWAP:
        total = total.T
    return total


@triton.jit
def locate_tile(token_tiles: int, feature_tiles: int) -> tuple[tl.tensor, tl.tensor]:
    """Walks down bands of token tiles, so that programs which run together share operands in L2."""
    BAND: tl.constexpr = 8
    band = tl.program_id(0) // (BAND * feature_tiles)
    index = tl.program_id(0) % (BAND * feature_tiles)
    height = tl.minimum(token_tiles - band * BAND, BAND)
    return (band * BAND + index % height).to(tl.int64), (index // height).to(tl.int64)


@triton.jit(do_not_specialize=["tokens", "pitch", "groups_per_split", "scale_columns"])
def gemm_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    tokens: int,
    pitch: int,
    features: int,
    depth: int,
    groups_per_split: int,
    scale_columns: int,
    Q3K: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    DECODE: tl.constexpr,
    SWAP: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
) -> None:
    """out[split] = the product over that split's groups. The grid is (tiles, splits)."""
    token_tile, feature_tile = locate_tile(
        tl.cdiv(tokens, TILE_TOKENS), tl.cdiv(features, TILE_FEATURES)
    )
    token = token_tile * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    feature = feature_tile * TILE_FEATURES + tl.arange(0, TILE_FEATURES)
    split = tl.program_id(1).to(tl.int64)
    first_group = tl.program_id(1) * groups_per_split
    total = multiply_tile(
        codes,
        scales,
        weight,
        weight_scales,
        token_row=tl.minimum(token, tokens - 1),
        first_feature=feature_tile * TILE_FEATURES,
        first_group=first_group.to(tl.int64),
        group_count=tl.minimum(groups_per_split, depth // GROUP - first_group),
        pitch=pitch,
        features=features,
        depth=depth,
        scale_columns=scale_columns,
        Q3K=Q3K,
        PER_CHANNEL=PER_CHANNEL,
        DECODE=DECODE,
        SWAP=SWAP,
        TILE_TOKENS=TILE_TOKENS,
        TILE_FEATURES=TILE_FEATURES,
    )
    tl.store(
        out + (split * tokens + token[:, None]) * features + feature[None, :],
        total.to(out.dtype.element_ty),
        mask=(token < tokens)[:, None] & (feature < features)[None, :],
    )


@triton.jit(do_not_specialize=["size", "splits"])
def sum_splits_kernel(
    partials: tl.tensor, out: tl.tensor, size: int, splits: int, TILE: tl.constexpr
) -> None:
    """Adds in a fixed order, which atomics would not."""
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    partials += index
    total = tl.zeros((TILE,), tl.float32)
    for _ in range(splits):
        total += tl.load(partials, mask=index < size)
        partials += size
    tl.store(out + index, total.to(out.dtype.element_ty), mask=index < size)
