import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from blockfp8 import Q3KTensor, quantize_q3k
from tests import oracle
from tests.paths import MODEL
from tests.targets import same_bits


def test_any_bytes_dequantize_as_in_gguf():
    blocks = torch.randint(256, (3, 50, 4 * 110), dtype=torch.uint8)
    blocks[..., 109::110] &= 0xBF  # finite scales, subnormal ones too
    assert same_bits(Q3KTensor(blocks).dequantize(), oracle.dequantize_q3k(blocks))


@pytest.mark.parametrize("dtype", oracle.TOLERANCE)
@pytest.mark.parametrize("size", [1e-4, 1, 3000])
def test_gguf_reads_what_the_quantizer_writes(dtype, size):
    x = (torch.randn(2, 512, 33) * size).to(dtype).mT
    quantized = quantize_q3k(x)
    assert quantized.blocks.shape == (2, 33, 220) and quantized.shape == x.shape
    assert oracle.error(oracle.dequantize_q3k(quantized.blocks), x.double()) < 0.147


def test_zeros_stay_zero_and_a_lone_value_survives():
    x = torch.zeros(3, 256)
    x[1, 77], x[2] = -5.3, 1e-30
    torch.testing.assert_close(quantize_q3k(x).dequantize(), x, rtol=1e-3, atol=1e-29)


@pytest.mark.parametrize("shape", [(0, 256), (4, 0), (0, 3, 512)])
def test_nothing_to_quantize(shape):
    assert quantize_q3k(torch.zeros(shape)).dequantize().shape == shape


def test_the_bytes_do_not_depend_on_the_thread_count():
    x, threads = torch.randn(300, 512), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = quantize_q3k(x).blocks
        torch.set_num_threads(3)
        assert torch.equal(quantize_q3k(x).blocks, alone)
    finally:
        torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def real_weights():
    """Every down_proj, as it is and after quantizing."""
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    x = torch.stack([weight for name, weight in weights.items() if "down_proj" in name])
    return x.double(), oracle.dequantize_q3k(quantize_q3k(x).blocks)


@pytest.mark.slow
def test_real_weights_lose_3_percent_less_than_in_llama_cpp(real_weights):
    x, quantized = real_weights
    errors = list(map(oracle.error, quantized, x))
    # What ggml's quantize_row_q3_K_ref loses of the same tensors.
    assert min(errors) < 0.97 * 0.1521
    assert max(errors) < 0.97 * 0.1585
    assert oracle.error(quantized, x) < 0.97 * 0.1549


@pytest.mark.slow
def test_the_largest_real_weights_are_kept_closely(real_weights):
    x, quantized = real_weights
    largest = x.abs() > 3 * x.std()
    # ggml loses 0.044 of them, and the least plain squared error 0.087.
    assert oracle.error(quantized[largest], x[largest]) < 0.05


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(4, 300), ValueError, "a multiple of 256"),
        (torch.ones(256), ValueError, "a multiple of 256"),
        (torch.ones(4, 256).int(), TypeError, "torch.int32"),
        (torch.full((1, 256), torch.nan), ValueError, "holds NaN"),
        (torch.full((1, 256), -torch.inf), ValueError, "infinity"),
        (torch.full((1, 256), 9e6), ValueError, "limit of 8384512"),
    ],
)
def test_bad_input_is_refused(x, error, message):
    with pytest.raises(error, match=message):
        quantize_q3k(x)


def test_bytes_that_are_no_blocks_are_refused():
    with pytest.raises(ValueError, match="a multiple of 110"):
        Q3KTensor(torch.zeros(4, 256, dtype=torch.uint8))
