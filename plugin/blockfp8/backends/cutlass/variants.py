"""The kernels of csrc/cuda as variants, each with the ways in which it can run a GEMM."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import product
from typing import Any

import torch

from blockfp8.backends.cutlass.cost import (
    RATES,
    SMS_PER_GPC,
    Tile,
    cycles,
    group_cycles,
    rows_of_tiles,
)
from blockfp8.backends.variants import Gemm, Launch, Variant, Work
from blockfp8.formats import fp8, mxfp8
from blockfp8.formats.fp8 import GROUP, ceil_div

# As in csrc/cuda/gemm/problem.h.
MOST_EXPERTS, MOST_UNSORTED_ROUTES, PORTABLE_CLUSTER = 1024, 512, 8
# Up to so many tokens, a narrow kernel can spare the quantizer its launch.
MOST_QUANTIZED_DENSE, MOST_QUANTIZED_GATED = 8, 32
MOST_DECODE_TOKENS = 64
L2_WEIGHT_BYTES = 24 << 20  # a larger weight does not stay in L2 from one wave to the next


@dataclass(frozen=True, kw_only=True)
class Tiled(Variant):
    major: int  # of the compute capability that it is for
    tile_tokens: int
    tile_features: int


class Scaling(IntEnum):
    """As in csrc/cuda/gemm/problem.h."""

    PROMOTED, NATIVE, MX = range(3)


@dataclass(frozen=True, kw_only=True)
class Own(Tiled):
    """A kernel of csrc/cuda/gemm."""

    scaling: Scaling

    @property
    def is_native(self) -> bool:
        return self.scaling is not Scaling.PROMOTED

    def tiling(self, launch: Launch) -> tuple[int, int, int, int]:
        """Tokens, features, the blocks of a cluster, and the scaling, for the op."""
        raise NotImplementedError


class Narrow(Own):
    """csrc/cuda/gemm/narrow.cu. A launch's `setting` divides the tile's features."""

    def launches(self, gemm: Gemm, sm_count: int) -> Iterator[Launch]:
        may_read_twice = self.tile_tokens < gemm.tokens <= MOST_DECODE_TOKENS
        if gemm.experts > MOST_EXPERTS:
            return
        most_splits = max(1, min(PORTABLE_CLUSTER, gemm.depth // GROUP // 2))
        # A gated tile cannot be narrower, so one token needs a GPC's worth of blocks for each.
        is_server = self.major <= 10  # with twice sm120's shared memory, and clusters of 16
        if gemm.is_gated and self.tile_tokens <= 16 and is_server and sm_count >= 8 * SMS_PER_GPC:
            most_splits = min(SMS_PER_GPC, gemm.depth // GROUP)
        rates, blocks_per_sm = RATES[self.major], 2 if self.tile_tokens <= 32 and is_server else 1
        divisors = (1,) if gemm.is_gated else (1, 2, 4, 8)
        passes, rows = 1 + gemm.is_gated, min(self.tile_tokens, 1 + gemm.rows_per_expert)
        for splits, divisor in product(range(1, most_splits + 1), divisors):
            features = self.tile_features // divisor
            # The weights are the tensor cores' slow operand, however few the tokens.
            group = group_cycles(
                rates, (self.tile_tokens + 24) * GROUP, features + rows, self.is_native
            )
            end = 300 + 6 * self.tile_tokens + (400 + 20 * splits if splits > 1 else 0)
            tile = Tile(
                self.tile_tokens, passes * features, passes * group, end, splits, blocks_per_sm
            )
            cost = cycles(gemm, tile, rates, sm_count)
            if may_read_twice:
                # A weight with more tokens than a tile holds would be read more than once.
                cost *= 1.65 * rows_of_tiles(gemm, self.tile_tokens)
            quantizes = gemm.is_gated and gemm.tokens <= MOST_QUANTIZED_GATED
            yield Launch(self, gemm.operands, cost, splits, quantizes, divisor)
            if self.work is Work.LINEAR and gemm.tokens <= MOST_QUANTIZED_DENSE:
                # It saves a launch, but the quantizer no longer hides the first loads of weights.
                yield Launch(self, gemm.operands, 1.02 * cost, splits, True, divisor)

    def tiling(self, launch: Launch) -> tuple[int, int, int, int]:
        return (
            self.tile_tokens,
            self.tile_features // launch.setting,
            launch.splits,
            self.scaling,
        )


class Wide(Own):
    """csrc/cuda/gemm/wide.cu. A launch's `setting` is how many blocks share their weights."""

    def launches(self, gemm: Gemm, sm_count: int) -> Iterator[Launch]:
        if gemm.experts > MOST_EXPERTS:
            return
        tokens, features, rates = self.tile_tokens, self.tile_features, RATES[self.major]
        for blocks in (1, 2) if self.work is Work.LINEAR and self.major <= 10 else (1,):
            group = group_cycles(
                rates, tokens * features, tokens + features / blocks, self.is_native
            )
            tile = Tile(tokens, features, group, 500 + 4 * features + 200 * blocks)
            whole_pairs = gemm._replace(tokens=ceil_div(gemm.tokens, 2 * tokens) * 2 * tokens)
            cost = cycles(whole_pairs if blocks == 2 else gemm, tile, rates, sm_count)
            yield Launch(self, gemm.operands, cost, setting=blocks)

    def tiling(self, launch: Launch) -> tuple[int, int, int, int]:
        return self.tile_tokens, self.tile_features, launch.setting, self.scaling


