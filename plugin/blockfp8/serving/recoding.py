"""Rewrites the FP8 tensors that no layer of ours takes as they are stored."""

import logging
from collections.abc import Iterable, Iterator
from functools import cache

import torch
from torch import Tensor

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.files import DTYPES, FNUZ
from blockfp8.checkpoint.scales import read_scales
from blockfp8.checkpoint.weights import Weight
from blockfp8.formats import fp8
from blockfp8.formats.fp8 import FP8, FP8Tensor
from blockfp8.formats.grid import repeat_scales

logger = logging.getLogger(__name__)

_FNUZ_NAN = 0x80
_ROWS_AT_A_TIME = 4096


class Recoder:
    """e4m3fnuz becomes e4m3, and a table of embeddings becomes the rows that a lookup would give.

    A weight and its scales are rewritten together, so the first to arrive waits for the other. One
    that stays alone goes on as it came, and is refused where it is loaded.
    """

    def __init__(self, weights: Iterable[Weight] = ()) -> None:
        chosen = (w for w in weights if w.scale and (w.is_embedding or w.is_fnuz))
        self._weights = {name: weight for weight in chosen for name in (weight.name, weight.scale)}

    def __call__(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        waiting: dict[str, Tensor] = {}
        for name, tensor in tensors:
            weight = self._weights.get(name)
            if not weight or (name == weight.name and tensor.dtype != DTYPES[weight.header.dtype]):
                yield name, tensor
            elif name == weight.name and weight.scale in waiting:
                yield from _recode(weight, tensor, waiting.pop(weight.scale))
            elif weight.name in waiting:
                yield from _recode(weight, waiting.pop(weight.name), tensor)
            else:
                waiting[name] = tensor.clone()  # a streaming loader uses its buffer again
        yield from waiting.items()


def _recode(weight: Weight, values: Tensor, scales: Tensor) -> list[tuple[str, Tensor]]:
    assert weight.scale and weight.encoding
    scales = read_scales(weight.scale, scales)
    if values.dtype == FNUZ:
        values, scales = _as_e4m3(weight.name, values, scales)
    if not weight.is_embedding:
        return [(weight.name, values), (weight.scale, scales)]
    fp8.FORMAT.check(weight.name, values)
    return [(weight.name, _dequantize(values, scales, weight.encoding.block))]


def _as_e4m3(name: str, values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    if (values.view(torch.uint8) == _FNUZ_NAN).any():
        raise CheckpointError(f"{name} holds NaN")
    if not fp8.FORMAT.holds_nan(values):
        # Its exponent's bias is greater by one, so the same byte stands for half as much.
        return values.view(FP8), scales / 2
    # The bytes of ±240 are NaN in e4m3, so no scale keeps both those and the least values.
    _say_that_fnuz_is_rounded()
    return values.to(FP8), scales


@cache
def _say_that_fnuz_is_rounded() -> None:
    logger.info(
        "blockfp8: in e4m3fnuz weights that reach 240, values under 1/64 move by up to 1/1024, "
        "as in vLLM's own fp8"
    )


def _dequantize(values: Tensor, scales: Tensor, block: fp8.Block) -> Tensor:
    """A few rows at a time, since a whole table takes gigabytes in float32."""
    row = 1, block[1]
    scales = repeat_scales(scales, values.shape, block, row)
    table = torch.empty(values.shape, device=values.device)  # in the model's dtype, as it loads
    pieces = (each.split(_ROWS_AT_A_TIME) for each in (table, values, scales))
    for rows, codes, own_scales in zip(*pieces, strict=True):
        rows.copy_(FP8Tensor(codes, own_scales, row).dequantize())
    return table
