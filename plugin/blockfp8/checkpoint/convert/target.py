"""Turns what the user asks for into a scheme, and that into a config."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.model import QUANTIZATION_KEYS, Checkpoint, ModelConfig
from blockfp8.checkpoint.names import NameList
from blockfp8.checkpoint.roles import is_linear_layer, is_worth_quantizing, tower_of
from blockfp8.checkpoint.scales import companion
from blockfp8.checkpoint.scheme import BLOCK_NAMES, Activations, Scheme
from blockfp8.checkpoint.servable import is_rearranged
from blockfp8.checkpoint.shards import MISTRAL
from blockfp8.checkpoint.weights import Weight
from blockfp8.formats.fp8 import ACTIVATION_BLOCK, CHANNEL_BLOCK, TENSOR_BLOCK, WEIGHT_BLOCK, Block
from blockfp8.formats.grid import kernel_block

Format = Literal["fp8", "compressed-tensors", "bf16"]

_SPELLINGS = {
    "fp8": ("weight_scale_inv", "activation_scale"),
    "compressed-tensors": ("weight_scale", "input_scale"),
    MISTRAL: ("qscale_weight", "qscale_act"),
}
_OLD_LANGUAGE_MODEL = re.compile(r"^(language_model\.model\.|model\.(?=layers\.))")


@dataclass(frozen=True)
class Request:
    format: Format
    block: Block | None = None  # by default 128x128, or that of an FP8 source
    pow2: bool = False
    ignore: tuple[str, ...] = ()


@dataclass(frozen=True)
class Target:
    scheme: Scheme | None  # None for BF16
    to_quantize: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = ()

    def config(self, source: ModelConfig) -> dict[str, Any]:
        fields = _unquantized(source.fields)
        if source.text is not source.fields:
            fields["text_config"] = _unquantized(source.text)
        if scheme := self.scheme:
            write = _fp8_config if scheme.dialect == "fp8" else _compressed_tensors_config
            fields["quantization_config"] = write(scheme)
            if scheme.pow2:
                fields["quantization_config"]["scale_fmt"] = "ue8m0"
        return fields


def choose_target(source: Checkpoint, request: Request) -> Target:
    if request.format == "bf16":
        options = {"--block": request.block, "--pow2": request.pow2, "--ignore": request.ignore}
        for option in filter(options.get, options):
            raise CheckpointError(f"{option} does not apply to --format bf16")
        return Target(scheme=None)

    ignore, weights = NameList(request.ignore), source.weights.values()
    hits = {
        weight.name: set(ignore.hits(weight.name.removesuffix(".weight"))) for weight in weights
    }
    unmatched = set(ignore.entries).difference(*hits.values())
    warnings = tuple(f"--ignore {entry} names no weight" for entry in sorted(unmatched))
    if source.scheme and any(weight.block for weight in weights):
        for weight in weights:
            if weight.block and hits[weight.name]:
                raise _would_round_again(f"--ignore {min(hits[weight.name])}", weight.name)
        return Target(_same_values(source, source.scheme, request), warnings=warnings)

    block = request.block or WEIGHT_BLOCK
    activations: Activations = "1x128" if block == WEIGHT_BLOCK else "per-token"
    scheme = Scheme(request.pow2, blocks=(block,), activations=activations, dialect=request.format)
    chosen = {w.name for w in weights if not hits[w.name] and _can_quantize(w, scheme, source)}
    if not chosen:
        raise CheckpointError("there is no linear layer or expert to quantize")
    return Target(scheme, frozenset(chosen), warnings)


def spellings(source: Checkpoint, scheme: Scheme) -> tuple[str, str]:
    """What the output calls the scales of weights, and of inputs."""
    return _SPELLINGS[MISTRAL if source.layout == MISTRAL else scheme.dialect]


def skip_list(unquantized: Sequence[Weight], scheme: Scheme) -> tuple[str, ...]:
    names = {weight.name.removesuffix(".weight") for weight in unquantized}
    names |= {weight.module for weight in unquantized}
    towers = set(filter(None, map(tower_of, names)))
    if towers and scheme.dialect == "compressed-tensors":
        # That library matches transformers' names, which in these models are not the stored ones.
        names |= {_OLD_LANGUAGE_MODEL.sub("model.language_model.", name) for name in names}
        names |= {rf"re:(.*\.)?{re.escape(tower)}(\.|$)" for tower in towers}
    return tuple(sorted({*names, "lm_head"}))  # a tied head has no tensor, yet readers must know


def _can_quantize(weight: Weight, scheme: Scheme, source: Checkpoint) -> bool:
    if not weight.header.size or (weight.is_stack and f"{weight.name}_bias" in source.headers):
        return False  # our experts take no bias
    is_layer = is_linear_layer(weight.module) and is_worth_quantizing(weight.module)
    scale = companion(weight.name, spellings(source, scheme)[0])
    return is_layer and not is_rearranged(
        weight._replace(scale=scale), scheme.blocks[0], source.config
    )


def _same_values(source: Checkpoint, scheme: Scheme, request: Request) -> Scheme:
    """A scale may be repeated over smaller blocks, and nothing else may change."""
    blocks = {weight.block for weight in source.weights.values() if weight.block}
    block = request.block or (kernel_block(blocks) if len(blocks) > 1 else min(blocks))
    if blocks - {block, TENSOR_BLOCK} and request.block:
        option = "--block tensor" if block == TENSOR_BLOCK else "--block 128x128"
        raise _would_round_again(option, f"weights with {BLOCK_NAMES[max(blocks - {block})]}")
    if request.pow2 and not scheme.pow2:
        raise _would_round_again("--pow2", "the weights")
    if request.format == "fp8" and block == CHANNEL_BLOCK:
        raise CheckpointError(
            "--format fp8 has no scales per channel, and would round the weights a second time. "
            "--format compressed-tensors keeps them."
        )
    return replace(scheme, blocks=(block,), dialect=request.format)


def _would_round_again(option: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"{option} would round {what} a second time. Leave it out, or convert from the BF16 model."
    )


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
