"""Checks on what layers are given, so that no kernel has to trust it."""

from collections.abc import Collection

import torch
from torch import Tensor

from blockfp8.formats import Quantized
from blockfp8.formats.fp8 import check_tensor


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
            f"{name} must be an FP8Tensor, an MXFP8Tensor or a Q3KTensor, as from "
            f"blockfp8.quantize, quantize_mxfp8 or quantize_q3k, not {type(weight).__name__}"
        )
    if len(weight.shape) != axes:
        raise ValueError(f"{name} must have {axes} axes, not the shape {list(weight.shape)}")
    stored, scales = weight.encoding.format.to_stored(weight)
    weight.encoding.format.check(name, stored)
    if scales is not None:
        check_scales(name, weight.encoding.format.real_scales(scales))


def check_scales(name: str, scales: Tensor) -> None:
    if not scales.is_meta and not (scales.isfinite() & (scales >= 0)).all():
        raise ValueError(f"{name} holds a negative, infinite or NaN scale")
