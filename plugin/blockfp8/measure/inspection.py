"""What `blockfp8 inspect` reports."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import torch

from blockfp8.backends.base import Backend
from blockfp8.backends.variants import Operands, Work
from blockfp8.checkpoint.choice import choose_weights
from blockfp8.checkpoint.files import Folder
from blockfp8.checkpoint.model import open_checkpoint
from blockfp8.checkpoint.scheme import BLOCK_NAMES, Scheme
from blockfp8.checkpoint.servable import check_servable
from blockfp8.formats import format_of
from blockfp8.formats.base import Encoding
from blockfp8.formats.fp8 import WEIGHT_BLOCK, Block
from blockfp8.formats.grid import kernel_block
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
    checkpoint = open_checkpoint(model)
    weights, config = checkpoint.weights.values(), checkpoint.config
    check_servable(weights, config)
    if checkpoint.scheme:
        blocks = {weight.name: weight.block for weight in weights if weight.block}
    else:
        blocks = {weight.name: WEIGHT_BLOCK for weight in choose_weights(checkpoint)}
    is_half = (config.text.get("dtype") or config.text.get("torch_dtype")) == "float16"
    weight_only = bool(checkpoint.scheme and checkpoint.scheme.is_weight_only)

    device = local_devices()[0]

    @cache
    def backend(block: Block) -> Backend:
        dtype = torch.float16 if is_half else torch.bfloat16
        format = format_of(block)
        encoding = Encoding(format, kernel_block([block]))
        operands = Operands(encoding, format.activations(weight_only=weight_only), dtype)
        return foresee(device, Work.LINEAR, [operands])

    sizes: dict[tuple[str, str, str], dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for weight in sorted(weights, key=lambda weight: _in_order(weight.module)):
        block = blocks.get(weight.name)
        served = f"{format_of(block).name}, {BLOCK_NAMES[block]}" if block else "unquantized"
        pattern = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", weight.module)
        sizes[pattern, weight.header.dtype, served][weight.module] += weight.header.size
    return Inspection(
        checkpoint.scheme,
        checkpoint.size,
        layers=[Layers(*key, list(each), sum(each.values())) for key, each in sizes.items()],
        ranks=rank_footprints(
            checkpoint, blocks, ranks, lambda block: backend(block).row_multiple(device)
        ),
        backends=sorted({backend(block).name for block in set(blocks.values()) or [WEIGHT_BLOCK]}),
        scales_checked=isinstance(checkpoint.files, Folder),
    )


def _in_order(module: str) -> list[str]:
    return [word.zfill(8) if word.isdigit() else word for word in module.split(".")]
