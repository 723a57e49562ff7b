"""What else could run a linear layer or experts on this device."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, silu

from blockfp8.formats import fp8
from blockfp8.formats.fp8 import ACTIVATION_BLOCK, FP8Tensor
from blockfp8.measure import vllm_peers
from blockfp8.measure.timing import Call, Effort

# Given the activations, one call for each copy of the weight.
Calls = Callable[[Tensor], Sequence[Call]]
# Given the activations, the experts' ids and their weights, the call of one layer.
ExpertsCalls = Callable[[Tensor, Tensor, Tensor], Call]
# Makes a layer of so many copies of one expert's gate and up, and of its down.
ExpertsPeer = Callable[[Any, Any, int], ExpertsCalls]


class LinearPeer(NamedTuple):
    prepare: Callable[[FP8Tensor, Effort], Calls]
    is_gemm_alone: bool = False  # it is timed on activations that are already quantized

    def on(self, weight: FP8Tensor, effort: Effort) -> Calls:
        """Prepares at the first use, which is where a failure is caught."""
        prepared = cache(partial(self.prepare, weight, effort))
        return lambda x: prepared()(x)


def _matmul(dtype: torch.dtype, weight: FP8Tensor, effort: Effort) -> Calls:
    weights = effort.copies(weight.dequantize().to(dtype))

    def calls(x: Tensor) -> list[Call]:
        x = x.to(dtype)
        return [partial(linear, x, copy) for copy in weights]

    return calls


def _read(weight: FP8Tensor, effort: Effort) -> Calls:
    """Only reads as many bytes as the weight has."""
    buffers = effort.copies(torch.randn(weight.values.numel() // 4))
    return lambda x: [partial(torch.sum, buffer) for buffer in buffers]


def _cublas_fp8(weight: FP8Tensor, effort: Effort) -> Calls:
    """cuBLASLt's block-scaled GEMM."""
    weights = effort.copies(weight.values)
    groups = weight.scales.shape[1]
    weight_scales = pad(weight.scales, (0, -groups % 4))[:, :groups].T

    def calls(x: Tensor) -> list[Call]:
        a = fp8.quantize(pad(x, (0, 0, 0, -len(x) % 4)), ACTIVATION_BLOCK, pow2=False)
        scales = a.scales.T.contiguous().T
        multiply = partial(torch._scaled_mm, out_dtype=torch.bfloat16)
        return [partial(multiply, a.values, copy.T, scales, weight_scales) for copy in weights]

    return calls


def read_experts(gate_up: FP8Tensor, down: FP8Tensor, experts: int) -> ExpertsCalls:
    """Only reads as many bytes as the active experts have."""
    size = gate_up.values.nbytes + down.values.nbytes
    plain = torch.randn(experts, size // 4, device=down.device)
    return lambda x, ids, weights: partial(torch.sum, plain[int(ids.min()) : int(ids.max()) + 1])


def _expert_by_expert(
    dtype: torch.dtype, gate_up: FP8Tensor, down: FP8Tensor, experts: int
) -> ExpertsCalls:
    first, second = (each.dequantize().to(dtype).repeat(experts, 1, 1) for each in (gate_up, down))

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> None:
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in ids.unique().tolist():
            tokens, choices = torch.where(ids == expert)
            gate, up = linear(x[tokens], first[expert]).chunk(2, dim=1)
            y = linear(silu(gate) * up, second[expert])
            total.index_add_(0, tokens, y * weights[tokens, choices, None])

    return lambda x, ids, weights: partial(run, x.to(dtype), ids, weights)


_BF16 = LinearPeer(partial(_matmul, torch.bfloat16))
LINEAR_PEERS = {
    "cpu": {
        "bf16": _BF16,
        "float32": LinearPeer(partial(_matmul, torch.float32)),
        "torch.sum": LinearPeer(_read),
    },
    "cuda": {
        "bf16": _BF16,
        "cublas fp8": LinearPeer(_cublas_fp8, is_gemm_alone=True),
        "vllm cutlass": LinearPeer(vllm_peers.cutlass, is_gemm_alone=True),
        "deepgemm": LinearPeer(vllm_peers.deep_gemm, is_gemm_alone=True),
        "marlin": LinearPeer(vllm_peers.marlin),
    },
}
EXPERTS_PEERS: dict[str, Mapping[str, ExpertsPeer]] = {
    "cpu": {
        "bf16": partial(_expert_by_expert, torch.bfloat16),
        "float32": partial(_expert_by_expert, torch.float32),
    },
    "cuda": {"bf16": vllm_peers.unquantized_moe, "vllm moe": vllm_peers.fused_moe},
}
