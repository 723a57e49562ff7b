"""Lets vLLM fuse a linear layer's quantizer into the norm or the SiLU that comes before it.

Its compiler passes match its own quantizer, so that one runs in the graph, outside our op. Some
models also call a fused SiLU themselves, for a layer that says which input it takes.
"""

import re
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fusion.quant_activation import (
    QuantizedActivation,
    expose_input_quant_key,
)
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym
from vllm.platforms import current_platform

from blockfp8.backends.base import Activations, Input
from blockfp8.backends.variants import Operands
from blockfp8.formats.fp8 import E4M3, GROUP
from blockfp8.ops.choice import is_batch_invariant

_FEED_FORWARD = re.compile("mlp|ffn|feed_forward|shared_expert")


class FusedQuantizer:
    @classmethod
    def of(
        cls, layer: Any, name: str, operands: Operands, columns: int, lead: int
    ) -> "FusedQuantizer | None":
        """None where vLLM's kernels would round otherwise, or there is nothing to fuse with.

        They take only whole groups, and never round a scale up to a power of two.
        """
        fits = operands.activations is E4M3 and columns % GROUP == lead == 0
        follows_attention = isinstance(layer, RowParallelLinear) and not _FEED_FORWARD.search(name)
        if not (fits and current_platform.is_cuda()) or follows_attention or is_batch_invariant():
            return None
        expose_input_quant_key(layer, quantizer := cls())
        return quantizer

    def __init__(self) -> None:
        passes = get_current_vllm_config().compilation_config.pass_config
        self.has_passes = bool(passes.fuse_norm_quant or passes.fuse_act_quant)

    def input_quant_key(self) -> object:
        return kFp8Dynamic128Sym

    def __call__(self, x: Tensor | QuantizedActivation) -> Input:
        """A real `x` that no pass will see stays real, for our own quantizer."""
        if isinstance(x, QuantizedActivation):
            codes, scales = x.data, x.scale
        elif (
            self.has_passes and torch.compiler.is_compiling() and x.dim() == 2 and x.is_contiguous()
        ):
            codes, scales = per_token_group_quant_fp8(
                x, GROUP, column_major_scales=True, use_ue8m0=False
            )
        else:
            return x
        return Activations(codes.view(torch.uint8), scales.flatten(0, -2).T, E4M3)
