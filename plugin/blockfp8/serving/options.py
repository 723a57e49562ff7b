"""What users may set with --additional-config '{"blockfp8": {...}}'."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from blockfp8.serving import NAME


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid")

    backend: Literal["cutlass", "triton", "cpu", "reference"] | None = None
    ignore: list[str] = []


def read_options(additional_config: dict[str, Any]) -> Options:
    try:
        return Options.model_validate(additional_config.get(NAME, {}))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, (NAME, *problem["loc"])))
        raise ValueError(
            f"--additional-config: {where}: {problem['msg']}. "
            f"The options are: {', '.join(Options.model_fields)}."
        ) from None
