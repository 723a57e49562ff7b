"""The FP8 checkpoints that vLLM serves and our kernels cannot. Those are left to it whole."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.platforms import current_platform

from blockfp8.checkpoint.dialects import DEEPSEEK_V4, read_scheme
from blockfp8.checkpoint.errors import CheckpointError, NoHeaders
from blockfp8.checkpoint.files import Folder
from blockfp8.checkpoint.model import ModelConfig
from blockfp8.checkpoint.shards import saved_state
from blockfp8.formats import mxfp8
from blockfp8.formats.fp8 import GROUP
from blockfp8.serving import LAYOUT_TENSOR, NAME

logger = logging.getLogger(__name__)


def choose_method(quantization: dict[str, Any], hf_config: Any) -> str:
    """Ours, or else the one that vLLM would have taken without the flag."""
    config = ModelConfig(hf_config.to_dict() if hf_config else {})
    if not (cause := _why_not_ours(quantization, config)):
        return NAME
    others = (get_quantization_config(name) for name in QUANTIZATION_METHODS if name != NAME)
    claims = (other.override_quantization_method(quantization, None, hf_config) for other in others)
    method: str = next(filter(None, claims), quantization["quant_method"])
    if current_platform.is_cpu():
        raise CheckpointError(f"this model needs vLLM's {method} and so a GPU, since {cause}")
    logger.warning("blockfp8: the whole model runs on vLLM's %s, since %s.", method, cause)
    return method


def _why_not_ours(quantization: Mapping[str, Any], config: ModelConfig) -> str | None:
    label = quantization.get("quant_method")
    if label == "torchao" and "Float8Weight" in str(quantization.get("quant_type")):
        return "only torchao reads its own FP8 tensors"
    is_fp8 = label in ("fp8", DEEPSEEK_V4)
    if is_fp8 and (cause := _why_not_our_fp8(quantization, config)):
        return cause
    if label == NAME or not _is_readable(quantization):
        return None  # it is ours alone, or will be refused by name
    if config.is_deepseek_v4 and not is_fp8:
        return f"DeepSeek-V4's code reads {label} only under vLLM's own method"
    if config.is_deepseek_v4 and current_platform.is_rocm():
        return "on ROCm, DeepSeek-V4's code reorders the weights for kernels of its own"
    if _is_state_of_vllms(config):
        return "its sharded state holds the weights as that method packed them"
    return None


def _why_not_our_fp8(quantization: Mapping[str, Any], config: ModelConfig) -> str | None:
    if config.model_type.startswith("deepseek_v41"):
        return "vLLM runs DeepSeek-V4.1's layers on kernels of its own"
    if _has_fp8_ngram_table(quantization, config):
        return "vLLM reads this model's FP8 n-gram table only under its own method"
    if quantization.get("routed_experts_quant_method"):
        return "vLLM reads this model's FP4 experts only under its own method"
    match quantization.get("weight_block_size"):
        case [int(height), int(width)] if width % GROUP and (height, width) != mxfp8.BLOCK:
            # Padding such a block out to a group would take as much memory as BF16, or more.
            if (height, width) != mxfp8.SQUARE_BLOCK:
                return f"blocks of {height}x{width} cut a group of {GROUP} inputs"
            if str(quantization.get("scale_fmt")).lower() != "ue8m0":
                return "blocks of 32x32 are MXFP8 only with a scale_fmt of ue8m0"
    return None


def _is_readable(quantization: Mapping[str, Any]) -> bool:
    with suppress(CheckpointError):
        return bool(read_scheme(quantization))
    return False


def _has_fp8_ngram_table(quantization: Mapping[str, Any], config: ModelConfig) -> bool:
    """Qwen4-Exp's is FP8 unless the config lists it as skipped."""
    skipped = quantization.get("ignored_layers") or quantization.get("modules_to_not_convert")
    return bool(config.text.get("ple_layer_ids")) and "ngram_embedding" not in str(skipped)


def _is_state_of_vllms(config: ModelConfig) -> bool:
    """vLLM does not tell the load format yet, so the files in the config's folder must."""
    path = config.fields.get("_name_or_path")
    if not (path and Path(path).is_dir()):
        return False
    shards = saved_state(folder := Folder(Path(path)))
    names = (name for shard in shards for name in folder.headers(shard))
    with suppress(NoHeaders):  # as behind a link, which is left to the loader
        return bool(shards) and not any(name.endswith(LAYOUT_TENSOR) for name in names)
    return False
