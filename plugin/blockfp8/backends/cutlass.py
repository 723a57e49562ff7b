"""The CUTLASS kernels of csrc/cuda."""

import torch

from blockfp8._native import load_library
from blockfp8.backends.base import Backend, Ops
from blockfp8.formats.fp8 import WEIGHT_BLOCK, Block


class Cutlass(Backend):
    name = "cutlass"
    ops = Ops(name)
    device_types = ("cuda",)

    def unsupported(self, device: torch.device) -> str | None:
        if torch.version.hip:
            return "it needs an NVIDIA GPU"
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) != (9, 0):
            return f"its kernels are for Hopper (sm90), and this GPU is sm{major}{minor}"
        return None

    def load(self) -> str | None:
        return load_library("cuda")

    def declines(self, block: Block, dtype: torch.dtype) -> str | None:
        if block != WEIGHT_BLOCK:
            return "it takes 128x128 weight scales, not per-channel ones"
        if dtype != torch.bfloat16:
            return f"it takes bfloat16 activations, not {dtype}"
        return None

    def variants(self, device: torch.device) -> list[str]:
        return torch.ops.blockfp8.cutlass_variants()

    def uses_fp8_tensor_cores(self, variant: str) -> bool:
        return True
