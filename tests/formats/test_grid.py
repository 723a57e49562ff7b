from hypothesis import given
from hypothesis import strategies as st

from blockfp8.formats.grid import cover, whole_blocks


@given(st.integers(0, 1000), st.integers(1, 1000))
def test_a_cover_is_exactly_the_blocks_that_a_shard_touches(start, size):
    blocks, lead, trail = cover(start, size)
    assert set(range(blocks.start, blocks.stop)) == {i // 128 for i in range(start, start + size)}
    assert start - lead == 128 * blocks.start
    assert start + size + trail == 128 * blocks.stop


@given(st.integers(1, 3000), st.integers(1, 32))
def test_whole_blocks_divide_an_axis_and_even_out_over_the_layers(size, ranks):
    blocks, held = -(-size // 128), [0] * ranks
    for turn in range(61):
        shares = [range(blocks)[whole_blocks(size, rank, ranks, turn)] for rank in range(ranks)]
        assert sorted(block for share in shares for block in share) == list(range(blocks))
        held = [so_far + len(share) for so_far, share in zip(held, shares, strict=True)]
        assert max(held) - min(held) <= 1
