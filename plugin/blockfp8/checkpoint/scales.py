"""The names, types and shapes that scales come in. Files and vLLM's loaders share these checks."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.formats import BLOCK_NAMES, block_name
from blockfp8.formats.fp8 import REAL_DTYPES, TENSOR_BLOCK, Block, grid_shape

SCALE_DTYPES = (*REAL_DTYPES, torch.float8_e8m0fnu, torch.uint8)
# Each multiplies the FP8 value, even the one that is called an inverse.
WEIGHT_SCALES = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale")
INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")
# compressed-tensors once stored these for symmetric weights too, as zeros.
ZERO_POINTS = ("weight_zero_point", "input_zero_point")
KV_CACHE_SCALE = re.compile(
    r"\.((q|k|v|kv|prob)_scale|([qkv]_proj\.|prob_)output_scale|\w+_fake_quantizer\.qscale_act)$"
)


def companion(weight: str, kind: str) -> str:
    """`m.weight` has `m.weight_scale`, and the stack `experts.down_proj` has `..._proj_scale`."""
    if weight.endswith(".weight"):
        return weight.removesuffix("weight") + kind
    return f"{weight}_{kind.removeprefix('weight_')}"


def read_scales(name: str, scales: Tensor) -> Tensor:
    """In float32, which holds each of the other types exactly."""
    if scales.dtype not in SCALE_DTYPES:
        raise CheckpointError(f"{name} is {scales.dtype}")
    if scales.dtype == torch.uint8:  # the bytes of e8m0: exponents, not integers
        scales = scales.view(torch.float8_e8m0fnu)
    scales = scales.float()
    if scales.numel() and not scales.is_meta:
        least, greatest = map(float, scales.aminmax())
        if not 0 <= least <= greatest < torch.inf:
            raise CheckpointError(f"{name} holds a negative, infinite or NaN scale")
    return scales


def count_grids(
    shape: Sequence[int], weight_shape: Sequence[int], blocks: Sequence[Block], chunks: int
) -> int:
    """`chunks` if scales of `shape` are a grid for each of so many runs of rows, and else 1."""
    grids = (grid_shape((weight_shape[0] // chunks, weight_shape[1]), block) for block in blocks)
    return chunks if any(tuple(shape) == (chunks * rows, n) for rows, n in grids) else 1


def find_block(
    name: str, shape: Sequence[int], weight_shape: Sequence[int], blocks: Sequence[Block]
) -> Block:
    """Which of the config's `blocks` gives a weight scales of `shape`."""
    grids = [grid_shape(tuple(weight_shape), block) for block in blocks]
    for block, (*stack, rows, columns) in zip(blocks, grids, strict=True):
        spellings: list[tuple[int, ...]] = [(rows, columns), (rows, 1, columns, 1)]  # ModelOpt's
        if block[1] == -1:
            spellings.append((rows,))
        if block == TENSOR_BLOCK:
            spellings.append(())
        if any(tuple(shape) == (*stack, *spelling) for spelling in spellings):
            return block
    needs = " or ".join(
        f"{list(grid)} for {BLOCK_NAMES.get(block[::-1]) or block_name(block)}"
        for block, grid in zip(blocks, grids, strict=True)
    )
    raise CheckpointError(
        f"{name} has shape {list(shape)}, but a weight of {list(weight_shape)} needs {needs}"
    )
