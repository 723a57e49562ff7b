"""What a checkpoint's config says, whichever tool wrote it."""

from dataclasses import dataclass
from typing import Literal

import torch

from blockfp8.backends.variants import Operands
from blockfp8.formats import fp8, mxfp8
from blockfp8.formats.base import Block, Encoding
from blockfp8.formats.fp8 import WEIGHT_BLOCK

VERSION = 1  # of our own checkpoints; see docs/checkpoints.md and docs/q3k.md

Activations = Literal["1x128", "1x32", "per-token", "per-tensor", "static", "unquantized"]


@dataclass(frozen=True)
class Scheme:
    """Which layers are quantized, and to which format, only the tensors can tell."""

    pow2: bool = False  # activation scales are rounded up to powers of two
    skipped: tuple[str, ...] = ()  # modules that it says were left unquantized
    blocks: tuple[Block, ...] = (WEIGHT_BLOCK,)  # each e4m3 weight is in one of these
    activations: Activations = "1x128"  # what it asks for; see `activations_note`
    has_kv_cache_scales: bool = False
    dialect: str = "fp8"
    other_encodings: tuple[Encoding, ...] = ()  # that a weight may have in place of FP8
    other_method: str | None = None  # vLLM's own, if some layers are in a format that is not ours

    @property
    def fp8_encodings(self) -> tuple[Encoding, ...]:
        """Configs tell MXFP8 by its blocks."""
        formats = (mxfp8 if width == mxfp8.SPAN else fp8 for _, width in self.blocks)
        return tuple(Encoding(each.FORMAT, b) for each, b in zip(formats, self.blocks, strict=True))

    def operands(self, weight: Encoding, dtype: torch.dtype) -> Operands:
        """What a kernel must take to run such a weight in a model of `dtype`."""
        activations = weight.format.activations(self.pow2, self.activations == "unquantized")
        return Operands(weight, activations, dtype)

    @property
    def activations_note(self) -> str | None:
        if self.activations in ("1x128", "1x32", "unquantized"):
            return None
        return (
            f"the checkpoint asks for {self.activations} activations. Its weights are served "
            "exactly, with activations quantized on the fly in groups of 128."
        )
