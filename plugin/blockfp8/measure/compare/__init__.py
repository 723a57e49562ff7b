"""Scores the same text under blockfp8 and under an unquantized baseline, one after the other."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from blockfp8.checkpoint.model import read_checkpoint, read_description
from blockfp8.convert import Conversion
from blockfp8.convert.target import Request
from blockfp8.measure.compare.advice import LayerError
from blockfp8.measure.compare.divergence import (
    Divergence,
    Scores,
    kl_divergences,
    measure_divergence,
)
from blockfp8.measure.compare.engine import Engine, Side, start_engine
from blockfp8.measure.compare.errors import CompareError
from blockfp8.measure.compare.layers import Layer, quantized_layers
from blockfp8.measure.served import open_servable
from blockfp8.text.prompts import Prompt, shuffled
from blockfp8.text.windows import Window, excerpts

TOKENS = 16384
LEAST_TOKENS = 32  # fewer give no interval worth the name
BATCH_TOKENS = 1000  # between two reports of progress
Q3K_OVER_FP8 = 4  # about how much greater a layer's error is

Progress = Callable[[str, int, int], None]  # a stage, its steps so far, and all of them or 0


@dataclass(frozen=True)
class Reference:
    """All that is kept of the baseline once its engine has stopped."""

    windows: list[Window]
    scores: list[Scores]
    errors: list[LayerError]  # the greatest first
    unprobed: list[Layer]  # vLLM did not run these as layers


class Comparison:
    """Building one makes every check that needs only the headers.

    `arguments` are options of `vllm serve`. A quantized baseline is dequantized.
    """

    def __init__(
        self,
        model: str,
        baseline: str | None = None,
        arguments: Sequence[str] = (),
        progress: Progress = lambda *_: None,
    ) -> None:
        self.checkpoint = open_servable(model)
        self.source = read_checkpoint(*read_description(baseline)) if baseline else self.checkpoint
        self._baseline, self._progress = baseline or model, progress
        self._ours = Side(model, self.checkpoint.size, arguments, is_baseline=False)

    def run_baseline(
        self, prompts: Sequence[Prompt], tokens: int = TOKENS, layer_tokens: int = 0
    ) -> Reference:
        """Scores up to `tokens`, and ranks the layers on `layer_tokens` of them, if any."""
        layers = self._layers_to_rank() if layer_tokens else []
        prompts = shuffled(prompts)
        with start_engine() as engine:
            self._progress("Tokenizing", 0, 0)
            windows, bos = engine.call("tokenize", self._ours, prompts, tokens)
            if (count := sum(window.scored for window in windows)) < LEAST_TOKENS:
                raise CompareError(f"there are {count} tokens to score, and {LEAST_TOKENS} needed")
            with self._unquantized() as side:
                is_other = self.source is not self.checkpoint
                if is_other and engine.call("tokenize", side, prompts, tokens)[0] != windows:
                    raise CompareError(
                        f"{self._baseline} is no baseline for {self._ours.model}: their "
                        "tokenizers or chat templates differ"
                    )
                self._progress("Loading the baseline", 0, 0)
                engine.call("load", side)
            scores = []
            for batch in self._batches("Scoring the baseline", windows):
                scores += engine.call("predict", windows[batch])
            _require_numbers(scores, "the baseline")
            sample = excerpts(windows, layer_tokens, bos)
            errors = self._rank(engine, layers, sample) if layers else []
        probed = {error.layer for error in errors}
        return Reference(windows, scores, errors, [each for each in layers if each not in probed])

    def run_ours(self, reference: Reference) -> Divergence:
        windows, scores = reference.windows, []
        with start_engine() as engine:
            self._progress("Loading with blockfp8", 0, 0)
            engine.call("load", self._ours)
            for batch in self._batches("Scoring with blockfp8", windows):
                scores += engine.call("score", windows[batch], reference.scores[batch])
        _require_numbers(scores, "blockfp8")
        return measure_divergence(reference.scores, scores)

    def _layers_to_rank(self) -> list[Layer]:
        scheme = self.checkpoint.scheme
        if scheme and scheme.activations == "unquantized":
            raise CompareError("--layers cannot rank the layers of a weight-only checkpoint")
        if self.source.scheme and self.source.scheme.dialect == "q3k":
            raise CompareError("--layers needs the model that Q3_K was made from, as --baseline")
        return quantized_layers(self.checkpoint)

    @contextmanager
    def _unquantized(self) -> Iterator[Side]:
        """vLLM's own layers run it, so that no fault of ours can be on both sides."""
        side = self._ours._replace(is_baseline=True)
        if not self.source.scheme:
            yield side._replace(model=self._baseline, size=self.source.size)
            return
        with TemporaryDirectory(prefix="blockfp8-") as folder:
            conversion, done = Conversion(self._baseline, Path(folder), Request("bf16")), 0

            def advance(size: int) -> None:
                nonlocal done
                done += size
                self._progress("Dequantizing", done, conversion.bytes_to_read)

            conversion.run(min(4, torch.get_num_threads()), advance)
            yield side._replace(model=folder, size=conversion.output.size)

    def _rank(self, engine: Engine, layers: list[Layer], sample: list[Window]) -> list[LayerError]:
        """Quantizes one layer at a time, and sees how far the predictions move.

        Any change at all makes later layers round differently, and that would drown one layer's
        error. So the error is magnified to about the size of a whole model's in FP8. A divergence
        grows with the square of an error.
        """
        baseline, errors = engine.call("predict", sample), []
        for done, layer in enumerate(layers):
            self._progress("Ranking the layers", done, len(layers))
            gain = max(1, math.sqrt(len(layers)) / (Q3K_OVER_FP8 if layer.is_q3k else 1))
            if moved := engine.call("score_with_probe", layer, gain, sample, baseline):
                pairs = zip(baseline, moved, strict=True)
                ours = [scores._replace(candidate_logprobs=each) for scores, each in pairs]
                _require_numbers(ours, layer.name)
                kl = float(kl_divergences(baseline, ours).mean())
                errors.append(LayerError(layer, kl / gain**2))
        return sorted(errors, key=lambda error: -error.kl)

    def _batches(self, stage: str, windows: Sequence[Window]) -> Iterator[slice]:
        tokens = sum(len(window.tokens) for window in windows)
        step = math.ceil(len(windows) * BATCH_TOKENS / tokens)
        for start in range(0, len(windows), step):
            self._progress(stage, start, len(windows))
            yield slice(start, start + step)


def _require_numbers(scores: Sequence[Scores], who: str) -> None:
    if any(np.isnan(each.candidate_logprobs).any() for each in scores):
        raise CompareError(f"{who} gave NaN for a log-probability")