@dataclass(frozen=True, kw_only=True)
class Builder(Tiled):
    """A row of csrc/cuda/builder/table.h. A launch's `setting` is its L2 swizzle."""

    row: int
    cluster: tuple[int, int]  # along the tokens and the features

    def launches(self, gemm: Gemm, sm_count: int) -> Iterator[Launch]:
        tokens, features, rates = self.tile_tokens, self.tile_features, RATES[self.major]
        sms = self.cluster[0]  # that share a tile
        group = group_cycles(
            rates, tokens * features // sms, (tokens / self.cluster[1] + features) / sms
        )
        cost = cycles(gemm, Tile(tokens, features, group, 1500), rates, max(1, sm_count // sms))
        if self.work is Work.FUSED_EXPERTS:  # it writes and reads each token's rows twice more
            yield Launch(self, gemm.operands, 1.3 * cost)
            return
        yield Launch(self, gemm.operands, 1.1 * cost)
        # Hopper's scheduler would round both counts of clusters up to a multiple of the swizzle.
        counts = ceil_div(gemm.tokens, tokens), ceil_div(gemm.features, features * self.cluster[1])
        for swizzle in 8, 4, 2:
            divides = all(count % swizzle == 0 for count in counts) or self.major > 9
            if divides and min(counts) >= swizzle:
                helps = gemm.features * gemm.depth > L2_WEIGHT_BYTES
                yield Launch(self, gemm.operands, (1.05 if helps else 1.12) * cost, setting=swizzle)
                return


_TAKES: dict[str, Any] = {
    "activations": (fp8.E4M3, fp8.E4M3_POW2),
    "uses_fp8_tensor_cores": True,
}


# The more SMs a card has, the more widths it takes to fill their waves.
_WIDE_FEATURES: dict[int, Sequence[int]] = {
    9: (64, 96, 128, 160, 192, 256),
    10: (*range(64, 193, 16), 224, 256),
    12: range(64, 129, 16),
}


def own_variants(major: int) -> Iterator[Variant]:
    """The tiles that csrc/cuda/gemm/narrow.cu and wide.cu are compiled with."""
    narrow = (16, 32, 64) if major == 10 else (8, 16, 32, 64)
    wide = _WIDE_FEATURES[major]
    tiles: list[tuple[type[Own], int, int]] = [(Narrow, tokens, 128) for tokens in narrow]
    tiles += [(Wide, 128, features) for features in wide]
    for (kind, tokens, features), scaling in product(
        tiles, Scaling if major > 9 else [Scaling.PROMOTED]
    ):
        name = f"{kind.__name__.lower()}-{tokens}x{features}{('', '-native', '-mx')[scaling]}"
        record: dict[str, Any] = _TAKES | {
            "weights": (fp8.BLOCKWISE, fp8.PER_CHANNEL),
            "dtypes": (torch.bfloat16, torch.float16),
            "needs_pow2": scaling is Scaling.NATIVE,
            "scaling": scaling,
            "major": major,
            "tile_tokens": tokens,
            "tile_features": features,
        }
        if scaling is Scaling.MX:
            record |= {"weights": (mxfp8.ENCODING,), "activations": (mxfp8.ACTIVATIONS,)}
        yield kind(name=name, work=Work.LINEAR, **record)
        # On sm120, the sums of gate and up for 64 tokens would leave no room for the stages.
        if features == wide[-1] if kind is Wide else tokens < 64 or major < 12:
            yield kind(name=f"{name}-grouped", work=Work.GROUPED, **record)


def builder_variants(major: int) -> Iterator[Variant]:
    table = torch.ops.blockfp8.builder_table(major)
    for first in range(0, len(table), 6):
        row, is_grouped, tokens, features, *cluster = table[first : first + 6]
        yield Builder(
            name=f"builder-{tokens}x{features}{'-experts' if is_grouped else ''}",
            work=Work.FUSED_EXPERTS if is_grouped else Work.LINEAR,
            weights=(fp8.BLOCKWISE,),
            dtypes=(torch.bfloat16,),
            row=row,
            tile_tokens=tokens,
            tile_features=features,
            cluster=(cluster[0], cluster[1]),
            major=major,
            **_TAKES,
        )
