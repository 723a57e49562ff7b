import pytest

from evals.gsm8k import verdict
from evals.scores import compare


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
    assert verdict(compare(*answers(won, lost)), drift=0) == status


def test_a_baseline_with_no_right_answer_proves_nothing():
    assert verdict(compare([False] * 9, [False] * 9), drift=0) == 1


def test_drift_fails_on_its_own():
    assert [verdict(compare(*answers(0, 0)), drift) for drift in (0.29, 0.31)] == [0, 1]
