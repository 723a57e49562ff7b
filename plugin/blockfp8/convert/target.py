"""Turns what the user asks for into a scheme, and an encoding for each weight."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from blockfp8.checkpoint.choice import choose_weights, named_weights
from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.mamba import has_loader_of_its_own
from blockfp8.checkpoint.model import Checkpoint
from blockfp8.checkpoint.names import NameList
from blockfp8.checkpoint.roles import TIED_HEAD, is_linear_layer
from blockfp8.checkpoint.scheme import Activations, Scheme
from blockfp8.checkpoint.servable import is_rearranged
from blockfp8.checkpoint.shards import MISTRAL
from blockfp8.checkpoint.weights import REAL_NAMES, Weight
from blockfp8.convert.readers import misread_weights
from blockfp8.formats import BLOCK_NAMES, fp8, mxfp8, q3k
from blockfp8.formats.base import Block, Encoding
from blockfp8.formats.fp8 import ACTIVATION_BLOCK, CHANNEL_BLOCK, GROUP, TENSOR_BLOCK, WEIGHT_BLOCK
from blockfp8.text.prompts import Prompt

Format = Literal["fp8", "compressed-tensors", "mxfp8", "q3k", "bf16"]

# At most this share of the weights is left unquantized so that other libraries can read the rest.
MAX_SPARED = 1 / 3

_PER_TENSOR = Encoding(fp8.FORMAT, TENSOR_BLOCK)
_SPELLINGS = {
    "compressed-tensors": ("weight_scale", "input_scale"),
    MISTRAL: ("qscale_weight", "qscale_act"),
}
_EXPERTS_WEIGHT = re.compile(r"\.(experts|moe)\.(?!.*(bias|norm))")
_ONLY_OURS = "So the folder is labelled blockfp8, and other libraries will refuse it."
_INAPPLICABLE = {
    "bf16": ["--block", "--pow2", "--ignore", "--keep-fp8"],
    "mxfp8": ["--block", "--pow2", "--keep-fp8"],
    "q3k": ["--block"],
}
_ROUNDS_AGAIN = (
    "--pow2 rounds these FP8 weights a second time, and so adds the error that is printed last. "
    "It buys Blackwell's native rate. From the BF16 model it would add none."
)
_MXFP8 = Scheme(blocks=(mxfp8.BLOCK,), activations="1x32", dialect="compressed-tensors")


@dataclass(frozen=True)
class Calibration:
    prompts: Sequence[Prompt]
    tokens: int  # the most that are used
    size: int | None = None  # of the result, in bytes, up to which layers are kept in FP8
    is_required: bool = True  # else a model that cannot be run is rounded without it


@dataclass(frozen=True)
class Request:
    format: Format
    block: Block | None = None  # by default 128x128, or that of an FP8 source
    pow2: bool = False
    ignore: tuple[str, ...] = ()
    keep_fp8: tuple[str, ...] = ()
    calibration: Calibration | None = None


@dataclass(frozen=True)
class Target:
    scheme: Scheme | None  # None for BF16
    encodings: Mapping[str, Encoding] = field(default_factory=dict)  # of what ends up quantized
    notes: tuple[str, ...] = ()  # where that differs from what the user may expect, and why
    rounds_fp8_again: bool = False

    def rounds(self, weight: Weight) -> bool:
        """Whether that weight of the source is quantized anew."""
        encoding = self.encodings.get(weight.name)
        again = self.rounds_fp8_again and weight.format is fp8.FORMAT
        return bool(encoding and (again or weight.format is not encoding.format))


def choose_target(source: Checkpoint, request: Request) -> Target:
    given = {"--block": request.block, "--pow2": request.pow2, "--ignore": request.ignore}
    given["--keep-fp8"] = request.keep_fp8
    for option in filter(given.get, _INAPPLICABLE.get(request.format, ["--keep-fp8"])):
        raise CheckpointError(f"{option} does not apply to --format {request.format}")
    if request.format == "bf16":
        return Target(scheme=None)

    weights = source.weights.values()
    chosen = [weight for weight in weights if weight.encoding]
    spared: dict[str, str] = {}
    if source.scheme and chosen:
        ignored = named_weights(weights, request.ignore, "--ignore", others=[TIED_HEAD])
        for weight in chosen:
            if weight.name in ignored:
                raise _would_round_again("--ignore", weight.name)
        scheme = _same_values(source, source.scheme, request)
    else:
        chosen = choose_weights(source, request.ignore, _unknown_experts(source, request.ignore))
        cause = "could not be loaded on every number of ranks"
        spared = {weight.name: cause for weight in chosen if has_loader_of_its_own(weight.module)}
        if not (chosen := [weight for weight in chosen if weight.name not in spared]):
            raise CheckpointError("there is no linear layer or expert to quantize")
        block = request.block or WEIGHT_BLOCK
        activations: Activations = "1x128" if block == WEIGHT_BLOCK else "per-token"
        scheme = Scheme(request.pow2, (), (block,), activations, dialect=request.format)
        scheme = _MXFP8 if request.format == "mxfp8" else scheme
    if again := request.pow2 and not scheme.pow2:
        # Static scales of inputs were measured under the old weights, and are no powers of two.
        activations = "per-token" if scheme.activations == "static" else scheme.activations
        scheme = replace(scheme, pow2=True, activations=activations)
    finish = _with_q3k if request.format == "q3k" else _with_a_true_label
    target = finish(source, request, scheme, chosen)
    notes = *target.notes, *_stay_unquantized(spared), *[_ROUNDS_AGAIN] * again
    return replace(target, notes=notes, rounds_fp8_again=again)


def spellings(source: Checkpoint, dialect: str) -> tuple[str, str]:
    """What the output calls the scales of weights, and of inputs."""
    deepseeks = "weight_scale_inv", "activation_scale"
    return _SPELLINGS.get(MISTRAL if source.layout == MISTRAL else dialect, deepseeks)


def _unknown_experts(source: Checkpoint, ignore: Sequence[str]) -> list[str]:
    """Those in a layout that we do not know. They are most of a model, so `ignore` must agree."""
    unknown = [
        name
        for name, header in source.headers.items()
        if header.shape[1:] and header.dtype in REAL_NAMES and name not in source.weights
        if _EXPERTS_WEIGHT.search(name)
    ]
    ignored = NameList(ignore)
    for name in unknown:
        if name not in ignored:
            raise CheckpointError(
                f"{name} holds experts in a layout that convert does not know. Serve the model "
                "as it is with --quantization blockfp8, which quantizes it as it loads. To "
                "convert only the other layers, name the experts in --ignore."
            )
    return unknown


def _with_a_true_label(
    source: Checkpoint, request: Request, scheme: Scheme, chosen: list[Weight]
) -> Target:
    """A folder bears another library's label only if that library reads all of it rightly."""
    encodings = {weight.name: scheme.fp8_encodings[0] for weight in chosen}
    misread = misread_weights(source, chosen, scheme, spellings(source, scheme.dialect)[0])
    spared = [weight for weight in chosen if weight.name in misread]
    is_small = sum(w.header.size for w in spared) <= MAX_SPARED * sum(w.header.size for w in chosen)
    if scheme.dialect == "fp8" and scheme.activations == "unquantized":
        notes = [f"--format fp8 has no word for unquantized activations. {_ONLY_OURS}"]
    elif is_small and not any(weight.encoding for weight in spared):
        encodings = {name: each for name, each in encodings.items() if name not in misread}
        return Target(scheme, encodings, _stay_unquantized(misread))
    else:
        notes = [f"{_summarize(misread)[0]}. {_ONLY_OURS}"]

    for weight in chosen:
        if weight.encoding in (None, _PER_TENSOR) and _is_moved(weight, scheme.blocks[0], source):
            if request.block:
                raise CheckpointError(
                    f"vLLM reorders {weight.name} as it loads, so it can have only one scale. "
                    "Leave --block out."
                )
            encodings[weight.name] = _PER_TENSOR
    # One kernel takes one format, so whatever vLLM joins to such a weight is FP8 as well.
    moved = {weight.kernel for weight in chosen if encodings[weight.name] == _PER_TENSOR}
    for weight in chosen:
        if weight.kernel in moved and encodings[weight.name] == mxfp8.ENCODING:
            encodings[weight.name] = fp8.BLOCKWISE
    blocks = tuple(sorted({encoding.block for encoding in encodings.values()}))
    return Target(replace(scheme, blocks=blocks, dialect="blockfp8"), encodings, tuple(notes))


