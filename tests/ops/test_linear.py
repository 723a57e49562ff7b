import copy

import pytest
import torch

import blockfp8
from blockfp8.backends.variants import Work
from blockfp8.formats.fp8 import FP8
from tests import oracle
from tests.targets import dtypes_of, each_backend, takes, tolerance


def weight_of(features, depth, device="cpu", block=(128, 128)):
    return blockfp8.quantize(oracle.uneven(features, depth).to(device), block)


@each_backend
@pytest.mark.parametrize("batch", [(), (1,), (0,), (2, 3), (2, 0)], ids=str)
def test_any_batch_shape_with_a_bias(backend, device, batch):
    weight, bias = weight_of(131, 200, device), torch.randn(131) * 30
    layer = blockfp8.Linear(weight, bias.to(device), backend.name)
    for dtype in dtypes_of(backend):
        x = torch.randn(*batch, 200).to(dtype)
        y = layer(x.to(device))
        want = oracle.linear(x.reshape(-1, 200), weight) + bias
        assert (y.shape, y.dtype, y.is_contiguous()) == ((*batch, 131), dtype, True)
        assert oracle.error(y.reshape(-1, 131), want) <= tolerance(dtype, device)


@each_backend
@pytest.mark.parametrize("block", [(-1, -1), (1, -1), (1, 128), (128, -1), (-1, 128)], ids=str)
def test_other_weight_scales_are_served_exactly_or_declined(backend, device, block):
    weight, x = weight_of(140, 260, device, block), oracle.uneven(3, 260, dtypes_of(backend)[-1])
    if block[0] == 1 and not takes(backend, device, Work.LINEAR, weight.encoding):
        with pytest.raises(ValueError, match=r"no linear kernel for FP8 in blocks of \(1, "):
            blockfp8.Linear(weight, backend=backend.name)
        return
    y = blockfp8.Linear(weight, backend=backend.name)(x.to(device))
    assert oracle.error(y, oracle.linear(x, weight)) <= tolerance(x.dtype, device)


@each_backend
def test_pow2_activations(backend, device):
    weight, x = weight_of(64, 256, device), oracle.uneven(5, 256, torch.bfloat16)
    y = blockfp8.Linear(weight, backend=backend.name, pow2=True)(x.to(device))
    assert oracle.error(y, oracle.linear(x, weight, pow2=True)) <= 6e-3
    assert oracle.error(y, oracle.linear(x, weight)) > 1e-2


@each_backend
def test_strided_input_and_weight(backend, device):
    transposed = weight_of(200, 72, device)
    weight = blockfp8.FP8Tensor(transposed.values.T, transposed.scales.T)
    layer = blockfp8.Linear(weight, backend=backend.name)
    base = oracle.uneven(200, 400, torch.bfloat16).to(device)
    for x in base[:6:2, 1:201], base[:, :3].T, base[:3, ::2], base[:1, :200].expand(3, -1):
        assert oracle.error(layer(x), oracle.linear(x, weight)) <= 6e-3


@each_backend
def test_layers_with_no_inputs_or_no_outputs(backend, device):
    def run(features, depth):
        bias = torch.ones(features, device=device)
        layer = blockfp8.Linear(weight_of(features, depth, device), bias, backend.name)
        return layer(torch.ones(2, 3, depth, dtype=torch.bfloat16, device=device)).cpu()

    assert torch.equal(run(5, 0), torch.ones(2, 3, 5))
    assert run(0, 5).shape == (2, 3, 0)


@each_backend
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compiles_to_one_graph_for_every_token_count(backend, device, compiler):
    layer = blockfp8.Linear(
        weight_of(130, 200, device), torch.randn(130, device=device), backend.name
    )
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    for step, tokens in enumerate([5, 2, 70]):
        x = oracle.uneven(tokens, 200, torch.bfloat16).to(device)
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert torch.equal(compiled(x), layer(x))


