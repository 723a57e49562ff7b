"""What a device can do at best, as far as torch shows."""

from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import linear

from blockfp8.formats.fp8 import FP8
from blockfp8.measure.timing import Call, Effort, interleaved_medians, sampler

MATMUL_SIZES = {"cpu": 1024, "cuda": 8192}


class Ceiling(NamedTuple):
    bytes_per_second: float
    flops: float
    copy_bytes_per_second: float  # read and written together

    def seconds(self, moved_bytes: int, operations: int) -> float:
        return max(moved_bytes / self.bytes_per_second, operations / self.flops)


def measure_ceiling(device: torch.device, effort: Effort) -> Ceiling:
    """The rates of torch.sum and of a copy on a large buffer, and of the fastest square matmul."""
    size = MATMUL_SIZES[device.type]
    buffer = torch.randn(effort.rotation_bytes, device=device)
    source, target = buffer.chunk(2)
    a, b = torch.randn(2, size, size, device=device)
    calls: dict[str, Call] = {
        "read": partial(torch.sum, buffer),
        "copy": partial(target.copy_, source),
        "bf16": partial(linear, a.bfloat16(), b.bfloat16()),
    }
    if device.type == "cpu":
        calls["float32"] = partial(linear, a, b)
    elif not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9):
        one = torch.ones((), device=device)
        calls["fp8"] = partial(
            torch._scaled_mm, a.to(FP8), b.to(FP8).T, one, one, out_dtype=torch.bfloat16
        )
    samplers = {name: sampler([call], device) for name, call in calls.items()}
    seconds = interleaved_medians(samplers, effort.candidate_seconds)
    read, copy = (buffer.nbytes / seconds.pop(name) for name in ("read", "copy"))
    return Ceiling(read, 2 * size**3 / min(seconds.values()), copy)
