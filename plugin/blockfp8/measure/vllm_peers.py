"""vLLM's own block-FP8 kernels, called as vLLM calls them. Each imports it only when it is used."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from blockfp8.formats.fp8 import GROUP, WEIGHT_BLOCK, FP8Tensor
from blockfp8.measure.timing import Call, Effort


def cutlass(weight: FP8Tensor, effort: Effort) -> Callable[[Tensor], list[Call]]:
    from vllm._custom_ops import cutlass_scaled_mm
    from vllm.model_executor.layers.quantization.utils.w8a8_utils import cutlass_block_fp8_supported

    if not cutlass_block_fp8_supported():  # on Ada, the op would read the scales as per channel
        raise RuntimeError("vLLM has no CUTLASS kernel for block scales on this GPU")
    weights = effort.copies(weight.values)

    def calls(x: Tensor) -> list[Call]:
        codes, scales = _quantize(x, use_ue8m0=False)
        rest = scales, weight.scales.T, torch.bfloat16
        return [partial(cutlass_scaled_mm, codes, copy.T, *rest) for copy in weights]

    return calls


def deep_gemm(weight: FP8Tensor, effort: Effort) -> Callable[[Tensor], list[Call]]:
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.utils import deep_gemm

    if not deep_gemm.is_deep_gemm_supported():
        raise RuntimeError("vLLM does not use it here: it needs Hopper or later, and a system nvcc")
    pow2 = deep_gemm.is_deep_gemm_e8m0_used()
    values, scales = fp8_utils.deepgemm_post_process_fp8_weight_block(
        weight.values.clone(), weight.scales.clone(), WEIGHT_BLOCK, use_e8m0=pow2
    )
    weights = effort.copies(values)

    def calls(x: Tensor) -> list[Call]:
        if torch.cuda.get_device_capability(x.device)[0] == 9:
            a = _quantize(x, use_ue8m0=pow2, tma_aligned_scales=True)
        else:  # with float32 scales, Blackwell's would launch a second kernel to pack them
            a = fp8_utils.per_token_group_quant_fp8_packed_for_deepgemm(x, GROUP, use_ue8m0=True)
        out = x.new_empty((len(x), len(values)))
        return [partial(deep_gemm.fp8_gemm_nt, a, (copy, scales), out) for copy in weights]

    return calls


def marlin(weight: FP8Tensor, effort: Effort) -> Callable[[Tensor], list[Call]]:
    """It leaves the activations in bfloat16."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp8

    features, depth = weight.values.shape
    layer = nn.Module()
    vars(layer).update(output_size_per_partition=features, input_size_per_partition=depth)
    vars(layer).update(weight_block_size=WEIGHT_BLOCK, orig_dtype=torch.bfloat16)
    for name, tensor in ("weight", weight.values), ("weight_scale_inv", weight.scales):
        layer.register_parameter(name, nn.Parameter(tensor.clone(), requires_grad=False))
    marlin_utils_fp8.prepare_fp8_layer_for_marlin(layer, size_k_first=False)
    weights = effort.copies(layer.get_parameter("weight").data)
    multiply = partial(
        marlin_utils_fp8.apply_fp8_marlin_linear,
        weight_scale=layer.weight_scale_inv,
        workspace=marlin_utils.get_marlin_workspace(weight.values.device),
        size_n=features,
        size_k=depth,
        bias=None,
    )
    return lambda x: [partial(multiply, x, copy) for copy in weights]


def fused_moe(gate_up: FP8Tensor, down: FP8Tensor, experts: int) -> Callable[..., Call]:
    """Its Triton kernels, which it uses for block FP8 on Hopper without expert parallelism."""
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    stacks = [each.values.repeat(experts, 1, 1) for each in (gate_up, down)]
    scales = (each.scales.repeat(experts, 1, 1) for each in (gate_up, down))
    config = fp8_w8a8_moe_quant_config(*scales, block_shape=list(WEIGHT_BLOCK))
    run = partial(fused_experts, quant_config=config)
    return lambda x, ids, weights: partial(run, x, *stacks, weights, ids)


def unquantized_moe(gate_up: FP8Tensor, down: FP8Tensor, experts: int) -> Callable[..., Call]:
    """The same kernels, on bfloat16 weights."""
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    stacks = [each.dequantize().bfloat16().repeat(experts, 1, 1) for each in (gate_up, down)]
    return lambda x, ids, weights: partial(fused_experts, x, *stacks, weights, ids)


def _quantize(x: Tensor, **options: bool) -> tuple[Tensor, Tensor]:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    return per_token_group_quant_fp8(x, GROUP, column_major_scales=True, **options)
