"""A checkpoint as it would be served, from its headers alone."""

from blockfp8.checkpoint.choice import choose_weights
from blockfp8.checkpoint.model import Checkpoint, read_checkpoint, read_description
from blockfp8.checkpoint.servable import check_servable
from blockfp8.checkpoint.weights import Weight
from blockfp8.formats.fp8 import BLOCKWISE


def open_servable(model: str) -> Checkpoint:
    """Refuses what serving would."""
    checkpoint = read_checkpoint(*read_description(model))
    check_servable(checkpoint.weights.values(), checkpoint.config)
    return checkpoint


def served_weights(checkpoint: Checkpoint) -> list[Weight]:
    """Those that are quantized as they load have their encoding, too."""
    at_load = set() if checkpoint.scheme else {weight.name for weight in choose_weights(checkpoint)}
    weights = map(Weight.as_served, checkpoint.weights.values())
    return [w._replace(encoding=BLOCKWISE) if w.name in at_load else w for w in weights]
