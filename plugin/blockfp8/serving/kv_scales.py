"""Loads the KV-cache scales of MLA layers, which vLLM's renaming misses and then drops."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import MLAAttention
from vllm.v1.kv_cache_interface import is_quantized_kv_cache

from blockfp8.checkpoint.errors import CheckpointError

_SCALES = "q_scale", "k_scale", "v_scale", "prob_scale"


def load_mla_scales(
    config: Any, layers: Mapping[str, Any], tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Takes them out of a checkpoint's tensors.

    vLLM renames them after the layer's prefix, `self_attn.attn`, but each family of models keeps
    the layer under other attributes. So it is looked up in `layers` by that prefix.
    """
    mapper = config.get_cache_scale_mapper()
    for name, tensor in tensors:
        spellings = config.spellings(name) if name.endswith("scale") else ()
        targets = map(mapper.map_name, spellings)
        if not any(_load(config, layers, target, name, tensor) for target in targets):
            yield name, tensor


def _load(config: Any, layers: Mapping[str, Any], target: str, name: str, scale: Tensor) -> bool:
    prefix, _, kind = target.rpartition(".")
    if kind not in _SCALES:
        return False
    layer = layers.get(prefix)
    # A draft model's tensors can have the names of the target's.
    if not isinstance(layer, MLAAttention) or layer.quant_config is not config:
        return False
    has_fp8_prefill = get_current_vllm_config().attention_config.use_prefill_query_quantization
    is_used = kind == "k_scale" and is_quantized_kv_cache(layer.kv_cache_dtype)
    if is_used and has_fp8_prefill and (scale != 1).any():
        raise CheckpointError(
            f"{name} is not 1, but vLLM's FP8 prefill reads MLA's cache as if it were. Turn off "
            "use_prefill_query_quantization."
        )
    parameter = getattr(layer, kind)
    parameter.weight_loader(parameter, scale)
    return True
