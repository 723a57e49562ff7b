"""The checkpoints that vLLM's `fp8` serves and our kernels cannot. Those are left to it whole."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from blockfp8.checkpoint.dialects import DEEPSEEK_V4
from blockfp8.checkpoint.model import ModelConfig
from blockfp8.formats import mxfp8
from blockfp8.formats.fp8 import GROUP


class Handover(NamedTuple):
    method: str
    cause: str


def find_handover(quantization: Mapping[str, Any], config: ModelConfig) -> Handover | None:
    if quantization.get("quant_method") not in ("fp8", DEEPSEEK_V4):
        return None
    if config.model_type.startswith("deepseek_v41"):
        return Handover(DEEPSEEK_V4, "vLLM runs DeepSeek-V4.1's layers on kernels of its own")
    if _has_fp8_ngram_table(quantization, config):
        return Handover("fp8", "vLLM reads this model's FP8 n-gram table only under its own method")
    if quantization.get("routed_experts_quant_method"):
        return Handover("fp8", "vLLM reads this model's FP4 experts only under its own method")
    match quantization.get("weight_block_size"):
        case [int(height), int(width)] if width % GROUP:
            # Padding such a block out to a group would take as much memory as BF16, or more.
            if (height, width) not in (mxfp8.BLOCK, mxfp8.SQUARE_BLOCK):
                method = DEEPSEEK_V4 if config.is_deepseek_v4 else "fp8"
                return Handover(method, f"blocks of {height}x{width} cut a group of {GROUP} inputs")
    return None


def _has_fp8_ngram_table(quantization: Mapping[str, Any], config: ModelConfig) -> bool:
    """Qwen4-Exp's is FP8 unless the config lists it as skipped."""
    skipped = quantization.get("ignored_layers") or quantization.get("modules_to_not_convert")
    return bool(config.text.get("ple_layer_ids")) and "ngram_embedding" not in str(skipped)
