"""Reads a `quantization_config` into a Scheme, with one reader for each family of tools."""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.scheme import VERSION, Activations, Scheme
from blockfp8.formats import mxfp8, q3k
from blockfp8.formats.base import Block
from blockfp8.formats.fp8 import CHANNEL_BLOCK, GROUP, TENSOR_BLOCK, WEIGHT_BLOCK

DEEPSEEK_V4 = "deepseek_v4_fp8"  # vLLM's method for it, and its new name for that model's `fp8`
WITHOUT_US = "Serve it without --quantization blockfp8"
INSTEAD = f"{WITHOUT_US}, or give blockfp8 the BF16 model that it was made from."

_AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
# Kernels get the scales of any such block repeated, for 128x128 blocks or for 1x128 groups.
_Width = Annotated[int, Field(gt=0, le=1 << 16, multiple_of=GROUP)]
_Block = tuple[Annotated[int, Field(gt=0, le=1 << 16)], _Width]
_MxBlock = tuple[Literal[1, 32], Literal[32]]
_Unused = Annotated[dict[str, Any], Field(max_length=0)] | None
_SKIP_LISTS = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "exclude"


class _Reader(BaseModel):
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None
    exclude: list[str] | None = None
    # DeepSeek's key. `convert` also adds it to the dialects that have no word for it.
    scale_fmt: Annotated[Literal["float", "float32", "ue8m0"] | None, _AnyCase] = None

    def scheme(self) -> Scheme:
        raise NotImplementedError

    def _scheme(self, blocks: Iterable[Block], activations: Activations, **rest: Any) -> Scheme:
        skipped = tuple(name for key in _SKIP_LISTS for name in getattr(self, key) or ())
        return Scheme(self.scale_fmt == "ue8m0", skipped, tuple(blocks), activations, **rest)


class _Fp8(_Reader):
    """DeepSeek, Qwen, MiniMax, transformers and AutoFP8."""

    weight_block_size: _Block | _MxBlock | None = None
    activation_scheme: Annotated[Literal["dynamic", "static"], _AnyCase] = "dynamic"
    fmt: Annotated[
        Annotated[str, Field(pattern=r"^(float8_)?e4m3(fn|fnuz)?$")] | None, _AnyCase
    ] = None
    expert_dtype: Literal["fp8", "mxfp4"] | None = None
    store_dtype: str | None = None  # another name for it

    def scheme(self) -> Scheme:
        block = self.weight_block_size or TENSOR_BLOCK
        by_width: dict[int, Activations] = {32: "1x32", -1: "per-token"}
        dynamic = by_width.get(block[1], "1x128")
        activations = "static" if self.activation_scheme == "static" else dynamic
        other = "fp8" if "mxfp4" in (self.expert_dtype, self.store_dtype) else None
        return self._scheme([block], activations, other_method=other)


class _DeepSeekV4(_Fp8):
    def scheme(self) -> Scheme:
        return replace(super().scheme(), other_method=DEEPSEEK_V4)


class _W4Afp8(_Fp8):
    """Its experts are INT4."""

    weight_block_size: _Block = WEIGHT_BLOCK

    def scheme(self) -> Scheme:
        return replace(super().scheme(), other_method="w4afp8")


class _AutoRound(_Reader):
    """Intel's."""

    bits: Literal[8]
    data_type: Literal["fp", "fp8", "mx_fp"]
    group_size: _Block | Literal[32]
    sym: Literal[True] = True
    act_bits: Literal[8, 16] | None = None

    def scheme(self) -> Scheme:
        if self.group_size == 32:
            return self._scheme([mxfp8.BLOCK], "1x32" if self.act_bits == 8 else "unquantized")
        return self._scheme([self.group_size], "1x128")


class _Mxfp8(_Reader):
    """MiniMax's."""

    weight_block_size: _MxBlock = (1, 32)
    moe_quant_algo: str | None = None  # of experts in another format

    def scheme(self) -> Scheme:
        other = "mxfp8" if self.moe_quant_algo else None
        return self._scheme([self.weight_block_size], "1x32", other_method=other)


