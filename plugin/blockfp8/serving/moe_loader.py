"""Collects a layer's experts from a checkpoint. A rank takes whole blocks of each one's width."""

import weakref
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed.eplb.eplb_state import EplbState
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.formats import Quantized
from blockfp8.formats.fp8 import REAL_DTYPES, TENSOR_BLOCK, ceil_div
from blockfp8.formats.grid import expert_share
from blockfp8.serving.source import Source, parameter

# vLLM's names for the three projections, and for the two stacks that hold them.
GATE, UP, DOWN = "w1", "w3", "w2"
_STACKS = {GATE: "w13", UP: "w13", DOWN: "w2"}


def unquantized_name(local_expert: int, projection: str) -> str:
    """Of the parameter for a matrix that is unquantized, among experts that are not."""
    return f"unquantized_{projection}_{local_expert}"


class ExpertsLoader:
    """An expert's number is vLLM's physical one. Under EPLB, several are copies of one expert."""

    def __init__(self, layer: Any, source: Source, down: Source) -> None:
        self._sources, self._scale_name = {GATE: source, UP: source, DOWN: down}, source.scale_name
        moe, self._unit = layer.moe_config, down.encoding.format.columns
        self._layer = weakref.proxy(layer)  # vLLM keeps our loaders, so they must not keep it
        # vLLM may have padded both sizes, for a dispatcher or for its own kernels.
        padding = moe.intermediate_size_per_partition - moe.intermediate_size_per_partition_unpadded
        self._hidden, self._width = (
            moe.hidden_dim_unpadded,
            moe.intermediate_size - moe.tp_size * padding,
        )
        names = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        self._projection_names = {p: name for p, name in zip(_STACKS, names, strict=True) if name}
        self._is_interleaved = moe.activation is MoEActivation.SWIGLUOAI
        share = expert_share(layer.layer_name, self._width, moe.tp_rank, moe.tp_size, self._unit)
        self._first_block = share.start // self._unit
        self._blocks = ceil_div(len(share), self._unit)
        self.own_width, width = len(share), self._blocks * self._unit
        self.shapes = {
            GATE: (moe.w13_num_shards * width, self._hidden),
            DOWN: (self._hidden, width),
        }
        self._check_width(moe)

        # From the checkpoint's name for each matrix that is unquantized, to its place on this rank.
        self.unquantized = {
            self._module(expert, projection): (self._local(expert), projection)
            for expert, projection in product(self._own_experts(), self._projection_names)
            if f"{expert}.{self._projection_names[projection]}" in source.unquantized_parts
        }
        self._arrived: set[tuple[int, str, str]] = set()
        self._reals: dict[str, Tensor] = {}
        self.load_weight = self._as_vllm_loader(self._load_weight)
        self.load_scales = self._as_vllm_loader(self._load_scales)
        self.load_bias = self._as_vllm_loader(self._load_bias)

    @property
    def share(self) -> tuple[object, ...]:
        """Which experts this rank holds, and which blocks of each."""
        return self._own_experts(), self._first_block, self.own_width

    def bias_parameters(self, experts: int, dtype: torch.dtype) -> dict[str, nn.Parameter]:
        shapes = self.shapes.items() if self._layer.moe_config.has_bias else ()
        return {
            f"{_STACKS[projection]}_bias": parameter(torch.zeros(experts, rows, dtype=dtype))
            for projection, (rows, _) in shapes
        }

    def load_dummy(self, layer: Any) -> None:
        for projection, shape in self.shapes.items():
            source = self._sources[projection]
            for weight, scales in zip(*self._parameters(projection), strict=True):
                dummy, dummy_scales = source.dummy(shape, weight.device)
                weight.data.copy_(dummy)
                scales.data.copy_(source.scale_grid("", dummy_scales, shape))
        for name, (_, projection) in self.unquantized.items():
            self._reals[name] = self._zeros(projection, layer.w2_weight.device)
        self._arrived = set(self._expected())

    def notice_filled_scales(self) -> None:
        """Llama 4's code writes ModelOpt's one scale for all experts straight over our NaN."""
        for projection in self._projection_names:
            scales, experts = self._parameters(projection)[1].data, self._own_experts()
            source = self._sources[projection]
            is_per_tensor = {each.block for each in source.stored} == {TENSOR_BLOCK}
            if is_per_tensor and scales.numel() and scales.min() == scales.max():
                source.read_scales(self._layer.layer_name, scales)
                self._arrived |= {(expert, projection, self._scale_name) for expert in experts}

    def missing(self) -> str | None:
        """The name of a tensor that has not arrived."""
        absent = (key for key in self._expected() if key not in self._arrived)
        return next((f"{self._module(*key[:2])}.{key[2]}" for key in absent), None)

    def start_over(self) -> None:
        self._arrived.clear()
        self._reals.clear()

    def take(self) -> tuple[list[Quantized], dict[str, Tensor]]:
        """Once nothing is missing: the stacks of gate_up and down, and the unquantized matrices."""
        unquantized = {
            unquantized_name(*self.unquantized[n]): t for n, t in sorted(self._reals.items())
        }
        self.start_over()
        (gate_up, scales), (down, down_scales) = (
            [p.data for p in self._parameters(projection)] for projection in self.shapes
        )
        if self.own_width < (width := self.shapes[DOWN][1]):  # its last block is partial
            [own_bytes] = self._sources[DOWN].encoding.format.stored_shape((self.own_width,))
            down.view(torch.uint8)[:, :, own_bytes:] = 0
            if (span := self._sources[DOWN].encoding.block[1]) > 0:
                down_scales[:, :, ceil_div(self.own_width, span) :] = 0
            gate_up.view(torch.uint8).unflatten(1, (-1, width))[:, :, self.own_width :] = 0
            if self._sources[GATE].encoding.block[0] == 1:
                scales.unflatten(1, (-1, width))[:, :, self.own_width :] = 0
        if self._layer.moe_config.has_bias and self.own_width < width:
            self._layer.w13_bias.data.unflatten(1, (-1, width))[:, :, self.own_width :] = 0
        first, second = (self._sources[projection].encoding for projection in self.shapes)
        return [
            first.format.from_stored(gate_up, scales, first.block),
            second.format.from_stored(down, down_scales, second.block),
        ], unquantized

    def _check_width(self, moe: Any) -> None:
        name = self._layer.layer_name
        if self._is_interleaved and self._width % self._unit:
            raise ValueError(
                f"{name}: gate and up are interleaved, so their width must be a multiple of "
                f"{self._unit}, not {self._width}"
            )
        if moe.is_lora_enabled and moe.tp_size > 1 and self._width % (self._unit * moe.tp_size):
            raise ValueError(
                f"{name}: vLLM divides a LoRA's width of {self._width} evenly among {moe.tp_size} "
                f"ranks, which cuts a block of {self._unit}. Add --enable-expert-parallel."
            )

    def _own_experts(self) -> list[int]:
        experts = range(self._layer.global_num_experts if self._blocks else 0)
        return [expert for expert in experts if self._local(expert) >= 0]

    def _expected(self) -> list[tuple[int, str, str]]:
        kinds = "weight", self._scale_name, *["bias"] * self._layer.moe_config.has_bias
        return list(product(self._own_experts(), self._projection_names, kinds))

    def _number(self, stack: Tensor) -> Iterable[tuple[int, Tensor]]:
        """Some models send all experts at once. Llama 4 sends just those of this rank."""
        moe = self._layer.moe_config
        if len(stack) == moe.num_logical_experts:
            copies = moe.num_experts - len(stack)
            originals = EplbState.build_initial_global_physical_to_logical_map(len(stack), copies)
            return ((expert, stack[original]) for expert, original in enumerate(originals))
        own = [expert for expert in range(moe.num_experts) if self._local(expert) >= 0]
        if len(stack) != len(own):
            raise CheckpointError(
                f"{self._layer.layer_name} has {moe.num_logical_experts} experts, not {len(stack)}"
            )
        return zip(own, stack, strict=True)

    def _as_vllm_loader(self, load: Callable[[nn.Parameter, Tensor, int, str], None]) -> Any:
        def weight_loader(
            param: nn.Parameter,
            loaded_weight: Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
            return_success: bool = False,
        ) -> bool | None:
            is_stack = loaded_weight.ndim == 3
            stack = self._number(loaded_weight) if is_stack else [(expert_id, loaded_weight)]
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
        if module in self.unquantized:
            self._load_unquantized(param, weight, expert, projection)
            return
        weight, scales = source.read(module, weight, self._shape(projection), param.device)
        format = source.encoding.format
        per_block = format.stored_bytes if projection == DOWN else self._unit
        share = self._copy_share(param.data[self._local(expert)], weight, projection, per_block)
        format.check(f"{module}.weight", share)
        self._record(param, expert, projection, "weight")
        if scales is not None:
            self._load_scales(self._parameters(projection)[1], scales, expert, projection)

    def _load_scales(
        self, param: nn.Parameter, scales: Tensor, expert: int, projection: str
    ) -> None:
        module = self._module(expert, projection)
        if scales.stride() == (0, 0):  # a single scale, which renames.py has expanded
            scales = scales[:1, :1]
        source = self._sources[projection]
        scales = source.read_scales(module, scales)
        grid = source.scale_grid(module, scales, self._shape(projection))
        self._place_scales(param, grid, expert, projection)

    def _place_scales(
        self, param: nn.Parameter, grid: Tensor, expert: int, projection: str
    ) -> None:
        height, width = self._sources[projection].encoding.block
        size = width if projection == DOWN else height  # along the expert's width
        if size == -1:
            param.data[self._local(expert)].copy_(grid)
        else:
            self._copy_share(param.data[self._local(expert)], grid, projection, self._unit // size)
        self._record(param, expert, projection, self._scale_name)

    def _load_bias(self, param: nn.Parameter, bias: Tensor, expert: int, projection: str) -> None:
        rows, target = self._shape(projection)[0], param.data[self._local(expert)]
        if bias.shape != (rows,):
            module = self._module(expert, projection)
            raise CheckpointError(f"{module}.bias has shape {list(bias.shape)}, not [{rows}]")
        if projection != DOWN:
            self._copy_share(target, bias, projection, self._unit)
        else:  # the ranks' results are summed, so only one of them may add it
            target.copy_(bias if self._blocks and not self._first_block else torch.zeros_like(bias))
        self._record(param, expert, projection, "bias")

    def _load_unquantized(
        self, param: nn.Parameter, weight: Tensor, expert: int, projection: str
    ) -> None:
        """Its place among the quantized ones is filled with zeros."""
        module, shape = self._module(expert, projection), self._shape(projection)
        source = self._sources[projection]
        if weight.dtype not in REAL_DTYPES or weight.shape != shape:
            raise CheckpointError(
                f"{module}.weight is {weight.dtype} of shape {list(weight.shape)}, but was "
                f"unquantized and of shape {list(shape)} in the checkpoint's headers"
            )
        zeros = param.new_zeros((), dtype=torch.uint8).expand(shape).view(param.dtype)
        self._copy_share(param.data[self._local(expert)], zeros, projection, self._unit)
        self._record(param, expert, projection, "weight")
        grid = param.new_zeros(source.scale_shape(shape), dtype=torch.float32)
        self._place_scales(self._parameters(projection)[1], grid, expert, projection)
        if not param.is_meta:
            self._reals[module] = reals = self._zeros(projection, param.device)
            self._copy_share(reals, weight, DOWN if projection == DOWN else GATE, self._unit)

    def _zeros(self, projection: str, device: torch.device) -> Tensor:
        """For this rank's share of one matrix."""
        hidden, width = self.shapes[DOWN]
        shape = (hidden, width) if projection == DOWN else (width, hidden)
        return torch.zeros(shape, dtype=self._layer.params_dtype, device=device)

    def _copy_share(
        self, target: Tensor, tensor: Tensor, projection: str, per_block: int
    ) -> Tensor:
        """Copies this rank's blocks of `tensor`, which has `per_block` elements for each."""
        start, size = self._first_block * per_block, self._blocks * per_block
        if projection == DOWN:
            share = tensor[:, start : start + size]
            return target[:, : share.shape[1]].copy_(share)
        offset = size if projection == UP else 0
        if self._is_interleaved:  # then vLLM's "gate" and "up" are just the tensor's two halves
            start, size = 2 * start - (len(tensor) if projection == UP else 0), 2 * size
            offset = max(-start, 0)
        share = tensor[max(start, 0) : max(start + size, 0)]
        return target[offset:][: len(share)].copy_(share)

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
