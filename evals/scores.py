"""Compares two models' answers to the same questions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Score:
    accuracy: float
    standard_error: float

    @classmethod
    def of(cls, correct: Sequence[bool]) -> "Score":
        mean = fmean(correct)
        return cls(mean, math.sqrt(mean * (1 - mean) / max(len(correct) - 1, 1)))  # as lm-eval


@dataclass(frozen=True)
class Comparison:
    baseline: Score
    blockfp8: Score
    won: int
    lost: int
    p_value: float  # of losing so many by chance: McNemar's exact test, one-sided

    @property
    def is_significant_loss(self) -> bool:
        return self.p_value < SIGNIFICANCE


def compare(baseline: Sequence[bool], ours: Sequence[bool]) -> Comparison:
    pairs = list(zip(baseline, ours, strict=True))
    won, lost = pairs.count((False, True)), pairs.count((True, False))
    p_value = sum(math.comb(won + lost, wins) for wins in range(won + 1)) / 2 ** (won + lost)
    return Comparison(Score.of(baseline), Score.of(ours), won, lost, p_value)
