"""The Triton GEMM's variants, and the constants that each is compiled with."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from blockfp8.backends.variants import Gemm, Launch, Variant, Work
from blockfp8.formats import fp8, q3k
from blockfp8.formats.base import ActivationFormat, Encoding
from blockfp8.formats.fp8 import GROUP, ceil_div

MOST_NARROW_TOKENS = 32


@dataclass(frozen=True, kw_only=True)
class Tiling(Variant):
    is_narrow: bool  # then the operands are swapped
    tile_tokens: int
    tile_features: int

    def tiles(self, tokens: int, features: int) -> int:
        return ceil_div(tokens, self.tile_tokens) * ceil_div(features, self.tile_features)

    def launches(self, gemm: Gemm, sm_count: int) -> Iterator[Launch]:
        """These costs only rank: FP8 tensor cores first, then the tile that suits the tokens."""
        suits = self.is_narrow == (gemm.rows_per_expert <= MOST_NARROW_TOKENS)
        cost = (1 if self.uses_fp8_tensor_cores else 2) * (1 if suits else 1.5)
        # The depth is split where the tiles alone would leave the GPU idle.
        tiles = self.tiles(gemm.tokens, gemm.features) or 1
        splits = min(2 * sm_count // tiles, gemm.depth // GROUP // 4)
        if splits > 1 and self.work is Work.LINEAR:
            yield Launch(self, gemm.operands, 0.8 * cost, splits)
        yield Launch(self, gemm.operands, cost)

    def constants(self, weight: Encoding) -> dict[str, int]:
        return {
            "Q3K": weight.format is q3k.FORMAT,
            "PER_CHANNEL": weight.block[0] == 1,
            "DECODE": not self.uses_fp8_tensor_cores,
            "SWAP": self.is_narrow,
            "TILE_TOKENS": self.tile_tokens,
            "TILE_FEATURES": self.tile_features,
        }

    def options(self) -> dict[str, int]:
        return {"num_warps": 4, "num_stages": 4 if self.is_narrow else 3}


def _tilings(kind: str, **takes: Any) -> Iterator[Tiling]:
    for size, tokens, features in ("narrow", 16, 64), ("wide", 64, 128):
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
    *_tilings("weight-only", weights=_FP8, activations=(fp8.UNQUANTIZED,)),
    *_tilings("q3k", weights=(q3k.ENCODING,), activations=(q3k.INT8,)),
]


def quantizer_constants(format: ActivationFormat) -> dict[str, int]:
    return {"Q3K": format is q3k.INT8, "SIZE": format.group, "POW2": format.pow2, "TILE_TOKENS": 16}
