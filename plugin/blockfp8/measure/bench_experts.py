"""The benchmark problems of layers of experts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from blockfp8.backends.base import Backend, ExpertsCall, Packed, Routes
from blockfp8.backends.pipeline import run_experts
from blockfp8.backends.variants import Gemm, Operands, Work
from blockfp8.formats.fp8 import ceil_div
from blockfp8.measure import vllm_peers
from blockfp8.measure.bench import (
    USUAL_FORMATS,
    BackendCandidates,
    Formats,
    Peer,
    Problem,
    backends_taking,
    launches_to_time,
    random_weight,
)
from blockfp8.measure.peers import ExpertsCalls, ExpertsPeer, read_experts
from blockfp8.measure.timing import Call, Effort


class ExpertsWorkload(NamedTuple):
    model: str
    experts: int
    hidden: int
    width: int
    top_k: int
    token_counts: Sequence[int]
    peers: Mapping[str, ExpertsPeer]
    formats: tuple[Formats, Formats] = USUAL_FORMATS, USUAL_FORMATS  # of our two GEMMs

    @property
    def name(self) -> str:
        return f"Experts of {self.model}"

    def problems(self, device: torch.device, effort: Effort) -> Iterator[Problem]:
        _, experts, hidden, width, top_k, token_counts, peers, formats = self
        operands = [each.operands for each in formats]
        # The experts that a call reads must have left the cache by their next turn.
        copies = range(ceil_div(effort.rotation_bytes, 3 * experts * hidden * width))
        shapes = (2 * width, hidden), (hidden, width)
        ours = [random_weight(s, o, device) for s, o in zip(shapes, operands, strict=True)]
        expert_bytes = sum(Packed.of(weight).codes.nbytes for weight in ours)
        layers = {
            backend: [[_stack(backend.pack(weight), experts) for weight in ours] for _ in copies]
            for backend in backends_taking(device, Work.EXPERTS, *operands)
        }
        gate_up, down = (random_weight(shape, USUAL_FORMATS.operands, device) for shape in shapes)
        # Each is prepared at its first use, which is where a failure is caught.
        others = {
            name: cache(lambda peer=peer: [peer(gate_up, down, experts) for _ in copies])
            for name, peer in peers.items()
        }

        for tokens in token_counts:
            x = torch.randn(tokens, hidden, device=device, dtype=torch.bfloat16)
            # One uniform routing, renumbered so that each call can move it on to other experts.
            weights, choices = torch.rand(tokens, experts, device=device).topk(top_k)
            used, ids = choices.unique(return_inverse=True)
            active = len(used)
            routings = [(ids + first).int() for first in range(0, experts - active + 1, active)]
            batch = x, routings, weights
            yield Problem(
                self.name,
                tokens,
                operations=6 * tokens * top_k * hidden * width,
                moved_bytes=active * expert_bytes,
                ours={b.name: _candidates(b, each, operands, *batch) for b, each in layers.items()},
                peers={n: Peer(partial(_peers_calls, each, *batch)) for n, each in others.items()},
            )


def _peers_calls(
    layers: Callable[[], list[ExpertsCalls]], x: Tensor, routings: list[Tensor], weights: Tensor
) -> list[Call]:
    return [layer(x, ids, weights) for layer in layers() for ids in routings]


def _candidates(
    backend: Backend,
    layers: list[list[Packed]],
    operands: Sequence[Operands],
    x: Tensor,
    routings: list[Tensor],
    weights: Tensor,
) -> BackendCandidates:
    gemms = [
        Gemm.of(each, stack.codes.shape, routes=weights.shape[1])
        for each, stack in zip(operands, layers[0], strict=True)
    ]
    launches = launches_to_time(backend, x.device, Work.EXPERTS, gemms, len(x))

    def calls(variant: str) -> list[Call]:
        rest = "silu", launches[variant], x.new_empty(len(x), gemms[1].features)
        each_call = (
            ExpertsCall(x, Routes(ids, gemms[0].experts), weights, gate_up, down, *rest)
            for gate_up, down in layers
            for ids in routings
        )
        return [partial(run_experts, backend, call) for call in each_call]

    variants = {variant: partial(calls, variant) for variant in launches if variant}
    return BackendCandidates(partial(calls, ""), variants)


def _stack(one: Packed, experts: int) -> Packed:
    """Copies of one matrix: a whole stack in float32 would not fit a small machine."""
    return Packed(one.codes.repeat(experts, 1, 1), one.scales.repeat(experts, 1, 1), one.encoding)


_READ = {"torch.sum": read_experts}
_GPU_PEERS = _READ | {"vllm moe": vllm_peers.fused_moe}
_QWEN3 = partial(ExpertsWorkload, "Qwen3-30B-A3B", 128, 2048, 768, 8)
_GPU_TOKENS = (1, 16, 128, 1024, 4096)
WORKLOADS = {
    "cpu": [_QWEN3((1, 16, 256), _READ)],
    "cuda": [
        _QWEN3(_GPU_TOKENS, _GPU_PEERS),
        ExpertsWorkload("DeepSeek-V3 at TP8", 256, 7168, 256, 8, _GPU_TOKENS, _GPU_PEERS),
        # A rank's view: about 32 tokens for each of its experts at decode, and 512 at prefill.
        ExpertsWorkload("DeepSeek-V3 at EP16", 16, 7168, 2048, 1, (512, 8192), _GPU_PEERS),
    ],
}
