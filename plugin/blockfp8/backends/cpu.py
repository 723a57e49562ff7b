"""The SIMD kernels of csrc/cpu."""

import torch

from blockfp8._native import load_library
from blockfp8.backends.base import Backend, Ops, Packed
from blockfp8.formats.fp8 import FP8Tensor

# The packing is described in csrc/cpu/kernels.h.
PANEL = 64
STREAMS = 2


class Cpu(Backend):
    name = "cpu"
    ops = Ops(name)
    device_types = ("cpu",)
    packing = "panels"
    row_multiple = PANEL
    scratch_bytes_per_activation = 6  # it also decodes them, to float32 at most

    def load(self) -> str | None:
        return load_library("cpu")

    def variants(self, device: torch.device) -> list[str]:
        return torch.ops.blockfp8.cpu_variants()

    def pack(self, weight: FP8Tensor) -> Packed:
        codes, scales = super().pack(weight)
        *stack, rows, columns = codes.shape
        pairs = codes.flatten().view(torch.int16)
        panels = pairs.view(*stack, rows // PANEL, STREAMS, PANEL // STREAMS, columns // 2)
        ordered = panels.transpose(-4, -3).transpose(-2, -1).flatten()
        return Packed(ordered.view(torch.uint8).view(codes.shape), scales)
