import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockfp8.formats.fp8 import FP8, FP8Tensor, quantize
from tests import oracle
from tests.targets import same_bits

BLOCKS = [(128, 128), (1, 128), (1, -1), (-1, -1), (-1, 128), (5, 7)]


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from(BLOCKS), st.booleans())
def test_matches_the_oracle_bit_for_bit(rows, columns, block, pow2):
    x = oracle.uneven(rows, columns)
    got = quantize(x, block, pow2)
    codes, scales = oracle.quantize(x, block, pow2)
    assert same_bits(got.values, codes)
    assert same_bits(got.scales, scales)
    assert torch.equal(got.dequantize(), oracle.dequantize(codes, scales, block).float())


def test_known_values():
    got = quantize(torch.tensor([[896.0, 2.125, 2.375, -0.0, 2**-9, 3 * 2**-9]]), (1, -1), False)
    assert got.scales.item() == 2
    assert got.values.view(torch.uint8).tolist() == [[0x7E, 0x38, 0x3A, 0x80, 0x00, 0x02]]


def test_a_scale_just_over_a_power_of_two_is_rounded_up():
    amax = torch.tensor([[448.0 * 2**20]])
    assert quantize(amax, (1, 1), True).scales.item() == 2**20
    assert quantize(amax.nextafter(2 * amax), (1, 1), True).scales.item() == 2**21


def test_a_block_of_zeros_stays_zero():
    assert not quantize(torch.zeros(3, 200), (1, 128), False).dequantize().any()


@pytest.mark.parametrize("pow2", [False, True])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_value_spoils_its_own_block(bad, pow2):
    x = torch.ones(2, 256)
    x[0, 3] = bad
    finite = quantize(x, (1, 128), pow2).dequantize().isfinite()
    assert not finite[0, :128].any()
    assert finite[0, 128:].all() and finite[1].all()


@pytest.mark.parametrize(
    ("values", "scales", "block", "error", "message"),
    [
        (torch.ones(4, 4), torch.ones(1, 1), (128, 128), TypeError, "values must be"),
        (torch.ones(4, 4).to(FP8), torch.ones(1, 1).half(), (128, 128), TypeError, "scales must"),
        (torch.ones(4, 129).to(FP8), torch.ones(1, 1), (128, 128), ValueError, r"shape \(1, 2\)"),
        (torch.ones(4).to(FP8), torch.ones(1), (128, 128), ValueError, "two axes"),
        (torch.ones(4, 4).to(FP8), torch.ones(1, 1), (0, 128), ValueError, "block must be"),
        (torch.ones(4, 4).to(FP8), torch.ones(1, 1), 128, ValueError, "block must be"),
        (torch.ones(4, 4).to(FP8), torch.ones(1, 1, device="meta"), (-1, -1), ValueError, "meta"),
    ],
)
def test_a_malformed_tensor_is_refused(values, scales, block, error, message):
    with pytest.raises(error, match=message):
        FP8Tensor(values, scales, block)
