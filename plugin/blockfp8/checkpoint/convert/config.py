"""Writes a scheme in the words of its dialect."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from blockfp8.checkpoint.model import QUANTIZATION_KEYS, ModelConfig
from blockfp8.checkpoint.roles import tower_of
from blockfp8.checkpoint.scheme import Q3K_VERSION, Activations, Scheme
from blockfp8.checkpoint.weights import Weight
from blockfp8.formats.fp8 import ACTIVATION_BLOCK, CHANNEL_BLOCK, TENSOR_BLOCK, WEIGHT_BLOCK, Block

_OLD_LANGUAGE_MODEL = re.compile(r"^(language_model\.model\.|model\.(?=layers\.))")


def with_scheme(source: ModelConfig, scheme: Scheme | None) -> dict[str, Any]:
    fields = _unquantized(source.fields)
    if source.text is not source.fields:
        fields["text_config"] = _unquantized(source.text)
    if scheme:
        fields["quantization_config"] = _CONFIG_WRITERS[scheme.dialect](scheme)
        if scheme.pow2:
            fields["quantization_config"]["scale_fmt"] = "ue8m0"
    return fields


def skip_list(unquantized: Sequence[Weight], scheme: Scheme) -> tuple[str, ...]:
    names = {weight.name.removesuffix(".weight") for weight in unquantized}
    names |= {weight.module for weight in unquantized}
    towers = set(filter(None, map(tower_of, names)))
    if towers and scheme.dialect == "compressed-tensors":
        # That library matches transformers' names, which in these models are not the stored ones.
        names |= {_OLD_LANGUAGE_MODEL.sub("model.language_model.", name) for name in names}
        names |= {rf"re:(.*\.)?{re.escape(tower)}(\.|$)" for tower in towers}
    return tuple(sorted({*names, "lm_head"}))  # a tied head has no tensor, yet readers must know


def _unquantized(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in QUANTIZATION_KEYS}


def _fp8_config(scheme: Scheme) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "static" if scheme.activations == "static" else "dynamic",
        "weight_block_size": None if scheme.blocks[0] == TENSOR_BLOCK else scheme.blocks[0],
        "modules_to_not_convert": scheme.skipped,
    }


def _q3k_config(scheme: Scheme) -> dict[str, Any]:
    return {
        "quant_method": "blockfp8",
        "format": "q3k",
        "version": Q3K_VERSION,
        "weight_block_size": scheme.blocks[0],
        "modules_to_not_convert": scheme.skipped,
    }


def _compressed_tensors_config(scheme: Scheme) -> dict[str, Any]:
    e4m3 = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False}
    weights: dict[Block, dict[str, Any]] = {
        WEIGHT_BLOCK: {"strategy": "block", "block_structure": WEIGHT_BLOCK},
        ACTIVATION_BLOCK: {"strategy": "group", "group_size": 128},
        CHANNEL_BLOCK: {"strategy": "channel"},
        TENSOR_BLOCK: {"strategy": "tensor"},
    }
    inputs: dict[Activations, dict[str, Any] | None] = {
        "1x128": e4m3 | {"strategy": "group", "group_size": 128, "dynamic": True},
        "per-token": e4m3 | {"strategy": "token", "dynamic": True},
        "per-tensor": e4m3 | {"strategy": "tensor", "dynamic": True},
        "static": e4m3 | {"strategy": "tensor"},
        "unquantized": None,
    }
    group = {
        "targets": ["Linear"],
        "format": "float-quantized",
        "weights": e4m3 | weights[scheme.blocks[0]],
        "input_activations": inputs[scheme.activations],
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "kv_cache_scheme": inputs["static"] if scheme.has_kv_cache_scales else None,
        "ignore": scheme.skipped,
    }


_CONFIG_WRITERS = {
    "fp8": _fp8_config,
    "compressed-tensors": _compressed_tensors_config,
    "q3k": _q3k_config,
}
