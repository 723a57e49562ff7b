"""What users may set with --additional-config '{"blockfp8": {...}}'."""

from difflib import get_close_matches
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError
from vllm.logger import init_logger

from blockfp8.serving import NAME

logger = init_logger(__name__)

BUILD_KEY = f"{NAME}_build"  # ours to write


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid")

    backend: Literal["cutlass", "triton", "cpu", "reference"] | None = None
    ignore: list[str] = []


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


def _check_spelling(additional_config: dict[str, Any]) -> None:
    """vLLM takes any key, so nobody else would notice."""
    for key in additional_config.keys() - {NAME, BUILD_KEY}:
        if get_close_matches(key.lower(), [NAME], cutoff=0.8):
            raise ValueError(f"--additional-config: nothing reads {key!r}. Did you mean {NAME!r}?")
        if key in Options.model_fields:  # another plugin may have such an option
            logger.warning_once("--additional-config: blockfp8 reads %r only under %r", key, NAME)
