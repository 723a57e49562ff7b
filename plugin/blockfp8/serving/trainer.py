"""Quantizes the 16-bit weights that a trainer sends, where the checkpoint has FP8 ones."""

import re
from collections.abc import Iterable, Iterator

from torch import Tensor

from blockfp8.checkpoint.weights import Weight, unquantized_with_scale
from blockfp8.formats.fp8 import REAL_DTYPES


class UpdateQuantizer:
    """It works on the stream of tensors, since vLLM requires each update to load the scales too."""

    def __init__(self, weights: Iterable[Weight] = (), pow2: bool = False) -> None:
        self._pow2 = pow2
        self._forms = {
            _for_any_expert(w.name): (
                w.scale.removeprefix(_stem(w.name)),
                w.as_stored(w.encoding.block),
            )
            for w in weights
            if w.scale and w.encoding
        }

    def __call__(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        from blockfp8.ops.quantization import quantize  # with the kernels, so only in a worker
        from blockfp8.serving.tensors import leave_out_of_load_plan

        made: dict[str, tuple[str, object]] = {}  # for each scale, its weight's name and dtype
        for name, tensor in tensors:
            if name in made:
                raise unquantized_with_scale(*made[name], name)
            form = self._forms.get(_for_any_expert(name))
            if not form or tensor.dtype not in REAL_DTYPES:
                yield name, tensor
                continue
            leave_out_of_load_plan(tensor)
            scale_name, quantized = _stem(name) + form[0], quantize(tensor, form[1], self._pow2)
            made[scale_name] = name, tensor.dtype
            yield name, quantized.values
            yield scale_name, quantized.scales


def _for_any_expert(name: str) -> str:
    """All experts share an entry, since the table is sent to each of vLLM's processes."""
    return re.sub(r"(?<=\.experts\.)\d+", "*", name)


def _stem(name: str) -> str:
    return name.removesuffix("weight")
