"""Runs one layer of an unquantized model on our kernels, in each of vLLM's workers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from blockfp8.formats import FORMATS, Quantized, mxfp8, q3k
from blockfp8.formats.base import Block, Encoding
from blockfp8.ops.experts import Experts
from blockfp8.ops.linear import Linear
from blockfp8.ops.quantization import quantize, quantize_mxfp8, quantize_q3k


class ProbingWorker:
    """vLLM adds these methods to its worker, through `worker_extension_cls`."""

    get_model: Any
    _probe: "_Probe | None" = None

    def attach_probe(
        self, module: str, encodings: Sequence[tuple[str, Block]], pow2: bool, gain: float
    ) -> None:
        """A pipeline stage that lacks the checkpoint's `module` does nothing."""
        if (layer := _find_layer(self.get_model(), module)) is not None:
            kind = _ExpertsProbe if isinstance(layer, RoutedExperts) else _LinearProbe
            own = [Encoding(FORMATS[name], (rows, columns)) for name, (rows, columns) in encodings]
            self._probe = kind(layer, own, pow2, gain)
            _set_method(layer, self._probe)

    def detach_probe(self) -> bool:
        """Whether the probe has run."""
        probe, self._probe = self._probe, None
        if probe:
            _set_method(probe.layer, probe.method)
        return bool(probe and probe.has_run)


class _Probe:
    """A layer's quantization method. It adds `gain` times our error to the unquantized result."""

    def __init__(self, layer: Any, encodings: Sequence[Encoding], pow2: bool, gain: float) -> None:
        self.layer, self.method, self.has_run = layer, layer.quant_method, False
        self._pow2, self._gain = pow2, gain
        self._build(*encodings)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.method, name)

    def _quantized(self, weight: Tensor, encoding: Encoding) -> Quantized:
        if encoding.format is q3k.FORMAT:
            return quantize_q3k(weight)
        if encoding.format is mxfp8.FORMAT:
            return quantize_mxfp8(weight)
        return quantize(weight, encoding.block, self._pow2)

    def _magnify(self, exact: Tensor, ours: Tensor) -> Tensor:
        self.has_run = True
        return torch.lerp(exact.float(), ours.float(), self._gain).to(exact.dtype)


class _LinearProbe(_Probe):
    def _build(self, encoding: Encoding) -> None:
        weight = self.layer.weight.data
        self._padding = 0, -weight.shape[1] % encoding.format.columns
        self._parts = [
            Linear(self._quantized(part, encoding), pow2=self._pow2, dtype=weight.dtype)
            for part in pad(weight, self._padding).split(self.layer.output_partition_sizes)
        ]

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        ours = torch.cat([part(pad(x, self._padding)) for part in self._parts], dim=-1)
        return self._magnify(
            self.method.apply(layer, x, bias), ours if bias is None else ours + bias
        )


class _ExpertsProbe(_Probe):
    def _build(self, first: Encoding, second: Encoding) -> None:
        gate_up, down = self.layer.w13_weight.data, self.layer.w2_weight.data
        extra = -down.shape[2] % second.format.columns
        gate, up = (pad(each, (0, 0, 0, extra)) for each in gate_up.chunk(2, dim=1))
        self._experts = Experts(
            self._quantized(gate, first),
            self._quantized(up, first),
            self._quantized(pad(down, (0, extra)), second),
            activation=self.layer.activation.value,
            pow2=self._pow2,
            dtype=down.dtype,
        )

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        ids, rows, weights = topk_ids.long(), x, topk_weights
        if layer.expert_map is not None:
            ids = torch.where(ids < 0, ids, layer.expert_map[ids])
        if layer.apply_router_weight_on_input:
            rows, weights = x * weights.to(x.dtype), torch.ones_like(weights)
        ours = self._experts(rows, ids, weights)  # first, since vLLM's kernel may write over x
        return self._magnify(self.method.apply(layer, x, topk_weights, topk_ids, **shared), ours)


def _find_layer(model: Any, module: str) -> Any:
    """The layer that holds a checkpoint's module, by itself or fused with others."""
    name = f"{module}.weight"
    if mapper := getattr(model, "hf_to_vllm_mapper", None):
        name = mapper.map_name(name) or name
    parent, _, leaf = name.removesuffix(".weight").rpartition(".")
    fused = getattr(model, "packed_modules_mapping", {})
    leaves = [leaf, *(whole for whole, parts in fused.items() if leaf in parts)]
    layers = {
        layer.layer_name if isinstance(layer, RoutedExperts) else layer.prefix: layer
        for layer in model.modules()
        if isinstance(layer, LinearBase | RoutedExperts)
    }
    names = (f"{prefix}{parent}.{each}" for prefix in ("", "model.") for each in leaves)
    return next((layers[name] for name in names if name in layers), None)


def _set_method(layer: Any, method: object) -> None:
    del layer.quant_method  # torch lets only a module replace a method that is one
    layer.quant_method = method
