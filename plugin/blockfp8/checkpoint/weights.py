"""Pairs each weight matrix of a checkpoint with its scale, from the headers alone."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from blockfp8.checkpoint.dialects import INSTEAD
from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.files import DTYPES, FNUZ, Header
from blockfp8.checkpoint.names import MAX_NAME_LENGTH
from blockfp8.checkpoint.roles import fused_with, is_cut_by_column, is_embedding
from blockfp8.checkpoint.scales import (
    SCALE_DTYPES,
    WEIGHT_SCALES,
    companion,
    count_grids,
    find_block,
)
from blockfp8.checkpoint.scheme import Scheme
from blockfp8.formats.base import Encoding, Format
from blockfp8.formats.fp8 import FP8, TENSOR_BLOCK

FP8_NAMES = ("F8_E4M3", "F8_E4M3FNUZ")
REAL_NAMES = ("BF16", "F16", "F32")

_ONE_EXPERT = re.compile(r"(?P<module>.*\.experts)\.\d+\.(?P<projection>\w+)\.weight")
_ALL_EXPERTS = re.compile(r"(?P<module>.*\.experts)\.(?P<projection>gate_up_proj|down_proj)")
_GRANITE_EXPERTS = re.compile(r"(?P<parent>.*moe)\.(?P<side>input|output)_linear\.weight")
_STEP_EXPERTS = re.compile(r"(?P<parent>.*\.moe)\.(?P<projection>(gate|up|down)_proj)\.weight")
# Parts of other ways to quantize, without which a weight would be misread.
FOREIGN = re.compile(
    r"\.(qweight|weight_packed|weight_scale_2|weight_global_scale|weight_g_idx"
    r"|pre_quant_scale|input_rotation)$"
)


class Weight(NamedTuple):
    """A matrix, or a stack with one for each expert."""

    name: str
    header: Header
    module: str  # a layer's experts count as one
    projection: str  # the last word of the module's name, or which of an expert's matrices it is
    is_expert: bool = False
    is_transposed: bool = False
    scale: str | None = None  # the name of its scales' tensor, if it has one
    encoding: Encoding | None = None  # if quantized; its block is of [outputs, inputs]
    shares_scale: bool = False  # one scale serves the whole stack
    has_bias: bool = False
    chunks: int = 0  # if it holds a q, a k and a v for each of so many ranks

    @property
    def is_stack(self) -> bool:
        return len(self.header.shape) == 3

    @property
    def is_embedding(self) -> bool:
        return is_embedding(self.module)

    @property
    def is_fnuz(self) -> bool:
        return DTYPES.get(self.header.dtype) == FNUZ

    @property
    def format(self) -> Format | None:
        return self.encoding.format if self.encoding else None

    @property
    def shape(self) -> tuple[int, ...]:
        """In weights, where the header's may count bytes."""
        return self.format.weight_shape(self.header.shape) if self.format else self.header.shape

    @property
    def layer(self) -> str:
        """The same for all weights of one of vLLM's layers."""
        return self.module if self.is_expert else self.kernel

    @property
    def kernel(self) -> str:
        """The same for weights that vLLM joins for one product, as it does q, k and v."""
        if self.is_expert:
            return f"{self.module}.{'down' if is_cut_by_column(self.projection) else 'gate_up'}"
        return self.module.removesuffix(self.projection) + fused_with(self.projection)[0]

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """[outputs, inputs]."""
        return self.as_stored((self.shape[-2], self.shape[-1]))

    def as_served(self) -> "Weight":
        """A table of embeddings is widened as it loads."""
        return self._replace(scale=None, encoding=None) if self.is_embedding else self

    def as_stored(self, sizes: tuple[int, int]) -> tuple[int, int]:
        return (sizes[1], sizes[0]) if self.is_transposed else sizes


def joint_encoding(weights: Iterable[Weight]) -> Encoding:
    """The one in which a kernel takes all the quantized ones among these."""
    return Encoding.for_kernels({weight.encoding for weight in weights if weight.encoding})


def find_weights(
    headers: Mapping[str, Header], scheme: Scheme | None, qkv_chunks: int = 0
) -> dict[str, Weight]:
    weights = {}
    for name, header in headers.items():
        if len(name) > MAX_NAME_LENGTH:
            raise CheckpointError(f"{header.file} has a name of over {MAX_NAME_LENGTH} characters")
        if FOREIGN.search(name):
            raise CheckpointError(f"{name} belongs to another kind of quantization. {INSTEAD}")
        if weight := _as_weight(name, headers):
            weight = weight._replace(has_bias=companion(name, "bias") in headers)
            if weight.projection == "qkv_proj":
                weight = weight._replace(chunks=qkv_chunks)
            weights[name] = _with_encoding(weight, headers, scheme)
        elif header.dtype in FP8_NAMES:
            raise CheckpointError(f"{name} is FP8, but is no linear layer's or expert's weight")
        if name.endswith((".weight_scale_inv", ".weight_scale")):
            weight_name = name.rpartition(".")[0] + ".weight"
            if weight_name not in headers:
                raise CheckpointError(f"{weight_name} is missing, though its scale is there")
    return weights


