"""What a checkpoint's config says, whichever tool wrote it."""

from dataclasses import dataclass
from typing import Literal

from blockfp8.formats import q3k
from blockfp8.formats.fp8 import (
    ACTIVATION_BLOCK,
    CHANNEL_BLOCK,
    TENSOR_BLOCK,
    WEIGHT_BLOCK,
    Block,
)

BLOCK_NAMES = {
    WEIGHT_BLOCK: "128x128 blocks",
    ACTIVATION_BLOCK: "1x128 groups",
    CHANNEL_BLOCK: "one scale a channel",
    TENSOR_BLOCK: "one scale a tensor",
    q3k.BLOCK: "blocks of 256",
}
VERSION = 1  # of our own checkpoints; see docs/checkpoints.md and docs/q3k.md

Activations = Literal["1x128", "per-token", "per-tensor", "static", "unquantized"]


@dataclass(frozen=True)
class Scheme:
    """Which layers are quantized, and to which format, only the tensors can tell."""

    pow2: bool = False  # activation scales are rounded up to powers of two
    skipped: tuple[str, ...] = ()  # modules that it says were left unquantized
    blocks: tuple[Block, ...] = (WEIGHT_BLOCK,)  # each FP8 weight is in one of these
    activations: Activations = "1x128"  # what it asks for; we run 1x128, or leave them unquantized
    has_kv_cache_scales: bool = False
    dialect: str = "fp8"

    @property
    def has_q3k(self) -> bool:
        return self.dialect == "q3k"

    @property
    def is_weight_only(self) -> bool:
        return self.activations == "unquantized"

    @property
    def activations_note(self) -> str | None:
        if self.activations == "1x128" or self.is_weight_only:
            return None
        return (
            f"the checkpoint asks for {self.activations} activations. Its weights are served "
            "exactly, with activations quantized on the fly in groups of 128."
        )
