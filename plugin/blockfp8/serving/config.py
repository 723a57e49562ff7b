"""Tells vLLM which method each layer gets. Kernels are imported only once a layer needs them."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)

from blockfp8.checkpoint.dialects import DEEPSEEK_V4, WITHOUT_US, read_scheme
from blockfp8.checkpoint.errors import CheckpointError, NoHeaders
from blockfp8.checkpoint.files import find_files
from blockfp8.checkpoint.mamba import vllms_name
from blockfp8.checkpoint.model import Checkpoint, ModelConfig, read_checkpoint
from blockfp8.checkpoint.names import NameList
from blockfp8.checkpoint.plan import Plan
from blockfp8.checkpoint.roles import may_quantize, with_fused_layers
from blockfp8.checkpoint.scales import KV_CACHE_SCALE
from blockfp8.checkpoint.scheme import Scheme
from blockfp8.checkpoint.servable import (
    INTERLEAVED,
    NO_METHOD,
    TRANSPOSED,
    check_servable,
    stacked_biases,
)
from blockfp8.checkpoint.shards import layouts
from blockfp8.formats.fp8 import BLOCKWISE, FP8
from blockfp8.serving import MISTRAL_ARCHITECTURE, NAME
from blockfp8.serving.mamba import restore_loaders
from blockfp8.serving.options import read_options
from blockfp8.serving.other_method import OtherMethod
from blockfp8.serving.recoding import Recoder
from blockfp8.serving.trainer import UpdateQuantizer

if TYPE_CHECKING:
    from blockfp8.serving.fused_qkv import ChunkedQkv, InterleavedQkv
    from blockfp8.serving.source import Source

logger = logging.getLogger(__name__)

# vLLM reads ModelOpt's wish for an FP8 KV cache by itself, and leaves Quark's to the user.
_KV_BY_FLAG = "modelopt", "quark"


class BlockFp8Config(QuantizationConfig):
    """vLLM builds this with no scheme for an unquantized checkpoint, which is quantized at load."""

    def __new__(cls, *_: Any, **__: Any) -> "BlockFp8Config":
        """A worker gets here as it unpickles its config, in time to register our model loaders."""
        from blockfp8.serving.model_loader import register_loaders

        register_loaders()
        return super().__new__(cls)

    def __init__(self, scheme: Scheme | None = None, other: OtherMethod | None = None) -> None:
        super().__init__()
        self.scheme, self._other = scheme, other
        self._may_have_kv_scales = True  # until the headers tell
        self.plan = Plan((), scheme)
        self._model = ModelConfig({})
        self.fused_qkv: ChunkedQkv | InterleavedQkv | None = None  # once a layer needs one
        self._recode = Recoder()
        self._renames: list[Any] = []
        self._quantize_updates = UpdateQuantizer()

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    def has_blocked_weights(self) -> bool:
        """With this, vLLM turns on the passes that fuse its quantizer; see fusion.py."""
        from vllm.platforms import current_platform

        return current_platform.is_cuda() and (self.scheme or Scheme()).activations != "unquantized"

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if user_quant != NAME:
            return None
        from blockfp8.serving.handover import choose_method

        return choose_method(hf_quant_cfg, hf_config)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "BlockFp8Config":
        scheme = read_scheme(config)
        return cls(
            scheme, OtherMethod(scheme.other_method, config) if scheme.other_method else None
        )

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        config = ModelConfig(hf_config.to_dict() if hf_config else {})
        if not self._is_deepseek_v4:
            config.check_expert_dtype()
            if config.is_deepseek_v4:
                raise CheckpointError(
                    f"blockfp8 serves {config.model_type} only with quant_method fp8. {WITHOUT_US}."
                )
        self._model = config
        found = self._read_checkpoints(model_name, revision, config)
        weights = [weight for checkpoint in found for weight in checkpoint.weights.values()]
        check_servable(weights, config)
        self._recode = Recoder(weights)
        weights = [weight.as_served() for weight in weights]
        self.plan = Plan(weights, self.scheme, [m for each in found for m in each.other_modules])
        if found:
            names = (name for checkpoint in found for name in checkpoint.headers)
            self._may_have_kv_scales = any(map(KV_CACHE_SCALE.search, names))
        if self._other:
            from blockfp8.serving.renames import UnusedScaleFilter

            if found and not any(weight.encoding for weight in weights):
                raise CheckpointError(f"none of this checkpoint's weights is FP8. {WITHOUT_US}.")
            self._other.config.maybe_update_config(model_name, hf_config, revision)
            self._drop_unused_scales = UnusedScaleFilter(weights)
        self.plan.add_aliases(partial(vllms_name, config))
        self._quantize_updates = UpdateQuantizer(weights, bool(self.scheme and self.scheme.pow2))
        if self.scheme and (note := self.scheme.activations_note):
            logger.info("blockfp8: %s", note)
        if any(
            w.encoding == BLOCKWISE and str(w.scale).endswith("wq.qscale_weight") for w in weights
        ):
            for part in hf_config, hf_config.get_text_config():
                if part.architectures == ["MistralForCausalLM"]:
                    part.architectures = [MISTRAL_ARCHITECTURE]

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.plan.add_aliases(hf_to_vllm_mapper.map_name)
        self._renames.append(hf_to_vllm_mapper)
        if self._other:
            self._other.config.apply_vllm_mapper(hf_to_vllm_mapper)

    @property
    def kv_cache_scheme(self) -> dict[str, str] | None:
        """With one, vLLM makes the KV cache FP8 by default."""
        from vllm.platforms import current_platform

        scheme = self.scheme
        is_asked = scheme and scheme.has_kv_cache_scales and scheme.dialect not in _KV_BY_FLAG
        return {"strategy": "tensor"} if is_asked and not current_platform.is_cpu() else None

    def spellings(self, name: str) -> list[str]:
        """A tensor's name in the checkpoint, and those that the model's code may give it."""
        return [name, *(mapper.map_name(name) or name for mapper in self._renames)]

    def require_ignore_matches(self, tensor_names: Iterable[str]) -> None:
        """Once the checkpoint has been read, if there were no headers to tell before."""
        if self._ignore.entries and not self.plan.stored_names:
            spellings = (s for n in tensor_names for s in (*self.spellings(n), f"model.{n}"))
            modules = (spelling.removesuffix(".weight") for spelling in spellings)
            known = with_fused_layers(modules, self.packed_modules_mapping)
            self._ignore.require_matches(known, "`ignore`")

    def get_checkpoint_weight_mapper(self) -> Any:
        from vllm.config import get_current_vllm_config_or_none
        from vllm.model_executor.models.utils import WeightsMapper

        from blockfp8.serving.codes import protect_codes
        from blockfp8.serving.guard import GUARD
        from blockfp8.serving.kv_scales import load_mla_scales
        from blockfp8.serving.renames import scale_mapper

        mapper = super().get_checkpoint_weight_mapper()
        mapper |= WeightsMapper(weights_transforms=[GUARD.watch])
        if not self.scheme:
            return mapper
        settings = get_current_vllm_config_or_none()
        layers = settings.compilation_config.static_forward_context if settings else {}
        load_kv_scales = partial(load_mla_scales, self, layers)
        transforms = self._recode, self._quantize_updates, self.fused_qkv, load_kv_scales
        mapper |= WeightsMapper(weights_transforms=[*filter(None, transforms), protect_codes])
        if self._other:
            mapper |= WeightsMapper(weights_transforms=[self._drop_unused_scales])
            return mapper | self._other.config.get_checkpoint_weight_mapper()
        return mapper | scale_mapper(self.plan, self._model.model_type)

    @staticmethod
    def get_cache_scale_mapper() -> Any:
        from vllm.model_executor.layers.quantization.fp8 import Fp8Config

        return Fp8Config.get_cache_scale_mapper()

    def get_quant_method(self, layer: Any, prefix: str) -> QuantizeMethodBase | None:
        from vllm.model_executor.layers.attention import Attention, MLAAttention
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase
        from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        from blockfp8.serving.head import Fp8HeadMethod, wants_fp8_head
        from blockfp8.serving.linear import BlockFp8LinearMethod
        from blockfp8.serving.moe import BlockFp8MoEMethod
        from blockfp8.serving.unquantized import unquantized_method

        logging.getLogger("vllm.model_executor.models.utils").addFilter(_is_no_dtype_warning)
        restore_loaders()
        parent, dot, leaf = prefix.rpartition(".")
        fused = self.packed_modules_mapping if isinstance(layer, LinearBase) else {}
        parts = [parent + dot + part for part in fused.get(leaf, [leaf])]
        if self._other and self._is_left_to_vllm(layer, prefix, parts):
            return self._other.for_layer(layer, prefix, self.packed_modules_mapping)
        is_head = isinstance(layer, ParallelLMHead) and self.plan.is_stored_quantized(prefix)
        if isinstance(layer, LinearBase) or is_head:
            if source := self._source(prefix, parts):
                return BlockFp8LinearMethod(self._as_loaded(layer, prefix, source), prefix, parts)
            return unquantized_method(layer)
        if isinstance(layer, ParallelLMHead) and wants_fp8_head():
            return Fp8HeadMethod(prefix or "lm_head")
        if isinstance(layer, RoutedExperts) and (source := self._source(prefix, parts)):
            if self._model.model_type == "gpt_oss":
                raise stacked_biases(prefix)
            source = replace(source, unquantized_parts=self.plan.unquantized_experts(prefix))
            down = replace(source, stored=self.plan.down_encodings(prefix) or source.stored)
            return BlockFp8MoEMethod(source, down, layer)
        if isinstance(layer, Attention | MLAAttention) and self.scheme:
            # This method loads the KV-cache scales. vLLM refuses it beside an e5m2 cache.
            is_needed = self._may_have_kv_scales or layer.kv_cache_dtype != "fp8_e5m2"
            return BaseKVCacheMethod(self) if is_needed else None
        if self.plan.is_stored_quantized(prefix):  # vLLM would take its codes for its weights
            raise CheckpointError(f"{prefix}.weight {NO_METHOD}")
        return None

    @property
    def _is_deepseek_v4(self) -> bool:
        """By its method's name, since a draft has another model type."""
        return bool(self._other and self._other.name == DEEPSEEK_V4)

    def _is_left_to_vllm(self, layer: Any, prefix: str, parts: list[str]) -> bool:
        from vllm.model_executor.layers.fused_moe import RoutedExperts

        if self._is_deepseek_v4:
            if prefix.endswith(".wo_a"):  # whose weight goes straight into a kernel of vLLM's
                return bool(self.plan.encodings(prefix, parts))
            if isinstance(layer, RoutedExperts):
                return bool(self._model.fields.get("expert_dtype", "fp4") == "fp4")
        return self.plan.is_in_other_format(prefix, parts)

    def _as_loaded(self, layer: Any, prefix: str, source: "Source") -> "Source":
        """Some models' code rearranges a stored weight on its way to the layer."""
        from vllm.model_executor.layers.linear import QKVParallelLinear

        from blockfp8.serving.fused_qkv import ChunkedQkv, InterleavedQkv

        model, projection = self._model, prefix.rpartition(".")[2]
        if not (self.scheme and source.encoding.format.has_scale_tensor):
            return source
        if projection in TRANSPOSED.get(model.model_type, ()):
            return replace(source, is_transposed=True)
        if not isinstance(layer, QKVParallelLinear):  # as under --model-impl transformers
            return source
        is_said = model.text.get("attention_projection_layout") == "fused_qkv"
        is_stored_fused = prefix in self.plan.stored_names or is_said
        if projection in INTERLEAVED.get(model.model_type, ()):
            self.fused_qkv = self.fused_qkv or InterleavedQkv()
        elif projection == "qkv_proj" and model.qkv_chunks and is_stored_fused:
            self.fused_qkv = self.fused_qkv or ChunkedQkv(model.qkv_chunks)
        else:
            return source
        return self.fused_qkv.adopt(layer, prefix, source)

    def _read_checkpoints(
        self, model: str, revision: str | None, config: ModelConfig
    ) -> list[Checkpoint]:
        try:
            files = find_files(model, revision)
            # Which of two layouts vLLM loads is not known yet. Their names differ.
            return [read_checkpoint(files, each, config, self.scheme) for each in layouts(files)]
        except NoHeaders as cause:
            is_mixed = self._other and not self._is_deepseek_v4  # whose config tells
            if self.scheme and (self.scheme.other_encodings or is_mixed):
                raise NoHeaders(f"only its tensors tell each layer's format, but {cause}") from None
            if self.scheme:
                logger.info("blockfp8: going by the config's list of modules, since %s", cause)
            return []

    def _source(self, module: str, parts: list[str]) -> "Source | None":
        """None for a module that stays unquantized."""
        from blockfp8.serving.source import Source

        ignored = frozenset(part for part in parts if self.plan.is_named(part, self._ignore))
        if self.scheme:
            stored = self.plan.encodings(module, parts)
            plain = frozenset(part for part in parts if not self.plan.encodings(part, [part]))
            return Source(self.scheme, stored, self.plan.scale_name, plain) if stored else None
        is_ignored = len(ignored) == len(parts) or self.plan.is_named(module, self._ignore)
        return (
            Source(unquantized_parts=ignored) if may_quantize(module) and not is_ignored else None
        )

    @cached_property
    def _ignore(self) -> NameList:
        """The user's list. It is read late, as vLLM shows its config only as it builds layers."""
        from vllm.config import get_current_vllm_config

        names = NameList(read_options(get_current_vllm_config().additional_config).ignore)
        if names.entries and self.scheme:
            raise ValueError(
                "--additional-config: blockfp8.ignore is for quantizing at load, and this "
                "checkpoint is quantized already"
            )
        if names.entries and self.plan.stored_names:
            known = with_fused_layers(self.plan.stored_names, self.packed_modules_mapping)
            names.require_matches(known, "`ignore`")
        return names


def _is_no_dtype_warning(record: logging.LogRecord) -> bool:
    """vLLM warns of each unquantized weight sent to an FP8 parameter, though we expect them."""
    is_dtype_warning = str(record.msg).startswith("Attempted to load weight")
    return not (is_dtype_warning and FP8 in (record.args or ()))
