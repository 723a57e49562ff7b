"""Chooses the backend for a layer that vLLM is building."""

from collections.abc import Sequence

import torch
from vllm.config import get_current_vllm_config

from blockfp8.backends.base import Packed
from blockfp8.backends.variants import Operands, Work
from blockfp8.ops.selection import Choice, choose
from blockfp8.serving.options import read_options


def choose_backend(work: Work, operands: Sequence[Operands]) -> Choice:
    """One for all of a layer's projections."""
    config = get_current_vllm_config()
    device = torch.empty(0, device=config.device_config.device).device  # with this rank's index
    return choose(device, work, operands, read_options(config.additional_config).backend)


def settle_operands(name: str, operands: Operands, weight: Packed, is_first: bool) -> Operands:
    """The first weights decide whether Blackwell's tensor cores may apply the scales themselves."""
    found = operands.with_scales(weight.scales)
    if operands.is_pow2 and not found.is_pow2:
        raise ValueError(
            f"the scales of {name} were powers of two at start-up, so an update's must be"
        )
    return found if is_first else operands
