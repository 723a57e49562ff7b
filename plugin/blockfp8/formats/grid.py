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
