"""Collects a layer's experts from a checkpoint. A rank takes whole blocks of each one's width."""

import weakref
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from blockfp8.checkpoint.scales import read_scales
from blockfp8.formats import Quantized
from blockfp8.formats.fp8 import ceil_div
from blockfp8.formats.grid import expert_share
from blockfp8.serving.source import Source

# vLLM's names for the three projections, and for the two stacks that hold them.
GATE, UP, DOWN = "w1", "w3", "w2"
_STACKS = {GATE: "w13", UP: "w13", DOWN: "w2"}


class ExpertsLoader:
    def __init__(self, layer: Any, source: Source, down: Source, hidden_size: int) -> None:
        self._sources, self._scale_name = {GATE: source, UP: source, DOWN: down}, source.scale_name
        moe, self._unit = layer.moe_config, down.encoding.format.columns
        self._layer = weakref.proxy(layer)  # vLLM keeps our loaders, so they must not keep it
        self._hidden, self._width = hidden_size, moe.intermediate_size
        self._projection_names = {
            GATE: layer.ckpt_gate_proj_name,
            UP: layer.ckpt_up_proj_name,
            DOWN: layer.ckpt_down_proj_name,
        }
        share = expert_share(layer.layer_name, self._width, moe.tp_rank, moe.tp_size, self._unit)
        self._first_block, self._blocks = (
            share.start // self._unit,
            ceil_div(len(share), self._unit),
        )
        self.own_width, width = len(share), self._blocks * self._unit
        self.shapes = {GATE: (2 * width, hidden_size), DOWN: (hidden_size, width)}
        self._arrived: set[tuple[int, str, str]] = set()
        self.load_weight = self._as_vllm_loader(self._load_weight)
        self.load_scales = self._as_vllm_loader(self._load_scales)

    def load_dummy(self, layer: Any) -> None:
        for projection, shape in self.shapes.items():
            source = self._sources[projection]
            for weight, scales in zip(*self._parameters(projection), strict=True):
                dummy, dummy_scales = source.dummy(shape, weight.device)
                weight.data.copy_(dummy)
                scales.data.copy_(source.scale_grid("", dummy_scales, shape))
        self._arrived = set(self._expected())

    def missing(self) -> str | None:
        """The name of a tensor that has not arrived."""
        absent = (key for key in self._expected() if key not in self._arrived)
        return next((f"{self._module(*key[:2])}.{key[2]}" for key in absent), None)

    def start_over(self) -> None:
        self._arrived.clear()

    def take(self) -> list[Quantized]:
        """The stack of gates and ups and that of downs, once nothing is missing."""
        self.start_over()
        (gate_up, scales), (down, down_scales) = (
            [p.data for p in self._parameters(projection)] for projection in self.shapes
        )
        if self.own_width < (width := self.shapes[DOWN][1]):  # its last block is partial
            [own_bytes] = self._sources[DOWN].encoding.format.stored_shape((self.own_width,))
            down.view(torch.uint8)[:, :, own_bytes:] = 0
            gate_up.view(torch.uint8).unflatten(1, (2, width))[:, :, self.own_width :] = 0
            if self._sources[GATE].encoding.block[0] == 1:
                scales.unflatten(1, (2, width))[:, :, self.own_width :] = 0
        first, second = (self._sources[projection].encoding for projection in self.shapes)
        return [
            first.format.from_stored(gate_up, scales, first.block),
            second.format.from_stored(down, down_scales, second.block),
        ]

    def _expected(self) -> list[tuple[int, str, str]]:
        experts = range(self._layer.global_num_experts if self._blocks else 0)
        own = [expert for expert in experts if self._local(expert) >= 0]
        return list(product(own, self._projection_names, ("weight", self._scale_name)))

    def _as_vllm_loader(self, load: Callable[[nn.Parameter, Tensor, int, str], None]) -> Any:
        def weight_loader(
            param: nn.Parameter,
            loaded_weight: Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
            return_success: bool = False,
        ) -> bool | None:
            # Some models send a stack of all experts.
            stack = (
                enumerate(loaded_weight)
                if loaded_weight.ndim == 3
                else [(expert_id, loaded_weight)]
            )
            ours = [(expert, tensor) for expert, tensor in stack if self._local(expert) >= 0]
            for expert, tensor in ours:
                load(param, tensor, expert, shard_id)
            return bool(ours) if return_success else None

        vars(weight_loader)["supports_moe_loading"] = True
        return weight_loader

    def _load_weight(
        self, param: nn.Parameter, weight: Tensor, expert: int, projection: str
    ) -> None:
        module, source = self._module(expert, projection), self._sources[projection]
        weight, scales = source.read(module, weight, self._shape(projection), param.device)
        format = source.encoding.format
        per_block = format.stored_bytes if projection == DOWN else self._unit
        share = self._copy_share(param, weight, expert, projection, per_block)
        format.check(f"{module}.weight", share.T if projection == DOWN else share)
        self._record(param, expert, projection, "weight")
        if scales is not None:
            self._load_scales(self._parameters(projection)[1], scales, expert, projection)

    def _load_scales(
        self, param: nn.Parameter, scales: Tensor, expert: int, projection: str
    ) -> None:
        module = self._module(expert, projection)
        if scales.stride() == (0, 0):  # a single scale, which renames.py has expanded
            scales = scales[:1, :1]
        scales = read_scales(f"{module}.{self._scale_name}", scales)
        source = self._sources[projection]
        grid = source.scale_grid(module, scales, self._shape(projection))
        size = source.encoding.block[projection == DOWN]  # along the expert's width
        if size == -1:
            param.data[self._local(expert)].copy_(grid)
        else:
            self._copy_share(param, grid, expert, projection, self._unit // size)
        self._record(param, expert, projection, self._scale_name)

    def _copy_share(
        self, param: nn.Parameter, tensor: Tensor, expert: int, projection: str, per_block: int
    ) -> Tensor:
        """Copies this rank's blocks of `tensor`, which has `per_block` elements for each."""
        target = param.data[self._local(expert)]
        if projection == DOWN:
            target, tensor = target.T, tensor.T
        elif projection == UP:
            target = target[self._blocks * per_block :]
        share = tensor[self._first_block * per_block :][: self._blocks * per_block]
        return target[: len(share)].copy_(share)

    def _record(self, param: nn.Parameter, expert: int, projection: str, kind: str) -> None:
        if not param.is_meta:  # on the meta device, vLLM only counts what is copied
            self._arrived.add((expert, projection, kind))

    def _parameters(self, projection: str) -> list[nn.Parameter]:
        kinds = "weight", self._scale_name
        return [getattr(self._layer, f"{_STACKS[projection]}_{kind}") for kind in kinds]

    def _shape(self, projection: str) -> tuple[int, int]:
        return (self._hidden, self._width) if projection == DOWN else (self._width, self._hidden)

    def _local(self, expert: int) -> int:
        return self._layer.expert_map_manager.map_global_to_local(expert)

    def _module(self, expert: int, projection: str) -> str:
        return f"{self._layer.layer_name}.{expert}.{self._projection_names[projection]}"