@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def test_by_default_the_best_backend_serves_and_every_dtype_works(device):
    weight = weight_of(64, 128, device)
    layer = blockfp8.Linear(weight)
    assert layer.backend == ("cpu" if device == "cpu" else blockfp8.available_backends()[0])
    for dtype in oracle.TOLERANCE:
        x = oracle.uneven(3, 128, dtype)
        y = layer(x.to(device))
        assert oracle.error(y, oracle.linear(x, weight)) <= tolerance(dtype, device)


def test_casting_or_copying_the_module_leaves_the_weight_alone():
    layer, x = blockfp8.Linear(weight_of(64, 128)), torch.randn(2, 128)
    assert torch.equal(copy.deepcopy(layer).half()(x), layer(x))


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(2, 127), ValueError, r"must be \[\.\.\., 128\], not \[2, 127\]"),
        (torch.ones(()), ValueError, "must be"),
        (torch.ones(2, 128).double(), TypeError, "not torch.float64"),
        (torch.ones(2, 128).to(FP8), TypeError, "not torch.float8_e4m3fn"),
        ([1.0] * 128, TypeError, "not list"),
        (torch.ones(2, 128, device="meta"), ValueError, "x is on meta"),
    ],
)
def test_bad_input_is_a_clear_error(x, error, message):
    with pytest.raises(error, match=message):
        blockfp8.Linear(weight_of(8, 128))(x)


def test_the_expected_dtype_is_enforced():
    with pytest.raises(TypeError, match=r"torch.float16, not torch.float32"):
        blockfp8.Linear(weight_of(8, 128), dtype=torch.float16)(torch.ones(128))


ONES = torch.ones(8, 128)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weight": ONES}, TypeError, "FP8Tensor"),
        ({"weight": blockfp8.quantize(ONES[None])}, ValueError, "2 axes"),
        ({"weight": blockfp8.quantize(ONES, (64, 64))}, ValueError, r"blocks of \(64, 64\)"),
        ({"weight": blockfp8.quantize(ONES / 0)}, ValueError, "NaN"),
        ({"weight": blockfp8.FP8Tensor(ONES.to(FP8), -ONES[:1, :1])}, ValueError, "negative"),
        ({"bias": torch.ones(9)}, ValueError, r"bias must be \[8\]"),
        ({"bias": torch.ones(8).long()}, TypeError, "bias must be"),
        ({"bias": torch.ones(8, device="meta")}, ValueError, "bias is on meta"),
        ({"backend": "trition"}, ValueError, "choose from cutlass, triton, cpu, reference"),
        ({"backend": "cutlass"}, ValueError, "does not run on cpu"),
        ({"dtype": torch.int8}, TypeError, "dtype must be"),
    ],
)
def test_a_bad_layer_is_a_clear_error(arguments, error, message):
    with pytest.raises(error, match=message):
        blockfp8.Linear(**{"weight": blockfp8.quantize(ONES), **arguments})


@each_backend
def test_offsets_past_32_bits(backend, device):
    # Only two rows are touched, so the gap between them takes no real memory on a CPU.
    x = torch.empty(2**31 + 256, dtype=torch.bfloat16, device=device)
    x = x.as_strided((2, 128), (2**31 + 128, 1)).copy_(oracle.uneven(2, 128))
    weight = weight_of(64, 128, device)
    y = blockfp8.Linear(weight, backend=backend.name)(x)
    assert oracle.error(y, oracle.linear(x, weight)) <= 6e-3


@each_backend
@pytest.mark.parametrize("depth", [200, 256])
def test_an_input_that_comes_quantized_gives_the_same_bits(backend, device, depth):
    weight = blockfp8.quantize(oracle.uneven(70, depth).to(device))
    layer = blockfp8.Linear(weight, torch.randn(70, device=device), backend.name)
    x = oracle.uneven(6, depth, torch.bfloat16).view(2, 3, depth).to(device)
    assert torch.equal(layer(blockfp8.quantize(x, (1, 128))), layer(x))
    with pytest.raises(ValueError, match=r"takes a quantized x, in \(1, 128\) blocks"):
        layer(blockfp8.quantize(x, (1, -1)))
