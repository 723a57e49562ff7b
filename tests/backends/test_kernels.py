"""Every kernel variant that runs here, against the oracle."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from blockfp8.backends.variants import Operands, Work
from blockfp8.formats.base import Encoding
from blockfp8.formats.fp8 import E4M3, FORMAT, FP8, FP8Tensor, quantize
from blockfp8.ops import opaque
from tests import oracle
from tests.targets import (
    dtypes_of,
    each_backend,
    each_native_backend,
    each_variant,
    launches,
    multiply,
    pack_on,
    same_bits,
)

few = settings(max_examples=12)


def run(backend, device, variant, x, weight, lead=0, pow2=False):
    packed = pack_on(backend, device, weight)
    y = multiply(backend, variant, x.to(device), packed, lead, FORMAT.activations(pow2))
    return y[:, : len(weight.values)].cpu()


@each_variant
@pytest.mark.parametrize("pow2", [False, True])
def test_the_quantizer_rounds_every_bfloat16_as_the_oracle(backend, device, variant, pow2):
    x = oracle.every_finite_bfloat16()
    got = backend.quantize(x.to(device), FORMAT.activations(pow2), 0, variant.name)
    assert all(map(same_bits, got, oracle.quantizer_output(x, 0, pow2)))


@each_variant
def test_the_quantizer_on_every_pair_of_significands(backend, device, variant):
    """Of a bfloat16 and of its group's largest, through the subnormal codes and below them."""
    significands = 1 + torch.arange(128) / 128
    values = (significands * 2.0 ** torch.arange(-21, 1)[:, None]).view(-1, 64)
    largest = significands[:, None, None].expand(-1, *values.shape)
    x = torch.cat([-values.minimum(largest), largest], dim=2).flatten(1).bfloat16()
    got = backend.quantize(x.to(device), E4M3, 0, variant.name)
    assert all(map(same_bits, got, oracle.quantizer_output(x, 0, False)))


@each_variant
@few
@given(
    tokens=st.integers(0, 20),
    columns=st.integers(1, 400),
    lead=st.integers(0, 127),
    steps=st.tuples(st.integers(1, 2), st.integers(1, 2)),
    data=st.data(),
)
def test_the_quantizer_on_any_layout(backend, device, variant, tokens, columns, lead, steps, data):
    dtype = data.draw(st.sampled_from(dtypes_of(backend)))
    x = oracle.uneven(tokens, columns + 1, dtype).to(device)[:: steps[0], 1 :: steps[1]]
    got = backend.quantize(x, E4M3, lead, variant.name)
    assert all(map(same_bits, got, oracle.quantizer_output(x, lead, False)))


@each_variant
@few
@given(
    tokens=st.integers(1, 40),
    features=st.integers(1, 300),
    depth=st.integers(1, 400),
    lead=st.sampled_from([0, 0, 64, 5]),
    block=st.sampled_from([(128, 128), (1, 128), (1, -1)]),
    dtype=st.sampled_from(list(oracle.TOLERANCE)),
)
@example(tokens=270, features=70, depth=130, lead=0, block=(128, 128), dtype=torch.float32)
@example(tokens=2, features=40, depth=1300, lead=0, block=(128, 128), dtype=torch.float32)
def test_products(backend, device, variant, tokens, features, depth, lead, block, dtype):
    if not variant.takes(Operands(Encoding(FORMAT, block), E4M3, dtype)):
        block, dtype = (128, 128), torch.bfloat16
    x = oracle.uneven(tokens, depth, dtype)
    weight = quantize(oracle.uneven(features, lead + depth), block, False)
    got = run(backend, device, variant, x, weight, lead)
    is_coarse = device.type == "cuda" and variant.uses_fp8_tensor_cores
    limit = oracle.FP8_TENSOR_CORE_TOLERANCE if is_coarse else oracle.TOLERANCE[dtype]
    assert got.dtype == dtype
    assert oracle.error(got, oracle.linear(x, weight, lead=lead)) <= limit


