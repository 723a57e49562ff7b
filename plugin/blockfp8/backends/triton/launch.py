"""Chooses a Triton kernel for a problem and launches it."""

from functools import cache
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from blockfp8.backends.base import Packed, empty_activations, is_batch_invariant
from blockfp8.backends.triton.kernels import gemm_kernel, quantize_kernel, sum_splits_kernel
from blockfp8.formats import fp8, q3k
from blockfp8.formats.base import Format
from blockfp8.formats.fp8 import GROUP, ceil_div

QUANTIZE_TILE_TOKENS = 16
SUM_TILE = 256
MOST_NARROW_TOKENS = 32


class Variant(NamedTuple):
    decode: bool  # to float16, for GPUs that have no FP8 tensor cores
    swap: bool
    tile_tokens: int
    tile_features: int
    warps: int
    stages: int

    def tiles(self, tokens: int, features: int) -> int:
        return ceil_div(tokens, self.tile_tokens) * ceil_div(features, self.tile_features)

    def constants(self) -> dict[str, int]:
        return {
            "DECODE": self.decode,
            "SWAP": self.swap,
            "TILE_TOKENS": self.tile_tokens,
            "TILE_FEATURES": self.tile_features,
        }

    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


VARIANTS = {
    "fp8-narrow": Variant(False, True, 16, 64, warps=4, stages=4),
    "fp8-wide": Variant(False, False, 64, 128, warps=4, stages=3),
    "fp16-narrow": Variant(True, True, 16, 64, warps=4, stages=4),
    "fp16-wide": Variant(True, False, 64, 128, warps=4, stages=3),
}


class Gpu(NamedTuple):
    has_fp8_tensor_cores: bool
    sm_count: int
    is_batch_invariant: bool = False  # then one kernel, with no split, serves every batch


@cache
def describe(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    has_fp8 = not torch.version.hip and (properties.major, properties.minor) >= (8, 9)
    return Gpu(has_fp8, properties.multi_processor_count, is_batch_invariant())


def choose_variant(gpu: Gpu, tokens: int, dtype: torch.dtype) -> str:
    # FP8 tensor cores sum too coarsely for a float32 result.
    operands = "fp8" if gpu.has_fp8_tensor_cores and dtype != torch.float32 else "fp16"
    is_narrow = tokens <= MOST_NARROW_TOKENS and not gpu.is_batch_invariant
    return f"{operands}-{'narrow' if is_narrow else 'wide'}"


def weight_only_variant(gpu: Gpu, tokens: int, dtype: torch.dtype) -> str:
    """One that decodes. In float32, only the narrowest fits in every GPU's shared memory."""
    if dtype == torch.float32:
        gpu, tokens = gpu._replace(is_batch_invariant=False), 1
    return choose_variant(gpu._replace(has_fp8_tensor_cores=False), tokens, dtype)


def choose_groups_per_split(gpu: Gpu, tiles: int, groups: int) -> int:
    """Splits the depth where the tiles alone would leave the GPU idle."""
    splits = max(1, min(2 * gpu.sm_count // tiles, groups // 4))
    return groups if gpu.is_batch_invariant else ceil_div(groups, splits)


def distinct_token_counts(gpu: Gpu, features: int, groups: int, dtype: torch.dtype) -> list[int]:
    """One for each kernel that `gemm` can launch on a weight. Splitting changes its output type."""
    counts: dict[tuple[Variant, bool], int] = {}
    for tokens in count(1, 16):
        config = VARIANTS[choose_variant(gpu, tokens, dtype)]
        is_split = choose_groups_per_split(gpu, config.tiles(tokens, features), groups) < groups
        counts.setdefault((config, is_split), tokens)
        if tokens > MOST_NARROW_TOKENS and not is_split:
            break
    return list(counts.values())


def quantizer_constants(format: Format, pow2: bool) -> dict[str, int]:
    return {
        "Q3K": format is q3k.FORMAT,
        "SIZE": format.activation_group,
        "POW2": pow2,
        "TILE_TOKENS": QUANTIZE_TILE_TOKENS,
    }


def weight_constants(weight: Packed) -> dict[str, int]:
    is_per_channel = weight.scales.shape[-2] == weight.codes.shape[-2]
    return {"Q3K": weight.format is q3k.FORMAT, "PER_CHANNEL": is_per_channel}


def quantize(
    x: Tensor, lead: int, pow2: bool, variant: str = "", format: Format = fp8.FORMAT
) -> tuple[Tensor, Tensor]:
    codes, scales = empty_activations(x, lead, format)
    groups, pitch = scales.shape
    if scales.numel():
        with torch.cuda.device_of(x):
            quantize_kernel[(groups * ceil_div(pitch, QUANTIZE_TILE_TOKENS),)](
                *(x, codes, scales, x.shape[0], pitch, x.shape[1], groups, *x.stride(), lead),
                **quantizer_constants(format, pow2),
            )
    return codes, scales


def gemm(
    codes: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    dtype: torch.dtype,
    variant: str = "",
) -> Tensor:
    (tokens, depth), features, pitch = codes.shape, weight.shape[0], scales.shape[1]
    out = codes.new_empty((tokens, features), dtype=dtype)
    if not out.numel():
        return out

    gpu = describe(codes.device)
    choose = weight_only_variant if codes.is_floating_point() else choose_variant
    config = VARIANTS[variant or choose(gpu, tokens, dtype)]
    tiles, groups = config.tiles(tokens, features), depth // GROUP
    groups_per_split = choose_groups_per_split(gpu, tiles, groups)
    splits = ceil_div(groups, groups_per_split)
    partials = out if splits == 1 else out.new_empty((splits, *out.shape), dtype=torch.float32)
    with torch.cuda.device_of(codes):
        gemm_kernel[tiles, splits](
            *(codes, scales, weight, weight_scales, partials),
            *(tokens, pitch, features, depth, groups_per_split),
            scale_columns=weight_scales.shape[1],
            **weight_constants(Packed(weight, weight_scales)),
            **config.constants(),
            **config.options(),
        )
        if splits > 1:
            sum_splits_kernel[(ceil_div(out.numel(), SUM_TILE),)](
                partials, out, out.numel(), splits, TILE=SUM_TILE
            )
    return out
