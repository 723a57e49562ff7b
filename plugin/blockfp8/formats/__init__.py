"""What the bytes of a quantized tensor mean."""

from blockfp8.formats import fp8, q3k
from blockfp8.formats.base import Block, Encoding, Format

# By name, as torch ops and pickles refer to them.
FORMATS: dict[str, Format] = {format.name: format for format in (fp8.FORMAT, q3k.FORMAT)}
ENCODINGS = {e.name: e for f in FORMATS.values() for e in (Encoding(f, b) for b in f.blocks)}
ACTIVATIONS = {each.name: each for each in (fp8.E4M3, fp8.E4M3_POW2, fp8.UNQUANTIZED, q3k.INT8)}

Quantized = fp8.FP8Tensor | q3k.Q3KTensor


def format_of(block: Block) -> Format:
    """Of a weight that kernels take in such blocks."""
    return q3k.FORMAT if block == q3k.BLOCK else fp8.FORMAT
