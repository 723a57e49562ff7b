"""What a report was measured on."""

import platform
from datetime import date

import torch
import triton

from blockfp8.ops.selection import local_devices
from blockfp8.selftest.startup import describe_device


def describe_machine() -> dict[str, object]:
    return {
        "date": date.today().isoformat(),
        "devices": [describe_device(device) for device in local_devices()],
        "cpu_threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
    }
