"""Keeps FP8 codes out of the layers that a model builds with no quantization method.

vLLM would copy them in as if they were the weights, and many models drop a scale that has no place.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.files import FNUZ
from blockfp8.checkpoint.servable import DEQUANTIZE
from blockfp8.formats.fp8 import FP8, REAL_DTYPES


class _Codes(Tensor):
    """A checkpoint's FP8 tensor, or a part of it."""

    tensor_name = "a weight"

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.copy_ and args[1].dtype in (FP8, FNUZ) and args[0].dtype in REAL_DTYPES:
            raise CheckpointError(
                f"{args[1].tensor_name} is FP8, but this model's code holds it unquantized and "
                f"would not apply its scale. {DEQUANTIZE}"
            )
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls) and isinstance(args[0], cls):
            result.tensor_name = args[0].tensor_name
        return result


def protect_codes(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        is_scale = "scale" in name.rpartition(".")[2]  # NVFP4's are FP8 too
        if tensor.dtype in (FP8, FNUZ) and type(tensor) is Tensor and not is_scale:
            attributes, tensor = vars(tensor), tensor.as_subclass(_Codes)
            vars(tensor).update(attributes, tensor_name=name)
        yield name, tensor
