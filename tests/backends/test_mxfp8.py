"""Every kernel that takes MXFP8, against the oracle."""

import pytest
import torch

import blockfp8
from blockfp8.backends.base import ExpertsCall, Routes
from blockfp8.backends.pipeline import run_experts
from blockfp8.backends.reference import Reference
from blockfp8.backends.variants import Work
from blockfp8.formats import fp8, mxfp8
from tests import oracle
from tests.experts import batch, mx_stacks, want
from tests.targets import each_backend, each_variant_for, launches, pack_on, takes, tolerance

BF16 = torch.bfloat16


@each_variant_for(Work.LINEAR, mxfp8.ACTIVATIONS)
@pytest.mark.parametrize(
    ("tokens", "features", "depth", "lead", "dtype"),
    [(1, 136, 1100, 0, BF16), (7, 9, 40, 5, torch.float16), (131, 296, 300, 70, BF16)],
    ids=str,
)
def test_linear(backend, device, variant, tokens, features, depth, lead, dtype):
    x = oracle.uneven_spans(tokens, depth, dtype)
    weight = blockfp8.quantize_mxfp8(oracle.uneven_spans(features, lead + depth))
    packed, wanted = (
        pack_on(backend, device, weight),
        oracle.linear(x, weight, lead=lead, **oracle.MX),
    )
    every = launches(variant, x.to(device), packed)
    for launch in {every[0], max(every, key=lambda one: one[3:])}:
        got = backend.linear(x.to(device), packed, launch, lead)[:, :features]
        assert oracle.error(got, wanted) <= tolerance(dtype, device), launch[3:]


@each_variant_for(Work.EXPERTS, mxfp8.ACTIVATIONS)
@pytest.mark.parametrize(("tokens", "hidden", "width"), [(3, 800, 160), (40, 200, 96)])
def test_experts(backend, device, variant, tokens, hidden, width):
    weights = mx_stacks(3, hidden, width)
    layer = blockfp8.Experts(*weights, "reference")
    packed = [
        backend.arrange(Reference().in_rows(each).to(device))
        for each in (layer.gate_up, layer.down)
    ]
    x, ids, routing = batch(tokens, hidden, 2, 3, BF16, device)
    best = tuple(launches(variant, x, each, None, 2, each is packed[0])[0] for each in packed)
    out = x.new_empty(tokens, packed[1].codes.shape[1])
    run_experts(backend, ExpertsCall(x, Routes(ids.int(), 3), routing, *packed, "silu", best, out))
    oracle.assert_experts_close(out[:, :hidden], want(weights, x, ids, routing, **oracle.MX))


@each_backend
def test_a_weight_only_layer(backend, device):
    if not takes(backend, device, Work.LINEAR, mxfp8.ENCODING, fp8.UNQUANTIZED):
        pytest.skip("it leaves these to Triton")
    x, weight = oracle.uneven(5, 300, BF16), blockfp8.quantize_mxfp8(oracle.uneven_spans(70, 300))
    packed = pack_on(backend, device, weight)
    variant = next(v for v in backend.variants(device) if fp8.UNQUANTIZED in v.activations)
    launch = launches(variant, x.to(device), packed, fp8.UNQUANTIZED)[0]
    wanted = x.double() @ oracle.dequantize(weight.values, weight.scales, (1, 32)).T
    assert oracle.error(backend.linear(x.to(device), packed, launch)[:, :70], wanted) <= 6e-3


@each_variant_for(Work.LINEAR, mxfp8.ACTIVATIONS)
def test_nan_and_infinity_spoil_only_their_rows(backend, device, variant):
    x = oracle.uneven(4, 200, BF16)
    x[1, 40], x[3, 199] = torch.nan, torch.inf
    packed = pack_on(backend, device, blockfp8.quantize_mxfp8(oracle.uneven(8, 200)))
    got = backend.linear(x.to(device), packed, launches(variant, x.to(device), packed)[0])
    assert got[:, :8].isfinite().sum(dim=1).tolist() == [8, 0, 8, 0]
