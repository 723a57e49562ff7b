"""The CUTLASS kernels of csrc/cuda."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from blockfp8._native import how_to_build, load_library
from blockfp8.backends.base import Activations, Backend, ExpertsCall, Input, Packed
from blockfp8.backends.variants import Gemm, Launch, Variant, Work
from blockfp8.formats import fp8
from blockfp8.formats.base import ActivationFormat
from blockfp8.formats.fp8 import GROUP, ceil_div

_OPS = torch.ops.blockfp8


@dataclass(frozen=True, kw_only=True)
class Builder(Variant):
    """A row of csrc/cuda/gemm_table.h."""

    row: int
    tile_tokens: int
    tile_features: int
    is_stream_k: bool

    def launches(self, gemm: Gemm, sm_count: int) -> Iterator[Launch]:
        """Waves of tiles, each bound by its loads or by its products."""
        rows, columns = self.tile_tokens, self.tile_features
        token_tiles = gemm.experts * max(1, math.ceil(gemm.rows_per_expert / rows))
        tiles, groups = token_tiles * ceil_div(gemm.features, columns), gemm.depth // GROUP
        splits = max(1, min(sm_count // tiles, groups // 8)) if self.is_stream_k else 1
        steps = ceil_div(tiles, sm_count) * groups / splits + 4 * self.is_stream_k
        cost = steps * max(4 * (rows + columns), rows * columns / 32)
        yield Launch(self, gemm.operands, cost, splits + self.is_stream_k)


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
        table = _OPS.cutlass_table(_major(device))
        return [_variant(*table[i : i + 5]) for i in range(0, len(table), 5)]

    def row_multiple(self, device: torch.device) -> int:
        """As `feature_multiple` in csrc/cuda/gemm_table.h."""
        return GROUP if _major(device) == 12 else super().row_multiple(device)

    def quantize(
        self, x: Tensor, format: ActivationFormat, lead: int = 0, variant: str = ""
    ) -> Activations:
        codes, scales = _OPS.cutlass_quantize(x, lead, format.pow2)
        return Activations(codes, scales, format)

    def quantize_rows(self, x: Tensor, pow2: bool, variant: str = "") -> tuple[Tensor, Tensor]:
        return _OPS.cutlass_quantize_rows(x, pow2)

    def linear(self, x: Input, weight: Packed, launch: Launch, lead: int = 0) -> Tensor:
        assert isinstance(launch.variant, Builder)
        follows_quantizer, x = isinstance(x, Tensor), self.quantized(x, launch, lead)
        operands = x.codes, x.pitched_scales(), *weight[:2]
        return _OPS.cutlass_gemm(*operands, launch.variant.row, follows_quantizer)

    def grouped_gemm(self, *_: object) -> None:
        raise NotImplementedError

    def fused_experts(self, call: ExpertsCall) -> None:
        variant, operands, *_ = call.launches[0]
        assert isinstance(variant, Builder)
        _OPS.cutlass_experts(
            *(call.x, call.routes.local_ids(), call.weights, *call.gate_up[:2], *call.down[:2]),
            *(call.activation, operands.activations.pow2, call.out, variant.row),
        )


def _variant(row: int, is_grouped: int, is_stream_k: int, tokens: int, features: int) -> Variant:
    kind = "experts" if is_grouped else "stream-k" if is_stream_k else "dense"
    return Builder(
        name=f"{kind}-{tokens}x{features}",
        work=Work.FUSED_EXPERTS if is_grouped else Work.LINEAR,
        weights=(fp8.BLOCKWISE,),
        activations=(fp8.E4M3, fp8.E4M3_POW2),
        dtypes=(torch.bfloat16,),
        uses_fp8_tensor_cores=True,
        row=row,
        tile_tokens=tokens,
        tile_features=features,
        is_stream_k=bool(is_stream_k),
    )


def _major(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]
