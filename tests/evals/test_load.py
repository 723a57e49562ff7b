import asyncio

import pytest

from evals.clients import Answer, Fault
from evals.load import MOST_GROWTH, Report, apply_load


def test_a_greedy_answer_may_part_only_at_a_near_tie():
    answer = Answer("prompt", [1, 2, 3], [4.0, 0.1, 4.0])
    assert "the same" in answer.judge([1, 2, 3])
    assert "near tie" in answer.judge([1, 7, 8])
    with pytest.raises(Fault, match=r"4\.0 nats"):
        answer.judge([1, 2, 8])


def test_growth_leaves_out_the_warming_up():
    assert Report(memory_gib=[1, 2, 3, 3, 3, 3, 3, 3]).growth == 1
    assert Report(memory_gib=[3 + step / 10 for step in range(8)]).growth > MOST_GROWTH


@pytest.mark.slow
def test_a_short_load_finds_no_fault(server):
    report = asyncio.run(apply_load(server, clients=8, seconds=4))
    assert not report.faults
    assert report.outcomes.total() >= 8
