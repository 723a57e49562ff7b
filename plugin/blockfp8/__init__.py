"""Block-scaled FP8 for vLLM and torch.

Importing this package is free: torch loads with the first name that is used, and vLLM never does.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from blockfp8.formats.fp8 import FP8Tensor as FP8Tensor
    from blockfp8.formats.mxfp8 import MXFP8Tensor as MXFP8Tensor
    from blockfp8.formats.q3k import Q3KTensor as Q3KTensor
    from blockfp8.ops.experts import Experts as Experts
    from blockfp8.ops.linear import Linear as Linear
    from blockfp8.ops.quantization import quantize as quantize
    from blockfp8.ops.quantization import quantize_mxfp8 as quantize_mxfp8
    from blockfp8.ops.quantization import quantize_q3k as quantize_q3k
    from blockfp8.ops.selection import available_backends as available_backends

_MODULES = {
    "Experts": "ops.experts",
    "FP8Tensor": "formats.fp8",
    "Linear": "ops.linear",
    "MXFP8Tensor": "formats.mxfp8",
    "Q3KTensor": "formats.q3k",
    "available_backends": "ops.selection",
    "quantize": "ops.quantization",
    "quantize_mxfp8": "ops.quantization",
    "quantize_q3k": "ops.quantization",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
