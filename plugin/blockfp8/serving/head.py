"""The `fp8_head` option: an output head that is stored unquantized is quantized as it loads."""

import weakref
from typing import Any

from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from blockfp8.serving.linear import BlockFp8LinearMethod
from blockfp8.serving.options import read_options
from blockfp8.serving.source import Source
from blockfp8.serving.trainer import leave_out_of_load_plan


def wants_fp8_head() -> bool:
    config = get_current_vllm_config()
    if not read_options(config.additional_config).fp8_head:
        return False
    # These read the head's weight directly, and would take its packed codes for values.
    if config.model_config.runner_type != "generate":
        raise ValueError("fp8_head is only for models that generate text")
    speculation = config.speculative_config
    if speculation and speculation.draft_model_config not in (None, config.model_config):
        raise ValueError("fp8_head cannot be used with a draft model, which may share the head")
    return True


def require_head_as_asked(model: nn.Module) -> None:
    heads = (layer for layer in model.modules() if isinstance(layer, ParallelLMHead))
    has_ours = any(isinstance(head.quant_method, BlockFp8LinearMethod) for head in heads)
    if wants_fp8_head() and get_pp_group().is_last_rank and not has_ours:
        raise ValueError(f"fp8_head: vLLM's {type(model).__name__} has no head that it can replace")


class Fp8HeadMethod(BlockFp8LinearMethod):
    def __init__(self, name: str) -> None:
        super().__init__(Source(), name, [name])

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        """The table stays exact for lookups, and whatever loads into it loads into the head too."""
        # vLLM keeps a loader for as long as its layer lives, so it must not hold one.
        head, load_table = weakref.ref(layer), weakref.WeakMethod(embed_tokens.weight_loader)

        def load_both(param: nn.Parameter, loaded_weight: Tensor) -> None:
            leave_out_of_load_plan(loaded_weight)
            layer, load = head(), load_table()
            assert layer and load
            load(param, loaded_weight)
            if not param.is_meta:  # on the meta device, vLLM only counts what the table takes
                layer.weight.weight_loader(layer.weight, loaded_weight)

        embed_tokens.weight.weight_loader = load_both
        return layer
