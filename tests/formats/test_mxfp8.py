import pickle

import pytest
import torch

import blockfp8
from blockfp8.formats.mxfp8 import FORMAT
from tests import oracle
from tests.experts import batch, mx_stacks, want


def test_quantizing_gives_the_oracles_bits():
    x = oracle.uneven_spans(9, 200)
    got, (codes, scales) = blockfp8.quantize_mxfp8(x), oracle.quantize(x, (1, 32), pow2=True)
    assert torch.equal(got.values.view(torch.uint8), codes)
    assert torch.equal(got.scales, scales.to(torch.float8_e8m0fnu).view(torch.uint8))
    assert torch.equal(got.dequantize().double(), oracle.dequantize(codes, scales, (1, 32)))


def test_every_exponent_is_torchs_e8m0():
    exponents = torch.arange(256, dtype=torch.uint8)
    reals = FORMAT.real_scales(exponents)
    expected = exponents.view(torch.float8_e8m0fnu).float()
    torch.testing.assert_close(reals, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(FORMAT.own_scales("s", reals[:255]), exponents[:255])
    with pytest.raises(ValueError, match="s holds a scale that is no power of two"):
        FORMAT.own_scales("s", torch.tensor([1.0, 3.0]))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_layer_refuses_a_weight_that_was_not_finite(bad):
    with pytest.raises(ValueError, match="NaN"):
        blockfp8.Linear(blockfp8.quantize_mxfp8(torch.tensor([[1.0, bad]])))


@pytest.mark.parametrize("block", [(1, 32), (32, 32)], ids=str)
def test_a_layer_keeps_its_state_through_a_pickle_and_a_state_dict(block):
    codes, scales = oracle.quantize(oracle.uneven_spans(70, 200), block, pow2=True)
    exponents = scales.to(torch.float8_e8m0fnu).view(torch.uint8)
    weight = blockfp8.MXFP8Tensor(codes.view(torch.float8_e4m3fn), exponents, block)
    x, layer = oracle.uneven(3, 200), pickle.loads(pickle.dumps(blockfp8.Linear(weight)))
    assert oracle.error(layer(x), oracle.linear(x, weight, **oracle.MX)) <= 1e-5
    state = layer.state_dict()
    assert list(state) == ["weight", "weight_scale_inv"]
    before = layer(x)
    layer.load_state_dict(state | {"weight_scale_inv": exponents + 1})
    assert torch.equal(layer(x), 2 * before)


def test_a_layer_of_experts():
    weights, inputs = mx_stacks(3, 200, 96), batch(9, 200, 2, 3)
    layer = pickle.loads(pickle.dumps(blockfp8.Experts(*weights)))
    oracle.assert_experts_close(layer(*inputs), want(weights, *inputs, **oracle.MX))
