"""Checks on what layers are given, so that no kernel has to trust it."""

from collections.abc import Collection

import torch
from torch import Tensor

from blockfp8.formats import Quantized, q3k
from blockfp8.formats.fp8 import FP8, FP8Tensor, check_tensor


def check_input(
    x: Tensor, dtypes: Collection[torch.dtype], features: int, device: torch.device
) -> None:
    if not isinstance(x, Tensor) or x.dtype not in dtypes:
        check_tensor("x", x, tuple(dtypes))
    if not x.ndim or x.shape[-1] != features:
        raise ValueError(f"x must be [..., {features}], not {list(x.shape)}")
    if x.device != device:
        raise ValueError(f"x is on {x.device}, but this layer is on {device}")


def check_weight(name: str, weight: Quantized, axes: int) -> None:
    if not isinstance(weight, Quantized):
        raise TypeError(
            f"{name} must be an FP8Tensor or a Q3KTensor, as from blockfp8.quantize or "
            f"quantize_q3k, not {type(weight).__name__}"
        )
    if len(weight.shape) != axes:
        raise ValueError(f"{name} must have {axes} axes, not the shape {list(weight.shape)}")
    if isinstance(weight, FP8Tensor):
        check_values(name, weight.values)
        check_scales(name, weight.scales)
    else:
        check_values(name, weight.blocks)


def check_values(name: str, values: Tensor) -> None:
    """Kernels that decode with bit moves would read e4m3's NaN as 480."""
    if not values.is_meta and holds_nan(values):
        raise ValueError(f"{name} holds NaN or infinity")


def holds_nan(tensor: Tensor) -> bool:
    """Of real numbers or a checkpoint's quantized weight. Takes no copy of it."""
    if not tensor.numel():
        return False
    if tensor.dtype == q3k.FORMAT.dtype:
        return not q3k.block_scales(tensor).isfinite().all()
    if tensor.dtype != FP8:
        return bool(tensor.amax().isnan())
    # The NaN codes, 0x7F and 0xFF, are the largest of each byte type.
    return bool(tensor.view(torch.int8).max() == 0x7F or tensor.view(torch.uint8).max() == 0xFF)


def check_scales(name: str, scales: Tensor) -> None:
    if not scales.is_meta and not (scales.isfinite() & (scales >= 0)).all():
        raise ValueError(f"{name} holds a negative, infinite or NaN scale")
