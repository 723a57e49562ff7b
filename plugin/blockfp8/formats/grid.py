"""Where a shard of a weight lies on the checkpoint's grid of blocks."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from torch import Tensor

from blockfp8.formats import q3k
from blockfp8.formats.fp8 import CHANNEL_BLOCK, GROUP, WEIGHT_BLOCK, Block, ceil_div, grid_shape


class Cover(NamedTuple):
    """The whole blocks that a shard touches along one axis."""

    blocks: slice  # its scales, in the checkpoint's grid
    lead: int  # zeros that pad it back to the start of the first block
    trail: int  # zeros that pad it out to the end of the last


def cover(start: int, size: int, block: int = GROUP) -> Cover:
    end = start + size
    return Cover(slice(start // block, ceil_div(end, block)), start % block, -end % block)


def stack_rows(shards: Iterable[tuple[int, int]], height: int) -> list[int]:
    """Where shards begin once each is padded to its own blocks. Each is a first row and a size."""
    starts, top = [], 0
    for first_row, size in shards:
        down = cover(first_row, size, height)
        starts.append(top + down.lead)
        top += down.lead + size + down.trail
    return starts


def whole_blocks(size: int, rank: int, ranks: int, turn: int, block: int = GROUP) -> slice:
    """A rank's blocks of an axis that may be divided anywhere, as an expert's width may.

    Some ranks get one block more than others. With each `turn` the next ones do, so that over a
    model's layers every rank holds about as much.
    """
    each, extra = divmod(ceil_div(size, block), ranks)
    place = (rank - turn * extra) % ranks
    first = place * each + min(place, extra)
    return slice(first, first + each + (place < extra))


def layer_number(module: str) -> int:
    """The `turn` of a module's layer."""
    return int([0, *re.findall(r"\d+", module)][-1])


def kernel_block(blocks: Collection[Block]) -> Block:
    """The coarsest block size that backends pack and that can hold the scales of all these."""
    if q3k.BLOCK in blocks:
        assert set(blocks) == {q3k.BLOCK}, "one kernel takes one format"
        return q3k.BLOCK
    if all(height != 1 for height, _ in blocks):
        return WEIGHT_BLOCK
    return CHANNEL_BLOCK if all(width == -1 for _, width in blocks) else (1, GROUP)


def repeat_scales(scales: Tensor, shape: tuple[int, ...], block: Block, finer: Block) -> Tensor:
    """The scales of values of `shape`, for `finer` blocks that each lie within one `block`."""
    scales, grid = scales.reshape(grid_shape(shape, block)), grid_shape(shape, finer)
    for axis, size, finer_size in zip((-2, -1), block, finer, strict=True):
        if size not in (finer_size, -1):
            scales = scales.repeat_interleave(size // finer_size, axis).narrow(axis, 0, grid[axis])
    return scales.expand(grid)
