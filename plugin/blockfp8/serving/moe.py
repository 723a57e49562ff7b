"""vLLM's routed experts on our kernels. Its runner does routing, shared experts and reductions."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from blockfp8.backends.triton.warmup import ExpertsWarmup, shapes_of
from blockfp8.formats.fp8 import FP8, GATE_ACTIVATIONS, GROUP, FP8Tensor, grid_shape
from blockfp8.ops.experts import ExpertsRecipe
from blockfp8.serving import summary, tensors
from blockfp8.serving.backend import choose_backend
from blockfp8.serving.moe_loader import ExpertsLoader
from blockfp8.serving.source import Source
from blockfp8.serving.warmup import register_warmup


class BlockFp8MoEMethod(FusedMoEMethodBase):
    def __init__(self, source: Source, layer: Any) -> None:
        super().__init__(layer.moe_config)
        if lacking := list(_unsupported_features(layer)):
            raise ValueError(
                f"{layer.layer_name}: blockfp8's experts do not support {'; '.join(lacking)}"
            )
        self.source = source
        self.scale_names = f"w13_{source.scale_name}", f"w2_{source.scale_name}"

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self.choice = choose_backend(self.source, params_dtype)
        self.backend = self.choice.backend
        self.is_dummy = get_current_vllm_config().load_config.load_format == "dummy"
        self.loader = loader = ExpertsLoader(layer, self.source, hidden_size)

        width = loader.block_count * GROUP
        load = loader.load_fp8 if self.source.scheme else loader.load_and_quantize
        for name, matrix in ("w13", (2 * width, hidden_size)), ("w2", (hidden_size, width)):
            shape = (num_experts, *matrix)
            weight = tensors.parameter(torch.empty(shape, dtype=FP8), weight_loader=load)
            grid = grid_shape(shape, self.source.block)
            scales = tensors.scale_parameter(grid, loader.load_scales)
            layer.register_parameter(f"{name}_weight", weight)
            layer.register_parameter(f"{name}_{self.source.scale_name}", scales)
        summary.expect(layer, self)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        gate_up, down = layer.w13_weight.data, layer.w2_weight.data
        if down.dtype != FP8:  # already packed
            return
        if not self.is_dummy:
            self.loader.check_complete()
        self.is_dummy = False  # a reload brings real weights
        (experts, hidden_size, width), own_width = down.shape, self.loader.own_width
        gate_up.view(torch.uint8).unflatten(1, (2, width))[:, :, own_width:] = 0
        down.view(torch.uint8)[:, :, own_width:] = 0
        gate_up_scales, down_scales = (getattr(layer, name).data for name in self.scale_names)
        if self.source.block[0] == 1:  # then the rows of padding have scales of their own
            gate_up_scales.unflatten(1, (2, width))[:, :, own_width:] = 0

        first = self.backend.pack(FP8Tensor(gate_up, gate_up_scales, self.source.block))
        second = self.backend.pack(FP8Tensor(down, down_scales, self.source.block))
        names = "w13_weight", self.scale_names[0], "w2_weight", self.scale_names[1]
        for name, data in zip(names, (*first, *second), strict=True):
            setattr(layer, name, tensors.packed_parameter(data))
        weights = 3 * experts * hidden_size * own_width
        summary.record(layer, "MoE", self.choice, weights, [first, second])
        dtype, activation, pow2 = layer.params_dtype, layer.activation.value, self.source.pow2
        self.recipe = ExpertsRecipe.of(self.backend, dtype, first, second, activation, pow2)
        self.has_all_experts = layer.expert_map is None
        if weights:
            shapes = shapes_of(first), shapes_of(second)
            job = ExpertsWarmup(down.device, dtype, pow2, *shapes, hidden_size, activation)
            register_warmup(self.backend, job)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        if not self.has_all_experts:
            # The ids of padding tokens are already -1, which as an index would be the last expert.
            topk_ids = torch.where(topk_ids < 0, topk_ids, layer.expert_map[topk_ids])
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        parameters = layer._parameters  # reading them as attributes takes a slow path in Module
        gate_up_scales, down_scales = self.scale_names
        return self.recipe.run(
            *(self.backend, x, topk_ids, topk_weights),
            *(parameters["w13_weight"], parameters[gate_up_scales]),
            *(parameters["w2_weight"], parameters[down_scales]),
        )


def _unsupported_features(layer: Any) -> Iterator[str]:
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    if layer.activation.value not in GATE_ACTIVATIONS:
        yield f"the activation {layer.activation.value}"
    for setting in "swiglu_limit", "swiglu_alpha", "swiglu_beta":
        if getattr(layer, setting) is not None:
            yield setting
    if moe.has_bias:
        yield "a bias"
    if layer.apply_router_weight_on_input and layer.top_k != 1:
        yield "the router's weight on the input with more than one expert a token"
    if layer.expert_map_manager.num_fused_shared_experts:
        yield "shared experts that are fused with the routed ones"
    if parallel.enable_eplb:
        yield "EPLB"
    if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
        yield f"the all-to-all backend {parallel.all2all_backend} (use allgather_reducescatter)"
    lora = get_current_vllm_config().lora_config
    if lora and "experts" in (lora.target_modules or ["experts"]):
        yield "LoRA (name the linear layers to adapt with --lora-target-modules)"
