"""The benchmark problems of layers of experts. One peer only reads the active experts' bytes."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from blockfp8.backends.base import Backend, ExpertsCall, Packed, Routes
from blockfp8.backends.pipeline import run_experts
from blockfp8.backends.variants import Gemm, Work
from blockfp8.formats.fp8 import WEIGHT_BLOCK, FP8Tensor, quantize
from blockfp8.measure import vllm_peers
from blockfp8.measure.bench import (
    BackendCandidates,
    Peer,
    Problem,
    backends_to_time,
    launches_to_time,
)
from blockfp8.measure.timing import Call, Effort
from blockfp8.ops.selection import USUAL_OPERANDS


class ExpertsWorkload(NamedTuple):
    """Larger than any cache, so that the experts which a call reads are gone by their next turn."""

    model: str
    experts: int
    hidden: int
    width: int
    top_k: int
    token_counts: Sequence[int]

    @property
    def name(self) -> str:
        return f"Experts of {self.model}"

    def problems(self, device: torch.device, effort: Effort) -> Iterator[Problem]:
        _, experts, hidden, width, top_k, token_counts = self
        gate = _random_stack(experts, width, hidden, device)
        down = _random_stack(experts, hidden, width, device)
        gate_up = _random_stack(experts, 2 * width, hidden, device)
        layers = {b: (b.pack(gate_up), b.pack(down)) for b in backends_to_time(device)}
        expert_bytes = 3 * hidden * width
        plain = torch.randn(experts, expert_bytes // 4, device=device)

        for tokens in token_counts:
            x = torch.randn(tokens, hidden, device=device, dtype=torch.bfloat16)
            # One uniform routing, renumbered so that each call can move it on to other experts.
            weights, choices = torch.rand(tokens, experts, device=device).topk(top_k)
            used, ids = choices.unique(return_inverse=True)
            active = len(used)
            routings = [(ids + first).int() for first in range(0, experts - active + 1, active)]
            batch = x, routings, weights
            peers = {"torch.sum": Peer(partial(_reads, plain, active))}
            if device.type == "cuda":
                peers["vllm moe"] = Peer(partial(vllm_peers.fused_moe, gate, down, *batch))
            yield Problem(
                self.name,
                tokens,
                operations=2 * tokens * top_k * expert_bytes,
                moved_bytes=active * expert_bytes,
                ours={b.name: _candidates(b, layer, *batch) for b, layer in layers.items()},
                peers=peers,
            )


def _reads(plain: Tensor, active: int) -> list[Call]:
    return [partial(torch.sum, part) for part in plain.split(active) if len(part) == active]


def _candidates(
    backend: Backend,
    layer: tuple[Packed, Packed],
    x: Tensor,
    routings: list[Tensor],
    weights: Tensor,
) -> BackendCandidates:
    gemms = [Gemm.of(USUAL_OPERANDS, w.codes.shape, routes=weights.shape[1]) for w in layer]
    launches = launches_to_time(backend, x.device, Work.EXPERTS, gemms, len(x))

    def calls(variant: str) -> list[Call]:
        rest = weights, *layer, "silu", launches[variant], x.new_empty(len(x), gemms[1].features)
        each_call = (ExpertsCall(x, Routes(ids, gemms[0].experts), *rest) for ids in routings)
        return [partial(run_experts, backend, call) for call in each_call]

    variants = {variant: partial(calls, variant) for variant in launches if variant}
    return BackendCandidates(partial(calls, ""), variants)


def _random_stack(experts: int, rows: int, columns: int, device: torch.device) -> FP8Tensor:
    """Copies of one matrix: a whole stack in float32 would not fit a small machine."""
    one = quantize(torch.randn(rows, columns, device=device) / columns**0.5, WEIGHT_BLOCK, False)
    return FP8Tensor(one.values.expand(experts, -1, -1), one.scales.expand(experts, -1, -1))


_QWEN3 = partial(ExpertsWorkload, "Qwen3-30B-A3B", 128, 2048, 768, 8)
_GPU_TOKENS = (1, 16, 128, 1024, 4096)
WORKLOADS = {
    "cpu": [_QWEN3((1, 16, 256))],
    "cuda": [
        _QWEN3(_GPU_TOKENS),
        ExpertsWorkload("DeepSeek-V3 at TP8", 256, 7168, 256, 8, _GPU_TOKENS),
        # A rank's view: about 32 tokens for each of its experts at decode, and 512 at prefill.
        ExpertsWorkload("DeepSeek-V3 at EP16", 16, 7168, 2048, 1, (512, 8192)),
    ],
}
