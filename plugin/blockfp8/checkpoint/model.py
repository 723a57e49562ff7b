"""A whole checkpoint, read and checked. `inspect`, `convert` and serving all begin here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from blockfp8.checkpoint.dialects import WITHOUT_US, read_scheme
from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.files import Files, Folder, Header, find_files
from blockfp8.checkpoint.mixed import split_by_owner
from blockfp8.checkpoint.scales import read_scales
from blockfp8.checkpoint.scheme import Scheme
from blockfp8.checkpoint.shards import MISTRAL, layouts, read_headers, vllms_entry
from blockfp8.checkpoint.weights import Weight, find_weights

MODELOPT_CONFIG = "hf_quant_config.json"
QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")


@dataclass(frozen=True)
class ModelConfig:
    """A config.json, or Mistral's params.json."""

    fields: Mapping[str, Any]

    @property
    def text(self) -> Mapping[str, Any]:
        nested = self.fields.get("text_config")
        return nested if isinstance(nested, Mapping) else self.fields

    @property
    def model_type(self) -> str:
        return str(self.fields.get("model_type", ""))

    @property
    def is_deepseek_v4(self) -> bool:
        return self.model_type.startswith("deepseek_v4")

    @property
    def qkv_chunks(self) -> int:
        """For how many ranks MiMo-V2 has divided an FP8 `qkv_proj`. Other models have 0."""
        is_mimo = self.model_type.startswith("mimo_v2")
        return (self.count("num_key_value_heads") or 0) if is_mimo else 0

    @property
    def quantization(self) -> object:
        found = [part.get(key) for key in QUANTIZATION_KEYS for part in (self.fields, self.text)]
        return next((each for each in found if each is not None), None)

    def count(self, *keys: str) -> int | None:
        """The first of these sizes that the language model has."""
        values = (self.text.get(key) for key in keys)
        return next((value for value in values if isinstance(value, int) and value > 0), None)

    def check_expert_dtype(self) -> None:
        """A config may say only here that its experts are not what quantization_config says."""
        for part in () if self.is_deepseek_v4 else (self.fields, self.text):
            if (dtype := part.get("expert_dtype")) not in (None, "fp8", "bf16", "mxfp4"):
                raise CheckpointError(f"this checkpoint has expert_dtype={dtype!r}. {WITHOUT_US}.")


@dataclass(frozen=True)
class Checkpoint:
    files: Files
    layout: str
    config: ModelConfig
    scheme: Scheme | None
    headers: dict[str, Header]
    weights: dict[str, Weight]
    other_modules: set[str]  # for `scheme.other_method`; `headers` has none of their tensors

    @property
    def size(self) -> int:
        return sum(header.size for header in self.headers.values())


def config_name(layout: str) -> str:
    return "params.json" if layout == MISTRAL else "config.json"


def read_description(model: str) -> tuple[Files, str, ModelConfig, Scheme | None]:
    """A model's files, their layout, its config and the scheme that this gives."""
    files = find_files(model)
    layout = layouts(files)[0]
    if config_name(layout) not in files.names:
        raise CheckpointError(f"{model} has no {config_name(layout)}")
    config = ModelConfig(files.read_json(config_name(layout)))
    config.check_expert_dtype()
    if config.is_deepseek_v4:
        raise CheckpointError(
            f"vLLM runs some of {config.model_type}'s layers on kernels of its own. `vllm serve "
            "--quantization blockfp8` leaves those to it, but this command cannot read them."
        )
    quantization = config.quantization
    if quantization is None and MODELOPT_CONFIG in files.names:
        quantization = files.read_json(MODELOPT_CONFIG)
    scheme = None if quantization is None else read_scheme(quantization)
    if scheme and scheme.other_method:
        raise CheckpointError(
            "some of this checkpoint's layers are not FP8. `vllm serve --quantization blockfp8` "
            f"leaves those to vLLM's {scheme.other_method}, but this command cannot read them."
        )
    return files, layout, config, scheme


def read_checkpoint(
    files: Files, layout: str, config: ModelConfig, scheme: Scheme | None, entry: str | None = None
) -> Checkpoint:
    """Reads the headers and, in a folder, the scales. With no `entry`, those that vLLM loads."""
    headers = read_headers(files, layout, entry or vllms_entry(files, layout))
    other_modules: set[str] = set()
    if scheme and scheme.other_method:
        headers, other_modules = split_by_owner(headers)
    weights = find_weights(headers, scheme, config.qkv_chunks)
    if isinstance(files, Folder):
        for scale in filter(None, (weight.scale for weight in weights.values())):
            read_scales(scale, files.read(headers[scale]))
    return Checkpoint(files, layout, config, scheme, headers, weights, other_modules)
