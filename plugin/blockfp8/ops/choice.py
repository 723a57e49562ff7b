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
Timings = dict[int, dict[str, float]]  # by token count, the seconds of launches by their name

LEAST_GAIN = 1.02  # for which a timing overrules the cost model; less may be noise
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
        self.backend, self.device, self.variants = backend, device, variants
        self.gemms = (gemms[0]._replace(is_gated=True), gemms[1]) if gemms[1:] else gemms
        self.learn({})

    def learn(self, timings: Timings) -> None:
        self._timings = timings
        self._chosen: dict[int, Launches] = {}

    def choose(self, tokens: int) -> Launches:
        # Token counts that no kernel's tiles tell apart share a choice.
        step = 1 if tokens <= 8 else 8 if tokens <= 64 else 64
        if (tokens := ceil_div(tokens, step) * step) not in self._chosen:
            self._chosen[tokens] = self._fastest(tokens)
        return self._chosen[tokens]

    def _fastest(self, tokens: int) -> Launches:
        """Timings from the next token count up are carried to this one by the cost model."""
        ranked = self.candidates(tokens)
        near = [each for each in self._timings if tokens <= each < 2 * tokens]
        if not near or is_batch_invariant():
            return ranked[0]
        timed = self._timings[min(near)]
        costs = {name_of(each): cost_of(each) for each in self.candidates(min(near))}
        rates = {name: timed[name] / costs[name] for name in timed.keys() & costs.keys()}
        estimates = {
            each: cost_of(each) * rates[name_of(each)] for each in ranked if name_of(each) in rates
        }
        # The model's favourite here may not have been timed there.
        favourite = estimates.get(ranked[0], cost_of(ranked[0]) * max(rates.values(), default=1))
        estimates[ranked[0]] = favourite / LEAST_GAIN
        return min(estimates, key=estimates.__getitem__)

    def candidates(self, tokens: int) -> list[Launches]:
        """The cheapest first. A variant that fuses a whole layer runs all of its GEMMs."""
        fitting = (
            each
            for each in product(*(self._launches(gemm, tokens) for gemm in self.gemms))
            if each[0].variant is each[-1].variant
            or not any(Work.FUSED_EXPERTS in launch.variant.work for launch in each)
        )
        if not (ranked := sorted(fitting, key=cost_of)):
            raise ValueError(f"no {self.backend.name} kernel takes {self.gemms[0].experts} experts")
        return ranked

    def _launches(self, gemm: Gemm, tokens: int) -> list[Launch]:
        is_invariant = is_batch_invariant()
        gemm = gemm._replace(tokens=INVARIANT_TOKENS if is_invariant else tokens)
        launches = [
            launch
            for variant in self.variants
            if variant.takes(gemm.operands)
            for launch in variant.launches(gemm, sm_count(self.device))
            if launch.splits == 1 or not is_invariant
        ]
        if self.gemms[1:]:  # of which there will be pairs
            launches.sort(key=lambda launch: launch.cost)
            best_of_variant = {launch.variant: launch for launch in reversed(launches)}
            return list(dict.fromkeys([*launches[:4], *reversed(best_of_variant.values())]))
        return launches


@cache
def chooser(backend: Backend, device: torch.device, work: Work, gemms: tuple[Gemm, ...]) -> Chooser:
    usable = (v for gemm in gemms for v in usable_variants(backend, device, work, gemm.operands))
    return Chooser(backend, device, gemms, list(dict.fromkeys(usable)))


def name_of(launches: Launches) -> str:
    return " + ".join(f"{launch.variant.name} {launch[3:]}" for launch in launches)


def cost_of(launches: Launches) -> float:
    return sum(launch.cost for launch in launches)


def is_batch_invariant() -> bool:
    """vLLM's demand that no row's result depend on its batch."""
    return bool(int(os.environ.get("VLLM_BATCH_INVARIANT", "0")))
