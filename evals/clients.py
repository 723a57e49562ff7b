"""What the load test's clients ask, and what each may expect of a sound server."""

import asyncio
import json
import math
import random
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import aiohttp

CONTEXT = 2048
COMPLETIONS = "/v1/completions"
GREEDY_TOKENS = 32
ABANDONED, REFUSED = "abandoned", "refused"
# In nats. Some kernels round differently in a batch, so tokens that are this close may swap.
NEAR_TIE = 0.5

_QUESTIONS = [
    "The capital of France is",
    "Count to twenty: 1, 2, 3,",
    "def fibonacci(n):",
    "Once upon a time",
    "Question: What is 12 times 12?\nAnswer:",
    "Die Hauptstadt von Österreich heißt",
    "The planets, from the Sun outward, are Mercury,",
    "A river runs through the valley. " * 40 + "To sum up,",
]
_MALFORMED = [
    b'{"prompt": "cut off',
    b"\xff\xfe\x00",
    b"[]",
    b'{"prompt": ""}',
    b'{"prompt": [-1]}',
    b'{"prompt": [1000000000]}',
    b'{"prompt": {"a": 1}}',
    b'{"prompt": "a", "max_tokens": -1}',
    b'{"prompt": "a", "temperature": "hot"}',
    b'{"prompt": "a", "model": "another"}',
]


class Fault(Exception):
    """The server did not do what it should."""


class Answer(NamedTuple):
    """Greedy, from the idle server."""

    prompt: str
    tokens: list[int]
    logprobs: list[dict[str, float]]  # of the likeliest few at each step

    def judge(self, tokens: Sequence[int]) -> str:
        for want, got, likeliest in zip(self.tokens, tokens, self.logprobs, strict=True):
            if got != want:
                behind = max(likeliest.values()) - likeliest.get(f"token_id:{got}", -math.inf)
                if behind < NEAR_TIE:
                    return "parts from the idle server's at a near tie"
                raise Fault(f"{self.prompt[-40:]!r} got a token that was {behind:.1f} nats behind")
        return "the same as the idle server's"


async def idle_answers(session: aiohttp.ClientSession) -> list[Answer]:
    answers = []
    for prompt in _QUESTIONS:
        request = _request(prompt, GREEDY_TOKENS, temperature=0, logprobs=10)
        request["return_tokens_as_token_ids"] = True  # two tokens can have the same text
        async with session.post(COMPLETIONS, json=request) as reply:
            [choice] = (await _body(reply))["choices"]
        answers.append(Answer(prompt, choice["token_ids"], choice["logprobs"]["top_logprobs"]))
    return answers


class Client:
    """Each kind of request returns how it went, or raises."""

    def __init__(self, session: aiohttp.ClientSession, answers: list[Answer], seed: int) -> None:
        self._session, self._answers, self._random = session, answers, random.Random(seed)

    def choose(self) -> Callable[[], Awaitable[str]]:
        kinds = [self.greedy, self.greedy, self.sampled, self.sampled]
        return self._random.choice([*kinds, self.disconnect, self.over_long, self.malformed])

    async def greedy(self) -> str:
        answer = self._random.choice(self._answers)
        return answer.judge(await self._complete(answer.prompt, GREEDY_TOKENS, temperature=0))

    async def sampled(self) -> str:
        await self._complete(self._prompt(), self._length(128), temperature=0.8, top_p=0.9)
        return "complete"

    async def disconnect(self) -> str:
        """While it waits, during its prefill, or in the middle of its answer."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._random.uniform(0, 10)):
                await self._complete(self._prompt(), CONTEXT // 2)
                return "complete before the client left"
        return ABANDONED

    async def over_long(self) -> str:
        prompt = self._random.choice([[5] * CONTEXT, "word " * 20 * CONTEXT])
        return await self._refused(json.dumps(_request(prompt, 1)).encode())

    async def malformed(self) -> str:
        return await self._refused(self._random.choice(_MALFORMED))

    async def _complete(self, prompt: object, count: int, **sampling: float) -> list[int]:
        is_streamed = self._random.random() < 0.5
        request = _request(prompt, count, stream=is_streamed, **sampling)
        async with self._session.post(COMPLETIONS, json=request) as reply:
            chunks = await _events(reply) if is_streamed and reply.ok else [await _body(reply)]
        if not all("choices" in chunk for chunk in chunks):
            raise Fault(f"a stream ended with {chunks[-1]}")
        tokens = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
        if len(tokens) != count:
            raise Fault(f"{len(tokens)} tokens came instead of {count}")
        return tokens

    async def _refused(self, body: bytes) -> str:
        headers = {"Content-Type": "application/json"}
        async with self._session.post(COMPLETIONS, data=body, headers=headers) as reply:
            if not 400 <= reply.status < 500:
                raise Fault(f"{body[:50]!r} got status {reply.status}")
        return REFUSED

    def _prompt(self) -> list[int]:
        return self._random.choices(range(1000), k=self._length(CONTEXT // 2))

    def _length(self, most: int) -> int:
        """As often up to 10 as from 10 to 100."""
        return round(most ** self._random.random())


def _request(prompt: object, count: int, **options: object) -> dict[str, object]:
    fixed = {"max_tokens": count, "ignore_eos": True, "return_token_ids": True}
    fixed["repetition_penalty"] = 1  # a model may have its own, which logprobs do not show
    return {"prompt": prompt, **fixed, **options}


async def _body(reply: aiohttp.ClientResponse) -> Any:
    if not reply.ok:
        raise Fault(f"a valid request got status {reply.status}: {await reply.text()}")
    return await reply.json()


async def _events(reply: aiohttp.ClientResponse) -> list[Any]:
    events = [line.removeprefix(b"data:").strip() async for line in reply.content if line.strip()]
    if events[-1:] != [b"[DONE]"]:
        raise Fault("a stream was cut off")
    return [json.loads(event) for event in events[:-1]]
