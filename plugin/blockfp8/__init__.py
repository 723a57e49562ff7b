"""Block-scaled FP8 for vLLM and torch.

Importing this package is free: torch loads with the first name that is used, and vLLM never does.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from blockfp8.ops import (
        Experts,
        FP8Tensor,
        Linear,
        Q3KTensor,
        available_backends,
        quantize,
        quantize_q3k,
    )

__all__ = [
    "Experts",
    "FP8Tensor",
    "Linear",
    "Q3KTensor",
    "available_backends",
    "quantize",
    "quantize_q3k",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("blockfp8.ops"), name)


def __dir__() -> list[str]:
    return __all__
