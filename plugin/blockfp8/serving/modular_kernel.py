"""Our experts as one of vLLM's modular kernels. vLLM moves the tokens between ranks around it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.activation import apply_moe_activation_supported
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.platforms import current_platform

from blockfp8.backends.base import Activations, Backend, ExpertsCall, Input, Packed, Routes
from blockfp8.backends.pipeline import Middle, run_experts, workspace_size
from blockfp8.backends.variants import Gemm, Operands, Work
from blockfp8.formats.fp8 import GROUP
from blockfp8.ops.choice import chooser
from blockfp8.ops.experts import LEAST_GPU_CHUNK_TOKENS
from blockfp8.serving.expert_steps import AdaptedSteps, ExpertSteps

Shape = tuple[int, ...]


@dataclass(kw_only=True)
class ExpertsQuantConfig(FusedMoEQuantConfig):
    """Elastic expert parallelism builds a kernel anew from this alone, so it holds all of ours."""

    layer: Callable[[], Any]  # a weak reference. Offloading swaps its parameters between calls.
    names: Sequence[str]  # of the codes and scales of gate_up, and then of down
    backend: Backend
    work: Work
    operands: Sequence[Operands]
    has_steps: bool  # whether the layer needs `ExpertSteps`
    unquantized: Sequence[tuple[int, str]]  # a local expert, and which of its projections
    chunk_routes: int  # the most in one call; 0 on a rank that holds none of the experts' width


class _Experts(mk.FusedMoEExpertsModular):
    """vLLM asks the static methods only where it chooses among its own kernels."""

    quant_config: ExpertsQuantConfig

    @staticmethod
    def _supports_current_device() -> bool:
        return True

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return False  # only our own method packs weights for it

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return bool(apply_moe_activation_supported(activation))

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        """These two move weights or tokens inside kernels of their own."""
        parallel = moe_parallel_config
        return not (parallel.use_passthrough_all2all or parallel.use_moonep_kernels)

    def _packed(self) -> tuple[Packed, Packed]:
        config = self.quant_config
        first, first_scales, second, second_scales = map(config.layer().get_parameter, config.names)
        gate_up, down = (operands.weight for operands in config.operands)
        return Packed(first, first_scales, gate_up), Packed(second, second_scales, down)

    def _workspace(self, routes: int) -> Shape:
        return (workspace_size(routes, *(each.codes.shape[1] for each in self._packed())),)

    def _input(self, x: Tensor, scales: Tensor | None) -> Input:
        """Some dispatchers pad the hidden size."""
        hidden = self.moe_config.hidden_dim_unpadded
        if scales is None:
            return x[:, :hidden]
        format = self.quant_config.operands[0].activations
        codes = x.view(torch.uint8)[:, :hidden].contiguous()
        return Activations(codes, scales[:, : hidden // GROUP].T, format)

    def _steps(self, x: Input, routes: Routes) -> ExpertSteps:
        return ExpertSteps(self, self.quant_config.layer(), x, routes.local_ids())

    def _run(
        self, x: Input, routes: Routes, weights: Tensor, out: Tensor, workspace: Tensor, tokens: int
    ) -> None:
        """The kernels are chosen for so many `tokens`, counting those that other ranks serve."""
        if self.post_gemm2_hook:
            raise NotImplementedError("blockfp8's experts cannot leave their sum to the model")
        config, moe, (gate_up, down) = self.quant_config, self.moe_config, self._packed()
        share = moe.experts_per_token * (routes.experts / moe.num_experts)
        gemms = tuple(
            Gemm.of(operands, weight.codes.shape, routes=share)
            for operands, weight in zip(config.operands, (gate_up, down), strict=True)
        )
        launches = chooser(config.backend, out.device, config.work, gemms).choose(tokens)
        middle = None
        if config.has_steps:
            steps = self._steps(x, routes)
            middle = Middle(steps.activate, steps.after_down)
        rows, hidden = down.codes.shape[1], moe.hidden_dim_unpadded
        result = out if out.shape[1] == rows else out.new_empty((len(out), rows))
        call = ExpertsCall(
            x, routes, weights, gate_up, down, moe.activation.value, launches, result
        )
        run_experts(config.backend, call, workspace, middle)
        if result is not out:
            out[:, :hidden], out[:, hidden:] = result[:, :hidden], 0


class BlockFp8Experts(LoRAExpertsMixin, _Experts):
    """Takes a row for each token, with its routes, and gives their weighted sum."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.PaddedStandard  # since an id of -1 is skipped

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, topk: int, *_: Any) -> tuple[Shape, ...]:
        """vLLM's first workspace shares its memory with the output, so only the second is used."""
        return (0,), self._workspace(min(M, self._chunk_tokens(M, topk)) * topk), (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        workspace2: Tensor,
        apply_router_weight_on_input: bool,
        w1: Tensor,
        **_: Any,
    ) -> None:
        if not self.quant_config.chunk_routes:
            output.zero_()
            return
        moe, (tokens, top_k) = self.moe_config, topk_ids.shape
        ids, weights = topk_ids.int().contiguous(), topk_weights.float().contiguous()
        if apply_router_weight_on_input:  # which the dispatcher has done
            weights = torch.ones_like(weights)
        if moe.use_fi_nvl_one_sided_kernels or moe.use_fi_nvl_two_sided_kernels:
            ids = ids.masked_fill(ids >= global_num_experts, -1)  # FlashInfer's mark of padding
        step = self._chunk_tokens(tokens, top_k)
        for rows in (slice(start, start + step) for start in range(0, tokens, step)):
            x = self._input(hidden_states[rows], None if a1q_scale is None else a1q_scale[rows])
            routes = Routes(ids[rows], len(w1), expert_map)
            self._run(x, routes, weights[rows], output[rows], workspace2, len(routes.ids))

    def _chunk_tokens(self, tokens: int, top_k: int) -> int:
        if self._lora_context:  # vLLM finds a token's adapter by its place in the whole batch
            return max(tokens, 1)
        least = LEAST_GPU_CHUNK_TOKENS if current_platform.is_cuda_alike() else 1
        return max(self.quant_config.chunk_routes // top_k, least)

    def _steps(self, x: Input, routes: Routes) -> ExpertSteps:
        if not self._lora_context:
            return super()._steps(x, routes)
        assert isinstance(x, Tensor)
        layer = self.quant_config.layer()
        return AdaptedSteps(self, layer, x, routes.local_ids(), routes.ids, routes.expert_map)


class BlockFp8BatchedExperts(_Experts):
    """Takes [experts, capacity, hidden] with each expert's count, and gives a result a row."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, M: int, N: int, K: int, topk: int, global_experts: int, experts: int, *_: Any
    ) -> tuple[Shape, ...]:
        return (0,), self._workspace(experts * M), (experts, M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        a1q_scale: Tensor | None,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        experts, capacity, _hidden = hidden_states.shape
        routes = Routes.masked(expert_tokens_meta.expert_num_tokens[:experts].int(), capacity)
        scales = None if a1q_scale is None else a1q_scale.flatten(0, 1)
        x = self._input(hidden_states.flatten(0, 1), scales)
        # Only the GPU knows the counts. Each rank is taken to have as many tokens as this one.
        tokens = max(len(topk_weights), 1) * self.num_dispatchers
        self._run(x, routes, topk_weights, output.flatten(0, 1), workspace2, tokens)