@each_variant
@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 16])
def test_all_254_finite_codes_decode_exactly(backend, device, variant, tokens):
    finite = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)
    codes = torch.stack([finite.roll(7 * column) for column in range(16)], dim=1)
    weight = FP8Tensor(codes.view(FP8), torch.ones(2, 1))
    x = torch.eye(16, dtype=torch.bfloat16)[:tokens]
    got = run(backend, device, variant, x, weight, pow2=True)
    assert torch.equal(got.double(), torch.from_numpy(oracle.decode(codes.numpy())).T[:tokens])


@each_variant
@pytest.mark.parametrize("pow2", [False, True])
def test_nan_and_infinity_spoil_their_own_rows_only(backend, device, variant, pow2):
    x = oracle.uneven(7, 200, torch.bfloat16)
    weight = quantize(oracle.uneven(70, 200), (128, 128), False)
    clean = run(backend, device, variant, x, weight, pow2=pow2)
    x[1, 0], x[6, 199] = torch.nan, -torch.inf
    got = run(backend, device, variant, x, weight, pow2=pow2)
    assert not got[[1, 6]].isfinite().any()
    assert torch.equal(got[[0, 2, 3, 4, 5]], clean[[0, 2, 3, 4, 5]])


@each_backend
@pytest.mark.parametrize("tokens", [0, 5])
def test_opcheck(backend, device, tokens):
    x = oracle.uneven(tokens, 200, torch.bfloat16).to(device)
    packed = backend.pack(quantize(oracle.uneven(70, 203).to(device), (128, 128), False))
    names = backend.name, opaque.formats_of([Operands(packed.encoding, E4M3, x.dtype)]), x.dtype
    for rows in (x, None), backend.quantize(x, E4M3, 3)[:2]:
        torch.library.opcheck(opaque.linear_op, (*rows, *packed[:2], *names, 3))


@each_backend
def test_variants_have_names_of_their_own(backend, device):
    names = [variant.name for variant in backend.variants(device)]
    assert len(set(names)) == len(names) > 0


@each_native_backend
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, codes, scales: (x[0], codes, scales), "x must be a matrix"),
        (lambda x, codes, scales: (x.long(), codes, scales), "not Long"),
        (lambda x, codes, scales: (x[:, :128], codes, scales), "padded to 128 columns"),
        (lambda x, codes, scales: (x, codes[:, :200], scales), "weight must be contiguous"),
        (lambda x, codes, scales: (x, codes[:251], scales), "251 x 256 is not packed"),
        (lambda x, codes, scales: (x, codes.view(torch.int8), scales), "must be Byte"),
        (lambda x, codes, scales: (x, codes, scales[:1]), "scales (of 1 x 2|must be 2 x 2)"),
        (lambda x, codes, scales: (x, codes, scales.half()), "must be Float"),
        (lambda x, codes, scales: (x, codes, scales.T), "weight_scales must be contiguous"),
    ],
)
def test_native_ops_refuse_bad_arguments(backend, device, spoil, message):
    x = torch.ones(2, 256, dtype=torch.bfloat16, device=device)
    packed = backend.pack(quantize(torch.ones(256, 256, device=device), (128, 128), False))
    variant = next(each for each in backend.variants(device) if each.work & Work.LINEAR)
    launch, (x, codes, scales) = launches(variant, x, packed)[0], spoil(x, *packed[:2])
    with pytest.raises(RuntimeError, match=message):
        backend.linear(x, packed._replace(codes=codes, scales=scales), launch)


@each_variant
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (3, 333), (1, 40001), (2, 16384)])
def test_the_tensor_wide_quantizer(backend, device, variant, rows, columns):
    for dtype, pow2 in zip(dtypes_of(backend), [False, True, False], strict=False):
        x = oracle.uneven(rows, columns, dtype)
        x[-1, -1] = -77  # the maximum, in the last place that any thread looks
        got = backend.quantize_rows(x.to(device), pow2, variant.name)
        assert all(map(same_bits, got, oracle.quantize(x, (1, -1), pow2)))
    x[0, columns // 2] = torch.nan
    scales = backend.quantize_rows(x.to(device), False, variant.name)[1]
    assert scales.isnan().flatten().tolist() == [True] + [False] * (rows - 1)
