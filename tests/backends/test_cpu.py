import platform
from pathlib import Path

import pytest
import torch

from blockfp8.backends.cpu import Cpu
from blockfp8.backends.isolation import check_isolated
from blockfp8.formats.fp8 import quantize
from tests import oracle
from tests.backends.emulated import EmulatedAvx512

CPU = torch.device("cpu")

assert Cpu().load() is None


def test_variants_follow_the_processors_flags():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx512": {"avx512_bf16", "avx512vbmi"}, "avx2": {"avx2", "fma"}, "portable": set()}
    assert Cpu().variants(CPU) == [name for name, needed in needs.items() if needed <= flags]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="built on x86 only")
def test_avx512_passes_on_emulated_instructions():
    [verdict] = check_isolated(EmulatedAvx512(), CPU, "all_cases")
    assert verdict.fault is None
    assert "every code decodes exactly" in verdict.errors


def test_weights_take_one_byte_each():
    packed = Cpu().pack(quantize(torch.randn(1024, 512), (128, 128), False))
    assert packed.codes.nbytes == 1024 * 512
    assert packed.scales.nbytes == 8 * 4 * 4


@pytest.mark.parametrize("variant", Cpu().variants(CPU))
def test_a_row_does_not_depend_on_its_batch_or_the_thread_count(variant):
    x = oracle.uneven(300, 300)
    packed = Cpu().pack(quantize(oracle.uneven(200, 300), (128, 128), False))
    whole = Cpu.ops.linear(x, *packed, 0, False, variant)
    threads = torch.get_num_threads()
    try:
        for tokens in range(1, 41):
            torch.set_num_threads(1 + tokens % 3)
            part = Cpu.ops.linear(x[-tokens:], *packed, 0, False, variant)
            assert torch.equal(part, whole[-tokens:])
    finally:
        torch.set_num_threads(threads)
