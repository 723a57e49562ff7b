"""Triton kernels, for any GPU that the CUTLASS ones do not cover."""

import torch

from blockfp8.backends.base import Backend, Ops
from blockfp8.backends.triton import experts, launch, rows


class Triton(Backend):
    name = "triton"
    ops = Ops(name)
    ops.implement(launch.quantize, rows.quantize_rows, launch.gemm, experts.run)
    device_types = ("cuda",)

    def unsupported(self, device: torch.device) -> str | None:
        if torch.cuda.get_device_capability(device) < (8, 0):
            return "it needs an Ampere (sm80) or later GPU"
        return None

    def variants(self, device: torch.device) -> list[str]:
        has_fp8 = launch.describe(device).has_fp8_tensor_cores
        return [name for name, variant in launch.VARIANTS.items() if has_fp8 or variant.decode]

    def uses_fp8_tensor_cores(self, variant: str) -> bool:
        return not launch.VARIANTS[variant].decode
