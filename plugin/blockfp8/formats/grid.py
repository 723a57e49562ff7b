"""Where a shard of a weight lies on the checkpoint's grid of blocks."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from blockfp8.formats.fp8 import GROUP, Block, ceil_div, grid_shape


class Cover(NamedTuple):
    """The whole blocks that a shard touches along one axis."""

    blocks: slice  # its scales, in the checkpoint's grid
    lead: int  # the elements that come before it in the first block


def cover(start: int, size: int, block: int = GROUP) -> Cover:
    return Cover(slice(start // block, ceil_div(start + size, block)), start % block)


def stack_rows(shards: Iterable[tuple[int, int]], height: int) -> list[int]:
    """Where shards begin once each is padded to its own blocks. Each is a first row and a size."""
    starts, top = [], 0
    for first_row, size in shards:
        starts.append(top + first_row % height)
        top = ceil_div(starts[-1] + size, height) * height
    return starts


def expert_share(module: str, width: int, rank: int, ranks: int, block: int) -> range:
    """The part of each expert's width that a tensor-parallel rank takes, cut between blocks.

    Where the ranks do not divide the blocks, some get one more. Which ones do shifts with the
    layer's number in the name `module`, so that over a model every rank holds about as much.
    """
    layer_number = int([0, *re.findall(r"\d+", module)][-1])
    each, extra = divmod(ceil_div(width, block), ranks)
    place = (rank - layer_number * extra) % ranks
    first = place * each + min(place, extra)
    return range(width)[first * block : (first + each + (place < extra)) * block]


def repeat_scales(scales: Tensor, shape: tuple[int, ...], block: Block, finer: Block) -> Tensor:
    """The scales of values of `shape`, for `finer` blocks that each lie within one `block`."""
    scales, grid = scales.reshape(grid_shape(shape, block)), grid_shape(shape, finer)
    for axis, size, finer_size in zip((-2, -1), block, finer, strict=True):
        if size not in (finer_size, -1):
            scales = scales.repeat_interleave(size // finer_size, axis).narrow(axis, 0, grid[axis])
    return scales.expand(grid)
