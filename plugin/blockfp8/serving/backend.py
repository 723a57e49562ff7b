"""Chooses the backend for a layer that vLLM is building."""

from importlib.metadata import version

import torch
from vllm.config import get_current_vllm_config

from blockfp8.backends.selection import Choice, choose
from blockfp8.formats.fp8 import WEIGHT_BLOCK
from blockfp8.serving.options import read_options


def choose_backend(dtype: torch.dtype, pow2: bool) -> Choice:
    config = get_current_vllm_config()
    device = torch.empty(0, device=config.device_config.device).device  # with this rank's index
    choice = choose(device, WEIGHT_BLOCK, dtype, read_options(config.additional_config).backend)
    # This dict is part of the key of vLLM's compile cache, and our own attributes are not.
    config.additional_config["blockfp8_build"] = [version("blockfp8"), choice.backend.name, pow2]
    return choice
