"""Weight updates: a layer's tensors may come in any order, and in any number of calls.

vLLM has two modes. The direct one views each parameter as it was before packing, loads into it, and
has it packed again where it lies. The layerwise one loads into new tensors, has those packed, and
copies the result into the parameters. Either way, CUDA graphs keep their addresses.
"""

import weakref
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.utils import replace_parameter

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.serving.guard import GUARD, is_new_update
from blockfp8.serving.linear_loader import LinearLoader
from blockfp8.serving.moe_loader import ExpertsLoader
from blockfp8.serving.trainer import leave_out_of_load_plan

Loader = LinearLoader | ExpertsLoader


class LayerWeights:
    """A layer's parameters, on their way from the checkpoint's layout to the kernels'."""

    def __init__(
        self, layer: Any, name: str, loaded: Mapping[str, nn.Parameter], loader: Loader
    ) -> None:
        """Gives the layer the `loaded` parameters, which `loader` fills."""
        self._loader = loader
        self.is_dummy = get_current_vllm_config().load_config.load_format == "dummy"
        self._layer_ref, self._name, self._loaded = weakref.ref(layer), name, tuple(loaded)
        self._live: dict[str, nn.Parameter] = {}  # the packed ones, which CUDA graphs read
        self._layouts: dict[str, tuple[torch.Size, torch.dtype]] = {}  # when packed
        self._has_received = False
        # A layerwise update that brought only part of the layer leaves these for the next.
        self._kept: dict[str, Tensor] = {}
        self._awaited: str | None = None
        GUARD.abandon_update()
        for attribute, parameter in loaded.items():
            kind = attribute.rpartition("_")[2]
            load = getattr(loader, f"load_{kind}" if kind in ("weight", "bias") else "load_scales")
            vars(parameter)["weight_loader"] = self._watch(load)
            layer.register_parameter(attribute, parameter)

    @property
    def has_served(self) -> bool:
        return bool(self._live)

    @property
    def _layer(self) -> Any:
        return self._layer_ref()

    def _watch(self, load: Callable[..., Any]) -> Callable[..., Any]:
        """Every weight loader of the layer goes through this."""

        @wraps(load)
        def watched(param: nn.Parameter, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
            leave_out_of_load_plan(loaded_weight)
            if self._is_packed():
                raise RuntimeError(f"{self._name} is packed; update it with vLLM's reload_weights")
            if self.has_served:
                GUARD.arm()
            if not param.is_meta:  # on the meta device, vLLM only counts what is copied
                self._resume()
                self._has_received = True
            return load(param, loaded_weight, *args, **kwargs)

        return watched

    def is_due(self) -> bool:
        """Whether to pack now. Not if it is packed already, or waits for the rest of an update."""
        if self._is_packed():
            return False
        self._resume()
        layer = self._layer
        if self.is_dummy and not self.has_served:
            self._loader.load_dummy(layer)
        if not (missing := self._loader.missing()):
            return True
        if not self.has_served or self._loads_in_place():
            raise CheckpointError(
                f"{missing} is missing from the checkpoint, or this model's code loads it in a way "
                "that blockfp8 cannot follow"
            )
        if self._has_received:
            self._kept = {name: getattr(layer, name).data for name in self._loaded}
            self._awaited = missing
        for name, parameter in self._live.items():
            setattr(layer, name, parameter)
        return False

    def install(self, packed: Mapping[str, Tensor]) -> None:
        layer = self._layer
        for name, data in packed.items():
            before = getattr(layer, name, data).data_ptr()
            replace_parameter(layer, name, data)
            if getattr(layer, name).data_ptr() != before:  # so that vLLM offloads it again
                vars(getattr(layer, name)).pop("_vllm_is_uva_offloaded", None)
        self._has_received, self._awaited = False, None
        if not self.has_served:
            self._live = {name: getattr(layer, name) for name in (*self._loaded, *packed)}
            self._layouts = {name: (data.shape, data.dtype) for name, data in packed.items()}
            GUARD.layers.add(self)

    def unfinished(self) -> str | None:
        if self._layer is None:  # of a model that is gone
            return None
        if self._awaited:
            return f"{self._awaited} has not arrived"
        return f"{self._name} is not packed" if self._layouts and not self._is_packed() else None

    def _is_packed(self) -> bool:
        found = {name: getattr(self._layer, name, None) for name in self._layouts}
        return bool(found) and all(
            each is not None and (each.shape, each.dtype) == self._layouts[name]
            for name, each in found.items()
        )

    def _loads_in_place(self) -> bool:
        first = self._loaded[0]
        return getattr(self._layer, first) is self._live.get(first)

    def _resume(self) -> None:
        """A layerwise update adds to an unfinished earlier one. A direct update starts afresh."""
        if self._loads_in_place() and is_new_update(self._live[self._loaded[0]]):
            self._loader.start_over()
        while self._kept:
            name, data = self._kept.popitem()
            getattr(self._layer, name).data = data
