"""What is asked of each tensor that a checkpoint sends, and the parameters that receive them."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor, nn

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.formats import fp8, q3k
from blockfp8.formats.base import Format
from blockfp8.formats.fp8 import FP8, REAL_DTYPES, WEIGHT_BLOCK, FP8Tensor, ceil_div
from blockfp8.formats.q3k import Q3KTensor
from blockfp8.ops.quantization import quantize

DUMMY_SIZE = 1e-3  # of vLLM's other dummy weights
DUMMY_SCALE = DUMMY_SIZE / fp8.MAX_VALUE  # for its random codes


def require_stored(
    module: str, weight: Tensor, format: Format, shape: tuple[int, int] | None = None
) -> None:
    """`shape` counts weights, not bytes."""
    if weight.dtype != format.dtype:
        raise CheckpointError(
            f"{module}.weight is {weight.dtype}, but the checkpoint's quantization_config makes "
            f"it {format.dtype}"
        )
    if shape and list(weight.shape) != (want := [shape[0], stored_size(shape[1], format)]):
        raise CheckpointError(f"{module}.weight has shape {list(weight.shape)}, not {want}")


def stored_size(columns: int, format: Format) -> int:
    return ceil_div(columns * format.stored_bytes, format.columns)


def fill_dummy_q3k(blocks: Tensor) -> None:
    """Random bytes would hold scales that are NaN."""
    shape = Q3KTensor(blocks).shape[-2:]
    blocks.copy_(q3k.FORMAT.random(shape, q3k.BLOCK, DUMMY_SIZE, blocks.device).blocks)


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


def leave_out_of_load_plan(tensor: Tensor) -> None:
    """vLLM plans an update on tensors with no values, and then copies past the loaders.

    It goes on calling only a loader that asked for the values.
    """
    if tensor.is_meta:
        tensor.tolist()


def silence_dtype_warnings() -> None:
    """vLLM warns of each unquantized weight sent to an FP8 parameter, though we expect them."""
    logging.getLogger("vllm.model_executor.models.utils").addFilter(_is_about_something_else)


def _is_about_something_else(record: logging.LogRecord) -> bool:
    is_dtype_warning = str(record.msg).startswith("Attempted to load weight")
    return not (is_dtype_warning and FP8 in (record.args or ()))
