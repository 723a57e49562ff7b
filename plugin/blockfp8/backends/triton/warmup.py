"""Launches every kernel that a layer can come to need, so that none compiles during a request.

Each job holds shapes only. Layers that are alike give equal jobs, and need only one of them run.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from blockfp8.backends.base import ExpertsChunk, Packed
from blockfp8.backends.triton import experts, launch
from blockfp8.formats.fp8 import GROUP, WEIGHT_ONLY

Shapes = tuple[tuple[tuple[int, ...], torch.dtype], ...]  # of a packed weight's codes and scales


def shapes_of(packed: Packed) -> Shapes:
    return tuple((tuple(tensor.shape), tensor.dtype) for tensor in packed)


@dataclass(frozen=True)
class LinearWarmup:
    device: torch.device
    dtype: torch.dtype
    pow2: bool
    weight: Shapes
    columns: int
    lead: int
    weight_only: bool = False

    def run(self) -> None:
        weight = Packed(*(torch.zeros(s, dtype=d, device=self.device) for s, d in self.weight))
        features, groups = len(weight.codes), weight.depth // GROUP
        gpu, format = launch.describe(self.device), weight.format
        if self.weight_only:
            gpu, format = gpu._replace(has_fp8_tensor_cores=False), WEIGHT_ONLY
        for tokens in launch.distinct_token_counts(gpu, features, groups, self.dtype):
            x = weight.codes.new_zeros((tokens, self.columns), dtype=self.dtype)
            inputs = launch.quantize(x, self.lead, self.pow2, format=format)
            launch.gemm(*inputs, *weight, self.dtype)


@dataclass(frozen=True)
class ExpertsWarmup:
    device: torch.device
    dtype: torch.dtype
    pow2: bool
    gate_up: Shapes
    down: Shapes
    hidden: int
    activation: str
    weight_only: bool = False

    def run(self) -> None:
        def unread(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return torch.zeros(1, dtype=dtype, device=self.device).expand(shape)

        # With no route to any expert, no weight is read, and so none needs memory.
        gate_up, down = (
            Packed(unread(*codes), unread(*scales)) for codes, scales in (self.gate_up, self.down)
        )
        x = torch.zeros(1, self.hidden, dtype=self.dtype, device=self.device)
        ids = x.new_full((1, 1), -1, dtype=torch.int32)
        weights = torch.zeros_like(ids, dtype=torch.float32)
        out, gpu = x.new_empty((1, down.codes.shape[1])), launch.describe(self.device)
        choose = launch.weight_only_variant if self.weight_only else launch.choose_variant
        for tokens in 1, launch.MOST_NARROW_TOKENS + 1:
            layer = gate_up, down, self.activation, self.pow2
            variant = choose(gpu, tokens, self.dtype)
            experts.run(ExpertsChunk(x, ids, weights, out, *layer, variant, self.weight_only))
