"""A variant is one kernel of a backend: what it takes, and what it costs on a given GEMM."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Flag, auto
from typing import NamedTuple

import torch
from torch import Tensor

from blockfp8.formats import ACTIVATIONS, ENCODINGS
from blockfp8.formats.base import ActivationFormat, Encoding
from blockfp8.formats.fp8 import E4M3_POW2, REAL_DTYPES, are_powers_of_two


class Work(Flag):
    LINEAR = auto()
    GROUPED = auto()  # either GEMM of a layer of experts, as a stage of the pipeline
    FUSED_EXPERTS = auto()  # the whole of such a layer
    EXPERTS = GROUPED | FUSED_EXPERTS


class Operands(NamedTuple):
    weight: Encoding
    activations: ActivationFormat
    dtype: torch.dtype  # of the real activations, and of the result
    is_pow2: bool = False  # every scale of both is a power of two

    def __str__(self) -> str:
        scales = " with scales in powers of two" * self.is_pow2
        return (
            f"{self.weight.name}{scales}, by {self.activations.name} activations from {self.dtype}"
        )

    def with_scales(self, scales: Tensor) -> "Operands":
        """Once the weight's are known. Only Blackwell has kernels to which they matter."""
        may_be = self.activations is E4M3_POW2 and scales.is_cuda and not torch.version.hip
        may_be = may_be and torch.cuda.get_device_capability(scales.device) >= (10, 0)
        return self._replace(is_pow2=may_be and are_powers_of_two(scales))


class Gemm(NamedTuple):
    operands: Operands
    tokens: int
    features: int
    depth: int
    experts: int = 1
    # Of a token's routes, how many this rank expects. The rest go to other ranks' experts.
    routes_per_token: float = 1.0
    is_gated: bool = False  # the features are the gate's and then up's

    @classmethod
    def of(
        cls, operands: Operands, codes: tuple[int, ...], tokens: int = 0, routes: float = 1.0
    ) -> "Gemm":
        """For packed codes of that shape."""
        (*stack, features, row_bytes), format = codes, operands.weight.format
        depth = row_bytes // format.code_bytes * format.columns
        return cls(operands, tokens, features, depth, stack[0] if stack else 1, routes)

    @property
    def rows_per_expert(self) -> float:
        return self.tokens * self.routes_per_token / self.experts


class Launch(NamedTuple):
    """One way to run a GEMM."""

    variant: "Variant"
    operands: Operands
    cost: float = 1.0  # comparable among the launches of one backend
    splits: int = 1  # of the depth, among thread blocks
    quantizes: bool = False  # a real input, in the same kernel
    setting: int = 1  # the variant's own, such as the size of a cluster


@dataclass(frozen=True, kw_only=True)
class Variant:
    name: str  # unique in its backend
    work: Work
    weights: tuple[Encoding, ...] = tuple(ENCODINGS.values())
    activations: tuple[ActivationFormat, ...] = tuple(ACTIVATIONS.values())
    dtypes: tuple[torch.dtype, ...] = REAL_DTYPES
    uses_fp8_tensor_cores: bool = False  # which sum a group with fewer bits than float32 has
    needs_pow2: bool = False

    def takes(self, operands: Operands) -> bool:
        weight, activations, dtype, is_pow2 = operands
        listed = weight in self.weights and activations in self.activations and dtype in self.dtypes
        return listed and (is_pow2 or not self.needs_pow2)

    def launches(self, gemm: Gemm, sm_count: int) -> Iterator[Launch]:
        """Its cost model. Where costs are equal, the backend's earlier variant is chosen."""
        yield Launch(self, gemm.operands)


def sm_count(device: torch.device) -> int:
    is_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 1
