"""Where a shard of a weight lies on the checkpoint's grid of 128-blocks."""

from typing import NamedTuple

from blockfp8.formats.fp8 import GROUP, ceil_div


class Cover(NamedTuple):
    """The whole blocks that a shard touches along one axis."""

    blocks: slice  # its scales, in the checkpoint's grid
    lead: int  # zeros that pad it back to the start of the first block
    trail: int  # zeros that pad it out to the end of the last


def cover(start: int, size: int) -> Cover:
    end = start + size
    return Cover(slice(start // GROUP, ceil_div(end, GROUP)), start % GROUP, -end % GROUP)


def whole_blocks(size: int, rank: int, ranks: int, turn: int) -> slice:
    """A rank's blocks of an axis that may be divided anywhere, as an expert's width may.

    Some ranks get one block more than others. With each `turn` the next ones do, so that over a
    model's layers every rank holds about as much.
    """
    each, extra = divmod(ceil_div(size, GROUP), ranks)
    place = (rank - turn * extra) % ranks
    first = place * each + min(place, extra)
    return slice(first, first + each + (place < extra))