def _are_transposed(experts: str, headers: Mapping[str, Header]) -> bool:
    """Stacks may be [experts, inputs, outputs]. One shape cannot tell, but the two together do."""
    shapes = [headers.get(f"{experts}.{stack}_proj") for stack in ("gate_up", "down")]
    match [header and header.shape for header in shapes]:
        case [(_, hidden, both_widths), (_, width, hidden_again)]:
            return hidden == hidden_again and both_widths == 2 * width
    return False


def _as_weight(name: str, headers: Mapping[str, Header]) -> Weight | None:
    header = headers[name]
    axes = len(header.shape)
    if axes == 3 and (stack := _ALL_EXPERTS.fullmatch(name)):
        is_transposed = _are_transposed(stack["module"], headers)
        return Weight(name, header, stack["module"], stack["projection"], True, is_transposed)
    if axes == 3 and (stack := _GRANITE_EXPERTS.fullmatch(name)):
        projection = "gate_up_proj" if stack["side"] == "input" else "down_proj"
        return Weight(name, header, f"{stack['parent']}.experts", projection, is_expert=True)
    if axes == 3 and (stack := _STEP_EXPERTS.fullmatch(name)):
        return Weight(
            name, header, f"{stack['parent']}.experts", stack["projection"], is_expert=True
        )
    if axes != 2 or not name.endswith(".weight"):
        return None
    if expert := _ONE_EXPERT.fullmatch(name):
        return Weight(name, header, expert["module"], expert["projection"], is_expert=True)
    module = name.removesuffix(".weight")
    return Weight(name, header, module, module.rpartition(".")[2])


def _with_encoding(weight: Weight, headers: Mapping[str, Header], scheme: Scheme | None) -> Weight:
    """This is the one place where a weight's format and block are read from a checkpoint."""
    name, dtype = weight.name, weight.header.dtype
    spellings = [companion(name, kind) for kind in WEIGHT_SCALES]
    spellings.append(f"{name}_weight_scale")  # of ModelOpt's stacks
    scales = [spelling for spelling in dict.fromkeys(spellings) if spelling in headers]
    if dtype in REAL_NAMES:
        if scales and not scales[0].endswith(".scale"):  # some routers have a `scale` of their own
            raise unquantized_with_scale(name, dtype, scales[0])
        return weight
    if dtype in FP8_NAMES and not scheme:
        raise CheckpointError(
            f"{name} is FP8, but the checkpoint has no quantization_config that says how to read it"
        )
    declared = (*scheme.fp8_encodings, *scheme.other_encodings) if scheme else ()
    served_dtype = FP8 if weight.is_fnuz else DTYPES.get(dtype)
    encodings = [each for each in declared if each.format.dtype == served_dtype]
    if not (scheme and encodings):
        raise CheckpointError(f"{name} is {dtype}, neither FP8 (e4m3) nor unquantized. {INSTEAD}")
    if not (format := encodings[0].format).has_scale_tensor:
        if scales or weight.is_transposed or weight.header.shape[-1] % format.stored_bytes:
            raise CheckpointError(
                f"{name} is not {format.name}, whose rows are blocks of {format.stored_bytes} "
                "bytes that hold their own scales"
            )
        return weight._replace(encoding=encodings[0])
    if not scales:
        usual = spellings[{"fp8": 0, "blockfp8": 0, "q3k": 0, "mistral": 2}.get(scheme.dialect, 1)]
        raise CheckpointError(f"{usual} is missing, and {name} is {format.name}")
    if scales[1:]:
        raise CheckpointError(f"{name} has two scales: {scales[0]} and {scales[1]}")
    scale = headers[scales[0]]
    if DTYPES.get(scale.dtype) not in SCALE_DTYPES:
        raise CheckpointError(f"{scales[0]} is {scale.dtype}, which is no type of scale")
    stored = [weight.as_stored(each.block) for each in encodings]
    is_shared = weight.is_stack and scale.shape in ((), (1,)) and TENSOR_BLOCK in stored
    shapes = [scale.shape, weight.shape]
    if (grids := count_grids(scale.shape, weight.matrix_shape, stored, weight.chunks or 1)) > 1:
        shapes = [(rows // grids, columns) for rows, columns in shapes]
    block = TENSOR_BLOCK if is_shared else find_block(scales[0], shapes[0], shapes[1], stored)
    encoding = encodings[stored.index(block)]
    return weight._replace(scale=scales[0], encoding=encoding, shares_scale=is_shared)


def unquantized_with_scale(name: str, dtype: object, scale: str) -> CheckpointError:
    return CheckpointError(
        f"{name} is {dtype}, yet has the scale {scale}, which may or may not be applied already"
    )
