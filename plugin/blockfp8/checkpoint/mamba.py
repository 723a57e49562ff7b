"""Where vLLM treats Mamba's projections unlike other linear layers."""

import re

from blockfp8.checkpoint.model import ModelConfig

_IN_A_MIXER = re.compile(r"model\.layers\.(\d+)\.(?:mamba_decoder\.)?mamba\.(.+)")


def vllms_name(config: ModelConfig, name: str) -> str:
    """Hybrid models give their mixers names that none of their mappers tells of."""
    if not (found := _IN_A_MIXER.fullmatch(name)):
        return name
    layer, rest = int(found[1]), found[2]
    # These two number their mixers after their attention layers.
    if config.model_type == "falcon_h1":
        return f"model.{(config.count('num_hidden_layers') or 0) + layer}.mixer.{rest}"
    if config.model_type == "zamba2":
        return f"{str(config.text.get('layers_block_type')).count('hybrid') + layer}.mixer.{rest}"
    return f"model.layers.{layer}.mixer.{rest}"


def has_loader_of_its_own(module: str) -> bool:
    """On more ranks than the mixer has groups, stock vLLM then takes no block scales for it."""
    return module.endswith((".mixer.in_proj", ".mamba.in_proj"))
