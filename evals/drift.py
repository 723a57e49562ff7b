"""How far two models' predictions of the same text lie apart. It sees faults that gsm8k cannot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import requests

# In nats. Block FP8 moves the most fragile model measured, SmolLM2-135M, by half of this.
DRIFT_LIMIT = 0.3


class Prediction(NamedTuple):
    logprob: float  # of the token that the text has
    top_token: int


@dataclass(frozen=True)
class Drift:
    tokens: int
    baseline_perplexity: float
    perplexity: float
    mean_logprob_drift: float
    top1_agreement: float

    @property
    def is_acceptable(self) -> bool:
        return self.mean_logprob_drift <= DRIFT_LIMIT  # false for NaN


def predict(url: str, texts: Sequence[str]) -> list[Prediction]:
    """What the server at `url` predicts for each token of each text but the first."""
    request = {"prompt": list(texts), "max_tokens": 1, "prompt_logprobs": 1}
    reply = requests.post(f"{url}/v1/completions", json=request | {"return_token_ids": True})
    reply.raise_for_status()
    return [
        Prediction(step[str(token)]["logprob"], int(min(step, key=lambda t: step[t]["rank"])))
        for choice in sorted(reply.json()["choices"], key=lambda choice: choice["index"])
        for token, step in zip(
            choice["prompt_token_ids"][1:], choice["prompt_logprobs"][1:], strict=True
        )
    ]


def measure_drift(baseline: Sequence[Prediction], ours: Sequence[Prediction]) -> Drift:
    pairs = list(zip(baseline, ours, strict=True))
    return Drift(
        tokens=len(pairs),
        baseline_perplexity=math.exp(-fmean(each.logprob for each in baseline)),
        perplexity=math.exp(-fmean(each.logprob for each in ours)),
        mean_logprob_drift=fmean(abs(a.logprob - b.logprob) for a, b in pairs),
        top1_agreement=fmean(a.top_token == b.top_token for a, b in pairs),
    )
