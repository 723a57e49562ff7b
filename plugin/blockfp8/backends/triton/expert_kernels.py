"""The Triton kernels of a layer of experts. A route is one of a token's choices of expert.

Activations stay in the order of their routes. Only a list of route numbers is sorted by expert.
No kernel is specialised on `ids` or `weights`, since a later chunk of them may be misaligned.
"""

import triton
import triton.language as tl

from blockfp8.backends.triton.kernels import GROUP, multiply_tile, quantize_tile, row_bytes


@triton.jit
def expert_of(ids: tl.tensor, expert_map: tl.tensor, route: tl.tensor, routes: int) -> tl.tensor:
    chosen = tl.load(ids + route, mask=route < routes, other=-1)
    if expert_map is not None:
        chosen = tl.load(expert_map + chosen, mask=chosen >= 0, other=chosen)
    return chosen


@triton.jit(do_not_specialize=["routes", "ids", "local_ids"])
def sort_routes_kernel(
    ids: tl.tensor,
    expert_map: tl.tensor,
    local_ids: tl.tensor,
    sorted_routes: tl.tensor,
    first_slots: tl.tensor,
    routes: int,
    TILE: tl.constexpr,
) -> None:
    """Each program lists one expert's routes. An extra one records where the last list ends."""
    expert = tl.program_id(0)
    slot = tl.full((), 0, tl.int32)
    for first in range(0, routes, TILE):
        route = first + tl.arange(0, TILE)
        chosen = expert_of(ids, expert_map, route, routes)
        if expert_map is not None:
            tl.store(local_ids + route, chosen, mask=(route < routes) & (expert == 0))
        slot += tl.sum(((chosen >= 0) & (chosen < expert)).to(tl.int32))
    tl.store(first_slots + expert, slot)

    for first in range(0, routes, TILE):
        route = first + tl.arange(0, TILE)
        is_ours = (expert_of(ids, expert_map, route, routes) == expert).to(tl.int32)
        tl.store(sorted_routes + slot + tl.cumsum(is_ours) - 1, route, mask=is_ours == 1)
        slot += tl.sum(is_ours)


@triton.jit(do_not_specialize=["experts", "routes_per_row", "pitch", "scale_rows", "scale_columns"])
def grouped_gemm_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    sorted_routes: tl.tensor,
    first_slots: tl.tensor,
    experts: int,
    routes_per_row: int,
    pitch: int,
    features: int,
    depth: int,
    scale_rows: int,
    scale_columns: int,
    EXPERTS: tl.constexpr,
    Q3K: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    DECODE: tl.constexpr,
    SWAP: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
) -> None:
    """out[route] = codes[route // routes_per_row] @ its expert's weight^T.

    The grid has as many token tiles as the worst routing needs. Those left over do nothing.
    """
    feature_tiles = tl.cdiv(features, TILE_FEATURES)
    token_tile = tl.program_id(0) // feature_tiles
    first_feature = (tl.program_id(0) % feature_tiles).to(tl.int64) * TILE_FEATURES

    each = tl.arange(0, EXPERTS)
    starts = tl.load(first_slots + each, mask=each < experts, other=0)
    ends = tl.load(first_slots + each + 1, mask=each < experts, other=0)
    tiles = tl.cdiv(ends - starts, TILE_TOKENS)
    is_earlier = tl.cumsum(tiles) <= token_tile
    expert = tl.sum(is_earlier.to(tl.int64))
    if expert < experts:
        tile_in_expert = token_tile - tl.sum(tl.where(is_earlier, tiles, 0))
        end = tl.load(first_slots + expert + 1)
        slot = (
            tl.load(first_slots + expert) + tile_in_expert * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
        )
        route = tl.load(sorted_routes + tl.minimum(slot, end - 1))
        total = multiply_tile(
            codes,
            scales,
            weight + expert * features * row_bytes(depth, Q3K),
            weight_scales + expert * scale_rows * scale_columns,
            token_row=(route // routes_per_row).to(tl.int64),
            first_feature=first_feature,
            first_group=tl.full((), 0, tl.int64),
            group_count=depth // GROUP,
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
        feature = first_feature + tl.arange(0, TILE_FEATURES)
        tl.store(
            out + route.to(tl.int64)[:, None] * features + feature[None, :],
            total.to(out.dtype.element_ty),
            mask=(slot < end)[:, None] & (feature < features)[None, :],
        )


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        gate = tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        gate = 0.5 * (1 + tl.erf(x * 0.70710678))
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        gate = tl.sigmoid(2 * 0.79788456 * (x + 0.044715 * x * x * x))  # (1 + tanh) / 2
    return x * gate


@triton.jit(do_not_specialize=["routes", "experts", "pitch", "ids"])
def activate_kernel(
    products: tl.tensor,
    ids: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    routes: int,
    experts: int,
    pitch: int,
    width: int,
    ACTIVATION: tl.constexpr,
    Q3K: tl.constexpr,
    SIZE: tl.constexpr,
    POW2: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> None:
    """Quantizes activation(gate) * up. The grid is (tiles of routes, groups)."""
    route = tl.program_id(0).to(tl.int64) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    group = tl.program_id(1).to(tl.int64)
    column = group * SIZE + tl.arange(0, SIZE)
    chosen = tl.load(ids + route, mask=route < routes, other=-1)
    is_routed = (chosen >= 0) & (chosen < experts)

    products += route[:, None] * (2 * width) + column[None, :]
    gate = tl.load(products, mask=is_routed[:, None], other=0.0).to(tl.float32)
    up = tl.load(products + width, mask=is_routed[:, None], other=0.0).to(tl.float32)
    gated = activate(gate, ACTIVATION) * up
    tile_codes, scale = quantize_tile(gated, codes.dtype.element_ty, Q3K, POW2)
    tl.store(scales + group * pitch + route, scale, mask=is_routed)
    tl.store(codes + route[:, None] * width + column[None, :], tile_codes, mask=is_routed[:, None])


@triton.jit(do_not_specialize=["experts", "top_k", "ids", "weights"])
def combine_kernel(
    products: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    experts: int,
    top_k: int,
    features: int,
    TILE: tl.constexpr,
) -> None:
    """Adds up each token's routes in their own order. The grid is (tokens, tiles of features)."""
    token = tl.program_id(0).to(tl.int64)
    feature = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    for choice in range(top_k):
        route = token * top_k + choice
        chosen = tl.load(ids + route)
        is_routed = (chosen >= 0) & (chosen < experts)
        product = tl.load(
            products + route * features + feature, mask=is_routed & (feature < features)
        )
        without_expert = tl.where(chosen == -1, 0.0, float("nan"))
        total += tl.where(
            is_routed, tl.load(weights + route) * product.to(tl.float32), without_expert
        )
    tl.store(
        out + token * features + feature, total.to(out.dtype.element_ty), mask=feature < features
    )
