"""vLLM's linear layers on our kernels. Each layer has a method object of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.linear import LinearMethodBase, linear_batch_invariant
from vllm.platforms import current_platform

from blockfp8.backends.base import Packed
from blockfp8.backends.variants import Gemm, Work
from blockfp8.formats.fp8 import FP8
from blockfp8.ops.choice import chooser
from blockfp8.ops.packing import Placement
from blockfp8.ops.warmup import Warmup
from blockfp8.serving import mamba, summary
from blockfp8.serving.backend import choose_backend, require_like_scales
from blockfp8.serving.compile_cache import CacheKey
from blockfp8.serving.fusion import FusedQuantizer
from blockfp8.serving.linear_loader import LinearLoader, Loaded, MixedRuns
from blockfp8.serving.source import Source
from blockfp8.serving.updates import LayerWeights
from blockfp8.serving.warmup import register_warmup


class BlockFp8LinearMethod(LinearMethodBase):
    def __init__(self, source: Source, name: str, parts: Sequence[str]) -> None:
        self.source, self.name, self.parts = source, name, parts
        self.scale_name = source.scale_name
        self.placement = Placement(lead=0, outputs=())  # until the weights are packed
        self.mixed_runs: MixedRuns = ()
        self.fused_quantizer: FusedQuantizer | None = None
        self._is_prepared = False
        self._unquantized_linear = torch.nn.functional.linear
        if envs.VLLM_BATCH_INVARIANT and current_platform.is_cuda_alike():
            self._unquantized_linear = linear_batch_invariant

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        weight_loader: Callable[..., None],
        **extra_weight_attrs: Any,
    ) -> None:
        source = self.source
        self.operands = source.operands(params_dtype)
        self.choice = choose_backend(Work.LINEAR, [self.operands])
        self.backend, self.cache_key = self.choice.backend, CacheKey()

        self.shape = shape = (sum(output_partition_sizes), input_size_per_partition)
        self.loader = loader = LinearLoader(
            layer, source, self.name, self.parts, weight_loader, shape
        )
        weight, scales = source.parameters(loader.padded_shape)
        vars(weight).update(output_dim=0, **extra_weight_attrs)
        if source.scales_move_with_rows:
            vars(scales)["output_dim"] = 0
        if scales.numel():  # so that a layerwise update packs the layer once it is whole
            vars(scales)["weight_loader_numel"] = loader.part_count
        loaded = {"weight": weight} | ({self.scale_name: scales} if source.scheme else {})
        self.weights = LayerWeights(layer, self.name, loaded, loader)
        # Else vLLM would take a layer that it runs in BF16 for one that is stored in FP8.
        layer.quantizes_on_load = not source.scheme
        mamba.watch_loaders(layer, self.name)
        summary.expect(layer, self)

    @property
    def layout(self) -> tuple[object, ...]:
        """What the packed parameters mean, beyond their shapes."""
        return self.backend.name, self.source.encoding.name, self.placement, self.mixed_runs

    def process_weights_after_loading(self, layer: Any) -> None:
        self.pack(layer)
        if not self._is_prepared:
            self._prepare(layer)
            self._is_prepared = True

    def pack(self, layer: Any) -> None:
        if not self.weights.is_due():
            return
        loaded = self.loader.take(layer.weight.data)
        if not self.weights.has_served:
            self.placement, self.mixed_runs = loaded.placement, loaded.mixed_runs
        self._require_same_graph(loaded)

        packed = self.backend.pack(loaded.weight)
        require_like_scales(self.name, self.operands, packed.scales)
        parameters = {"weight": packed.codes, self.scale_name: packed.scales}
        if loaded.unquantized:
            parameters["unquantized_weight"] = torch.cat(tuple(loaded.unquantized))
        self.weights.install(parameters)

    def _prepare(self, layer: Any) -> None:
        """Once, when the first weights lie packed."""
        scales = getattr(layer, self.scale_name).data
        packed = Packed(layer.weight.data, scales, self.source.encoding)
        self.operands = self.operands.with_scales(scales)
        recipe = str(self.operands), self.layout
        self.cache_key.add(self.name, self.scale_name, packed.codes.shape, recipe)
        rows, columns = self.shape
        rows -= sum(size for is_unquantized, size in self.mixed_runs if is_unquantized)
        if not self.mixed_runs:  # whose unquantized parts need the real input
            lead = self.placement.lead
            self.fused_quantizer = FusedQuantizer.of(layer, self.name, self.operands, columns, lead)
        summary.record(layer, "linear", self.choice, [(packed, rows * columns)])
        gemm = Gemm.of(self.operands, packed.codes.shape)
        kernels = chooser(self.backend, packed.codes.device, Work.LINEAR, (gemm,))
        job = Warmup(kernels, columns, self.placement.lead) if rows else None
        register_warmup(job, layer, ["weight", self.scale_name])

    def dequantize_weight(self, layer: Any) -> Tensor:
        """In place of packing, where vLLM runs an FP8 layer in BF16, as DeepSeek-V3.2's `wk`."""
        if not self.weights.is_due():
            return layer.weight.data
        loaded = self.loader.take(layer.weight.data)
        self.weights.install({})
        reals = loaded.weight.dequantize().narrow(1, loaded.placement.lead, self.shape[1])
        return torch.cat([reals[start:end] for start, end in loaded.placement.outputs])

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        # With FP8 prefill, MLA passes its cache's own values.
        if isinstance(x, Tensor) and x.dtype == FP8:
            x = x.to(layer.params_dtype)
        parameters = layer._parameters  # reading them as attributes takes a slow path in Module
        packed = parameters["weight"], parameters[self.scale_name]
        if not self.mixed_runs:
            given = self.fused_quantizer(x) if self.fused_quantizer else x
            return self.placement.multiply(self.backend, self.operands, given, *packed, bias)

        rest = {True: self._unquantized_linear(x, layer.unquantized_weight)}
        if packed[0].shape[0]:
            rest[False] = self.placement.multiply(self.backend, self.operands, x, *packed)
        pieces = []
        for is_unquantized, size in self.mixed_runs:
            pieces.append(rest[is_unquantized][..., :size])
            rest[is_unquantized] = rest[is_unquantized][..., size:]
        y = torch.cat(pieces, dim=-1)
        return y if bias is None else y.add_(bias)

    def _require_same_graph(self, loaded: Loaded) -> None:
        if loaded.mixed_runs != self.mixed_runs:
            raise ValueError(f"an update cannot change which parts of {self.name} are FP8")
        if loaded.placement != self.placement:
            raise ValueError(
                f"an update cannot change which parts of {self.name} share a grid of blocks: send "
                "them fused or apart, as they were at start-up"
            )
