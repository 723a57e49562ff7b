"""What the bytes of a quantized tensor mean."""

from blockfp8.formats import fp8, mxfp8, q3k
from blockfp8.formats.base import Block, Encoding, Format

# By name, as torch ops and pickles refer to them.
FORMATS: dict[str, Format] = {each.name: each for each in (fp8.FORMAT, mxfp8.FORMAT, q3k.FORMAT)}
ENCODINGS = {e.name: e for f in FORMATS.values() for e in (Encoding(f, b) for b in f.blocks)}
ACTIVATIONS = {
    each.name: each
    for each in (fp8.E4M3, fp8.E4M3_POW2, fp8.UNQUANTIZED, mxfp8.ACTIVATIONS, q3k.INT8)
}
BLOCK_NAMES = {
    fp8.WEIGHT_BLOCK: "128x128 blocks",
    fp8.ACTIVATION_BLOCK: "1x128 groups",
    fp8.CHANNEL_BLOCK: "one scale a channel",
    fp8.TENSOR_BLOCK: "one scale a tensor",
    mxfp8.BLOCK: "1x32 groups",
    mxfp8.SQUARE_BLOCK: "32x32 blocks",
    q3k.BLOCK: "blocks of 256",
}

Quantized = fp8.FP8Tensor | mxfp8.MXFP8Tensor | q3k.Q3KTensor


def block_name(block: Block) -> str:
    return BLOCK_NAMES.get(block) or f"{block[0]}x{block[1]} blocks"
