"""The public operations, on whichever backend is best."""

from blockfp8.formats.fp8 import FP8Tensor
from blockfp8.formats.q3k import Q3KTensor
from blockfp8.ops.experts import Experts
from blockfp8.ops.linear import Linear
from blockfp8.ops.quantization import quantize, quantize_q3k
from blockfp8.ops.selection import available_backends

__all__ = [
    "Experts",
    "FP8Tensor",
    "Linear",
    "Q3KTensor",
    "available_backends",
    "quantize",
    "quantize_q3k",
]
