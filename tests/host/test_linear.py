import pytest
import torch

from blockfp8._native import load_library
from blockfp8.host import linear
from tests import oracle

assert not load_library("host"), "the tests need `make install`"


@pytest.mark.parametrize("dtype", oracle.TOLERANCE, ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 16), (7, 49, 1040), (133, 97, 64), (0, 5, 16)], ids=str)
def test_the_kernel_against_float64_and_whatever_the_batch(dtype, shape):
    tokens, features, depth = shape
    x = oracle.uneven(tokens, depth + 3, dtype)[:, 3:]
    weight, bias = oracle.uneven(features, depth, dtype), torch.randn(features, dtype=dtype)
    got = torch.ops.blockfp8_host.linear(x, weight, bias)
    assert oracle.error(got, x.double() @ weight.double().T + bias) <= oracle.TOLERANCE[dtype]
    assert torch.equal(torch.ops.blockfp8_host.linear(x[-1:], weight, bias), got[-1:])


@pytest.mark.parametrize("depth", [32, 40])
def test_layers_of_any_depth_and_inputs_of_any_layout(monkeypatch, depth):
    monkeypatch.setattr(linear, "_SLOW_IN_TORCH", {torch.bfloat16})
    x, weight = (
        torch.randn(depth, 3, 2).bfloat16().permute(2, 1, 0),
        torch.randn(5, depth).bfloat16(),
    )
    assert oracle.error(linear.linear(x, weight), x.double() @ weight.double().T) < 6e-3
