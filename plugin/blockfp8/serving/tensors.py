"""The parameters that receive a checkpoint's tensors."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor, nn

from blockfp8.formats.fp8 import FP8


def parameter(data: Tensor, **attributes: object) -> nn.Parameter:
    result = nn.Parameter(data, requires_grad=False)
    vars(result).update(attributes)
    return result


def scale_parameter(shape: tuple[int, ...], loader: Callable[..., object]) -> nn.Parameter:
    scales = torch.full(shape, torch.nan, dtype=torch.float32)
    # "block" makes vLLM transpose a stack of scales whenever it does their weights.
    return parameter(scales, weight_loader=loader, quant_method="block")


def leave_out_of_load_plan(tensor: Tensor) -> None:
    """Makes vLLM call our loader in every update, where it would otherwise copy past it.

    It first traces the loaders on meta tensors, and keeps only those that ask for the values.
    """
    if tensor.is_meta:
        tensor.tolist()


def silence_dtype_warnings() -> None:
    """vLLM warns of each unquantized weight sent to an FP8 parameter, though we expect them."""
    logging.getLogger("vllm.model_executor.models.utils").addFilter(_is_about_something_else)


def _is_about_something_else(record: logging.LogRecord) -> bool:
    is_dtype_warning = str(record.msg).startswith("Attempted to load weight")
    return not (is_dtype_warning and FP8 in (record.args or ()))
