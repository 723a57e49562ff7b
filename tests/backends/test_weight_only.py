"""FP8 weights with activations that are not rounded, on every variant that has such ops."""

import pytest
import torch

import blockfp8
from blockfp8.formats.fp8 import quantize
from blockfp8.ops.experts import ExpertsRecipe
from blockfp8.ops.selection import choose
from tests import oracle
from tests.experts import batch, stacks, want
from tests.targets import each_backend, each_variant, pack_on


def skip_without_them(backend, variant=""):
    if not backend.has_weight_only_ops or (variant and backend.uses_fp8_tensor_cores(variant)):
        pytest.skip("it takes only FP8 activations")


def assert_product(backend, device, variant, shape, lead, block, dtype):
    tokens, features, depth = shape
    x = oracle.uneven(tokens, 2 * depth, dtype)[:, ::2]
    weight = quantize(oracle.uneven(features, lead + depth), block, False)
    packed = pack_on(backend, device, weight)
    got = backend.ops.weight_only_linear(x.to(device), *packed, lead, variant)
    reals = oracle.dequantize(weight.values, weight.scales, block)[:, lead:]
    assert got.dtype == dtype
    assert oracle.error(got[:, :features], x.double() @ reals.T) <= oracle.TOLERANCE[dtype]


@each_variant
def test_products_in_16_bits(backend, device, variant):
    skip_without_them(backend, variant)
    assert_product(backend, device, variant, (1, 130, 1100), 0, (128, 128), torch.bfloat16)
    assert_product(backend, device, variant, (67, 70, 200), 5, (1, 128), torch.bfloat16)
    assert_product(backend, device, variant, (9, 70, 200), 64, (1, -1), torch.float16)


@each_backend
def test_products_in_float32(backend, device):
    skip_without_them(backend)
    assert_product(backend, device, "", (35, 70, 200), 5, (128, 128), torch.float32)


@each_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_experts(backend, device, dtype):
    skip_without_them(backend)
    weights, inputs = stacks(3, 130, 140, device), batch(9, 130, 2, 3, dtype, device)
    layer = blockfp8.Experts(*weights, backend.name, dtype=dtype)
    recipe = ExpertsRecipe.of(backend, dtype, layer.gate_up, layer.down, "silu", False, True)
    got = recipe.run(backend, *inputs, *layer.gate_up, *layer.down)
    assert oracle.error(got, want(weights, *inputs, weight_only=True)) <= oracle.TOLERANCE[dtype]


@each_backend
def test_opcheck(backend, device):
    skip_without_them(backend)
    x = oracle.uneven(5, 200, torch.bfloat16).to(device)
    packed = backend.pack(quantize(oracle.uneven(70, 203).to(device), (128, 128), False))
    torch.library.opcheck(backend.ops.weight_only_linear, (x, *packed, 3))


def test_cutlass_declines():
    with pytest.raises(ValueError, match="takes FP8 activations"):
        choose(torch.device("cuda", 0), (128, 128), torch.bfloat16, "cutlass", weight_only=True)