class _Fbgemm(_Reader):
    """Meta's. Its `activation_scale_ub` keeps an outlier from spoiling a whole token's scale."""

    def scheme(self) -> Scheme:
        return self._scheme([CHANNEL_BLOCK], "per-token", dialect="fbgemm_fp8")


class _Fp8Arguments(BaseModel):
    type: Literal["float"]
    num_bits: Literal[8] = 8
    symmetric: Literal[True] = True
    group_size: Literal[32, -1] | _Width | None = None
    actorder: Literal[False, "weight", "static"] | None = None  # the others reorder columns


class _Weights(_Fp8Arguments):
    strategy: Literal["block", "group", "channel", "tensor"] | None = None
    block_structure: _Block | Literal["128x128"] | None = None

    @property
    def block(self) -> Block:
        if self.strategy == "block":
            if self.block_structure is None:
                raise CheckpointError("quantization_config has blocks, but no block_structure")
            return WEIGHT_BLOCK if isinstance(self.block_structure, str) else self.block_structure
        if self.strategy == "channel" or self.group_size == -1:
            return CHANNEL_BLOCK
        return (1, self.group_size) if self.group_size else TENSOR_BLOCK


class _Inputs(_Fp8Arguments):
    strategy: Literal["group", "token", "tensor"] | None = None
    dynamic: bool = False

    @property
    def activations(self) -> Activations:
        if not self.dynamic:
            return "static"
        if self.group_size not in (None, -1):
            return "1x32" if self.group_size == 32 else "1x128"
        return "per-token" if self.strategy == "token" else "per-tensor"


class _KvCache(_Fp8Arguments):
    strategy: Literal["tensor"] | None = None


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"  # sparse weights are then stored as any others


class _Group(BaseModel):
    weights: _Weights
    input_activations: _Inputs | None = None
    output_activations: None = None


def _is_other_format(group: object) -> bool:
    """Integers or FP4."""
    match group:
        case {"weights": {"type": "int"} | {"num_bits": 4}}:
            return True
    return False


class _CompressedTensors(_Reader):
    config_groups: dict[str, _Group] = Field(min_length=1)
    kv_cache_scheme: _KvCache | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: _Unused = None
    has_other_formats: bool = False

    @model_validator(mode="before")
    @classmethod
    def _keep_our_groups(cls, config: Any) -> Any:
        """If none is ours, all stay, so that the refusal can say what they are."""
        groups = config.get("config_groups")
        if not isinstance(groups, Mapping):
            return config
        ours = {name: group for name, group in groups.items() if not _is_other_format(group)}
        return {**config, "config_groups": ours or groups, "has_other_formats": ours != groups}

    def scheme(self) -> Scheme:
        groups = self.config_groups.values()
        asked: list[Activations] = [
            group.input_activations.activations if group.input_activations else "unquantized"
            for group in groups
        ]
        return self._scheme(
            sorted({group.weights.block for group in groups}),
            # The names sort so that "unquantized" in any group wins, and "1x128" only if all agree.
            max(asked),
            has_kv_cache_scales=self.kv_cache_scheme is not None,
            dialect="compressed-tensors",
            other_method="compressed-tensors" if self.has_other_formats else None,
        )


class _QuarkTensor(BaseModel):
    dtype: Literal["fp8_e4m3"]
    qscheme: Literal["per_tensor", "per_channel", "per_group", "per_block"]
    is_dynamic: bool = False
    group_size: Literal[32, -1] | _Width | None = None


class _QuarkWeight(_QuarkTensor):
    is_dynamic: Literal[False] = False
    ch_axis: Literal[0, 1, -1] | None = None
    block_size: _Block | _MxBlock | None = None

    @property
    def block(self) -> Block:
        if self.qscheme == "per_tensor":
            return TENSOR_BLOCK
        if self.qscheme == "per_channel" and not self.ch_axis:
            return CHANNEL_BLOCK
        if self.qscheme == "per_group" and self.group_size and self.ch_axis != 0:
            return 1, self.group_size
        if self.qscheme == "per_block" and self.block_size:
            return self.block_size
        raise _refusal(f"qscheme={self.qscheme!r} with ch_axis={self.ch_axis}, or with no size")


