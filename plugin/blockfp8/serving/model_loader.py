"""vLLM's default loader, with what it leaves out for a quantized model."""

import logging
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig, get_current_vllm_config_or_none
from vllm.model_executor import model_loader
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.model_loader import (
    DefaultModelLoader,
    ShardedStateLoader,
    TensorizerLoader,
)

from blockfp8.serving import NAME
from blockfp8.serving.head import require_head_as_asked
from blockfp8.serving.kv_scales import load_mla_scales
from blockfp8.serving.saved_state import (
    BlockFp8StateLoader,
    BlockFp8TensorizerLoader,
    record_layouts,
)


class BlockFp8ModelLoader(DefaultModelLoader):
    """It loads every other model just as its base does."""

    enable_weights_track: bool | None

    def __new__(cls, load_config: LoadConfig) -> Any:
        """vLLM's `sparse_disk` transfer asks for a loader with no config, and takes no subclass."""
        if not get_current_vllm_config_or_none():
            return DefaultModelLoader(load_config)
        return super().__new__(cls)

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        if model_config.quantization == NAME:
            require_head_as_asked(model)
        self._adds_check = model_config.quantization == NAME and self.enable_weights_track is None
        asked = self.enable_weights_track
        self.enable_weights_track = self._adds_check or asked
        try:
            super().load_weights(model, model_config)
        finally:
            self.enable_weights_track = asked
        if model_config.quantization == NAME:
            record_layouts(model)

    def track_weights_loading(
        self, model: nn.Module, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        """Refuses what vLLM would of the unquantized model. Our layers check their own tensors."""
        from blockfp8.serving.linear import BlockFp8LinearMethod

        for layer in model.modules():
            # vLLM would miss the parts of a fused layer that we keep in another parameter.
            if isinstance(getattr(layer, "quant_method", None), BlockFp8LinearMethod):
                getattr(layer, "loaded_shard_ids", {}).pop("weight", None)
        super().track_weights_loading(model, loaded_weights, quantized and not self._adds_check)

    def get_all_weights(self, model_config: ModelConfig, model: nn.Module) -> Any:
        tensors = super().get_all_weights(model_config, model)
        if model_config.quantization != NAME:
            return tensors
        if model_config.runner_type != "draft":
            return _check_ignore(model, tensors)
        return _load_draft_scales(model, _split_draft_qkv(model, tensors))


@cache
def register_loaders() -> None:
    """Each in its base's place, for each load format that no other plugin has taken."""
    ours = {
        DefaultModelLoader: BlockFp8ModelLoader,
        ShardedStateLoader: BlockFp8StateLoader,
        TensorizerLoader: BlockFp8TensorizerLoader,
    }
    logger = logging.getLogger(model_loader.__name__)
    was_disabled, logger.disabled = logger.disabled, True  # it would warn of each format
    try:
        for load_format, loader in list(model_loader._LOAD_FORMAT_TO_MODEL_LOADER.items()):
            if loader in ours:
                model_loader.register_model_loader(load_format)(ours[loader])
    finally:
        logger.disabled = was_disabled


def _split_draft_qkv(
    draft: nn.Module, tensors: Iterator[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    configs = (getattr(layer, "quant_config", None) for layer in draft.modules())
    split = next(filter(None, (getattr(config, "fused_qkv", None) for config in configs)), None)
    return split(tensors) if split else tensors


def _load_draft_scales(
    draft: nn.Module, tensors: Iterator[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """An MTP draft's code never asks its quantization config to rename a tensor."""
    layers = {
        layer.layer_name: layer
        for layer in draft.modules()
        if isinstance(layer, MLAAttention) and hasattr(layer, "k_scale")
    }
    configs = [layer.quant_config for layer in layers.values()]
    return load_mla_scales(configs[0], layers, tensors) if layers else tensors


def _check_ignore(
    model: nn.Module, tensors: Iterator[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Each rank is sent every layer's tensors, so their names can stand in for the headers."""
    names = [name for name, _ in model.named_modules()]  # a tower's tensors may be left unread
    for name, tensor in tensors:
        names.append(name)
        yield name, tensor
    config = get_current_vllm_config_or_none()
    if config and config.quant_config and config.quant_config.get_name() == NAME:
        config.quant_config.require_ignore_matches(names)
