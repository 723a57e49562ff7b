import torch
from hypothesis import given
from hypothesis import strategies as st

from blockfp8.backends.variants import Operands
from blockfp8.formats.fp8 import BLOCKWISE, E4M3_POW2, quantize
from blockfp8.ops.packing import Shard, join_shards
from tests import oracle
from tests.targets import each_backend

spans = st.tuples(st.integers(0, 200), st.integers(1, 200)).map(lambda s: slice(s[0], sum(s)))


@each_backend
@given(row_spans=st.lists(spans, min_size=1, max_size=3), columns=spans)
def test_joined_shards_multiply_by_the_checkpoints_own_values(backend, device, row_spans, columns):
    wholes = [quantize(oracle.uneven(400, 400), (128, 128), False) for _ in row_spans]
    first, end = columns.start // 128, -(-columns.stop // 128)
    shards = [
        Shard(
            whole.values[rows, 128 * first : 128 * end].to(device),
            whole.scales[:, first:end],
            rows.start,
        )
        for whole, rows in zip(wholes, row_spans, strict=True)
    ]
    weight, placement = join_shards(shards, columns.start % 128, BLOCKWISE)

    # A power of two passes through pow2 quantization unchanged, and so reads out the weight.
    x = torch.eye(columns.stop - columns.start, dtype=torch.bfloat16, device=device)
    operands = Operands(weight.encoding, E4M3_POW2, x.dtype)
    got = placement.multiply(backend, operands, x, *backend.pack(weight)[:2])
    want = [w.dequantize()[rows, columns] for w, rows in zip(wholes, row_spans, strict=True)]
    assert torch.equal(got.cpu().T, torch.cat(want).bfloat16())


def test_shards_on_the_grid_are_not_padded():
    whole = quantize(torch.randn(512, 512), (128, 128), False)
    shards = [
        Shard(whole.values[row : row + 128, 256:], whole.scales[:, 2:], row) for row in (0, 384)
    ]
    weight, placement = join_shards(shards, 0, BLOCKWISE)
    assert weight.values.shape == (256, 256)
    assert (placement.lead, placement.outputs) == (0, ((0, 256),))
