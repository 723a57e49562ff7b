"""The cpu backend on emulated AVX-512 and AMX. It takes the real one's place in a subprocess."""

import torch

from blockfp8.backends.cpu import Cpu
from tests.paths import NATIVE_TEST_BUILD


class EmulatedAvx512(Cpu):
    def load(self):
        torch.ops.load_library(NATIVE_TEST_BUILD / "libemulated_avx512.so")
