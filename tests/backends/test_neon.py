"""The NEON kernels under qemu-user, against the oracle. On Arm, every other test runs them too."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import blockfp8
from blockfp8.backends.cpu import Cpu
from tests import oracle
from tests.paths import ROOT

COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(
        not (shutil.which(COMPILER) and shutil.which(QEMU)),
        reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
    ),
]


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    program = tmp_path_factory.mktemp("neon") / "neon_linear"
    sources = "tests/native/neon_linear.cpp", "csrc/cpu/neon.cpp", "csrc/cpu/q3k_search.cpp"
    options = "-O3", "-std=c++17", "-static", "-fno-trapping-math", "-march=armv8.2-a+dotprod"
    headers = "-Icsrc", "-isystem", Path(torch.__file__).parent / "include"
    subprocess.check_call([COMPILER, *options, *headers, *sources, "-o", program], cwd=ROOT)

    def run(x, weight):
        """The result, and the bytes that follow it."""
        tensors = x, *Cpu().pack(weight)[:2]
        sizes = len(x), *weight.shape
        command = [
            QEMU,
            "-cpu",
            "neoverse-n1",
            program,
            weight.encoding.format.name,
            *map(str, sizes),
        ]
        given = b"".join(each.view(torch.uint8).numpy().tobytes() for each in tensors)
        output = torch.frombuffer(
            bytearray(subprocess.check_output(command, input=given)), dtype=torch.uint8
        )
        end = 4 * sizes[0] * sizes[1]
        return output[:end].view(torch.float32).view(sizes[:2]), output[end:]

    return run


@pytest.mark.parametrize("format", ["FP8", "MXFP8", "Q3_K"])
def test_every_height_of_tile(linear, format):
    x, reals = oracle.uneven_spans(40, 512, torch.bfloat16), oracle.uneven_spans(192, 512)
    if format == "Q3_K":
        weight = blockfp8.quantize_q3k(reals)
        want = oracle.rounded_int8(x) @ oracle.dequantize_q3k(weight.blocks).double().T
    elif format == "MXFP8":
        want = oracle.linear(x, weight := blockfp8.quantize_mxfp8(reals), **oracle.MX)
    else:
        want = oracle.linear(x, weight := blockfp8.quantize(reals))
    whole, _ = linear(x, weight)
    assert oracle.error(whole, want) <= oracle.TOLERANCE[torch.float32]
    for tokens in range(1, 14):
        assert torch.equal(linear(x[:tokens], weight)[0], whole[:tokens])


def test_the_quantizer_on_every_finite_bfloat16(linear):
    for x in oracle.every_finite_bfloat16().split(256):
        _, codes = linear(x, blockfp8.quantize(torch.ones(64, 128)))
        assert torch.equal(codes.view(x.shape), oracle.quantize(x, (1, 128))[0])


def test_every_code_decodes_exactly(linear):
    codes = (torch.arange(64 * 128) % 255).byte().view(64, 128)
    codes[codes == 127] = 0
    weight = blockfp8.FP8Tensor(codes.view(torch.float8_e4m3fn), torch.ones(1, 1))
    got, _ = linear(448 * torch.eye(128, dtype=torch.bfloat16), weight)
    assert torch.equal(got.double(), 448 * oracle.dequantize(codes, weight.scales, (128, 128)).T)
