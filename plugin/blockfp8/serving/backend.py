"""Chooses the backend for a layer that vLLM is building."""

import torch
from vllm.config import get_current_vllm_config

from blockfp8.ops.selection import Choice, choose
from blockfp8.serving.options import read_options
from blockfp8.serving.source import Source


def choose_backend(dtype: torch.dtype, *sources: Source) -> Choice:
    """One for all of a layer's projections."""
    config = get_current_vllm_config()
    device = torch.empty(0, device=config.device_config.device).device  # with this rank's index
    block = min(source.block for source in sources)
    name = read_options(config.additional_config).backend
    return choose(device, block, dtype, name, sources[0].weight_only)
