"""What `blockfp8 inspect` reports."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import torch

from blockfp8.backends.base import Backend
from blockfp8.backends.variants import Work
from blockfp8.checkpoint.choice import choose_weights
from blockfp8.checkpoint.files import Folder
from blockfp8.checkpoint.model import read_checkpoint, read_description
from blockfp8.checkpoint.scheme import Scheme
from blockfp8.checkpoint.servable import check_servable
from blockfp8.formats import BLOCK_NAMES
from blockfp8.formats.base import Encoding
from blockfp8.formats.fp8 import BLOCKWISE
from blockfp8.measure.memory import Footprint, rank_footprints
from blockfp8.ops.selection import foresee, local_devices


@dataclass
class Layers:
    """Modules whose names differ only in their numbers, and that are stored alike."""

    pattern: str
    stored: str
    served: str
    modules: list[str]
    size: int


@dataclass(frozen=True)
class Inspection:
    scheme: Scheme | None
    size: int
    layers: list[Layers]
    ranks: list[Footprint]
    backends: list[str]
    scales_checked: bool


def inspect_model(model: str, ranks: int) -> Inspection:
    checkpoint = read_checkpoint(*read_description(model))
    weights, config = list(checkpoint.weights.values()), checkpoint.config
    check_servable(weights, config)
    at_load = set() if checkpoint.scheme else {weight.name for weight in choose_weights(checkpoint)}
    weights = [w._replace(encoding=BLOCKWISE) if w.name in at_load else w for w in weights]
    is_half = (config.text.get("dtype") or config.text.get("torch_dtype")) == "float16"
    dtype, device = torch.float16 if is_half else torch.bfloat16, local_devices()[0]

    @cache
    def backend(stored: Encoding) -> Backend:
        operands = (checkpoint.scheme or Scheme()).operands(Encoding.for_kernels([stored]), dtype)
        return foresee(device, Work.LINEAR, [operands])

    sizes: dict[tuple[str, str, str], dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for weight in sorted(weights, key=lambda weight: _in_order(weight.module)):
        own = weight.encoding
        served = f"{own.format.name}, {BLOCK_NAMES[own.block]}" if own else "unquantized"
        pattern = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", weight.module)
        sizes[pattern, weight.header.dtype, served][weight.module] += weight.header.size
    encodings = {weight.encoding for weight in weights if weight.encoding} or {BLOCKWISE}
    return Inspection(
        checkpoint.scheme,
        checkpoint.size,
        layers=[Layers(*key, list(each), sum(each.values())) for key, each in sizes.items()],
        ranks=rank_footprints(
            checkpoint, weights, ranks, lambda e: backend(e).row_multiple(device)
        ),
        backends=sorted({backend(encoding).name for encoding in encodings}),
        scales_checked=isinstance(checkpoint.files, Folder),
    )


def _in_order(module: str) -> list[str]:
    return [word.zfill(8) if word.isdigit() else word for word in module.split(".")]
