"""Writes a scheme in the words of its dialect."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from blockfp8.checkpoint.mamba import vllms_name
from blockfp8.checkpoint.model import QUANTIZATION_KEYS, ModelConfig
from blockfp8.checkpoint.roles import TIED_HEAD, tower_of
from blockfp8.checkpoint.scheme import VERSION, Activations, Scheme
from blockfp8.checkpoint.weights import Weight
from blockfp8.formats import mxfp8
from blockfp8.formats.fp8 import ACTIVATION_BLOCK, CHANNEL_BLOCK, TENSOR_BLOCK, WEIGHT_BLOCK, Block

_OUTSIDE_THE_LAYERS = "[^0-9]*$"
_OLD_LANGUAGE_MODEL = re.compile(r"^(language_model\.model\.|model\.(?=layers\.))")
# transformers loads a folder whose quant_method it does not know as if it were unquantized. It does
# stop at this key, which should name a file, and prints the value.
WEIGHTS_KEY = "transformers_weights"
_NOT_FOR_TRANSFORMERS = "none, since only vLLM with the blockfp8 plugin reads this model"
ONLY_AS_STACKS = "none, since transformers reads this model's experts only as stacks"


def with_scheme(source: ModelConfig, scheme: Scheme | None) -> dict[str, Any]:
    fields = _without_storage(source.fields)
    if source.text is not source.fields:
        fields["text_config"] = _without_storage(source.text)
    if not scheme:
        return _in_bfloat16(fields)
    write = _compressed_tensors_config if scheme.dialect == "compressed-tensors" else _flat_config
    quantization = fields["quantization_config"] = write(scheme)
    if scheme.pow2:
        quantization["scale_fmt"] = "ue8m0"
    if quantization["quant_method"] == "blockfp8":
        fields[WEIGHTS_KEY] = _NOT_FOR_TRANSFORMERS
    return fields


def skip_list(weights: Collection[Weight], scheme: Scheme, config: ModelConfig) -> tuple[str, ...]:
    unquantized = [weight for weight in weights if not weight.encoding]
    names = {weight.name.removesuffix(".weight") for weight in unquantized}
    names |= {weight.module for weight in unquantized}
    names |= {vllms_name(config, name) for name in names}
    # transformers renames Phi-MoE's router, which is a linear layer there.
    names |= {name.replace(".block_sparse_moe.gate", ".mlp.router") for name in names}
    towers = set(filter(None, map(tower_of, names)))
    if towers and scheme.dialect == "compressed-tensors":
        # That library matches transformers' names, which in these models are not the stored ones.
        names |= {_OLD_LANGUAGE_MODEL.sub("model.language_model.", name) for name in names}
        names |= {rf"re:(.*\.)?{re.escape(tower)}(\.|$)" for tower in towers}
    if scheme.dialect == "compressed-tensors" and not any(
        weight.encoding and re.match(_OUTSIDE_THE_LAYERS, weight.module) for weight in weights
    ):
        # It wants a scale for every other linear layer, even a tied one that has no tensor.
        names.add(f"re:{_OUTSIDE_THE_LAYERS}")
    return tuple(sorted({*names, TIED_HEAD}))


def _without_storage(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in fields.items() if key not in (*QUANTIZATION_KEYS, WEIGHTS_KEY)
    }


def _in_bfloat16(fields: Mapping[str, Any]) -> dict[str, Any]:
    def changed(key: str, value: object) -> object:
        if key in ("dtype", "torch_dtype") and value in ("float16", "float32"):
            return "bfloat16"
        return _in_bfloat16(value) if key.endswith("_config") and isinstance(value, dict) else value

    return {key: changed(key, value) for key, value in fields.items()}


def _flat_config(scheme: Scheme) -> dict[str, Any]:
    """DeepSeek's dialect, or one of our own two."""
    block = scheme.blocks[0]
    dialects: dict[str, dict[str, Any]] = {
        "fp8": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "static" if scheme.activations == "static" else "dynamic",
            "weight_block_size": None if block == TENSOR_BLOCK else block,
        },
        "blockfp8": {
            **_own_label("fp8"),
            "weight_block_sizes": scheme.blocks,
            "activations": scheme.activations,
            "has_kv_cache_scales": scheme.has_kv_cache_scales,
        },
        "q3k": {**_own_label("q3k"), "weight_block_size": block},
    }
    return dialects[scheme.dialect] | {"modules_to_not_convert": scheme.skipped}


def _own_label(format: str) -> dict[str, Any]:
    return {"quant_method": "blockfp8", "format": format, "version": VERSION}


def _compressed_tensors_config(scheme: Scheme) -> dict[str, Any]:
    e4m3 = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False}
    mx = {"strategy": "group", "group_size": mxfp8.SPAN, "scale_dtype": "torch.uint8"}
    storage = "mxfp8-quantized" if scheme.blocks[0] == mxfp8.BLOCK else "float-quantized"
    weights: dict[Block, dict[str, Any]] = {
        mxfp8.BLOCK: mx,
        WEIGHT_BLOCK: {"strategy": "block", "block_structure": WEIGHT_BLOCK},
        ACTIVATION_BLOCK: {"strategy": "group", "group_size": 128},
        CHANNEL_BLOCK: {"strategy": "channel"},
        TENSOR_BLOCK: {"strategy": "tensor"},
    }
    inputs: dict[Activations, dict[str, Any] | None] = {
        "1x128": e4m3 | {"strategy": "group", "group_size": 128, "dynamic": True},
        "1x32": e4m3 | mx | {"dynamic": True},
        "per-token": e4m3 | {"strategy": "token", "dynamic": True},
        "per-tensor": e4m3 | {"strategy": "tensor", "dynamic": True},
        "static": e4m3 | {"strategy": "tensor"},
        "unquantized": None,
    }
    group = {
        "targets": ["Linear"],
        "format": storage,
        "weights": e4m3 | weights[scheme.blocks[0]],
        "input_activations": inputs[scheme.activations],
    }
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "kv_cache_scheme": inputs["static"] if scheme.has_kv_cache_scales else None,
        "ignore": scheme.skipped,
    }
