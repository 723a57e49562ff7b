from hypothesis import given
from hypothesis import strategies as st

from blockfp8.formats.grid import cover


@given(st.integers(0, 1000), st.integers(1, 1000))
def test_a_cover_is_exactly_the_blocks_that_a_shard_touches(start, size):
    blocks, lead, trail = cover(start, size)
    assert set(range(blocks.start, blocks.stop)) == {i // 128 for i in range(start, start + size)}
    assert start - lead == 128 * blocks.start
    assert start + size + trail == 128 * blocks.stop
