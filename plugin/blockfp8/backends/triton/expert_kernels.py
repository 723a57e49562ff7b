"""The Triton kernels of a layer of experts. A route is one of a token's choices of expert.

Activations stay in the order of their routes. Only a list of route numbers is sorted by expert.
No kernel is specialised on `ids` or `weights`, since a later chunk of them may be misaligned.
"""

import triton
import triton.language as tl

from blockfp8.backends.triton.gemm_kernels import (
    arrives_last,
    multiply_tile,
    own_groups,
    row_bytes,
    sum_splits,
)
from blockfp8.backends.triton.quantize_kernels import (
    GROUP,
    ROWS,
    clear,
    quantize_group,
    store_quantized,
)

SORT_TILE = tl.constexpr(1024)


@triton.jit
def sort_routes(
    ids: tl.tensor,
    expert_map: tl.tensor,
    local_ids: tl.tensor,
    sorted_routes: tl.tensor,
    counts: tl.tensor,
    routes: tl.tensor,
    experts: tl.tensor,
    all_experts: tl.tensor,
    EXPERTS: tl.constexpr,
) -> None:
    """A counting sort, in one program. `counts` has room for a cursor for each expert after them.

    An expert's routes come in any order, on which no row's result depends.
    """
    each, cursors = tl.arange(0, EXPERTS), counts + experts
    tl.store(counts + each, 0, mask=each < experts)
    tl.debug_barrier()
    for first in range(0, routes, SORT_TILE):
        route = first + tl.arange(0, SORT_TILE)
        chosen = tl.load(ids + route, mask=route < routes, other=-1)
        if expert_map is not None:
            chosen = tl.load(
                expert_map + chosen, mask=(chosen >= 0) & (chosen < all_experts), other=chosen
            )
        tl.store(local_ids + route, chosen, mask=route < routes)
        tl.atomic_add(counts + chosen, 1, (chosen >= 0) & (chosen < experts), "relaxed", "cta")
    tl.debug_barrier()
    sizes = tl.load(counts + each, mask=each < experts, other=0, volatile=True)
    tl.store(cursors + each, tl.cumsum(sizes) - sizes, mask=each < experts)
    tl.debug_barrier()
    for first in range(0, routes, SORT_TILE):
        route = first + tl.arange(0, SORT_TILE)
        chosen = tl.load(local_ids + route, mask=route < routes, other=-1)
        is_here = (chosen >= 0) & (chosen < experts)
        slot = tl.atomic_add(cursors + chosen, 1, is_here, "relaxed", "cta")
        tl.store(sorted_routes + slot, route, mask=is_here)