class _QuarkLayer(BaseModel):
    weight: _QuarkWeight
    input_tensors: _QuarkTensor | None = None
    bias: None = None

    @property
    def activations(self) -> Activations:
        if not (inputs := self.input_tensors):
            return "unquantized"
        if inputs.qscheme == "per_group":
            return "1x32" if inputs.group_size == 32 else "1x128"
        if not inputs.is_dynamic:
            return "static"
        return "per-token" if inputs.qscheme == "per_channel" else "per-tensor"


class _QuarkExport(BaseModel):
    weight_format: Literal["real_quantized"] = "real_quantized"
    kv_cache_group: list[str] | None = None


class _Quark(_Reader):
    """AMD's."""

    global_quant_config: _QuarkLayer
    layer_quant_config: dict[str, _QuarkLayer] | None = None
    layer_type_quant_config: dict[str, _QuarkLayer] | None = None
    export: _QuarkExport

    def scheme(self) -> Scheme:
        layers = [self.global_quant_config]
        for table in self.layer_quant_config, self.layer_type_quant_config:
            layers += (table or {}).values()
        return self._scheme(
            sorted({layer.weight.block for layer in layers}),
            max(layer.activations for layer in layers),
            has_kv_cache_scales=bool(self.export.kv_cache_group),
            dialect="quark",
        )


_MODELOPT_ALGORITHMS: dict[str, tuple[Block, Activations]] = {
    "fp8": (TENSOR_BLOCK, "static"),
    "w8a16_fp8": (TENSOR_BLOCK, "unquantized"),
    "fp8_per_channel_per_token": (CHANNEL_BLOCK, "per-token"),
    "fp8_pb_wo": (WEIGHT_BLOCK, "1x128"),  # only weights have stored scales
    "fp8_block_scales": (WEIGHT_BLOCK, "1x128"),
    "mxfp8": (mxfp8.BLOCK, "1x32"),
}


class _ModelOptLayer(BaseModel):
    quant_algo: Annotated[str, _AnyCase]


class _ModelOpt(_Reader):
    quant_algo: Annotated[
        Literal[
            "fp8",
            "w8a16_fp8",
            "fp8_per_channel_per_token",
            "fp8_pb_wo",
            "fp8_block_scales",
            "mxfp8",
            "mixed_precision",
        ],
        _AnyCase,
    ]
    quantized_layers: dict[str, _ModelOptLayer] | None = None  # for mixed precision
    group_size: Literal[16, 32, 128] | None = None  # 16 is that of the NVFP4 layers beside ours
    kv_cache_quant_algo: Annotated[Literal["fp8", "none"] | None, _AnyCase] = None
    kv_cache_scheme: _KvCache | None = None

    def scheme(self) -> Scheme:
        algorithms: set[str] = {self.quant_algo}
        if self.quant_algo == "mixed_precision":
            algorithms = {layer.quant_algo for layer in (self.quantized_layers or {}).values()}
        if not (
            ours := [_MODELOPT_ALGORITHMS[a] for a in algorithms & _MODELOPT_ALGORITHMS.keys()]
        ):
            raise _refusal(f"quantized_layers={reprlib.repr(sorted(algorithms))}")
        return self._scheme(
            sorted({block for block, _ in ours}),
            max(activations for _, activations in ours),
            has_kv_cache_scales=self.kv_cache_quant_algo == "fp8" or bool(self.kv_cache_scheme),
            dialect="modelopt",
            other_method="modelopt_mixed" if len(ours) < len(algorithms) else None,
        )


class _Mistral(_Reader):
    """The `quantization` of a params.json."""

    qformat_weight: Literal["fp8_e4m3"]
    qscheme_weight: Literal["BLOCK", "TENSOR"] | None = None
    qscheme_act: Literal["BLOCK", "TENSOR", "NO_SCALES"] | None = None
    block_size_out: Literal[128] = 128
    block_size_in: Literal[128] = 128

    def scheme(self) -> Scheme:
        dynamic: dict[str | None, Activations] = {"BLOCK": "1x128", "NO_SCALES": "per-token"}
        block = WEIGHT_BLOCK if self.qscheme_weight == "BLOCK" else TENSOR_BLOCK
        return self._scheme([block], dynamic.get(self.qscheme_act, "static"), dialect="mistral")


