import pytest
import torch

import blockfp8
from blockfp8.backends.cpu import Cpu
from blockfp8.ops import quantization
from blockfp8.ops.selection import local_devices
from tests import oracle
from tests.targets import same_bits

each_block = pytest.mark.parametrize("block", [(128, 128), (1, 128), (1, -1), (-1, -1)], ids=str)


@each_block
@pytest.mark.parametrize("device", local_devices(), ids=str)
@pytest.mark.parametrize("dtype", oracle.TOLERANCE, ids=str)
@pytest.mark.parametrize("pow2", [False, True])
def test_each_matrix_of_a_batch_matches_the_oracle(device, block, dtype, pow2):
    x = oracle.uneven(200, 2 * 130, dtype).to(device).T.unflatten(0, (2, 130))
    got = blockfp8.quantize(x, block, pow2)
    assert got.block == block
    for index, matrix in enumerate(x):
        codes, scales = oracle.quantize(matrix, block, pow2)
        assert same_bits(got.values[index], codes)
        assert same_bits(got.scales[index], scales)


@each_block
@pytest.mark.parametrize("shape", [(0, 200), (3, 0), (0, 3, 200)], ids=str)
def test_empty_tensors(block, shape):
    assert blockfp8.quantize(torch.empty(shape), block).dequantize().shape == shape


@each_block
def test_compiling_changes_no_bit(block):
    x = oracle.uneven(5, 200)
    torch.compiler.reset()
    compiled = torch.compile(blockfp8.quantize, fullgraph=True, backend="aot_eager")
    assert same_bits(compiled(x, block).dequantize(), blockfp8.quantize(x, block).dequantize())
    torch.library.opcheck(torch.ops.blockfp8.quantize, (x, *block, False))


@pytest.mark.parametrize("block", [(128, 128), (1, -1), (-1, 128), (200, 300), (7, 5)], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (300, 500), (3, 20000)], ids=str)
def test_the_cpus_kernels_for_whole_matrices(block, shape):
    x = oracle.uneven(*shape, torch.bfloat16)
    got = blockfp8.quantize(x, block)
    assert all(map(same_bits, (got.values, got.scales), oracle.quantize(x, block)))
    real = oracle.rounded(x, block)
    assert same_bits(Cpu.dequantize_matrix(got, torch.bfloat16), real.float().bfloat16())
    assert Cpu.rounding_error(x, got) == pytest.approx(oracle.error(real, x.double()), abs=1e-6)


@pytest.mark.parametrize("shape", [(7, 130, 200), (2, 2, 300, 900), (3, 256, 200)], ids=str)
def test_a_stack_takes_no_large_buffer(shape, monkeypatch):
    monkeypatch.setattr(quantization, "PIECE_ELEMENTS", 60_000)
    x = torch.randn(shape).bfloat16()
    with torch.profiler.profile(profile_memory=True) as profile:
        got = blockfp8.quantize(x)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 2 * x.nbytes
    for values, scales, matrix in zip(
        *(each.flatten(0, -3) for each in (got.values, got.scales, x)), strict=True
    ):
        assert all(map(same_bits, (values, scales), oracle.quantize(matrix, (128, 128))))


@each_block
@pytest.mark.parametrize("dtype", oracle.TOLERANCE, ids=str)
@pytest.mark.parametrize("pow2", [False, True])
def test_a_dtypes_largest_values_stay_finite(block, dtype, pow2):
    x = oracle.uneven(130, 200, dtype)
    x[129, -3:] = torch.tensor([1, -1, 0.5], dtype=torch.float64) * torch.finfo(dtype).max
    x[0, 0] = 256  # the same code under a smaller scale
    got = blockfp8.quantize(x, block, pow2)
    assert torch.allclose(got.dequantize().to(dtype)[129, -3:], x[129, -3:], rtol=0.07)
    changed = got.values.view(torch.uint8) != oracle.quantize(x, block, pow2)[0]
    assert changed.nonzero().tolist() == [[129, 197], [129, 198]] * pow2


def test_the_input_is_left_alone():
    x = torch.nn.Parameter(oracle.uneven(128, 128))
    before = x.clone()
    assert not blockfp8.quantize(x).scales.requires_grad
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    ("x", "block", "error", "message"),
    [
        (torch.ones(4, 4).long(), (128, 128), TypeError, "not torch.int64"),
        (torch.ones(4), (1, 128), ValueError, "two axes"),
        (torch.ones(4, 4), (1, -2), ValueError, "block must be"),
        (torch.ones(4, 4), (1, 2, 3), ValueError, "block must be"),
    ],
)
def test_bad_input_is_a_clear_error(x, block, error, message):
    with pytest.raises(error, match=message):
        blockfp8.quantize(x, block)
