"""FP8 weights with activations that are not rounded, on every variant that has such ops."""

import pytest
import torch

import blockfp8
from blockfp8.backends.variants import Operands, Work
from blockfp8.formats.fp8 import BLOCKWISE, UNQUANTIZED, quantize
from blockfp8.ops.experts import ExpertsRecipe
from tests import oracle
from tests.experts import batch, stacks, want
from tests.targets import each_backend, each_variant_for, multiply, pack_on, takes


def assert_product(backend, device, variant, shape, lead, block, dtype):
    tokens, features, depth = shape
    x = oracle.uneven(tokens, 2 * depth, dtype)[:, ::2]
    weight = quantize(oracle.uneven(features, lead + depth), block, False)
    packed = pack_on(backend, device, weight)
    got = multiply(backend, variant, x.to(device), packed, lead, UNQUANTIZED)
    reals = oracle.dequantize(weight.values, weight.scales, block)[:, lead:]
    assert got.dtype == dtype
    assert oracle.error(got[:, :features], x.double() @ reals.T) <= oracle.TOLERANCE[dtype]


@each_variant_for(Work.LINEAR, UNQUANTIZED)
def test_products(backend, device, variant):
    assert_product(backend, device, variant, (1, 130, 1100), 0, (128, 128), torch.bfloat16)
    assert_product(backend, device, variant, (67, 70, 200), 5, (1, 128), torch.bfloat16)
    assert_product(backend, device, variant, (9, 70, 200), 64, (1, -1), torch.float16)
    if torch.float32 in variant.dtypes:
        assert_product(backend, device, variant, (35, 70, 200), 5, (128, 128), torch.float32)


@each_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_experts(backend, device, dtype):
    if not takes(backend, device, Work.EXPERTS, activations=UNQUANTIZED):
        pytest.skip("it takes only FP8 activations")
    weights, inputs = stacks(3, 130, 140, device), batch(9, 130, 2, 3, dtype, device)
    layer = blockfp8.Experts(*weights, backend.name, dtype=dtype)
    operands = 2 * [Operands(BLOCKWISE, UNQUANTIZED, dtype)]
    recipe = ExpertsRecipe.of(backend, operands, [layer.gate_up, layer.down], "silu")
    got = recipe.run(*inputs, [*layer.gate_up[:2], *layer.down[:2]])
    assert oracle.error(got, want(weights, *inputs, weight_only=True)) <= oracle.TOLERANCE[dtype]
