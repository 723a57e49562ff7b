import pytest

from evals.drift import Prediction, measure_drift
from evals.gsm8k import verdict
from evals.scores import compare

SAME = measure_drift([Prediction(-1, 0)], [Prediction(-1, 0)])


def answers(won, lost, both=300, neither=600):
    pairs = [(False, True)] * won + [(True, False)] * lost
    return zip(*pairs, *[(True, True)] * both, *[(False, False)] * neither, strict=True)


@pytest.mark.parametrize(("won", "lost"), [(0, 5), (3, 9), (80, 110), (110, 80), (600, 700)])
def test_the_statistics_are_scipys(won, lost):
    from scipy import stats

    baseline, ours = answers(won, lost)
    result = compare(baseline, ours)
    assert (result.won, result.lost) == (won, lost)
    assert result.blockfp8.standard_error == pytest.approx(stats.sem(ours))
    test = stats.binomtest(lost, won + lost, alternative="greater")
    assert result.p_value == pytest.approx(test.pvalue)


@pytest.mark.parametrize(
    ("won", "lost", "status"), [(0, 0, 0), (90, 100, 0), (80, 110, 1), (110, 80, 0)]
)
def test_only_a_significant_loss_fails(won, lost, status):
    assert verdict(compare(*answers(won, lost)), SAME) == status


def test_a_baseline_with_no_right_answer_proves_nothing():
    assert verdict(compare([False] * 9, [False] * 9), SAME) == 1


def test_drift_fails_on_its_own():
    drift = measure_drift(
        [Prediction(-1, 5), Prediction(-3, 6)], [Prediction(-2, 5), Prediction(-2, 7)]
    )
    assert (drift.mean_logprob_drift, drift.top1_agreement) == (1, 0.5)
    assert drift.perplexity == drift.baseline_perplexity == pytest.approx(7.389056)
    assert verdict(compare(*answers(0, 0)), drift) == 1
