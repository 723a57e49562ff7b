"""What is asked of each tensor that a checkpoint sends, and the parameters that receive them."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor, nn

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.formats import fp8
from blockfp8.formats.fp8 import FP8, REAL_DTYPES, WEIGHT_BLOCK, FP8Tensor
from blockfp8.ops.quantization import quantize

DUMMY_SCALE = 1e-3 / fp8.MAX_VALUE  # with vLLM's random codes, the size of its other dummy weights


def require_fp8(module: str, weight: Tensor) -> None:
    if weight.dtype != FP8:
        raise CheckpointError(
            f"{module}.weight is {weight.dtype}, but the checkpoint's quantization_config makes "
            f"it {FP8}"
        )


def quantize_whole(module: str, weight: Tensor, device: torch.device) -> FP8Tensor:
    """Before it is sharded, so that the model is the same at every parallel size."""
    if weight.dtype not in REAL_DTYPES:
        raise CheckpointError(
            f"{module}.weight is {weight.dtype}, but the checkpoint has no quantization_config "
            "that says how to read it"
        )
    return quantize(weight.to(device), WEIGHT_BLOCK)


def never_arrived(tensor: str) -> CheckpointError:
    return CheckpointError(
        f"{tensor} is missing from the checkpoint, or this model's code loads it in a way that "
        "blockfp8 cannot follow"
    )


def parameter(data: Tensor, **attributes: object) -> nn.Parameter:
    result = nn.Parameter(data, requires_grad=False)
    vars(result).update(attributes)
    return result


def scale_parameter(shape: tuple[int, ...], loader: Callable[..., object]) -> nn.Parameter:
    scales = torch.full(shape, torch.nan, dtype=torch.float32)
    # "block" makes vLLM transpose a stack of scales whenever it does their weights.
    return parameter(
        scales, weight_loader=loader, dummy_weight_value=DUMMY_SCALE, quant_method="block"
    )


def packed_parameter(data: Tensor) -> nn.Parameter:
    return parameter(data, weight_loader=_refuse_unpacked)


def _refuse_unpacked(param: nn.Parameter, *_: object, **__: object) -> None:
    raise RuntimeError("this layer's weights are packed; replace them with vLLM's reload_weights")


def silence_dtype_warnings() -> None:
    """vLLM warns of each unquantized weight sent to an FP8 parameter, though we expect them."""
    logging.getLogger("vllm.model_executor.models.utils").addFilter(_is_about_something_else)


def _is_about_something_else(record: logging.LogRecord) -> bool:
    is_dtype_warning = str(record.msg).startswith("Attempted to load weight")
    return not (is_dtype_warning and FP8 in (record.args or ()))
