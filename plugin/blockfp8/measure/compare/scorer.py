"""What runs in an engine's process. It answers `engine.Engine` until that hangs up."""

import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from vllm import LLM, SamplingParams

from blockfp8.measure.compare import settings
from blockfp8.measure.compare.divergence import CANDIDATES, Scores
from blockfp8.measure.compare.engine import Side
from blockfp8.measure.compare.errors import CompareError
from blockfp8.measure.compare.layers import Layer
from blockfp8.measure.compare.tokenizing import Tokenizer
from blockfp8.text.prompts import Prompt
from blockfp8.text.windows import Window, cut_windows


class Scorer:
    def __init__(self) -> None:
        self._llm: Any = None

    def tokenize(
        self, side: Side, prompts: Sequence[Prompt], limit: int
    ) -> tuple[list[Window], int | None]:
        """The windows, and the token that begins a text."""
        tokenizer = Tokenizer(side)
        texts = (tokenizer.encode(prompt, limit) for prompt in prompts)
        return cut_windows(texts, tokenizer.context, limit, tokenizer.bos), tokenizer.bos

    def load(self, side: Side) -> None:
        self._llm = LLM.from_engine_args(settings.engine_args(side))

    def predict(self, windows: Sequence[Window]) -> list[Scores]:
        """With its own likeliest tokens as the candidates."""
        count = min(CANDIDATES, self._llm.model_config.get_vocab_size())
        outputs = self._run(windows, [{"prompt_logprobs": count}] * len(windows))
        return [
            Scores(logprobs[:, 0], tokens[:, 1], tokens[:, 1:], logprobs[:, 1:])
            for tokens, logprobs in map(_columns, windows, outputs)
        ]

    def score(self, windows: Sequence[Window], baseline: Sequence[Scores]) -> list[Scores]:
        """On the baseline's candidates."""
        requests = [
            {"prompt_logprobs": 1, "prompt_logprob_token_ids": each.candidates} for each in baseline
        ]
        outputs = self._run(windows, requests)
        return [
            Scores(logprobs[:, 0], tokens[:, 1], theirs.candidates, output.prompt_token_id_logprobs)
            for window, output, theirs in zip(windows, outputs, baseline, strict=True)
            for tokens, logprobs in [_columns(window, output)]
        ]

    def score_with_probe(
        self, layer: Layer, gain: float, windows: Sequence[Window], baseline: Sequence[Scores]
    ) -> list[np.ndarray] | None:
        """The candidates' log-probabilities with `layer` quantized, or None if it never ran."""
        # vLLM sends only plain values to its workers.
        encodings = [(format.name, block) for format, block in layer.encodings]
        self._llm.collective_rpc(
            "attach_probe", args=(layer.modules[0], encodings, layer.pow2, gain)
        )
        outputs = self._run(windows, [{"prompt_logprob_token_ids": s.candidates} for s in baseline])
        has_run = any(self._llm.collective_rpc("detach_probe"))
        return [output.prompt_token_id_logprobs for output in outputs] if has_run else None

    def close(self) -> None:
        if self._llm:
            self._llm.llm_engine.engine_core.shutdown()

    def _run(self, windows: Sequence[Window], requests: Sequence[dict[str, Any]]) -> list[Any]:
        common = {"max_tokens": 1, "temperature": 0, "detokenize": False, "flat_logprobs": True}
        params = [
            SamplingParams(prompt_logprob_start=window.first - 1, **common, **request)
            for window, request in zip(windows, requests, strict=True)
        ]
        return self._llm.generate([window.tokens for window in windows], params, use_tqdm=False)


def _columns(window: Window, output: Any) -> tuple[np.ndarray, np.ndarray]:
    """Tokens and their log-probabilities. Each row has the text's own, and then the likeliest."""
    flat, shape = output.prompt_logprobs, (window.scored, -1)
    tokens, logprobs = np.array(flat.token_ids[:], np.int32), np.array(flat.logprobs[:], np.float32)
    return tokens.reshape(shape), logprobs.reshape(shape)


def _answer(connection: Connection, scorer: Scorer) -> None:
    method, arguments = connection.recv()
    try:
        result = getattr(scorer, method)(*arguments)
    except CompareError as error:
        result = error
    except Exception as error:
        traceback.print_exc()
        result = RuntimeError(" ".join(str(error).split()).rstrip(".") or repr(error))
    connection.send(result)


def main() -> None:
    connection, scorer = Connection(int(sys.argv[1])), Scorer()
    os.set_inheritable(connection.fileno(), False)
    with suppress(EOFError, ConnectionError):
        while True:
            _answer(connection, scorer)
    scorer.close()


if __name__ == "__main__":
    main()
