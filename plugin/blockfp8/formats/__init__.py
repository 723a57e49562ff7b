"""What the bytes of a quantized tensor mean."""

from blockfp8.formats import fp8, q3k
from blockfp8.formats.base import Block, Format

FORMATS = fp8.FORMAT, q3k.FORMAT

Quantized = fp8.FP8Tensor | q3k.Q3KTensor


def format_of(block: Block) -> Format:
    """Of a weight that kernels take in such blocks."""
    return q3k.FORMAT if block == q3k.BLOCK else fp8.FORMAT
