from hypothesis import given
from hypothesis import strategies as st

from blockfp8.formats.grid import cover, expert_share


@given(st.integers(0, 1000), st.integers(1, 1000))
def test_a_cover_is_exactly_the_blocks_that_a_shard_touches(start, size):
    blocks, lead = cover(start, size)
    assert set(range(blocks.start, blocks.stop)) == {i // 128 for i in range(start, start + size)}
    assert start - lead == 128 * blocks.start


@given(st.integers(1, 3000), st.integers(1, 32))
def test_experts_are_cut_between_blocks_and_even_out_over_the_layers(size, ranks):
    held = [0] * ranks
    for layer in range(61):
        module = f"model.layers.{layer}.mlp.experts"
        shares = [expert_share(module, size, rank, ranks, 128) for rank in range(ranks)]
        edges = sorted((share.start, share.stop) for share in shares if share)
        assert [0, *(stop for _, stop in edges)] == [*(start for start, _ in edges), size]
        assert all(start % 128 == 0 for start, _ in edges)
        held = [so_far + -(-len(share) // 128) for so_far, share in zip(held, shares, strict=True)]
        assert max(held) - min(held) <= 1