@triton.jit(
    do_not_specialize=[
        "arrival_count",
        "ids",
        "routes",
        "experts",
        "all_experts",
        "tokens",
        "pitch",
    ]
)
def route_kernel(
    arrivals: tl.tensor,
    arrival_count: int,
    ids: tl.tensor,
    expert_map: tl.tensor,
    local_ids: tl.tensor,
    sorted_routes: tl.tensor,
    counts: tl.tensor,
    routes: int,
    experts: int,
    all_experts: int,
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    tokens: int,
    pitch: int,
    columns: int,
    depth: int,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    lead: int,
    FORMAT: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    """The first program sorts the routes, while the others quantize any real tokens."""
    clear(arrivals, arrival_count)
    program = tl.program_id(0).to(tl.int64) - 1
    if program < 0:
        if ids is not None:
            sort_routes(
                ids,
                expert_map,
                local_ids,
                sorted_routes,
                counts,
                routes,
                experts,
                all_experts,
                EXPERTS,
            )
    elif x is not None:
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


@triton.jit
def combine_tile(
    products: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    token: tl.tensor,
    feature: tl.tensor,
    tokens: tl.tensor,
    features: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
) -> None:
    """Adds up each token's routes in their own order. `token` is a column, and `feature` a row."""
    total = tl.zeros((token.shape[0], feature.shape[1]), tl.float32)
    for first in range(0, top_k, 4):
        for i in tl.static_range(4):  # whose loads are in flight together
            route = token * top_k + first + i
            chosen = tl.load(ids + route, mask=(token < tokens) & (first + i < top_k), other=-1)
            is_routed = (chosen >= 0) & (chosen < experts)
            place, mask = products + route * features + feature, is_routed & (feature < features)
            product = tl.load(place, mask, cache_modifier=".cg").to(tl.float32)
            weighted = tl.load(weights + route, mask=is_routed) * product
            total += tl.where(is_routed, weighted, tl.where(chosen == -1, 0.0, float("nan")))
    mask = (token < tokens) & (feature < features)
    tl.store(out + token * features + feature, total.to(out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["experts", "top_k", "weights"])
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
    """The grid is (tokens, tiles of features)."""
    token = tl.full((1, 1), tl.program_id(0), tl.int64)
    feature = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    combine_tile(
        products, ids, weights, out, token, feature, tl.num_programs(0), features, experts, top_k
    )


@triton.jit
def route_at(sorted_routes: tl.tensor, slot: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Slots past the end give the last one's. Masked rows are their own routes."""
    route = tl.minimum(slot, end - 1)
    if sorted_routes is not None:
        route = tl.load(sorted_routes + route)
    return route.to(tl.int64)


@triton.jit(
    do_not_specialize=[
        *("routes", "experts", "routes_per_row", "pitch", "scale_rows", "scale_columns"),
        *("gated_pitch", "weights", "tokens_to_combine"),
    ]
)
def grouped_gemm_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    products: tl.tensor,
    sorted_routes: tl.tensor,
    counts: tl.tensor,
    arrivals: tl.tensor,
    routes: int,
    experts: int,
    routes_per_row: int,
    pitch: int,
    features: int,
    depth: int,
    scale_rows: int,
    scale_columns: int,
    EXPERTS: tl.constexpr,
    WEIGHT: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    DECODE: tl.constexpr,
    SWAP: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
    # With these, the products are the gate's and then up's, and become the input of down.
    gated_codes: tl.tensor = None,
    gated_scales: tl.tensor = None,
    gated_pitch: int = 0,
    ACTIVATION: tl.constexpr = None,
    FORMAT: tl.constexpr = None,
    REAL: tl.constexpr = None,
    # With these, they are those of down, and are combined.
    ids: tl.tensor = None,
    weights: tl.tensor = None,
    out: tl.tensor = None,
    tokens_to_combine: int = 0,
) -> None:
    """products[split, route] = codes[route // routes_per_row] @ its expert's weight^T.

    The grid is (tiles, splits), with as many token tiles as the worst routing needs. Those left
    over do nothing.
    """
    feature_tiles = tl.cdiv(features, TILE_FEATURES)
    token_tile, feature_tile = tl.program_id(0) // feature_tiles, tl.program_id(0) % feature_tiles
    first_feature = feature_tile.to(tl.int64) * TILE_FEATURES
    feature = (first_feature + tl.arange(0, TILE_FEATURES))[None, :]

    each = tl.arange(0, EXPERTS)
    sizes = tl.load(counts + each, mask=each < experts, other=0)
    tiles = tl.cdiv(sizes, TILE_TOKENS)
    is_earlier = tl.cumsum(tiles) <= token_tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert < experts:
        if sorted_routes is None:
            start = expert * (routes // experts)
        else:
            start = tl.sum(tl.where(is_earlier, sizes, 0))
        first_slot = start + (token_tile - tl.sum(tl.where(is_earlier, tiles, 0))) * TILE_TOKENS
        end = tl.minimum(start + tl.load(counts + expert), first_slot + TILE_TOKENS)
        slot = first_slot + tl.arange(0, TILE_TOKENS)
        route = route_at(sorted_routes, slot, end)
        first_group, group_count = own_groups(depth)
        total = multiply_tile(
            codes,
            scales,
            weight + expert.to(tl.int64) * features * row_bytes(depth, WEIGHT),
            weight_scales + expert.to(tl.int64) * scale_rows * scale_columns,
            token_row=route // routes_per_row,
            first_feature=first_feature,
            first_group=first_group,
            group_count=group_count,
            pitch=pitch,
            features=features,
            depth=depth,
            scale_columns=scale_columns,
            WEIGHT=WEIGHT,
            QUANTIZE_TO=None,
            PER_CHANNEL=PER_CHANNEL,
            DECODE=DECODE,
            SWAP=SWAP,
            TILE_TOKENS=TILE_TOKENS,
            TILE_FEATURES=TILE_FEATURES,
        )
        size, splits = tl.cast(routes, tl.int64) * features, tl.num_programs(1)
        tl.store(
            products + tl.program_id(1) * size + route[:, None] * features + feature,
            total.to(products.dtype.element_ty),
            mask=(slot < end)[:, None] & (feature < features),
        )
        if gated_codes is not None:
            groups = features // (2 * GROUP)
            group, width = first_feature // GROUP % groups, groups * GROUP
            makers = 2 * (GROUP // TILE_FEATURES) * splits
            if arrives_last(arrivals + token_tile * groups + group, makers):
                for first in range(first_slot, end, ROWS):
                    is_used = first + tl.arange(0, ROWS) < end
                    row = route_at(sorted_routes, first + tl.arange(0, ROWS), end)
                    gates = (
                        products
                        + row[:, None] * features
                        + group * GROUP
                        + tl.arange(0, GROUP)[None, :]
                    )
                    gate = sum_splits(gates, is_used[:, None], splits, size).to(REAL)
                    up = sum_splits(gates + width, is_used[:, None], splits, size).to(REAL)
                    gated = activate(gate.to(tl.float32), ACTIVATION) * up.to(tl.float32)
                    store_quantized(
                        gated,
                        gated_codes,
                        gated_scales,
                        row,
                        group,
                        is_used,
                        is_used,
                        gated_pitch,
                        width,
                        FORMAT,
                    )

    if out is not None:
        used_tiles = tl.maximum(tl.sum(tiles), 1)  # with no route, the first still writes zeros
        if tokens_to_combine > 0 and token_tile < used_tiles:  # noqa: SIM102 (Triton evaluates both sides of an `and`)
            if arrives_last(arrivals + feature_tile, used_tiles):
                top_k = routes // tokens_to_combine
                for first in range(0, tokens_to_combine, ROWS):
                    token = (first + tl.arange(0, ROWS).to(tl.int64))[:, None]
                    combine_tile(
                        products,
                        ids,
                        weights,
                        out,
                        token,
                        feature,
                        tokens_to_combine,
                        features,
                        experts,
                        top_k,
                    )
