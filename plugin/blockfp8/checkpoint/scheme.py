"""Reads a checkpoint's `quantization_config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import AliasChoices, BaseModel, Field, ValidationError


class CheckpointError(ValueError):
    """A checkpoint that cannot be served as it is."""


@dataclass(frozen=True)
class Scheme:
    """FP8 weights in 128x128 blocks, each with a `weight_scale_inv`."""

    pow2: bool  # activation scales are rounded up to powers of two
    skipped: tuple[str, ...]  # modules that it says were left unquantized


class _DeepSeekConfig(BaseModel):
    """The form that DeepSeek, Qwen and transformers write."""

    quant_method: Literal["fp8"]
    weight_block_size: tuple[Literal[128], Literal[128]]
    activation_scheme: Literal["dynamic"] = "dynamic"
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    scale_fmt: Literal["float", "ue8m0"] | None = None
    skipped: list[str] | None = Field(
        None, validation_alias=AliasChoices("modules_to_not_convert", "ignored_layers")
    )


def read_scheme(config: Mapping[str, object]) -> Scheme:
    try:
        parsed = _DeepSeekConfig.model_validate(config)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        found = f"has {key}={config[key]!r}" if key in config else f"has no {key}"
        raise CheckpointError(
            f"this checkpoint's quantization_config {found}. blockfp8 serves BF16 and FP16 "
            "checkpoints, and FP8 ones with quant_method='fp8', weight_block_size=[128, 128] and "
            "dynamic activations. Serve this one without --quantization blockfp8."
        ) from None
    return Scheme(pow2=parsed.scale_fmt == "ue8m0", skipped=tuple(parsed.skipped or ()))