def _with_q3k(source: Checkpoint, request: Request, scheme: Scheme, chosen: list[Weight]) -> Target:
    """Of the weights that would be FP8, takes those whose whole kernel can run in Q3_K."""
    if source.layout == MISTRAL:  # vLLM's names for its layers cannot be foreseen
        raise CheckpointError("--format q3k takes transformers' layout, not Mistral's consolidated")
    # The format has one block size for its FP8 layers, and that cannot be a whole tensor.
    moved = {w.name for w in chosen if not w.encoding and _is_moved(w, scheme.blocks[0], source)}
    chosen = [weight for weight in chosen if weight.name not in moved]
    encodings = {weight.name: scheme.fp8_encodings[0] for weight in chosen}
    kept = named_weights(chosen, request.keep_fp8, "--keep-fp8")
    for weight in chosen:
        if weight.format is q3k.FORMAT and weight.name in kept:
            raise _would_round_again("--keep-fp8", weight.name)

    def unit(weight: Weight) -> str:
        # Q3_K needs a transposed stack taken apart, and then the layer's other stack must be too.
        return weight.module if weight.is_transposed and weight.encoding else weight.kernel

    unfit = {w.name: c for w in chosen if w.name not in kept and (c := _unfit_for_q3k(w, source))}
    able = encodings.keys() - unfit.keys() - kept
    barred = {unit(weight) for weight in source.weights.values() if weight.name not in able}
    for weight in chosen:
        if unit(weight) not in barred:
            encodings[weight.name] = q3k.ENCODING
        elif weight.name in able:
            unfit[weight.name] = "run in one kernel with a weight that is not Q3_K"
    reordered = dict.fromkeys(sorted(moved), "are reordered by vLLM")
    if q3k.ENCODING not in encodings.values():
        causes = "".join(f"; {cause}" for cause in _summarize(unfit | reordered))
        raise CheckpointError(f"no layer is left for Q3_K{causes}. --format fp8 takes any layer.")
    notes = [f"{cause}. They stay FP8." for cause in _summarize(unfit)]
    scheme = replace(scheme, other_encodings=(q3k.ENCODING,))
    return Target(scheme, encodings, (*notes, *_stay_unquantized(reordered)))


