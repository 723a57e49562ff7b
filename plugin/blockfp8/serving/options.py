"""What users may set with --additional-config '{"blockfp8": {...}}'."""

from difflib import get_close_matches
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError
from vllm.config import get_current_vllm_config_or_none

from blockfp8.serving import NAME


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid")

    backend: Literal["cutlass", "triton", "cpu", "reference"] | None = None
    fp8_head: bool = False
    ignore: list[str] = []
    tune: bool = True


def read_options(additional_config: dict[str, Any]) -> Options:
    _check_spelling(additional_config)
    try:
        return Options.model_validate(additional_config.get(NAME, {}))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, (NAME, *problem["loc"])))
        raise ValueError(
            f"--additional-config: {where}: {problem['msg']}. "
            f"The options are: {', '.join(Options.model_fields)}."
        ) from None


def refuse_unread_options(*_: object) -> None:
    """Without the flag, vLLM builds nothing of ours that could see them."""
    config = get_current_vllm_config_or_none()
    if not (config and config.model_config and isinstance(config.additional_config, dict)):
        return
    if NAME not in config.additional_config:
        return
    models = [config.model_config]
    if speculation := config.speculative_config:
        models += [speculation.target_model_config, speculation.draft_model_config]
    if not any(model and model.quantization == NAME for model in models):
        raise ValueError(
            f"--additional-config has options for {NAME}, which is not in use. "
            f"Add --quantization {NAME}, or leave them out."
        )


def _check_spelling(additional_config: dict[str, Any]) -> None:
    """vLLM takes any key, so nobody else would notice."""
    for key in additional_config.keys() - {NAME}:
        if get_close_matches(key.lower(), [NAME], cutoff=0.8):
            raise ValueError(f"--additional-config: nothing reads {key!r}. Did you mean {NAME!r}?")
        if key in Options.model_fields and NAME not in additional_config:
            raise ValueError(
                f"--additional-config: {NAME} reads {key!r} only under {NAME!r}. If it is meant "
                f'for another plugin, add "{NAME}": {{}}.'
            )
