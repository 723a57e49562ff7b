"""What is particular to the cutlass backend's ops."""

import pytest
import torch

import blockfp8
from blockfp8.backends.base import Packed
from blockfp8.formats import fp8
from blockfp8.ops.selection import BACKENDS
from tests import oracle
from tests.experts import batch, stacks, want
from tests.targets import multiply, same_bits

CUTLASS, GPU = BACKENDS["cutlass"], torch.device("cuda")
pytestmark = pytest.mark.skipif(bool(CUTLASS.unsupported(GPU)), reason="it is not for this GPU")


@pytest.mark.parametrize("pow2", [False, True])
def test_the_quantizer_keeps_nan_and_infinity(pow2):
    x = torch.ones(4, 128, dtype=torch.bfloat16)
    x[1, 100], x[2, 17] = torch.nan, -torch.inf
    scales = CUTLASS.quantize(x.to(GPU), fp8.FORMAT.activations(pow2)).scales
    assert scales.isfinite().tolist() == [[True, False, False, True]]


def test_a_row_so_long_that_each_thread_block_comes_round_again():
    sm_count = torch.cuda.get_device_properties(GPU).multi_processor_count
    x = oracle.uneven(1, 70_001 * sm_count, torch.bfloat16)
    x[-1, -1] = -77
    got = CUTLASS.quantize_rows(x.to(GPU), False)
    assert all(map(same_bits, got, oracle.quantize(x, (1, -1))))


def test_more_experts_and_routes_than_the_routing_kernel_has_threads():
    few = stacks(2, 128, 128, GPU)
    many = [blockfp8.FP8Tensor(*(t.repeat(520, 1, 1) for t in (w.values, w.scales))) for w in few]
    x, ids, routing = batch(130, 128, 8, 2, torch.bfloat16, GPU)
    ids[:-9] = -1
    got = blockfp8.Experts(*many, "cutlass")(x, ids.where(ids < 0, ids + 1038), routing)
    oracle.assert_experts_close(got[-9:], want(few, x[-9:], ids[-9:], routing[-9:]))
    assert not got[:-9].any()


def test_a_weight_that_tma_cannot_read_is_refused():
    x = torch.ones(4, 128, dtype=torch.bfloat16, device=GPU)
    weight = x.new_zeros(129 * 128, dtype=torch.uint8)[8:][: 128 * 128].view(128, 128)
    with pytest.raises(RuntimeError, match="aligned to 16 bytes"):
        multiply(CUTLASS, CUTLASS.variants(GPU)[0], x, Packed(weight, torch.ones(1, 1, device=GPU)))
