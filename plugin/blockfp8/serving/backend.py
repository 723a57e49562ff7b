"""Chooses the backend for a layer that vLLM is building."""

from hashlib import sha256
from importlib.metadata import version

import torch
from vllm.config import get_current_vllm_config

from blockfp8.backends.selection import Choice, choose
from blockfp8.serving.options import BUILD_KEY, read_options
from blockfp8.serving.source import Source


def choose_backend(dtype: torch.dtype, *sources: Source) -> Choice:
    """One for all of a layer's projections."""
    source, blocks = sources[0], [each.block for each in sources]
    config = get_current_vllm_config()
    device = torch.empty(0, device=config.device_config.device).device  # with this rank's index
    choice = choose(device, min(blocks), dtype, read_options(config.additional_config).backend)
    # This dict is part of the key of vLLM's compile cache, and our own attributes are not.
    build = [version("blockfp8"), choice.backend.name, source.pow2, source.scale_name, blocks]
    build.append(sorted(source.unquantized_parts))
    so_far = config.additional_config.get(BUILD_KEY, "")
    config.additional_config[BUILD_KEY] = sha256(f"{so_far}{build}".encode()).hexdigest()
    return choice
