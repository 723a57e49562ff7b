"""Chooses the backend for a layer that vLLM is building."""

from collections.abc import Sequence

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config

from blockfp8.backends.variants import Operands, Work
from blockfp8.ops.selection import Choice, choose
from blockfp8.serving.options import read_options


def choose_backend(work: Work, operands: Sequence[Operands]) -> Choice:
    """One for all of a layer's projections."""
    config = get_current_vllm_config()
    device = torch.empty(0, device=config.device_config.device).device  # with this rank's index
    return choose(device, work, operands, read_options(config.additional_config).backend)


def require_like_scales(name: str, operands: Operands, scales: Tensor) -> None:
    """The first weights decide whether Blackwell's tensor cores may apply the scales themselves."""
    if operands.is_pow2 and not operands.with_scales(scales).is_pow2:
        raise ValueError(
            f"the scales of {name} were powers of two at start-up, so an update's must be"
        )
