"""vLLM's routed experts on our kernels. Its runner does routing, shared experts and reductions."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.platforms import current_platform

from blockfp8.backends.base import Packed
from blockfp8.backends.variants import Gemm, Work
from blockfp8.formats.fp8 import E4M3, E4M3_POW2, FP8, GROUP, WEIGHT_BLOCK
from blockfp8.ops.choice import chooser
from blockfp8.ops.experts import ExpertsRecipe
from blockfp8.ops.warmup import Warmup
from blockfp8.serving import summary
from blockfp8.serving.backend import choose_backend, require_like_scales
from blockfp8.serving.compile_cache import CacheKey
from blockfp8.serving.expert_activations import is_fused
from blockfp8.serving.modular_kernel import (
    BlockFp8BatchedExperts,
    BlockFp8Experts,
    ExpertsQuantConfig,
)
from blockfp8.serving.moe_loader import ExpertsLoader
from blockfp8.serving.source import Source
from blockfp8.serving.updates import LayerWeights
from blockfp8.serving.warmup import register_warmup


class BlockFp8MoEMethod(FusedMoEMethodBase):
    """A plain layer on one data-parallel rank is a single op. Any other is a modular kernel."""

    supports_eplb = True  # each parameter has the experts as its first axis

    def __init__(self, source: Source, down_source: Source, layer: Any) -> None:
        """`source` is that of the gates and ups."""
        super().__init__(layer.moe_config)
        if lacking := list(_unsupported_features(layer, source)):
            raise ValueError(
                f"{layer.layer_name}: blockfp8's experts do not support {'; '.join(lacking)}"
            )
        self.sources, scale = (source, down_source), source.scale_name
        self.names = "w13_weight", f"w13_{scale}", "w2_weight", f"w2_{scale}"
        self._is_prepared = False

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
        moe = self.moe
        self.loader = loader = ExpertsLoader(layer, *self.sources)
        has_extras = moe.has_bias or moe.is_lora_enabled or bool(loader.unquantized)
        self.has_steps = has_extras or not is_fused(moe.activation, moe.swiglu_limit)
        moves_tokens = moe.dp_size > 1 or moe.moe_parallel_config.use_all2all_kernels
        self.is_modular = self.has_steps or moves_tokens
        self.work = Work.GROUPED if self.is_modular else Work.EXPERTS
        self.choice = choose_backend(self.work, self.operands)
        self.backend, self.cache_key = self.choice.backend, CacheKey()

        stacks = zip(self.sources, loader.shapes.values(), strict=True)
        empty = [p for source, shape in stacks for p in source.parameters((num_experts, *shape))]
        loaded = dict(zip(self.names, empty, strict=True))
        loaded |= loader.bias_parameters(num_experts, params_dtype)
        self.weights = LayerWeights(layer, layer.layer_name, loaded, loader)
        summary.expect(layer, self)

    def get_fused_moe_quant_config(self, layer: Any) -> FusedMoEQuantConfig | None:
        if not self.is_modular:
            return None
        fp8 = {"quant_dtype": FP8, "block_shape": list(WEIGHT_BLOCK)} if self._gets_fp8() else {}
        return ExpertsQuantConfig(
            **vars(FusedMoEQuantConfig.make(**fp8)),
            layer=weakref.ref(layer),
            names=self.names,
            backend=self.backend,
            work=self.work,
            operands=self.operands,
            has_steps=self.has_steps,
            unquantized=list(self.loader.unquantized.values()),
            chunk_routes=self.recipe.chunk_routes,
        )

    def _gets_fp8(self) -> bool:
        """From the dispatcher. vLLM quantizes only whole groups, and only on a GPU."""
        return bool(
            self.moe.moe_parallel_config.use_all2all_kernels
            and current_platform.is_cuda()
            and self.operands[0].activations in (E4M3, E4M3_POW2)
            and self.moe.hidden_dim_unpadded % GROUP == 0
            and not (self.moe.is_lora_enabled or self.sources[0].unquantized_parts)
        )

    @property
    def layout(self) -> tuple[object, ...]:
        """What the packed parameters mean, beyond their shapes."""
        encodings = [source.encoding.name for source in self.sources]
        return self.backend.name, encodings, self.loader.share

    def process_weights_after_loading(self, layer: Any) -> None:
        self.pack(layer)
        if not self._is_prepared:
            self._prepare(layer)
            self._is_prepared = True

    def pack(self, layer: Any) -> None:
        if not self.weights.has_served:
            self.loader.notice_filled_scales()
        if not self.weights.is_due():
            return
        stacks, unquantized = self.loader.take()
        first, second = map(self.backend.pack, stacks)
        for operands, weight in zip(self.operands, (first, second), strict=True):
            require_like_scales(layer.layer_name, operands, weight.scales)
        packed_tensors = dict(zip(self.names, (*first[:2], *second[:2]), strict=True))
        self.weights.install(packed_tensors | unquantized)

    def _prepare(self, layer: Any) -> None:
        """Once, when the first weights lie packed."""
        tensors = [getattr(layer, name).data for name in self.names]
        first, second = (
            Packed(codes, scales, source.encoding)
            for codes, scales, source in zip(tensors[::2], tensors[1::2], self.sources, strict=True)
        )
        self.operands = [
            operands.with_scales(weight.scales)
            for operands, weight in zip(self.operands, (first, second), strict=True)
        ]
        if self._gets_fp8():  # not every dispatcher rounds its scales to powers of two
            self.operands[0] = self.operands[0]._replace(is_pow2=False)
        experts, hidden_size = len(first.codes), self.moe.hidden_dim_unpadded
        weights = experts * hidden_size * self.loader.own_width
        parts = [(first, self.moe.w13_num_shards * weights), (second, weights)]
        summary.record(layer, "MoE", self.choice, parts)
        activation, packed = layer.activation.value, (first, second)
        self.recipe = ExpertsRecipe.of(self.backend, self.operands, packed, activation)
        self.has_all_experts = layer.expert_map is None
        shapes = first.codes.shape, second.codes.shape
        recipe = self.recipe, self.has_all_experts, self.is_modular
        self.cache_key.add(layer.layer_name, self.names, shapes, recipe)
        if self.is_modular:
            self._make_kernel(layer)
        routes = layer.top_k * (experts / layer.global_num_experts)
        gemms = tuple(
            Gemm.of(operands, shape, routes=routes)
            for operands, shape in zip(self.operands, shapes, strict=True)
        )
        kernels = chooser(self.backend, first.codes.device, self.work, gemms)
        job = Warmup(kernels, hidden_size, 0, activation, layer.top_k, self.has_steps)
        register_warmup(job if weights and self.moe.is_act_and_mul else None, layer, self.names)

    def _make_kernel(self, layer: Any) -> None:
        moe, tables = self.moe, layer._expert_routing_tables()
        is_batched = (
            moe.moe_parallel_config.use_all2all_kernels and moe.use_batched_activation_format
        )
        kind = BlockFp8BatchedExperts if is_batched else BlockFp8Experts
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        self.moe_kernel = make_moe_kernel(self.moe_quant_config, moe, kind, tables)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        if self.is_modular:
            if torch.compiler.is_compiling():
                return _modular_experts(x, topk_weights, topk_ids, layer.layer_name)
            return self.moe_kernel.apply(
                *(x, layer.w13_weight, layer.w2_weight, topk_weights, topk_ids),
                activation=layer.activation,
                global_num_experts=layer.global_num_experts,
                expert_map=layer.expert_map,
                apply_router_weight_on_input=layer.apply_router_weight_on_input,
                shared_experts=shared_experts,
                shared_experts_input=shared_experts_input,
            )
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        parameters = layer._parameters  # reading them as attributes takes a slow path in Module
        packed = [parameters[name] for name in self.names]
        expert_map = None if self.has_all_experts else layer.expert_map
        return self.recipe.run(x, topk_ids, topk_weights, packed, expert_map)


# On a CPU, vLLM lets the compiler trace into its experts. On a GPU it hides them as this op does.
@torch.library.custom_op("blockfp8::modular_experts", mutates_args=())
def _modular_experts(x: Tensor, weights: Tensor, ids: Tensor, layer_name: str) -> Tensor:
    layer = get_forward_context().no_compile_layers[layer_name].routed_experts
    return layer.forward_modular(x, weights, ids)


_modular_experts.register_fake(lambda x, *_: torch.empty_like(x))


def _unsupported_features(layer: Any, source: Source) -> Iterator[str]:
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    if not BlockFp8Experts._supports_activation(moe.activation):
        yield f"the activation {moe.activation.value}"
    if not BlockFp8Experts._supports_parallel_config(parallel):
        yield f"the all-to-all backend {parallel.all2all_backend}"
    if layer.apply_router_weight_on_input and layer.top_k != 1:
        yield "the router's weight on the input with more than one expert a token"
    if layer.expert_map_manager.num_fused_shared_experts:
        yield "shared experts that are fused with the routed ones"
    if source.unquantized_parts and parallel.enable_eplb:
        yield "EPLB where only some of them are quantized"
