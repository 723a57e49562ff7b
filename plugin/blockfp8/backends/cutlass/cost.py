"""A model of a GEMM's time, in cycles of an SM. It is arithmetic on a card's published rates.

It only has to rank. Where it is wrong for a card, the tuner's measurements overrule it.
"""

import math
from typing import NamedTuple

from blockfp8.backends.variants import Gemm
from blockfp8.formats.fp8 import GROUP, ceil_div


class Rates(NamedTuple):
    """For each SM and cycle."""

    products: float  # on the tensor cores
    l2_bytes: float
    memory_bytes: float  # its share


# Of an H100, a B200 and an RTX 5090, by the major number of their compute capability.
RATES = {9: Rates(4096, 44, 13.4), 10: Rates(8192, 64, 28), 12: Rates(1024, 20, 4.4)}
PROMOTED_PRODUCTS = 5600  # the most whose sums an SM's other cores can scale and add in a cycle
SATURATING_SHARE = 0.85  # of the SMs, below which too few loads are in flight to fill the memory
# One token on fewer SMs than this share must win a timing to be chosen.
LEAST_BUSY_SHARE, STARVED_COST = 0.75, 1.6
LATENCY, STAGES = 1600, 5  # of a load from memory, and how many groups are in flight
SMS_PER_GPC = 16  # a cluster lies within one


class Tile(NamedTuple):
    """What one thread block does at a time."""

    tokens: int
    features: int
    group_cycles: float  # for one group, if its operands are in L2
    end_cycles: float  # for its epilogue
    splits: int = 1
    blocks_per_sm: int = 1


def overlapped(first: float, second: float) -> float:
    """Two kinds of work overlap well, but not wholly."""
    return max(first, second) + 0.2 * min(first, second)


def group_cycles(rates: Rates, area: int, loaded_rows: float, is_native: bool = False) -> float:
    products = area * GROUP / rates.products
    if not is_native:  # the tensor cores also start and drain for each group
        products = max(products, area * GROUP / PROMOTED_PRODUCTS) + 60
    return max(overlapped(products, loaded_rows * GROUP / rates.l2_bytes), LATENCY / STAGES)


def active_experts(gemm: Gemm) -> float:
    """If routing is even."""
    chance = min(1, gemm.routes_per_token / gemm.experts)
    return max(1, gemm.experts * (1 - (1 - chance) ** gemm.tokens))


def rows_of_tiles(gemm: Gemm, tile_tokens: int) -> float:
    """For each active expert."""
    if gemm.experts == 1 or gemm.tokens <= tile_tokens:
        return ceil_div(gemm.tokens, tile_tokens)
    rows = gemm.tokens * gemm.routes_per_token / active_experts(gemm)
    # Real routing is uneven, so some experts overflow a tile that holds the average.
    return max(rows / tile_tokens + 0.5, 1 + 0.4 * min(1, rows / tile_tokens) ** 2)


def cycles(gemm: Gemm, tile: Tile, rates: Rates, sm_count: int) -> float:
    """Tiles run in waves, each bound by its SMs or by the weights that it reads from memory."""
    down = rows_of_tiles(gemm, tile.tokens)
    tiles = math.ceil(
        round(active_experts(gemm) * down * ceil_div(gemm.features, tile.features), 3)
    )
    groups = ceil_div(gemm.depth // GROUP, tile.splits)
    blocks = sm_count * tile.blocks_per_sm
    clusters = blocks // tile.splits
    if tile.splits > 2 and sm_count >= SMS_PER_GPC:
        clusters = sm_count // SMS_PER_GPC * (SMS_PER_GPC * tile.blocks_per_sm // tile.splits)

    def wave(count: int) -> float:
        busy = count * tile.splits
        on_sms = math.ceil(busy / sm_count) * groups * tile.group_cycles
        rate = rates.memory_bytes * min(sm_count, busy / SATURATING_SHARE)
        from_memory = (
            count * min(tile.features, gemm.features) * gemm.depth / max(1, down / 1.1) / rate
        )
        return overlapped(on_sms, from_memory) + tile.end_cycles

    whole, rest = divmod(tiles, max(1, clusters))
    total = whole * wave(max(1, clusters)) + (wave(rest) if rest else 0)
    is_starved = gemm.tokens == 1 and tiles * tile.splits < LEAST_BUSY_SHARE * sm_count
    return total * (STARVED_COST if is_starved else 1)
