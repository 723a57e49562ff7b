"""Reads a checkpoint's `quantization_config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AliasChoices, BaseModel, Field, ValidationError


class CheckpointError(ValueError):
    """A checkpoint that cannot be served as it is."""


@dataclass(frozen=True)
class Scheme:
    """FP8 weights in 128x128 blocks, and activations in groups of 128."""

    pow2: bool  # activation scales are rounded up to powers of two
    skipped: tuple[str, ...]  # modules that it says were left unquantized
    scale_name: str = "weight_scale_inv"


_Block = tuple[Literal[128], Literal[128]]
_Unused = Annotated[dict[str, object], Field(max_length=0)] | None


class _DeepSeekConfig(BaseModel):
    """The form that DeepSeek, Qwen and transformers write."""

    quant_method: Literal["fp8"]
    weight_block_size: _Block
    activation_scheme: Literal["dynamic"] = "dynamic"
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    scale_fmt: Literal["float", "ue8m0"] | None = None
    skipped: list[str] | None = Field(
        None, validation_alias=AliasChoices("modules_to_not_convert", "ignored_layers")
    )

    def scheme(self) -> Scheme:
        return Scheme(pow2=self.scale_fmt == "ue8m0", skipped=tuple(self.skipped or ()))


class _Fp8Arguments(BaseModel):
    type: Literal["float"]
    num_bits: Literal[8]
    symmetric: Literal[True] = True


class _BlockWeights(_Fp8Arguments):
    strategy: Literal["block"]
    block_structure: _Block | Literal["128x128"]


class _GroupActivations(_Fp8Arguments):
    dynamic: Literal[True]
    group_size: Literal[128]


class _Group(BaseModel):
    weights: _BlockWeights
    input_activations: _GroupActivations
    output_activations: None = None


class _CompressedTensorsConfig(BaseModel):
    """Its FP8_BLOCK preset."""

    config_groups: dict[str, _Group] = Field(min_length=1)
    ignore: list[str] | None = None
    kv_cache_scheme: _Unused = None
    sparsity_config: _Unused = None
    transform_config: _Unused = None

    def scheme(self) -> Scheme:
        return Scheme(pow2=False, skipped=tuple(self.ignore or ()), scale_name="weight_scale")


def read_scheme(config: Mapping[str, object]) -> Scheme:
    is_compressed_tensors = config.get("quant_method") == "compressed-tensors"
    reader = _CompressedTensorsConfig if is_compressed_tensors else _DeepSeekConfig
    try:
        return reader.model_validate(config).scheme()
    except ValidationError as error:
        problem = error.errors()[0]
        key = [part for part in problem["loc"] if isinstance(part, str) and part.isidentifier()][-1]
        value = config.get(key, problem["input"])
        found = f"no {key}" if problem["type"] == "missing" else f"{key}={value!r}"
        raise CheckpointError(
            f"this checkpoint's quantization_config has {found}. blockfp8 serves BF16 and FP16 "
            "checkpoints, and FP8 ones with 128x128 weight blocks and dynamic activations in "
            "groups of 128. Serve this one without --quantization blockfp8."
        ) from None
