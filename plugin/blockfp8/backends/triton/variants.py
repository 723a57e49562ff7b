"""The Triton GEMM's variants, and the constants that each is compiled with."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from blockfp8.backends.variants import Gemm, Launch, Variant, Work
from blockfp8.formats import fp8, mxfp8, q3k
from blockfp8.formats.base import Encoding
from blockfp8.formats.fp8 import GROUP, ceil_div

NARROW_TOKENS, MOST_QUANTIZED_TOKENS, LEAST_SPLIT_GROUPS = 16, 8, 3


@dataclass(frozen=True, kw_only=True)
class Tiling(Variant):
    """A launch's `setting` divides the tile's features."""

    is_narrow: bool  # then the operands are swapped
    tile_tokens: int
    tile_features: int

    def tiles(self, tokens: int, features: int) -> int:
        return ceil_div(tokens, self.tile_tokens) * ceil_div(features, self.tile_features)

    def grouped_token_tiles(self, routes: int, experts: int) -> int:
        """For the worst routing, in which each expert's last tile has a single row."""
        begun = min(experts, routes)
        return begun + (routes - begun) // self.tile_tokens

    def launches(self, gemm: Gemm, sm_count: int) -> Iterator[Launch]:
        """These costs only rank: FP8 tensor cores first, then the tile that suits the tokens."""
        is_linear = self.work is Work.LINEAR
        # An expert with more rows than a tile holds would be read twice, and routing is uneven.
        is_few = gemm.tokens <= NARROW_TOKENS or gemm.rows_per_expert <= NARROW_TOKENS / 2
        cost = (1 if self.uses_fp8_tensor_cores else 2) * (1 if self.is_narrow == is_few else 1.5)
        active = min(gemm.experts, math.ceil(gemm.tokens * gemm.routes_per_token))
        tiles = active * self.tiles(math.ceil(gemm.rows_per_expert), gemm.features) or 1
        if is_linear or gemm.is_gated:
            if (splits := self._splits(tiles, gemm.depth // GROUP, sm_count)) > 1:
                yield Launch(self, gemm.operands, 0.8 * cost, splits)
        elif self.is_narrow and tiles < sm_count:  # down cannot split, so its tiles are halved
            yield Launch(self, gemm.operands, 0.8 * cost, setting=2)
        yield Launch(self, gemm.operands, cost)
        is_e4m3 = gemm.operands.activations in _E4M3
        if is_linear and self.is_narrow and is_e4m3 and gemm.tokens <= MOST_QUANTIZED_TOKENS:
            # It saves a launch, but every tile quantizes the tokens again.
            yield Launch(self, gemm.operands, 1.1 * cost, quantizes=True)

    def _splits(self, tiles: int, groups: int, sm_count: int) -> int:
        """Narrow tiles need two programs an SM to fill the memory bus. Wide ones fill waves."""
        most = ceil_div(groups, LEAST_SPLIT_GROUPS)
        if self.is_narrow:
            return min(2 * sm_count // tiles, most)

        def duration(splits: int) -> float:
            # To store a tile's sums and read them again moves as much as three groups do.
            return ceil_div(tiles * splits, sm_count) * (groups / splits + 3 * (splits > 1))

        return min(range(1, min(most, 1 + 4 * sm_count // tiles) + 1), key=duration, default=1)

    def constants(self, weight: Encoding) -> dict[str, object]:
        return {
            "WEIGHT": weight.format.name,
            "PER_CHANNEL": weight.block[0] == 1,
            "DECODE": not self.uses_fp8_tensor_cores,
            "SWAP": self.is_narrow,
            "TILE_TOKENS": self.tile_tokens,
            "TILE_FEATURES": self.tile_features,
        }

    def options(self) -> dict[str, int]:
        # With four warps, a wide tile has no registers left in which to decode.
        warps = 4 if self.is_narrow or self.uses_fp8_tensor_cores else 8
        return {"num_warps": warps, "num_stages": 4 if self.is_narrow else 3}


def tiling_of(launch: Launch) -> Tiling:
    tiling = launch.variant
    assert isinstance(tiling, Tiling)
    if launch.setting == 1:
        return tiling
    return replace(tiling, tile_features=tiling.tile_features // launch.setting)


def _tilings(kind: str, **takes: Any) -> Iterator[Tiling]:
    for size, tokens, features in ("narrow", NARROW_TOKENS, 64), ("wide", 64, 128):
        if kind == "weight-only" and size == "wide":  # float32 would not fit in shared memory
            takes["dtypes"] = _16_BITS
        takes |= {"is_narrow": size == "narrow", "tile_tokens": tokens, "tile_features": features}
        yield Tiling(name=f"{kind}-{size}", work=Work.LINEAR, **takes)
        yield Tiling(name=f"{kind}-{size}-grouped", work=Work.GROUPED, **takes)


_16_BITS = torch.bfloat16, torch.float16
_FP8, _E4M3 = (fp8.BLOCKWISE, fp8.PER_CHANNEL, fp8.PER_GROUP), (fp8.E4M3, fp8.E4M3_POW2)
VARIANTS = [
    # FP8 tensor cores sum too coarsely for a float32 result. The others decode to float16.
    *_tilings("fp8", weights=_FP8, activations=_E4M3, dtypes=_16_BITS, uses_fp8_tensor_cores=True),
    *_tilings("fp16", weights=_FP8, activations=_E4M3),
    *_tilings("mx", weights=(mxfp8.ENCODING,), activations=(mxfp8.ACTIVATIONS,)),
    *_tilings("weight-only", weights=(*_FP8, mxfp8.ENCODING), activations=(fp8.UNQUANTIZED,)),
    *_tilings("q3k", weights=(q3k.ENCODING,), activations=(q3k.INT8,)),
]
