"""Collects a layer's experts from a checkpoint. A rank takes whole blocks of each one's width."""

import weakref
from collections.abc import Callable
from itertools import product
from typing import Any

from torch import Tensor, nn

from blockfp8.checkpoint.scales import read_scales
from blockfp8.formats import q3k
from blockfp8.formats.grid import layer_number, whole_blocks
from blockfp8.serving import tensors
from blockfp8.serving.source import Source

# vLLM's names for the three projections.
GATE, UP, DOWN = "w1", "w3", "w2"


class ExpertsLoader:
    def __init__(self, layer: Any, source: Source, down: Source, hidden_size: int) -> None:
        self._sources, self._scale_name = {GATE: source, UP: source, DOWN: down}, source.scale_name
        moe = layer.moe_config
        self._layer = weakref.proxy(layer)  # as in LinearLoader
        self._hidden, self._width = hidden_size, moe.intermediate_size
        self._projection_names = {
            GATE: layer.ckpt_gate_proj_name,
            UP: layer.ckpt_up_proj_name,
            DOWN: layer.ckpt_down_proj_name,
        }
        turn = layer_number(layer.layer_name)
        self._unit = down.format.columns
        self._blocks = whole_blocks(self._width, moe.tp_rank, moe.tp_size, turn, self._unit)
        self._block_count = self._blocks.stop - self._blocks.start
        self.padded_width = self._block_count * self._unit
        # The last block of the width may be partial.
        self.own_width = len(range(self._width)[self._span(self._unit)])
        self._arrived: set[tuple[int, str, str]] = set()

        self.load_as_stored = self._as_vllm_loader(self._load_as_stored)
        self.load_scales = self._as_vllm_loader(self._load_scales)
        self.load_and_quantize = self._as_vllm_loader(self._load_and_quantize)

    def missing(self) -> str | None:
        """The name of a tensor that has not arrived."""
        experts = range(self._layer.global_num_experts if self._block_count else 0)
        own = [expert for expert in experts if self._local(expert) >= 0]
        for key in product(own, self._projection_names, ("weight", self._scale_name)):
            is_inside = key[2] != "weight" and self._sources[key[1]].format is q3k.FORMAT
            if key not in self._arrived and not is_inside:
                return f"{self._module(*key[:2])}.{key[2]}"
        return None

    def start_over(self) -> None:
        self._arrived.clear()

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

    def _load_as_stored(
        self, param: nn.Parameter, weight: Tensor, expert: int, projection: str
    ) -> None:
        module, format = self._module(expert, projection), self._sources[projection].format
        tensors.require_stored(module, weight, format, self._shape(projection))
        per_block = format.stored_bytes if projection == DOWN else self._unit
        share = self._copy_share(param, weight, expert, projection, per_block)
        format.check(f"{module}.weight", share.T if projection == DOWN else share)
        self._record(param, expert, projection, "weight")

    def _load_scales(
        self, param: nn.Parameter, scales: Tensor, expert: int, projection: str
    ) -> None:
        module = self._module(expert, projection)
        if scales.stride() == (0, 0):  # one scale, as renames.py spreads it
            scales = scales[:1, :1]
        scales = read_scales(f"{module}.{self._scale_name}", scales)
        source = self._sources[projection]
        grid = source.scale_grid(module, scales, self._shape(projection))
        size = source.block[projection == DOWN]  # along the expert's width
        if size == -1:
            param.data[self._local(expert)].copy_(grid)
        else:
            self._copy_share(param, grid, expert, projection, self._unit // size)
        self._record(param, expert, projection, self._scale_name)

    def _load_and_quantize(
        self, param: nn.Parameter, weight: Tensor, expert: int, projection: str
    ) -> None:
        quantized = tensors.quantize_whole(self._module(expert, projection), weight, param.device)
        scales = getattr(self._layer, f"{'w2' if projection == DOWN else 'w13'}_{self._scale_name}")
        self._load_as_stored(param, quantized.values, expert, projection)
        self._load_scales(scales, quantized.scales, expert, projection)

    def _copy_share(
        self, param: nn.Parameter, tensor: Tensor, expert: int, projection: str, per_block: int
    ) -> Tensor:
        """Copies this rank's blocks of `tensor`, which has `per_block` elements for each."""
        target = param.data[self._local(expert)]
        if projection == DOWN:
            target, tensor = target.T, tensor.T
        elif projection == UP:
            target = target[self._block_count * per_block :]
        share = tensor[self._span(per_block)]
        return target[: len(share)].copy_(share)

    def _record(self, param: nn.Parameter, expert: int, projection: str, kind: str) -> None:
        if not param.is_meta:  # a reload's rehearsal, in which vLLM only counts what is copied
            self._arrived.add((expert, projection, kind))

    def _span(self, per_block: int) -> slice:
        return slice(self._blocks.start * per_block, self._blocks.stop * per_block)

    def _shape(self, projection: str) -> tuple[int, int]:
        return (self._hidden, self._width) if projection == DOWN else (self._width, self._hidden)

    def _local(self, expert: int) -> int:
        return self._layer.expert_map_manager.map_global_to_local(expert)

    def _module(self, expert: int, projection: str) -> str:
        return f"{self._layer.layer_name}.{expert}.{self._projection_names[projection]}"
