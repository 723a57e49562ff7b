"""Turns what the user asks for into a scheme, and a block size for each weight."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.model import Checkpoint
from blockfp8.checkpoint.names import NameList
from blockfp8.checkpoint.roles import TIED_HEAD, is_linear_layer, may_quantize
from blockfp8.checkpoint.scales import companion
from blockfp8.checkpoint.scheme import BLOCK_NAMES, Activations, Scheme
from blockfp8.checkpoint.servable import is_rearranged
from blockfp8.checkpoint.shards import MISTRAL
from blockfp8.checkpoint.weights import Weight
from blockfp8.formats import q3k
from blockfp8.formats.fp8 import ACTIVATION_BLOCK, CHANNEL_BLOCK, TENSOR_BLOCK, WEIGHT_BLOCK, Block
from blockfp8.formats.grid import kernel_block

Format = Literal["fp8", "compressed-tensors", "q3k", "bf16"]

_SPELLINGS = {
    "fp8": ("weight_scale_inv", "activation_scale"),
    "compressed-tensors": ("weight_scale", "input_scale"),
    "q3k": ("weight_scale_inv", "activation_scale"),
    MISTRAL: ("qscale_weight", "qscale_act"),
}
_INAPPLICABLE = {"bf16": ["--block", "--pow2", "--ignore", "--keep-fp8"], "q3k": ["--block"]}


@dataclass(frozen=True)
class Request:
    format: Format
    block: Block | None = None  # by default 128x128, or that of an FP8 source
    pow2: bool = False
    ignore: tuple[str, ...] = ()
    keep_fp8: tuple[str, ...] = ()


@dataclass(frozen=True)
class Target:
    scheme: Scheme | None  # None for BF16
    to_quantize: Mapping[str, Block] = field(default_factory=dict)  # the rest keep their values
    warnings: tuple[str, ...] = ()


def choose_target(source: Checkpoint, request: Request) -> Target:
    given = {"--block": request.block, "--pow2": request.pow2, "--ignore": request.ignore}
    given["--keep-fp8"] = request.keep_fp8
    for option in filter(given.get, _INAPPLICABLE.get(request.format, ["--keep-fp8"])):
        raise CheckpointError(f"{option} does not apply to --format {request.format}")
    if request.format == "bf16":
        return Target(scheme=None)

    weights = source.weights.values()
    ignored = _find("--ignore", request.ignore, source)
    if source.scheme and any(weight.block for weight in weights):
        for weight in weights:
            if weight.block and weight.name in ignored:
                raise _would_round_again("--ignore", weight.name)
        target = Target(_same_values(source, source.scheme, request))
    else:
        block = request.block or WEIGHT_BLOCK
        activations: Activations = "1x128" if block == WEIGHT_BLOCK else "per-token"
        scheme = Scheme(request.pow2, (), (block,), activations, dialect=request.format)
        chosen = [w for w in weights if w.name not in ignored and _can_quantize(w, scheme, source)]
        if not chosen:
            raise CheckpointError("there is no linear layer or expert to quantize")
        target = Target(scheme, {weight.name: block for weight in chosen})
    return _with_q3k(target, source, request) if request.format == "q3k" else target


def _find(option: str, entries: Sequence[str], source: Checkpoint) -> set[str]:
    """The weights that `entries` name."""
    names = NameList(entries)
    modules = {name: name.removesuffix(".weight") for name in source.weights}
    names.require_matches([*modules.values(), TIED_HEAD], option)
    return {name for name, module in modules.items() if module in names}


def _with_q3k(target: Target, source: Checkpoint, request: Request) -> Target:
    """Of the weights that would be FP8, takes those whose whole kernel can run in Q3_K."""
    if source.layout == MISTRAL:  # vLLM's names for its layers cannot be foreseen
        raise CheckpointError("--format q3k takes transformers' layout, not Mistral's consolidated")
    kept = _find("--keep-fp8", request.keep_fp8, source)
    warnings: tuple[str, ...] = ()
    weights = source.weights.values()

    def unit(weight: Weight) -> str:
        # Transposed stacks are taken apart for Q3_K, and FP8 ones cannot follow them.
        return weight.module if weight.is_transposed and weight.block else weight.kernel

    def can_be_q3k(weight: Weight) -> bool:
        is_quantized = bool(weight.block) or weight.name in target.to_quantize
        is_read_raw = ".indexer." in weight.name or not is_linear_layer(weight.module)
        is_moved = is_rearranged(weight._replace(scale=None), q3k.BLOCK, source.config)
        fits = weight.matrix_shape[1] % q3k.COLUMNS == 0 and weight.header.size > 0
        return is_quantized and fits and not (is_read_raw or is_moved or weight.name in kept)

    for weight in weights:
        if weight.is_q3k and weight.name in kept:
            raise _would_round_again("--keep-fp8", weight.name)
    barred = {unit(weight) for weight in weights if not can_be_q3k(weight)}
    chosen = [weight for weight in weights if unit(weight) not in barred]
    if not chosen:
        raise CheckpointError(
            f"no layer is left whose inputs are a multiple of {q3k.COLUMNS}, as Q3_K needs. "
            "--format fp8 takes any shape."
        )
    if dragged := [w.name for w in weights if can_be_q3k(w) and unit(w) in barred]:
        warnings += (
            f"{len(dragged)} weights, such as {dragged[0]}, stay FP8, since they run in one "
            "kernel with a weight that is not Q3_K",
        )
    to_quantize = {**target.to_quantize, **{w.name: q3k.BLOCK for w in chosen if not w.is_q3k}}
    return Target(target.scheme, to_quantize, target.warnings + warnings)


def spellings(source: Checkpoint, scheme: Scheme) -> tuple[str, str]:
    """What the output calls the scales of weights, and of inputs."""
    return _SPELLINGS[MISTRAL if source.layout == MISTRAL else scheme.dialect]


def _can_quantize(weight: Weight, scheme: Scheme, source: Checkpoint) -> bool:
    if not weight.header.size or (weight.is_stack and f"{weight.name}_bias" in source.headers):
        return False  # our experts take no bias
    is_layer = may_quantize(weight.module)
    scale = companion(weight.name, spellings(source, scheme)[0])
    return is_layer and not is_rearranged(
        weight._replace(scale=scale), scheme.blocks[0], source.config
    )


def _same_values(source: Checkpoint, scheme: Scheme, request: Request) -> Scheme:
    """A scale may be repeated over smaller blocks, and nothing else may change."""
    blocks = {weight.block for weight in source.weights.values() if weight.block}
    if request.format == "q3k":
        is_fine = any(block[0] == 1 for block in blocks - {q3k.BLOCK})
        block = ACTIVATION_BLOCK if is_fine else WEIGHT_BLOCK
    elif q3k.BLOCK in blocks:
        raise CheckpointError(
            f"--format {request.format} would round Q3_K weights a second time. Convert from the "
            "model that they were made from."
        )
    else:
        block = request.block or (kernel_block(blocks) if len(blocks) > 1 else min(blocks))
    if blocks - {block, TENSOR_BLOCK} and request.block:
        option = "--block tensor" if block == TENSOR_BLOCK else "--block 128x128"
        raise _would_round_again(option, f"weights with {BLOCK_NAMES[max(blocks - {block})]}")
    if request.pow2 and not scheme.pow2:
        raise _would_round_again("--pow2", "the weights")
    if request.format == "fp8" and block == CHANNEL_BLOCK:
        raise CheckpointError(
            "--format fp8 has no scales per channel, and would round the weights a second time. "
            "--format compressed-tensors keeps them."
        )
    return replace(scheme, blocks=(block,), dialect=request.format)


def _would_round_again(option: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"{option} would round {what} a second time. Leave it out, or convert from the BF16 model."
    )
