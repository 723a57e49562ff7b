"""The CUTLASS kernels of csrc/cuda."""

import torch

from blockfp8._native import how_to_build, load_library
from blockfp8.backends.base import Backend, Ops
from blockfp8.formats.fp8 import GROUP, WEIGHT_BLOCK, Block


class Cutlass(Backend):
    name = "cutlass"
    ops = Ops(name)
    device_types = ("cuda",)
    has_weight_only_ops = False

    def unsupported(self, device: torch.device) -> str | None:
        if torch.version.hip:
            return "it needs an NVIDIA GPU"
        major, minor = torch.cuda.get_device_capability(device)
        if major not in (9, 10, 12):
            return f"its kernels are for Hopper and Blackwell, and this GPU is sm{major}{minor}"
        if not self.load() and not self.variants(device):
            return f"its library was built without sm{major}0; {how_to_build('cuda')}"
        return None

    def load(self) -> str | None:
        return load_library("cuda")

    def declines(self, block: Block, dtype: torch.dtype) -> str | None:
        if block != WEIGHT_BLOCK:
            return "it takes FP8 with 128x128 weight scales, not per-channel ones or Q3_K"
        if dtype != torch.bfloat16:
            return f"it takes bfloat16 activations, not {dtype}"
        return None

    def variants(self, device: torch.device) -> list[str]:
        return torch.ops.blockfp8.cutlass_variants(_major(device), grouped=False)

    def has_experts_variant(self, variant: str, device: torch.device) -> bool:
        return variant in torch.ops.blockfp8.cutlass_variants(_major(device), grouped=True)

    def row_multiple(self, device: torch.device) -> int:
        """As `feature_multiple` in csrc/cuda/gemm_table.h."""
        return GROUP if _major(device) == 12 else super().row_multiple(device)

    def uses_fp8_tensor_cores(self, variant: str) -> bool:
        return True


def _major(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]