class _Q3K(_Reader):
    """Our own. It describes the layers that stayed FP8; Q3_K leaves nothing to choose."""

    weight_block_size: tuple[Literal[1, 128], Literal[128]]

    def scheme(self) -> Scheme:
        blocks = [self.weight_block_size]
        return self._scheme(blocks, "1x128", dialect="q3k", other_encodings=(q3k.ENCODING,))


class _OwnFp8(_Reader):
    """Our own, for FP8 that other libraries would misread."""

    weight_block_sizes: list[_Block | _MxBlock | tuple[Literal[1, -1], Literal[-1]]] = Field(
        min_length=1
    )
    activations: Activations
    has_kv_cache_scales: bool = False

    def scheme(self) -> Scheme:
        return self._scheme(
            self.weight_block_sizes,
            self.activations,
            has_kv_cache_scales=self.has_kv_cache_scales,
            dialect="blockfp8",
        )


_READERS: dict[str, type[_Reader]] = {
    "fp8": _Fp8,
    "deepseek-v4-fp8": _DeepSeekV4,
    "w4afp8": _W4Afp8,
    "auto-round": _AutoRound,
    "mxfp8": _Mxfp8,
    "fbgemm-fp8": _Fbgemm,
    "compressed-tensors": _CompressedTensors,
    "quark": _Quark,
}


def read_scheme(config: object) -> Scheme:
    if not isinstance(config, Mapping):
        raise CheckpointError(f"quantization_config is {reprlib.repr(config)}, not a JSON object")
    reader, fields = _reader_for(config)
    try:
        return reader.model_validate(fields).scheme()
    except ValidationError as error:
        raise _refusal(_describe(fields, error.errors()[0])) from None


def _reader_for(config: Mapping[Any, Any]) -> tuple[type[_Reader], Mapping[Any, Any]]:
    method = config.get("quant_method")
    name = method.lower().replace("_", "-") if isinstance(method, str) else method
    if isinstance(name, str) and name in _READERS:
        return _READERS[name], config
    if name == "blockfp8":
        found = config.get("format"), config.get("version")
        if found not in [("q3k", VERSION), ("fp8", VERSION)] or type(found[1]) is not int:
            raise CheckpointError(
                "this checkpoint's quantization_config has format={} and version={}. This blockfp8 "
                "reads only version {} of fp8 and q3k: upgrade it, or convert the model "
                "again.".format(*map(reprlib.repr, found), VERSION)
            )
        return _Q3K if found[0] == "q3k" else _OwnFp8, config
    if not name or (isinstance(name, str) and name.startswith("modelopt")):
        if isinstance(nested := config.get("quantization"), Mapping):
            return _ModelOpt, nested
        if "quant_algo" in config:
            return _ModelOpt, config
        if "qformat_weight" in config:
            return _Mistral, config
    raise _refusal(f"quant_method={reprlib.repr(method)}" if method else "no quant_method")


def _describe(config: Any, problem: Any) -> str:
    """The innermost key on the way to a problem, with the value as the config has it."""
    if problem["type"] == "missing" and isinstance(problem["loc"][-1], str):
        return f"no {problem['loc'][-1]}"
    keys = []
    for key in problem["loc"]:
        if isinstance(config, Mapping) and key in config:
            keys.append(key)
            config = config[key]
    return f"{'.'.join(keys[-2:])}={reprlib.repr(config)}"


def _refusal(found: str) -> CheckpointError:
    return CheckpointError(
        f"this checkpoint's quantization_config has {found}. blockfp8 runs FP8 (e4m3) weights with "
        "a scale for each tensor, channel, or block that is a multiple of 128 wide, and MXFP8. "
        + INSTEAD
    )
