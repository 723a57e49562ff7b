import numpy as np
import pytest
from scipy import special, stats

from blockfp8.measure.compare.divergence import Scores, kl_divergences, measure_divergence


def scores_of(logits, others, text, count):
    """As two engines would give them: on the first one's `count` likeliest tokens."""
    candidates = np.argsort(-logits, axis=1, kind="stable")[:, :count]
    for each in logits, others:
        logprobs = special.log_softmax(each, axis=1).astype(np.float32)
        picked = np.take_along_axis(logprobs, candidates, axis=1)
        yield [Scores(logprobs[range(len(text)), text], each.argmax(1), candidates, picked)]


@pytest.fixture
def models():
    random = np.random.default_rng(0)
    logits = random.normal(scale=3, size=(640, 50))
    return logits, logits + random.normal(scale=0.3, size=(640, 50)), random.integers(50, size=640)


def test_the_figures_are_scipys(models):
    found = measure_divergence(*scores_of(*models, count=50))
    p, q = (special.softmax(logits, axis=1) for logits in models[:2])
    kl, own = stats.entropy(p, q, axis=1), (range(640), models[2])
    want = {
        "mean_kl": kl.mean(),
        "p99_kl": stats.scoreatpercentile(kl, 99),
        "top1_agreement": np.mean(p.argmax(1) == q.argmax(1)),
        "mean_logprob_drift": np.abs(np.log(p / q)[own]).mean(),
        "baseline_perplexity": 1 / stats.gmean(p[own]),
        "perplexity": 1 / stats.gmean(q[own]),
        "perplexity_ratio": stats.gmean((p / q)[own]),
    }
    assert {name: getattr(found, name).value for name in want} == pytest.approx(want, rel=1e-4)
    assert found.mean_kl.high - found.mean_kl.low == pytest.approx(3.92 * stats.sem(kl), rel=0.25)


def test_tokens_that_are_alike_do_not_narrow_the_interval(models):
    once, repeated = (
        measure_divergence(*scores_of(*(each[:32].repeat(n, axis=0) for each in models), count=50))
        for n in (1, 20)
    )
    assert repeated.mean_kl == pytest.approx(once.mean_kl)


def test_the_unlikely_tokens_count_as_one(models):
    p, q = (special.softmax(logits, axis=1) for logits in models[:2])
    top, other = p.max(axis=1), q[range(640), p.argmax(axis=1)]
    want = stats.entropy([top, 1 - top], [other, 1 - other])
    assert kl_divergences(*scores_of(*models, count=1)) == pytest.approx(want, abs=1e-5)


def test_a_model_agrees_with_itself_despite_ties_and_impossible_tokens():
    logits = np.array([[2.0, 2.0, 0.0, -np.inf]] * 4)
    baseline, [ours] = scores_of(logits, logits, [0] * 4, count=4)
    found = measure_divergence(baseline, [ours._replace(top_tokens=np.array([0, 1, 0, 1]))])
    assert (found.mean_kl.high, found.top1_agreement.low) == (0, 1)