def _unfit_for_q3k(weight: Weight, source: Checkpoint) -> str | None:
    if weight.matrix_shape[1] % q3k.COLUMNS or not weight.header.size:
        return f"have inputs that are not a multiple of {q3k.COLUMNS}"
    is_read_raw = ".indexer." in weight.name or not is_linear_layer(weight.module)
    if is_read_raw or is_rearranged(weight._replace(scale=None), q3k.BLOCK, source.config):
        return "are read raw or reordered by vLLM"
    return None


def _is_moved(weight: Weight, block: Block, source: Checkpoint) -> bool:
    """Whether vLLM would reorder it but not its scales, under the name that we give those."""
    scale = f".{spellings(source, 'blockfp8')[0]}"
    return is_rearranged(weight._replace(scale=scale), block, source.config)


def _stay_unquantized(causes: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(f"{cause}. They stay unquantized." for cause in _summarize(causes))


def _summarize(causes: Mapping[str, str]) -> list[str]:
    """A clause for each cause, from the cause of each weight."""
    names = defaultdict(list)
    for name, cause in causes.items():
        names[cause].append(name)
    return [
        f"{len(each)} of the weights, such as {each[0]}, {cause}" for cause, each in names.items()
    ]


def _same_values(source: Checkpoint, scheme: Scheme, request: Request) -> Scheme:
    """A scale may be repeated over smaller blocks, and nothing else may change."""
    stored = {weight.encoding for weight in source.weights.values() if weight.encoding}
    formats = {encoding.format for encoding in stored}
    if request.format == "mxfp8" and formats == {mxfp8.FORMAT}:
        return replace(scheme, blocks=_MXFP8.blocks, dialect=_MXFP8.dialect)
    if request.format == "mxfp8" or mxfp8.FORMAT in formats:
        raise _from_the_source(request, sorted(format.name for format in formats))
    # Other libraries know only the usual blocks, over which any other's scales can be repeated.
    blocks = {
        block if block in (*format.blocks, TENSOR_BLOCK) else format.kernel_block([block])
        for format, block in stored
        if format is fp8.FORMAT
    }
    if request.format == "q3k":
        block = ACTIVATION_BLOCK if any(height == 1 for height, _ in blocks) else WEIGHT_BLOCK
    elif q3k.ENCODING in stored:
        raise _from_the_source(request, [q3k.FORMAT.name])
    else:
        block = request.block or (
            fp8.FORMAT.kernel_block(blocks) if len(blocks) > 1 else min(blocks)
        )
    if blocks - {block, TENSOR_BLOCK} and request.block:
        option = "--block tensor" if block == TENSOR_BLOCK else "--block 128x128"
        raise _would_round_again(option, f"weights with {BLOCK_NAMES[max(blocks - {block})]}")
    if request.format == "fp8" and block == CHANNEL_BLOCK:
        raise CheckpointError(
            "--format fp8 has no scales per channel, and would round the weights a second time. "
            "--format compressed-tensors keeps them."
        )
    if scheme.activations == "static" and block[1] == GROUP:  # vLLM takes no such pair
        scheme = replace(scheme, activations="1x128")
    return replace(scheme, blocks=(block,), dialect=request.format)


def _from_the_source(request: Request, formats: list[str]) -> CheckpointError:
    return CheckpointError(
        f"--format {request.format} would round {' and '.join(formats)} weights a second time. "
        "Convert from the model that they were made from."
    )


def _would_round_again(option: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"{option} would round {what} a second time. Leave it out, or convert from the BF16 model."
    )
