"""The CUTLASS kernels of csrc/cuda."""

import torch
from torch import Tensor

from blockfp8._native import how_to_build, load_library
from blockfp8.backends.base import Activations, Backend, ExpertsCall, Input, Packed, Routes
from blockfp8.backends.cutlass.variants import (
    MOST_UNSORTED_ROUTES,
    Builder,
    Own,
    builder_variants,
    own_variants,
)
from blockfp8.backends.variants import Launch, Variant
from blockfp8.formats import mxfp8
from blockfp8.formats.base import ActivationFormat
from blockfp8.formats.fp8 import GROUP

_OPS = torch.ops.blockfp8


class Cutlass(Backend):
    name = "cutlass"
    device_types = ("cuda",)

    def unsupported(self, device: torch.device) -> str | None:
        if torch.version.hip:
            return "it needs an NVIDIA GPU"
        major, minor = torch.cuda.get_device_capability(device)
        if major not in (9, 10, 12):
            return f"its kernels are for Hopper and Blackwell, and this GPU is sm{major}{minor}"
        if not self.load() and not self.variants(device):
            return f"its library was built without sm{major}0; {how_to_build('cuda')}"
        return None

    def load(self) -> str | None:
        return load_library("cuda")

    def variants(self, device: torch.device) -> list[Variant]:
        builders = list(builder_variants(_major(device)))
        return [*own_variants(_major(device)), *builders] if builders else []  # or it was not built

    def row_multiple(self, device: torch.device) -> int:
        """As `feature_multiple` in csrc/cuda/builder/table.h."""
        return GROUP if _major(device) == 12 else super().row_multiple(device)

    def quantize(
        self, x: Tensor, format: ActivationFormat, lead: int = 0, variant: str = ""
    ) -> Activations:
        if format is mxfp8.ACTIVATIONS:
            codes, scales = _OPS.cuda_quantize_mxfp8(x, lead)
        else:
            codes, scales = _OPS.cuda_quantize(x, lead, format.pow2)
        return Activations(codes, scales, format)

    def quantize_rows(self, x: Tensor, pow2: bool, variant: str = "") -> tuple[Tensor, Tensor]:
        return _OPS.cuda_quantize_rows(x, pow2)

    def linear(self, x: Input, weight: Packed, launch: Launch, lead: int = 0) -> Tensor:
        variant, (_, activations, dtype, _) = launch.variant, launch.operands
        if isinstance(variant, Builder):
            follows_quantizer, x = isinstance(x, Tensor), self.quantized(x, launch, lead)
            operands = x.codes, x.pitched_scales(), weight.codes, weight.scales
            return _OPS.builder_gemm(*operands, variant.row, launch.setting, follows_quantizer)
        assert isinstance(variant, Own)
        rows, scales = self._tokens(x, launch, lead)
        tokens = rows, scales, lead if scales is None else 0, activations.pow2
        return _OPS.cuda_linear(*tokens, *weight[:2], dtype, *variant.tiling(launch))

    def route(self, call: ExpertsCall) -> ExpertsCall:
        """Few routes are sorted by the GEMMs themselves, and masked ones need no sorting."""
        if (routes := call.routes).is_masked or routes.ids.numel() <= MOST_UNSORTED_ROUTES:
            return call
        sorted_routes, counts = _OPS.cuda_sort(routes.ids, routes.expert_map, routes.experts)
        return call._replace(routes=routes._replace(sorted_routes=sorted_routes, counts=counts))

    def grouped_gemm(
        self, x: Input, weights: Packed, routes: Routes, launch: Launch, out: Tensor
    ) -> None:
        self._grouped(x, weights, routes, launch, out, None, "")

    def gated_gemm(self, call: ExpertsCall, scratch: Tensor) -> Input:
        first, second = call.launches
        if first.operands.activations is not second.operands.activations:
            # The epilogue quantizes as its own input was. The quantizer takes only 16 bits.
            gated = super().gated_gemm(call, scratch)
            assert isinstance(gated, Tensor)
            return gated.to(scratch.dtype)
        count, width = len(scratch), call.down.depth
        codes = scratch.new_empty((count, width), dtype=torch.uint8)
        scales = call.gate_up.scales.new_empty((count, width // GROUP))
        self._grouped(call.x, call.gate_up, call.routes, first, codes, scales, call.activation)
        return Activations(codes, scales.T, second.operands.activations)

    def combine(self, products: Tensor, routes: Routes, weights: Tensor, out: Tensor) -> None:
        _OPS.cuda_combine(products, routes.ids, routes.expert_map, routes.experts, weights, out)

    def fused_experts(self, call: ExpertsCall) -> None:
        (variant, operands, *_), routes = call.launches[0], call.routes
        assert isinstance(variant, Builder)
        _OPS.builder_experts(
            *(call.x, routes.ids, routes.expert_map, call.weights),
            *(*call.gate_up[:2], *call.down[:2], call.activation, operands.activations.pow2),
            *(call.out, variant.row),
        )

    def _grouped(
        self, x: Input, weights: Packed, routes: Routes, launch: Launch, *result: object
    ) -> None:
        variant, (_, activations, dtype, _) = launch.variant, launch.operands
        assert isinstance(variant, Own)
        rows, scales = self._tokens(x, launch)
        follows_quantizer = isinstance(x, Tensor) and scales is not None
        _OPS.cuda_grouped(
            *(rows, scales, activations.pow2, weights.codes, weights.scales),
            *(routes.ids, routes.expert_map, routes.sorted_routes, routes.counts),
            *(routes.is_settled or follows_quantizer, *result, dtype, *variant.tiling(launch)),
        )

    def _tokens(self, x: Input, launch: Launch, lead: int = 0) -> tuple[Tensor, Tensor | None]:
        if launch.quantizes and isinstance(x, Tensor):
            return x, None
        codes, scales, _ = self.quantized(x, launch, lead)
        return codes, scales


def _major(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]
