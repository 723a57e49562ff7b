import asyncio

import pytest

from evals.clients import Answer, Fault
from evals.load import MOST_GROWTH, Report, apply_load


def test_a_greedy_answer_may_part_only_at_a_near_tie():
    likeliest = [{1: -0.1, 7: -4.1}, {2: -0.7, 7: -0.8, 8: -3.0}]
    logprobs = [{f"token_id:{token}": p for token, p in step.items()} for step in likeliest]
    answer = Answer("prompt", [1, 2], logprobs)
    assert "the same" in answer.judge([1, 2])
    assert "near tie" in answer.judge([1, 7])
    for tokens, nats in ([7, 2], "4.0"), ([1, 8], "2.3"), ([1, 9], "inf"):
        with pytest.raises(Fault, match=f"{nats} nats"):
            answer.judge(tokens)


def test_growth_leaves_out_the_warming_up():
    assert Report(memory_gib=[1, 2, 3, 3, 3, 3, 3, 3]).growth == 1
    assert Report(memory_gib=[3 + step / 10 for step in range(8)]).growth > MOST_GROWTH


@pytest.mark.slow
def test_a_short_load_finds_no_fault(server):
    report = asyncio.run(apply_load(server, clients=8, seconds=4))
    assert not report.faults
    assert report.outcomes.total() >= 8
