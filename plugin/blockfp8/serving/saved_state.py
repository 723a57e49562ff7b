"""vLLM's formats that hold a running model's parameters, which for our layers are packed ones."""

from collections.abc import Iterator
from hashlib import sha256
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, get_current_vllm_config
from vllm.model_executor.model_loader import ShardedStateLoader, TensorizerLoader
from vllm.model_executor.model_loader.tensorizer import is_vllm_tensorized
from vllm.model_executor.model_loader.utils import device_loading_context

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.serving import LAYOUT_TENSOR, NAME

_SAVE_AGAIN = (
    f"Save it again under --quantization {NAME}, with this version, backend and parallel layout."
)


def record_layouts(model: nn.Module) -> None:
    """Adds a digest for each of our layers to the model's state, since shapes do not tell all."""
    if _add_layouts not in model._state_dict_hooks.values():
        model.register_state_dict_post_hook(_add_layouts)


def _add_layouts(model: nn.Module, state: dict[str, Tensor], prefix: str, _: object) -> None:
    for name, layer in _our_layers(model).items():
        if layer.quant_method.weights.has_served:
            digest = sha256(f"{version(NAME)}{layer.quant_method.layout}".encode()).digest()
            state[f"{prefix}{name}.{LAYOUT_TENSOR}"] = torch.tensor([*digest], device="cpu").byte()


def _our_layers(model: nn.Module) -> dict[str, Any]:
    from blockfp8.serving.linear import BlockFp8LinearMethod
    from blockfp8.serving.moe import BlockFp8MoEMethod

    kinds = BlockFp8LinearMethod | BlockFp8MoEMethod
    modules = model.named_modules()
    return {n: each for n, each in modules if isinstance(getattr(each, "quant_method", 0), kinds)}


class BlockFp8StateLoader(ShardedStateLoader):
    """It loads every other model just as its base does."""

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        """Packing dummy weights makes the parameters that the state is then copied into."""
        self._expected: dict[str, Tensor] = {}
        if model_config.quantization == NAME:
            device = torch.device(get_current_vllm_config().device_config.device)
            for layer in _our_layers(model).values():
                method = layer.quant_method
                method.weights.is_dummy = True
                with device_loading_context(layer, device):
                    method.pack(layer)
            record_layouts(model)
            self._expected = model.state_dict()
        try:
            super().load_weights(model, model_config)
        finally:
            self._expected = {}

    def iterate_over_files(self, paths: list[str]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in super().iterate_over_files(paths):
            yield (self._check(name, tensor) if self._expected else name), tensor

    def _check(self, name: str, saved: Tensor) -> str:
        """Returns its name here, where no header has told what the checkpoint called its scales."""
        spellings = name, f"{name}_inv", name.removesuffix("_inv")
        if not (own_name := next(filter(self._expected.__contains__, spellings), None)):
            raise CheckpointError(
                f"the saved state has {name}, which this model lacks. The config must list each "
                "layer that is not quantized."
            )
        own, (module, _, kind) = self._expected[own_name], name.rpartition(".")
        if f"{module}.{LAYOUT_TENSOR}" not in self._expected or kind.endswith("bias"):
            if own.is_floating_point() and saved.itemsize == 1 < own.itemsize:
                raise CheckpointError(f"the saved {name} is quantized, but not by this config")
        elif (saved.dtype, saved.shape) != (own.dtype, own.shape):
            raise CheckpointError(
                f"the saved {name} is {saved.dtype} of shape {list(saved.shape)}, not {own.dtype} "
                f"of shape {list(own.shape)}. {_SAVE_AGAIN}"
            )
        elif kind == LAYOUT_TENSOR and not saved.cpu().equal(own):
            raise CheckpointError(f"the saved {module} is packed in another way. {_SAVE_AGAIN}")
        return own_name


class BlockFp8TensorizerLoader(TensorizerLoader):
    """It loads every other model just as its base does."""

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        if model_config.quantization == NAME and is_vllm_tensorized(self.tensorizer_config):
            raise CheckpointError(
                "vLLM casts each float of a model that it has tensorized to the model's dtype, "
                "which would round the scales. Tensorize the checkpoint's own tensors, or use "
                "--load-format sharded_state."
            )
        super().load_weights(model, model_config)
