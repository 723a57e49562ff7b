"""vLLM's routed experts on our kernels. Its runner does routing, shared experts and reductions."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from blockfp8.backends.variants import Gemm, Work
from blockfp8.formats.fp8 import GATE_ACTIVATIONS
from blockfp8.ops.choice import chooser
from blockfp8.ops.experts import ExpertsRecipe
from blockfp8.ops.warmup import Warmup
from blockfp8.serving import summary
from blockfp8.serving.backend import choose_backend, settle_operands
from blockfp8.serving.compile_cache import CacheKey
from blockfp8.serving.moe_loader import ExpertsLoader
from blockfp8.serving.source import Source
from blockfp8.serving.updates import LayerWeights
from blockfp8.serving.warmup import register_warmup


class BlockFp8MoEMethod(FusedMoEMethodBase):
    def __init__(self, source: Source, down_source: Source, layer: Any) -> None:
        """`source` is that of the gates and ups."""
        super().__init__(layer.moe_config)
        if lacking := list(_unsupported_features(layer)):
            raise ValueError(
                f"{layer.layer_name}: blockfp8's experts do not support {'; '.join(lacking)}"
            )
        self.sources, scale = (source, down_source), source.scale_name
        self.names = "w13_weight", f"w13_{scale}", "w2_weight", f"w2_{scale}"

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self.operands = [source.operands(params_dtype) for source in self.sources]
        self.choice = choose_backend(Work.EXPERTS, self.operands)
        self.backend, self.cache_key = self.choice.backend, CacheKey()
        self.loader = loader = ExpertsLoader(layer, *self.sources, hidden_size)
        stacks = zip(self.sources, loader.shapes.values(), strict=True)
        empty = [p for source, shape in stacks for p in source.parameters((num_experts, *shape))]
        loaded = dict(zip(self.names, empty, strict=True))
        self.weights = LayerWeights(layer, layer.layer_name, loaded, loader)
        summary.expect(layer, self)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self.weights.is_due():
            return
        first, second = map(self.backend.pack, self.loader.take())
        is_first = not self.weights.has_served
        self.operands = [
            settle_operands(layer.layer_name, operands, weight, is_first)
            for operands, weight in zip(self.operands, (first, second), strict=True)
        ]
        self.weights.install(dict(zip(self.names, (*first[:2], *second[:2]), strict=True)))
        if not is_first:
            return

        experts, hidden_size = len(first.codes), self.moe.hidden_dim
        weights = experts * hidden_size * self.loader.own_width
        summary.record(layer, "MoE", self.choice, [(first, 2 * weights), (second, weights)])
        activation, packed = layer.activation.value, (first, second)
        self.recipe = ExpertsRecipe.of(self.backend, self.operands, packed, activation)
        self.has_all_experts = layer.expert_map is None
        shapes = first.codes.shape, second.codes.shape
        self.cache_key.add(layer.layer_name, self.names, shapes, self.recipe, self.has_all_experts)
        routes = layer.top_k * (experts / layer.global_num_experts)
        gemms = tuple(
            Gemm.of(operands, shape, routes=routes)
            for operands, shape in zip(self.operands, shapes, strict=True)
        )
        kernels = chooser(self.backend, first.codes.device, Work.EXPERTS, gemms)
        job = Warmup(kernels, hidden_size, activation=activation, top_k=layer.top_k)
        register_warmup(job if weights else None, layer, self.names)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        parameters = layer._parameters  # reading them as attributes takes a slow path in Module
        packed = [parameters[name] for name in self.names]
        expert_map = None if self.has_all_experts else layer.expert_map
        return self.recipe.run(x, topk_ids, topk_weights, packed, expert_map)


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
