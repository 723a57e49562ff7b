"""Q3_K's kernels and layers, against gguf's dequantizer."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from blockfp8 import Experts, Linear, Q3KTensor, quantize, quantize_q3k
from blockfp8.backends.variants import Work
from blockfp8.formats import q3k
from tests import oracle
from tests.targets import each_backend, each_variant_for, multiply, pack_on, takes

each_variant = each_variant_for(Work.LINEAR, q3k.INT8)


def require_q3k(backend, device):
    if not takes(backend, device, Work.LINEAR, q3k.ENCODING):
        pytest.skip("it has no kernels for Q3_K")


@each_variant
@settings(max_examples=8)
@given(
    tokens=st.integers(1, 40),
    features=st.integers(1, 150),
    depth=st.integers(1, 600),
    lead=st.sampled_from([0, 0, 128, 255]),
    dtype=st.sampled_from(list(oracle.TOLERANCE)),
)
@example(tokens=270, features=20, depth=256, lead=0, dtype=torch.float32)
@example(tokens=1, features=40, depth=2304, lead=0, dtype=torch.float32)
def test_products(backend, device, variant, tokens, features, depth, lead, dtype):
    x, trail = oracle.uneven(tokens, 2 * depth, dtype)[:, ::2], -(lead + depth) % 256
    weight = q3k.FORMAT.random((features, lead + depth + trail), q3k.BLOCK, 1)
    packed = pack_on(backend, device, weight)
    got = multiply(backend, variant, x.to(device), packed, lead)[:, :features]
    reals = oracle.dequantize_q3k(weight.blocks).double()
    want = oracle.rounded_int8(pad(x, (lead, trail))) @ reals.T
    assert got.dtype == dtype and oracle.error(got, want) <= oracle.TOLERANCE[dtype]


@each_variant
@pytest.mark.parametrize("byte", [0x00, 0xFF])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_integer_sums_do_not_overflow(backend, device, variant, byte, sign):
    blocks = torch.tensor([[byte] * 108 + [0x00, 0x3C]], dtype=torch.uint8)
    x = torch.full((1, 256), sign * 127.0)
    got = multiply(backend, variant, x.to(device), pack_on(backend, device, Q3KTensor(blocks)))
    assert got[0, 0] == sign * 127 * 256 * (3 * 31 if byte else -4 * -32)


@each_backend
def test_linear_is_within_its_promise_of_the_dequantized_product(backend, device):
    require_q3k(backend, device)
    weight, bias = quantize_q3k(torch.randn(70, 512, device=device)), torch.randn(70)
    layer = Linear(weight, bias.to(device), backend.name)
    x = torch.randn(2, 9, 512)
    x[..., 100] *= 20  # as models' activations have
    want = x.double() @ oracle.dequantize_q3k(weight.blocks).double().T + bias
    assert oracle.error(layer(x.bfloat16().to(device)), want) < 0.015
    assert layer(x[:0].to(device)).shape == (0, 9, 70)
    assert sum(tensor.nbytes for tensor in layer.packed[:2]) <= 128 * 2 * 110


@each_backend
@pytest.mark.parametrize(("hidden", "width"), [(256, 256), (512, 130), (200, 512)])
def test_experts_in_either_format_for_each_projection(backend, device, hidden, width):
    require_q3k(backend, device)
    stacks, reals = [], []
    for rows, columns in (width, hidden), (width, hidden), (hidden, width):
        x = torch.randn(3, rows, columns, device=device) / columns**0.5
        stacks.append(quantize(x) if columns % 256 else quantize_q3k(x))
        reals.append(stacks[-1].dequantize())
    x, (weights, ids) = torch.randn(9, hidden), torch.rand(9, 3).topk(2)
    ids[0, 1] = -1
    got = Experts(*stacks, backend.name)(*(each.to(device) for each in (x, ids, weights)))
    formats = hidden % 256 == 0, width % 256 == 0
    oracle.assert_experts_close(got, oracle.experts(x, ids, weights, *reals, q3k=formats))


def test_it_compiles_whole():
    layer, x = Linear(quantize_q3k(torch.randn(70, 256))), torch.randn(5, 256)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(x), layer(x))


def test_a_block_whose_scale_is_nan_is_refused():
    weight = quantize_q3k(torch.randn(4, 512))
    weight.blocks[3, -1] = 0x7E
    with pytest.raises(ValueError, match="weight holds NaN"):
        Linear(weight)


def test_gate_and_up_must_have_one_format():
    x = torch.randn(2, 256, 256)
    with pytest.raises(ValueError, match=r"gate is Q3_K in blocks of .*, but up is FP8"):
        Experts(quantize_q3k(x), quantize(x), quantize(x))
