"""How far two models' predictions of the same tokens lie apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

CANDIDATES = 256  # the baseline's likeliest tokens; all others count as one
# Neighbouring tokens are alike, so intervals resample whole runs of them.
RUNS, RESAMPLES = 32, 1000
# Log-probabilities are float32, so a smaller remainder is only their rounding.
LEAST_REMAINDER = 1e-6


class Scores(NamedTuple):
    """One model's predictions of a window, with a row for each token that is scored."""

    logprobs: np.ndarray  # of the token that the text has
    top_tokens: np.ndarray
    candidates: np.ndarray  # [tokens, candidates], the baseline's likeliest first
    candidate_logprobs: np.ndarray


class Estimate(NamedTuple):
    """With its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Divergence:
    """KL divergences and the drift are in nats, from the baseline's distribution."""

    tokens: int
    mean_kl: Estimate
    p99_kl: Estimate
    top1_agreement: Estimate
    mean_logprob_drift: Estimate
    baseline_perplexity: Estimate
    perplexity: Estimate
    perplexity_ratio: Estimate


def kl_divergences(baseline: Sequence[Scores], ours: Sequence[Scores]) -> np.ndarray:
    """One for each token. Lumping the unlikely tokens together can only lower it."""
    log_p, log_q = (_with_remainder(_join(side).candidate_logprobs) for side in (baseline, ours))
    return (np.exp(log_p) * (log_p - log_q)).sum(axis=1).clip(min=0)


def measure_divergence(baseline: Sequence[Scores], ours: Sequence[Scores]) -> Divergence:
    kl, theirs, own = kl_divergences(baseline, ours), _join(baseline), _join(ours)
    # 16-bit logits often tie, and any of the baseline's equal best is its choice.
    is_best = theirs.candidate_logprobs == theirs.candidate_logprobs[:, :1]
    agrees = (is_best & (theirs.candidates == own.top_tokens[:, None])).any(axis=1)
    gains = own.logprobs - theirs.logprobs
    return Divergence(
        tokens=len(kl),
        mean_kl=_bootstrap(kl, np.mean),
        p99_kl=_bootstrap(kl, lambda values: np.percentile(values, 99)),
        top1_agreement=_bootstrap(agrees, np.mean),
        mean_logprob_drift=_bootstrap(np.abs(gains), np.mean),
        baseline_perplexity=_bootstrap(theirs.logprobs, _perplexity),
        perplexity=_bootstrap(own.logprobs, _perplexity),
        perplexity_ratio=_bootstrap(gains, _perplexity),
    )


def _join(windows: Sequence[Scores]) -> Scores:
    return Scores(*map(np.concatenate, zip(*windows, strict=True)))


def _with_remainder(logprobs: np.ndarray) -> np.ndarray:
    logprobs = logprobs.astype(np.float64).clip(min=np.finfo(np.float32).min)  # from -inf
    remainder = (1 - np.exp(logprobs).sum(axis=1)).clip(min=LEAST_REMAINDER)
    return np.column_stack([logprobs, np.log(remainder)])


def _perplexity(logprobs: np.ndarray) -> float:
    return float(np.exp(-logprobs.mean()))


def _bootstrap(values: np.ndarray, statistic: Callable[[np.ndarray], float]) -> Estimate:
    values = values.astype(np.float64)
    runs = np.array_split(values, min(RUNS, len(values)))
    draws = np.random.default_rng(0).integers(len(runs), size=(RESAMPLES, len(runs)))
    resampled = [statistic(np.concatenate([runs[index] for index in draw])) for draw in draws]
    low, high = np.percentile(resampled, [2.5, 97.5])
    return Estimate(float(statistic(values)), float(low), float(high))
