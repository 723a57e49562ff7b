import math

import pytest
import torch

from blockfp8.host.ops import layers

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def rotate_as_complex(x, turns, is_neox):
    """Multiplies the leading pairs of each head of 32 by complex numbers, in float64."""
    x = x.double().unflatten(-1, (-1, 32)).clone()
    pairs = turns.shape[-1]
    real = slice(0, pairs) if is_neox else slice(0, 2 * pairs, 2)
    imag = slice(pairs, 2 * pairs) if is_neox else slice(1, 2 * pairs, 2)
    product = torch.complex(x[..., real], x[..., imag]) * turns[:, None]
    x[..., real], x[..., imag] = product.real, product.imag
    return x.flatten(1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize("pairs", [16, 5])
def test_rotary_embedding(native, pairs, is_neox, dtype):
    angles = 6 * torch.rand(50, pairs)
    cache = torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype)
    positions = torch.randint(50, (300,))
    turns = torch.complex(*cache.double()[positions].chunk(2, dim=1))
    fused = torch.randn(300, 8 * 32).to(dtype)
    query, key, value = fused.split([128, 64, 64], dim=1)
    want = [rotate_as_complex(query, turns, is_neox), rotate_as_complex(key, turns, is_neox), value]
    want = torch.cat(want, dim=1).to(dtype)

    layers.rotary_embedding(positions, query, key.unflatten(1, (2, 32)), 32, cache, is_neox)

    torch.testing.assert_close(fused, want)


def test_rotary_embedding_of_a_slice_of_each_head(native):
    cache, positions = torch.randn(50, 32), torch.randint(50, (7,))
    turns = torch.complex(*cache.double()[positions].chunk(2, dim=1))
    heads = torch.randn(7, 4, 12 + 32)
    want = heads.clone()
    want[..., 12:] = rotate_as_complex(heads[..., 12:].flatten(1), turns, False).view(7, 4, 32)

    layers.rotary_embedding(positions, heads[..., 12:], None, 32, cache, False)

    torch.testing.assert_close(heads, want)


@pytest.mark.parametrize(
    ("position", "head_size", "rotated", "message"),
    [
        (4, 8, 8, "position 4 is outside"),
        (-1, 8, 8, "position -1 is outside"),
        (0, 6, 4, "head_size must divide"),
        (0, 8, 10, "at most head_size"),
    ],
)
def test_rotary_embedding_refuses(native, position, head_size, rotated, message):
    query, cache = torch.ones(1, 16), torch.ones(4, rotated)
    with pytest.raises(RuntimeError, match=message):
        layers.rotary_embedding(torch.tensor([position]), query, None, head_size, cache, True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 2048), (300, 70), (2, 3, 1), (0, 16)])
def test_rms_norms(native, shape, dtype):
    def normalized(rows):
        unit = rows / (rows.square().mean(dim=-1, keepdim=True) + 1e-2).sqrt()
        return unit.to(dtype) * weight

    x, residual = torch.randn(2, *shape).to(dtype)
    weight, total = torch.randn(shape[-1]).to(dtype), x.double() + residual.double()
    torch.testing.assert_close(native.rms_norm(x, weight, 1e-2), normalized(x.double()))
    got = native.add_rms_norm(x, residual, weight, 1e-2)
    torch.testing.assert_close(tuple(got), (normalized(total), total.to(dtype)))


def tanh_gelu(x):
    return x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("op", "formula"),
    [
        (layers.gelu_new, tanh_gelu),
        (layers.gelu_quick, lambda x: x / (1 + math.exp(-1.702 * x))),
    ],
)
def test_gelu(op, formula):
    x, output = torch.linspace(-6, 6, 101), torch.empty(101)
    op(output, x)
    torch.testing.assert_close(output, torch.tensor([formula(value) for value in x.tolist()]))


def test_packed_linear_takes_a_float32_bias():
    x, weight, bias = (torch.randint(-3, 4, shape).float() for shape in [(5, 32), (16, 32), (16,)])
    output = torch.empty(5, 16, dtype=torch.bfloat16)
    packed = layers.convert_weight_packed(weight.bfloat16())
    layers.weight_packed_linear(output, x.bfloat16(), packed, bias, True)
    assert torch.equal(output.float(), x @ weight.T + bias)
