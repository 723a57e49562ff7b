"""The API's features, through the official client and one real server."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from tests.paths import MODEL

pytestmark = [
    pytest.mark.slow,
    # The client marks the completions endpoint as deprecated.
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "one, two, three, four,"
REPEATING = "The cat sat on the mat. " * 5 + "The cat"
END_OF_TURN = 2


@pytest.fixture
def chat(client):
    create = client.chat.completions.create
    return partial(create, model=MODEL, messages=QUESTION, temperature=0, max_tokens=12)


@pytest.fixture
def complete(client):
    def complete(prompt, **options):
        options = {"temperature": 0, "max_tokens": 8} | options
        return client.completions.create(model=MODEL, prompt=prompt, **options).choices[0]

    return complete


@pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM runs on the GPU")
def test_the_log_says_once_that_the_cpu_is_used(server):
    assert server.log.count("host platform runs the model on the CPU") == 1
    assert "LD_PRELOAD" not in server.log


def test_chat(chat):
    assert "Paris" in chat().choices[0].message.content


def test_completion_stops_at_a_stop_string(complete):
    choice = complete(COUNTING, stop=[" seven"])
    assert (choice.text, choice.finish_reason) == (" five, six,", "stop")


def test_streaming(chat):
    pieces = [chunk.choices[0].delta.content or "" for chunk in chat(stream=True)]
    assert len(pieces) > 3
    assert "".join(pieces) == chat().choices[0].message.content


def test_concurrent_requests_keep_their_own_context(complete):
    words = ["cat", "dog", "tree", "house", "water", "green"]
    prompts = [
        f'The password is "{word}". {"Keep it safe. " * 8 * i}Again, the password is "'
        for i, word in enumerate(words)
    ]
    with ThreadPoolExecutor(len(words)) as pool:
        choices = pool.map(partial(complete, max_tokens=3), prompts)
    assert [choice.text.split('"')[0] for choice in choices] == words


def test_logprobs(chat):
    choice = chat(logprobs=True, top_logprobs=5).choices[0]
    assert choice.message.content.startswith("".join(t.token for t in choice.logprobs.content[:4]))
    for token in choice.logprobs.content:
        top = [alternative.logprob for alternative in token.top_logprobs]
        assert len(top) == 5
        assert token.logprob == top[0] > top[-1]
        assert 0.2 < sum(map(math.exp, top)) < 1.001


def test_prompt_logprobs_score_each_next_token(complete):
    scored = complete(COUNTING + " five, six, banana", echo=True, logprobs=0, max_tokens=1).logprobs
    logprobs = dict(zip(scored.tokens[:-1], scored.token_logprobs[:-1], strict=True))
    assert logprobs["one"] is None
    assert logprobs[" six"] > -1
    assert logprobs[" banana"] < -6


def test_seeds(complete):
    def story(seed):
        return complete("My favourite", temperature=1.5, seed=seed).text

    assert story(1) == story(1)
    assert len({story(1), story(2), story(None), story(None)}) == 4


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 1.0}], ids=str)
def test_narrowing_a_hot_distribution_leaves_the_best_token(complete, narrowing):
    hot = partial(complete, REPEATING, temperature=2, seed=0, max_tokens=4)
    assert hot().text != " sat on the mat"
    assert hot(extra_body=narrowing).text == " sat on the mat"


@pytest.mark.parametrize(
    ("penalty", "reward", "cost"),
    [("frequency_penalty", -2, 2), ("presence_penalty", -2, 2), ("repetition_penalty", 0.5, 2)],
)
def test_penalties_decide_how_much_is_repeated(complete, penalty, reward, cost):
    def distinct_tokens(value):
        choice = complete("He said that", logprobs=0, max_tokens=20, extra_body={penalty: value})
        return len(set(choice.logprobs.tokens))

    assert distinct_tokens(cost) > distinct_tokens(reward)


def test_logit_bias_and_min_tokens(chat):
    eager_to_stop = partial(chat, logit_bias={END_OF_TURN: 100})
    assert eager_to_stop().usage.completion_tokens == 1
    assert eager_to_stop(extra_body={"min_tokens": 5}).usage.completion_tokens == 6


def test_structured_output(chat):
    schema = {
        "type": "object",
        "properties": {"animal": {"enum": ["heron", "newt"]}, "wet": {"type": "boolean"}},
        "required": ["animal", "wet"],
        "additionalProperties": False,
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "pet", "schema": schema}}
    reply = json.loads(
        chat(response_format=response_format, max_tokens=60).choices[0].message.content
    )
    assert reply.keys() == {"animal", "wet"}
    assert reply["animal"] in ("heron", "newt")
    assert isinstance(reply["wet"], bool)


def test_a_finished_grammar_outranks_min_tokens(chat):
    options = {"structured_outputs": {"choice": ["Oslo"]}, "min_tokens": 10}
    choice = chat(extra_body=options).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Oslo", "stop")
