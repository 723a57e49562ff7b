"""Rounds to Q3_K by what the layers do on sample text."""

from collections.abc import Callable, Container
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.model import Checkpoint
from blockfp8.convert.calibration.feedback import Inputs
from blockfp8.convert.calibration.model import StreamedModel, Tokens, transformers_config
from blockfp8.convert.calibration.sensitivity import divergences
from blockfp8.convert.calibration.text import load_tokenizer, tokenize
from blockfp8.convert.reader import Matrix, dequantize
from blockfp8.convert.steps import round_matrix
from blockfp8.convert.target import Calibration, Target
from blockfp8.formats import q3k
from blockfp8.formats.fp8 import ceil_div
from blockfp8.text.prompts import TextError

# One window in this many is held out, to measure the result on, up to a number.
HELD_OUT_EVERY, MAX_HELD_OUT = 10, 4
# With a large vocabulary, only some of their tokens are scored, to keep to this many logits.
MAX_LOGITS = 2**26

Store = Callable[[Matrix, q3k.Q3KTensor, float], None]  # the last is the relative error


class CannotCalibrate(CheckpointError):
    """The model can still be rounded without it."""


class Distance(NamedTuple):
    """Of the result from its source, with activations in float32."""

    calibration_tokens: int
    tokens: int  # which were held out
    mean_kl: float
    top1_agreement: float
    source_perplexity: float
    perplexity: float


class Calibrator:
    """Building one tokenizes the text and tries the model out, which takes seconds."""

    def __init__(
        self, source: Checkpoint, side_files: Path, calibration: Calibration, names: Container[str]
    ) -> None:
        """`names` are those of the weights that are to be Q3_K."""
        self._names = names
        try:
            config = transformers_config(source)
            tokenizer = load_tokenizer(side_files, config)
            self.windows = tokenize(tokenizer, calibration.prompts, calibration.tokens)
            self.model = StreamedModel(source, config, names)
            self._try_out()
        except (CheckpointError, MemoryError):
            raise
        except TextError as error:
            raise CannotCalibrate(str(error)) from None
        except Exception as error:  # transformers raises all kinds
            cause = str(error).strip().partition("\n")[0] or repr(error)
            raise CannotCalibrate(f"transformers cannot run this model: {cause}") from error

    def divergences(self, advance: Callable[[int], None]) -> dict[str, float]:
        """What each of those weights would add in Q3_K."""
        return divergences(self.model, self.windows, self._names, advance)

    @torch.no_grad()
    def run(self, target: Target, store: Store) -> Distance:
        """Stores each matrix that a token reaches, if it is to be Q3_K."""
        count = len(self.windows)
        step = max(HELD_OUT_EVERY, ceil_div(count, MAX_HELD_OUT))
        is_held_out = torch.zeros(count, dtype=torch.bool)
        is_held_out[min(step, count) - 1 :: step] = True
        taught, held_out = self.windows[~is_held_out], self.windows[is_held_out]
        multiply = _RoundAndMultiply(self.model, target, store, len(taught), count)
        # The held-out text passes twice: through the rounded matrices, and through the source's.
        windows = torch.cat([taught, held_out, held_out])
        stride = ceil_div(held_out.numel() * self.model.vocabulary, MAX_LOGITS)
        scored = slice(len(taught), None), slice(None, -1, stride)
        result, source = self.model.logprobs(windows, multiply, scored).chunk(2)
        return _distance(taught.numel(), held_out[:, 1::stride, None], source, result)

    @torch.no_grad()
    def _try_out(self) -> None:
        def zeros(matrix: Matrix, tokens: Tokens) -> Tensor:
            x, (outputs, inputs) = tokens.inputs, matrix.weight.matrix_shape
            if x.shape[1] != inputs:
                raise ValueError(f"{matrix.weight.name} does not take {x.shape[1]} inputs")
            return x[:, :1].expand(-1, outputs) * 0  # which passes a NaN on

        if (largest := int(self.windows.max())) >= self.model.vocabulary:
            raise TextError(f"the text has token {largest}, for which the model has no embedding")
        if self.model.logprobs(self.windows[:2], zeros, (slice(None), [-1])).isnan().any():
            raise ValueError("it needs a tensor that the checkpoint lacks, or stores otherwise")


class _RoundAndMultiply:
    """Rounds each matrix as the text reaches it, so its inputs have the earlier ones' errors.

    It learns from the windows before `first_held_out`. Those from `first_exact` on get the source's
    matrix.
    """

    def __init__(
        self,
        model: StreamedModel,
        target: Target,
        store: Store,
        first_held_out: int,
        first_exact: int,
    ) -> None:
        self._model, self._target, self._store = model, target, store
        self._firsts = torch.tensor([first_held_out, first_exact])
        self._last: tuple[Tensor, Inputs] | None = None

    def __call__(self, matrix: Matrix, tokens: Tokens) -> Tensor:
        x, weight = tokens.inputs, self._model.matrix(matrix)
        held_out, exact = torch.searchsorted(tokens.windows, self._firsts).tolist()
        rounded = self._round(matrix, weight, x[:held_out], tokens.shares[:held_out])
        y = x.new_empty(len(x), len(weight))
        torch.mm(x[:exact], rounded.T, out=y[:exact])
        torch.mm(x[exact:], weight.T, out=y[exact:])
        return y

    def _round(self, matrix: Matrix, weight: Tensor, x: Tensor, emphasis: Tensor) -> Tensor:
        name, target = matrix.weight.name, self._target
        if not (target.scheme and target.rounds(matrix.weight)):
            return weight
        if target.encodings[name] != q3k.ENCODING or not x.any(1)[emphasis != 0].any():
            plain, _ = round_matrix(name, weight, target.encodings[name], target.scheme.pow2)
            return dequantize(plain)
        if not weight.isfinite().all():
            raise CheckpointError(f"{name} holds {q3k.UNFIT_VALUES}")
        blocks, rounded = self._inputs(name, x, emphasis).round(weight)
        if rounded.isnan().any():
            raise CheckpointError(f"{name} holds {q3k.UNFIT_VALUES}")
        self._store(matrix, blocks, float((rounded - weight).norm()) / (float(weight.norm()) or 1))
        return rounded

    def _inputs(self, name: str, x: Tensor, emphasis: Tensor) -> Inputs:
        """A gate and its up, or q, k and v, share theirs."""
        if not (self._last and self._last[0].is_set_to(x)):
            self._last = None  # frees its memory first
            if not x.sum().isfinite():
                raise CheckpointError(f"the inputs of {name} are not finite on this text")
            self._last = x, Inputs(x, emphasis)
        return self._last[1]


def _distance(
    calibration_tokens: int, following: Tensor, source: Tensor, result: Tensor
) -> Distance:
    kl = torch.where(source > -torch.inf, source.exp() * (source - result), 0).sum(-1)
    agrees = source.argmax(-1) == result.argmax(-1)
    return Distance(
        calibration_tokens,
        following.numel(),
        float(kl.mean()),
        float(agrees.float().mean()),
        *(float(each.gather(-1, following).mean().neg().exp()) for each in (source, result)),
    )
