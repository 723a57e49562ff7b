"""The Triton GEMM.

Work that needs several programs' results goes to whichever of them finishes last, and so takes no
launch of its own. They count their arrivals in integers. Sums are always added in a fixed order.
"""

import triton
import triton.language as tl

from blockfp8.backends.triton.q3k_kernels import CODE_BYTES, COLUMNS, multiply_q3k_halves
from blockfp8.backends.triton.quantize_kernels import GROUP, ROWS, SPAN, as_operand, quantize_tile


@triton.jit
def arrives_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """If so, it sees what all of those programs stored, and leaves the counter at zero again."""
    tl.debug_barrier()  # so that one thread's release covers every thread's stores
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.debug_barrier()
    tl.store(counter, 0, mask=is_last)
    return is_last


@triton.jit
def sum_splits(
    parts: tl.tensor, mask: tl.tensor, splits: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    total = tl.zeros(parts.shape, tl.float32)
    for first in range(0, splits, 4):
        for i in tl.static_range(4):  # whose loads are in flight together
            total += tl.load(parts, mask & (first + i < splits), 0.0, cache_modifier=".cg")
            parts += stride
    return total


@triton.jit
def row_bytes(depth: tl.tensor, WEIGHT: tl.constexpr) -> tl.tensor:
    return depth // COLUMNS * CODE_BYTES if WEIGHT == "Q3_K" else depth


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
    WEIGHT: tl.constexpr,
    QUANTIZE_TO: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    DECODE: tl.constexpr,
    SWAP: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
) -> tl.tensor:
    """The float32 product of some rows of `codes` with a tile of features, over some groups.

    WEIGHT names the weight's format. With QUANTIZE_TO, `codes` are still real values.
    """
    tl.static_assert(GROUP % TILE_FEATURES == 0)
    # Rows past the edge take the last one's scales, and any codes. The store drops them.
    is_feature = (first_feature + tl.arange(0, TILE_FEATURES) < features)[:, None]
    weight_row = tl.minimum(first_feature + tl.arange(0, TILE_FEATURES), features - 1)
    codes += token_row * depth
    weight += weight_row * row_bytes(depth, WEIGHT)
    if WEIGHT == "MXFP8":
        weight_scales += weight_row
        scale_step = features
    else:
        weight_scales += (weight_row if PER_CHANNEL else first_feature // GROUP) * scale_columns
        scale_step = (scale_columns > 1).to(tl.int32)
    if QUANTIZE_TO is None:
        scales += token_row

    # Matrix units want 64 rows or more on the left, so few tokens go on the right.
    total = tl.zeros(
        (TILE_FEATURES, TILE_TOKENS) if SWAP else (TILE_TOKENS, TILE_FEATURES), tl.float32
    )
    if WEIGHT == "Q3_K":
        total = multiply_q3k_halves(
            codes, scales, weight, weight_scales, first_group, group_count, pitch, total, SWAP
        )
    else:
        column = first_group * GROUP + tl.arange(0, GROUP)
        a_codes, b_codes = codes[:, None] + column[None, :], weight[:, None] + column[None, :]
        for step in range(group_count):
            a, b = tl.load(a_codes), tl.load(b_codes, mask=is_feature)
            if QUANTIZE_TO is None:
                token_scale = tl.load(scales + (first_group + step) * pitch)
            else:
                a, token_scales = quantize_tile(a.to(tl.float32), QUANTIZE_TO)
                token_scale = token_scales.reshape(TILE_TOKENS)
            # Indexed, since Triton 3.6 cannot carry a scalar pointer round a loop on AMD.
            weight_scale = tl.load(weight_scales + (first_group + step) * scale_step)
            if WEIGHT == "MXFP8":  # its word has an exponent for each span
                exponents = (
                    weight_scale[:, None] >> (tl.arange(0, GROUP) // SPAN * 8)[None, :]
                ) & 0xFF
                powers = (exponents << 23).to(tl.float32, bitcast=True)
                b = (as_operand(b, DECODE=True).to(tl.float32) * powers).to(a.dtype)
            elif a.dtype.is_floating():  # a weight-only layer. Each such type holds every code.
                b = as_operand(b, DECODE=True).to(a.dtype)
            else:
                a, b = as_operand(a, DECODE), as_operand(b, DECODE)
            if WEIGHT == "MXFP8":
                scale = token_scale[:, None]
            elif PER_CHANNEL:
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


@triton.jit
def own_groups(depth: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first, and how many. The grid's second axis splits the depth."""
    split, splits, groups = tl.program_id(1), tl.num_programs(1), depth // GROUP
    first = split * groups // splits
    return first.to(tl.int64), (split + 1) * groups // splits - first


@triton.jit(do_not_specialize=["tokens", "pitch", "scale_columns"])
def gemm_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    tokens: int,
    pitch: int,
    features: int,
    depth: int,
    scale_columns: int,
    WEIGHT: tl.constexpr,
    QUANTIZE_TO: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    DECODE: tl.constexpr,
    SWAP: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
) -> None:
    """The grid is (tiles, splits). Only a split GEMM has `partials`, [splits, tokens, features]."""
    token_tile, feature_tile = locate_tile(
        tl.cdiv(tokens, TILE_TOKENS), tl.cdiv(features, TILE_FEATURES)
    )
    first_token = token_tile * TILE_TOKENS
    token = first_token + tl.arange(0, TILE_TOKENS)
    feature = (feature_tile * TILE_FEATURES + tl.arange(0, TILE_FEATURES))[None, :]
    first_group, group_count = own_groups(depth)
    total = multiply_tile(
        codes,
        scales,
        weight,
        weight_scales,
        token_row=tl.minimum(token, tokens - 1),
        first_feature=feature_tile * TILE_FEATURES,
        first_group=first_group,
        group_count=group_count,
        pitch=pitch,
        features=features,
        depth=depth,
        scale_columns=scale_columns,
        WEIGHT=WEIGHT,
        QUANTIZE_TO=QUANTIZE_TO,
        PER_CHANNEL=PER_CHANNEL,
        DECODE=DECODE,
        SWAP=SWAP,
        TILE_TOKENS=TILE_TOKENS,
        TILE_FEATURES=TILE_FEATURES,
    )
    place = token[:, None] * features + feature
    is_inside = (token < tokens)[:, None] & (feature < features)
    if partials is None:
        tl.store(out + place, total.to(out.dtype.element_ty), mask=is_inside)
    else:
        size, splits = tl.cast(tokens, tl.int64) * features, tl.num_programs(1)
        tl.store(partials + tl.program_id(1) * size + place, total, mask=is_inside)
        if arrives_last(arrivals + tl.program_id(0), splits):
            for first in range(first_token, tl.minimum(first_token + TILE_TOKENS, tokens), ROWS):
                row = (first + tl.arange(0, ROWS))[:, None]
                mask = (row < tokens) & (feature < features)
                sums = sum_splits(partials + row * features + feature, mask, splits, size)
                tl.store(out + row * features + feature, sums.to(out.dtype.element_ty), mask=mask)
