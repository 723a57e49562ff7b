"""Chooses the kernels for one call of a layer, among the variants that passed their check."""

import os
from functools import cache
from itertools import product

import torch

from blockfp8.backends.base import Backend
from blockfp8.backends.variants import Gemm, Launch, Variant, Work, sm_count
from blockfp8.formats.fp8 import ceil_div
from blockfp8.ops.selection import usable_variants

Launches = tuple[Launch, ...]  # one for each of a layer's GEMMs

INVARIANT_TOKENS = 4096  # under batch invariance, every batch runs as one of so many would


class Chooser:
    """For all the layers of one shape. `chooser` makes them, so that those share it."""

    def __init__(
        self,
        backend: Backend,
        device: torch.device,
        gemms: tuple[Gemm, ...],
        variants: list[Variant],
    ) -> None:
        """The `gemms` have no tokens yet."""
        self.backend, self.device, self.gemms, self.variants = backend, device, gemms, variants
        self._chosen: dict[int, Launches] = {}

    def choose(self, tokens: int) -> Launches:
        # Token counts that no kernel's tiles tell apart share a choice.
        step = 1 if tokens <= 8 else 8 if tokens <= 64 else 64
        if (tokens := ceil_div(tokens, step) * step) not in self._chosen:
            self._chosen[tokens] = self.candidates(tokens)[0]
        return self._chosen[tokens]

    def candidates(self, tokens: int) -> list[Launches]:
        """The cheapest first. A variant that fuses a whole layer runs all of its GEMMs."""
        fitting = (
            each
            for each in product(*(self._launches(gemm, tokens) for gemm in self.gemms))
            if each[0].variant is each[-1].variant
            or not any(Work.FUSED_EXPERTS in launch.variant.work for launch in each)
        )
        return sorted(fitting, key=lambda each: sum(launch.cost for launch in each))

    def _launches(self, gemm: Gemm, tokens: int) -> list[Launch]:
        is_invariant = is_batch_invariant()
        gemm = gemm._replace(tokens=INVARIANT_TOKENS if is_invariant else tokens)
        return [
            launch
            for variant in self.variants
            if variant.takes(gemm.operands)
            for launch in variant.launches(gemm, sm_count(self.device))
            if launch.splits == 1 or not is_invariant
        ]


@cache
def chooser(backend: Backend, device: torch.device, work: Work, gemms: tuple[Gemm, ...]) -> Chooser:
    usable = (v for gemm in gemms for v in usable_variants(backend, device, work, gemm.operands))
    return Chooser(backend, device, gemms, list(dict.fromkeys(usable)))


def is_batch_invariant() -> bool:
    """vLLM's demand that no row's result depend on its batch."""
    return bool(int(os.environ.get("VLLM_BATCH_INVARIANT", "0")))
