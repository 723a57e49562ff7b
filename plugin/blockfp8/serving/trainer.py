"""Quantizes the 16-bit weights that a trainer sends, where the checkpoint has FP8 ones."""

import re
from collections.abc import Collection, Iterable, Iterator

from torch import Tensor

from blockfp8.checkpoint.weights import Weight, unquantized_with_scale
from blockfp8.formats.fp8 import REAL_DTYPES


def leave_out_of_load_plan(tensor: Tensor) -> None:
    """Makes vLLM call our loader in every update, where it would otherwise copy past it.

    It first traces the loaders on meta tensors, and keeps only those that ask for the values.
    """
    if tensor.is_meta:
        tensor.tolist()


class UpdateQuantizer:
    """It works on the stream of tensors, since vLLM requires each update to load the scales too."""

    def __init__(self, weights: Collection[Weight] = (), pow2: bool = False) -> None:
        self._pow2 = pow2
        self._stored = {for_any_expert(weight.name): weight for weight in weights if weight.scale}
        # The experts that are unquantized where others of their layer are not.
        self._spared = {
            w.name for w in weights if not w.scale and for_any_expert(w.name) in self._stored
        }

    def __call__(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        from blockfp8.ops.quantization import quantize  # with the kernels, so only in a worker

        made: dict[str, tuple[str, object]] = {}  # for each scale, its weight's name and dtype
        for name, tensor in tensors:
            if name in made:
                raise unquantized_with_scale(*made[name], name)
            like = None if name in self._spared else self._stored.get(for_any_expert(name))
            if not (like and like.scale and like.encoding) or tensor.dtype not in REAL_DTYPES:
                yield name, tensor
                continue
            leave_out_of_load_plan(tensor)
            suffix = like.scale.removeprefix(like.name.removesuffix("weight"))
            scale_name = name.removesuffix("weight") + suffix
            format, block = like.encoding
            quantized = quantize(tensor, like.as_stored(block), self._pow2 or format.needs_pow2)
            made[scale_name] = name, tensor.dtype
            yield name, quantized.values
            yield scale_name, quantized.scales


def for_any_expert(name: str) -> str:
    """All experts share an entry, since the table is sent to each of vLLM's processes."""
    return re.sub(r"(?<=\.experts\.)\d+", "*", name)
