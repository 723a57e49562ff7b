"""The benchmark problems of linear layers, with and without the quantizer."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from blockfp8.backends.base import Backend, Packed
from blockfp8.backends.variants import Gemm, Operands, Work
from blockfp8.formats import fp8, mxfp8
from blockfp8.formats.fp8 import WEIGHT_BLOCK, quantize
from blockfp8.measure.bench import (
    POW2_FORMATS,
    USUAL_FORMATS,
    BackendCandidates,
    Formats,
    Peer,
    Problem,
    backends_taking,
    launches_to_time,
    random_weight,
)
from blockfp8.measure.peers import LINEAR_PEERS, LinearPeer
from blockfp8.measure.timing import Call, Effort

UNQUANTIZED = "torch"  # in the place of a backend's name


class LinearWorkload(NamedTuple):
    features: int
    depth: int
    token_counts: Sequence[int]
    peers: Mapping[str, LinearPeer]
    formats: Formats = USUAL_FORMATS  # ours; the peers have the usual ones
    padded: tuple[int, int] | None = None  # our weight's shape, where a shard is off the grid

    @property
    def name(self) -> str:
        format = self.formats.operands.weight.format
        kind = "Linear" if format is fp8.FORMAT else f"{format.name} linear"
        kind += " in powers of two" * self.formats.operands.is_pow2
        return f"{kind}, N={self.features}, K={self.depth}"

    def problems(self, device: torch.device, effort: Effort) -> Iterator[Problem]:
        features, depth, token_counts, peers, formats, padded = self
        operands = formats.operands
        theirs = quantize(torch.randn(features, depth, device=device), WEIGHT_BLOCK, pow2=False)
        others = {name: peer.on(theirs, effort) for name, peer in peers.items()}
        weight = random_weight(padded or (features, depth), operands, device)
        packed = {b: b.pack(weight) for b in backends_taking(device, Work.LINEAR, operands)}
        copies = {b: rotation(each, effort) for b, each in packed.items()}
        format = operands.weight.format
        weight_bytes = features * depth * format.stored_bytes // format.columns
        for tokens in token_counts:
            x = torch.randn(tokens, depth, device=device, dtype=torch.bfloat16)
            wide = pad(x, (0, weight.shape[1] - depth))
            yield Problem(
                self.name,
                tokens,
                operations=2 * tokens * features * depth,
                moved_bytes=weight_bytes + 2 * tokens * (features + depth),
                ours={b.name: linear_candidates(b, w, wide, operands) for b, w in copies.items()},
                peers={
                    name: Peer(partial(calls, x), peers[name].is_gemm_alone)
                    for name, calls in others.items()
                },
            )


class UnquantizedWorkload(NamedTuple):
    """A layer that takes the same time whichever kernels run the others, as an output head does."""

    features: int
    depth: int
    token_counts: Sequence[int]

    @property
    def name(self) -> str:
        return f"Unquantized, N={self.features}, K={self.depth}"

    def problems(self, device: torch.device, effort: Effort) -> Iterator[Problem]:
        features, depth, token_counts = self
        weight = torch.randn(features, depth, device=device, dtype=torch.bfloat16)
        # A router is so small that its copies would be counted in thousands.
        effort = effort._replace(rotation_bytes=min(effort.rotation_bytes, 256 * weight.nbytes))
        weights = effort.copies(weight)

        def calls(x: Tensor) -> list[Call]:
            return [partial(linear, x, each) for each in weights]

        for tokens in token_counts:
            x = torch.randn(tokens, depth, device=device, dtype=torch.bfloat16)
            yield Problem(
                self.name,
                tokens,
                operations=2 * tokens * features * depth,
                moved_bytes=weight.nbytes + 2 * tokens * (features + depth),
                ours={UNQUANTIZED: BackendCandidates(partial(calls, x), {})},
                peers={},
            )


def rotation(weight: Packed, effort: Effort) -> list[Packed]:
    copies = effort.copies(weight.codes)
    return [Packed(codes, weight.scales.clone(), weight.encoding) for codes in copies]


def linear_candidates(
    backend: Backend, weights: list[Packed], x: Tensor, operands: Operands
) -> BackendCandidates:
    gemm = Gemm.of(operands, weights[0].codes.shape)
    launches = launches_to_time(backend, x.device, Work.LINEAR, [gemm], len(x))
    # Only FP8 activations can be quantized beforehand on every backend.
    is_timed_alone = operands.activations in (fp8.E4M3, fp8.E4M3_POW2)

    def calls(variant: str, is_alone: bool = is_timed_alone) -> list[Call]:
        given = backend.quantize(x, operands.activations) if is_alone else x
        return [partial(backend.linear, given, each, launches[variant][0]) for each in weights]

    return BackendCandidates(
        whole=partial(calls, "", False),
        variants={variant: partial(calls, variant) for variant in launches if variant},
        gemm=partial(calls, "") if is_timed_alone else None,
    )


_DEEPSEEK_V3 = [
    (7168, 16384),
    (2112, 7168),
    (24576, 1536),
    (32768, 512),
    (4096, 7168),
    (7168, 2048),
]
_QWEN3_8B = [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)]
_CPU_TOKENS = (1, 2, 3, 4, 5, 7, 8, 13, 16, 32, 64, 128, 256, 512)
_GPU_TOKENS = (1, 16, 64, 128, 512, 4096, 4097)
WORKLOADS = {
    "cpu": [LinearWorkload(8192, 2048, _CPU_TOKENS, LINEAR_PEERS["cpu"])],
    "cuda": [
        LinearWorkload(*shape, _GPU_TOKENS, LINEAR_PEERS["cuda"])
        for shape in _DEEPSEEK_V3 + _QWEN3_8B
    ]
    # The formats that Blackwell's tensor cores scale by themselves.
    + [
        LinearWorkload(24576, 7168, (1, 16, 64, 2048), LINEAR_PEERS["cuda"], formats)
        for formats in (POW2_FORMATS, Formats(mxfp8.ENCODING.name, mxfp8.ACTIVATIONS.name))
    ],
}
