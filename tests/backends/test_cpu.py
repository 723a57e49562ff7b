import platform
from pathlib import Path

import pytest
import torch

from blockfp8.backends.cpu import Cpu
from blockfp8.formats import q3k
from blockfp8.formats.fp8 import quantize
from blockfp8.selftest.isolation import check_isolated
from tests import oracle
from tests.backends.emulated import EmulatedAvx512
from tests.targets import multiply

CPU = torch.device("cpu")

assert Cpu().load() is None
NAMES = [variant.name for variant in Cpu().variants(CPU)]


def test_variants_follow_the_processors_flags():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "neon": {"asimddp"},
        "amx": {"amx_bf16", "avx512_bf16"},
        "avx512": {"avx512_bf16", "avx512vbmi", "avx512_vnni"},
        "avx512-fp32": {"avx512_vnni"},
        "avx2": {"avx2", "fma"},
        "portable": set(),
    }
    assert [name for name, needed in needs.items() if needed <= flags] == NAMES


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="built on x86 only")
def test_amx_and_avx512_pass_on_emulated_instructions():
    verdicts = list(check_isolated(EmulatedAvx512(), CPU, "all", ["amx", "avx512", "avx512-fp32"]))
    assert [verdict.fault for verdict in verdicts] == [None, None, None]
    assert all("every code decodes exactly" in verdict.errors for verdict in verdicts)


@pytest.mark.parametrize("variant", NAMES)
def test_every_cpu_writes_the_same_q3k_bytes(variant):
    x = oracle.uneven(500, 256)
    encode = torch.ops.blockfp8.cpu_encode_q3k
    assert torch.equal(encode(x, variant)[0], encode(x, "portable")[0])


def correlated_factor():
    inputs = torch.randn(600, 256) @ (torch.randn(256, 256) / 16 + torch.eye(256))
    return torch.linalg.cholesky(inputs.T @ inputs).flip(0, 1).contiguous()


@pytest.mark.parametrize("variant", NAMES)
def test_every_cpu_writes_the_same_q3k_bytes_with_feedback(variant):
    x, order = oracle.uneven(100, 256), (torch.randperm(256), correlated_factor())
    encode = torch.ops.blockfp8.cpu_encode_q3k_with_feedback
    assert encode(x.clone(), *order, variant)[0].equal(encode(x, *order, "portable")[0])


def test_feedback_rounds_each_value_to_the_code_that_best_makes_up_for_those_before():
    x, columns, factor = torch.randn(70, 256), torch.randperm(256), correlated_factor()
    blocks, values = Cpu.quantize_q3k_with_feedback(x, columns, factor)
    assert values.equal(oracle.dequantize_q3k(blocks)[:, columns])
    ones = blocks.clone()
    ones[:, :32], ones[:, 32:96] = 0xFF, 0b01010101  # every code is 1, which leaves its scale
    scales = oracle.dequantize_q3k(ones)[:, columns]
    wanted = values + (x - values).double() @ factor.double() / factor.diagonal()
    assert ((wanted / scales).clamp(-4, 3) - values / scales).abs().max() < 0.501


def test_feedback_refuses_what_is_no_order_of_a_block():
    x, columns = torch.randn(2, 256), torch.arange(256)
    for bad in columns + 1, columns // 2, columns[:255]:
        with pytest.raises(RuntimeError, match="columns"):
            Cpu.quantize_q3k_with_feedback(x, bad, torch.eye(256))


def test_weights_take_one_byte_each():
    packed = Cpu().pack(quantize(torch.randn(1024, 512), (128, 128), False))
    assert packed.codes.nbytes == 1024 * 512
    assert packed.scales.nbytes == 8 * 4 * 4


@pytest.mark.parametrize("variant", Cpu().variants(CPU), ids=NAMES)
@pytest.mark.parametrize("format", ["FP8", "Q3_K"])
def test_a_row_does_not_depend_on_its_batch_or_the_thread_count(variant, format):
    x, fp8 = oracle.uneven(300, 300), quantize(oracle.uneven(200, 300), (128, 128), False)
    packed = Cpu().pack(fp8 if format == "FP8" else q3k.FORMAT.random((200, 512), q3k.BLOCK, 1))
    whole = multiply(Cpu(), variant, x, packed)
    threads = torch.get_num_threads()
    try:
        for tokens in range(1, 41):
            torch.set_num_threads(1 + tokens % 3)
            part = multiply(Cpu(), variant, x[-tokens:], packed)
            assert torch.equal(part, whole[-tokens:])
    finally:
        torch.set_num_threads(threads)
