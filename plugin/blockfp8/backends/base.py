"""What a backend is: a way to pack a weight, and torch ops that are opaque to compilers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn.functional import pad

from blockfp8.formats import FORMATS, Quantized, format_of, fp8
from blockfp8.formats.base import Block, Format
from blockfp8.formats.fp8 import ceil_div

_LIBRARY = torch.library.Library("blockfp8", "FRAGMENT")


def scale_pitch(tokens: int) -> int:
    """The length of a row of activation scales. Hopper's TMA reads multiples of 16 bytes."""
    return ceil_div(tokens, 4) * 4


def is_batch_invariant() -> bool:
    """vLLM's demand that no row's result depend on its batch. csrc/cuda reads it too."""
    return bool(int(os.environ.get("VLLM_BATCH_INVARIANT", "0")))


def empty_activations(x: Tensor, lead: int, format: Format = fp8.FORMAT) -> tuple[Tensor, Tensor]:
    tokens, depth = x.shape[0], ceil_div(lead + x.shape[1], format.columns) * format.columns
    return (
        x.new_empty((tokens, depth), dtype=torch.uint8 if format.activation_dtype else x.dtype),
        x.new_empty((depth // format.activation_group, scale_pitch(tokens)), dtype=torch.float32),
    )


def empty_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    return codes, x.new_empty((x.shape[0], 1), dtype=torch.float32)


class Packed(NamedTuple):
    """A weight, or a stack of them, as a backend's kernels read it."""

    codes: Tensor  # uint8 [padded rows, whole blocks]
    scales: Tensor  # [a row for each 128 rows or for each row, a column for each block or one]

    @property
    def format(self) -> Format:
        return next(each for each in FORMATS if each.scale_dtype == self.scales.dtype)

    @property
    def depth(self) -> int:
        """Its inputs, padding included."""
        return self.codes.shape[-1] // self.format.code_bytes * self.format.columns


class ExpertsChunk(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor
    out: Tensor
    gate_up: Packed
    down: Packed
    activation: str
    pow2: bool
    variant: str
    weight_only: bool = False

    def format_of(self, weight: Packed) -> Format:
        return fp8.WEIGHT_ONLY if self.weight_only else weight.format


class Ops:
    """Declares a backend's ops. Its native library implements them, or else `implement` does.

    quantize  Puts `lead` zeros before the columns of `x` [tokens, K], pads them to whole groups,
              and returns e4m3 codes [tokens, groups * 128] with scales [groups, scale_pitch].
    gemm      Multiplies those by a packed FP8 weight. The result has a column for each packed row.
    linear    Both in one call, for a weight of any format, with that format's activations.
    experts   A whole layer of experts, `chunk_tokens` at a time. `ids` are int32 and `weights`
              float32, both [tokens, top_k]. `gate_up` and `down` are stacks of packed weights, the
              first with the gate's rows and then up's, each padded to whole blocks. Both products
              are rounded to x's dtype. An id of -1 is skipped; any other that is no expert's makes
              its token NaN.
    quantize_rows
              Gives each row of a contiguous `x` one scale. It is made for a few long rows: a whole
              tensor is one.
    weight_only_linear, weight_only_experts
              For FP8 weights, with activations that stay in x's dtype.

    `variant` names a kernel, for `verify` and `bench`. Left empty, the op chooses by shape.
    """

    def __init__(self, backend: str) -> None:
        self.quantize = self._define(
            f"{backend}_quantize",
            '(Tensor x, int lead, bool pow2, str variant="") -> (Tensor, Tensor)',
            lambda x, lead, *_: empty_activations(x, lead),
        )
        self.quantize_rows = self._define(
            f"{backend}_quantize_rows",
            '(Tensor x, bool pow2, str variant="") -> (Tensor, Tensor)',
            lambda x, *_: empty_rows(x),
        )
        self.gemm = self._define(
            f"{backend}_gemm",
            "(Tensor codes, Tensor scales, Tensor weight, Tensor weight_scales, ScalarType dtype,"
            ' str variant="") -> Tensor',
            lambda codes, _scales, weight, _weight_scales, dtype, *_: codes.new_empty(
                (codes.shape[0], weight.shape[0]), dtype=dtype
            ),
        )
        self.linear, self.experts = self._define_layers(backend, "bool pow2, ")
        self.weight_only_linear, self.weight_only_experts = self._define_layers(
            f"{backend}_weight_only", ""
        )

    def implement(
        self,
        quantize: Callable[..., tuple[Tensor, Tensor]],
        quantize_rows: Callable[..., tuple[Tensor, Tensor]],
        gemm: Callable[..., Tensor],
        run_experts: Callable[[ExpertsChunk], None],
    ) -> None:
        def linear(
            x: Tensor, weight: Tensor, scales: Tensor, lead: int, pow2: bool, variant: str = ""
        ) -> Tensor:
            activations = quantize(x, lead, pow2, variant, Packed(weight, scales).format)
            return gemm(*activations, weight, scales, x.dtype, variant)

        def weight_only_linear(
            x: Tensor, weight: Tensor, scales: Tensor, lead: int, variant: str = ""
        ) -> Tensor:
            activations = quantize(x, lead, False, variant, fp8.WEIGHT_ONLY)
            return gemm(*activations, weight, scales, x.dtype, variant)

        def experts(
            x: Tensor,
            ids: Tensor,
            weights: Tensor,
            gate_up: Tensor,
            gate_up_scales: Tensor,
            down: Tensor,
            down_scales: Tensor,
            activation: str,
            pow2: bool,
            chunk_tokens: int,
            variant: str = "",
            *,
            weight_only: bool = False,
        ) -> Tensor:
            out = x.new_empty((x.shape[0], down.shape[1]))
            stacks = Packed(gate_up, gate_up_scales), Packed(down, down_scales)
            layer = *stacks, activation, pow2, variant, weight_only
            for first in range(0, len(x), chunk_tokens):
                rows = slice(first, first + chunk_tokens)
                run_experts(ExpertsChunk(x[rows], ids[rows], weights[rows], out[rows], *layer))
            return out

        def weight_only_experts(*arguments: Any) -> Tensor:
            with_pow2: list[Any] = [*arguments[:8], False, *arguments[8:]]
            return experts(*with_pow2, weight_only=True)

        for op, function in [
            (self.quantize, quantize),
            (self.quantize_rows, quantize_rows),
            (self.gemm, gemm),
            (self.linear, linear),
            (self.experts, experts),
            (self.weight_only_linear, weight_only_linear),
            (self.weight_only_experts, weight_only_experts),
        ]:
            _LIBRARY.impl(op, function, "CompositeExplicitAutograd")

    @classmethod
    def _define_layers(cls, prefix: str, rounding: str) -> tuple[OpOverload, OpOverload]:
        linear = cls._define(
            f"{prefix}_linear",
            f'(Tensor x, Tensor weight, Tensor weight_scales, int lead, {rounding}str variant="")'
            " -> Tensor",
            lambda x, weight, *_: x.new_empty((x.shape[0], weight.shape[0])),
        )
        experts = cls._define(
            f"{prefix}_experts",
            "(Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor gate_up_scales,"
            f" Tensor down, Tensor down_scales, str activation, {rounding}int chunk_tokens,"
            ' str variant="") -> Tensor',
            lambda x, _ids, _weights, _gate_up, _scales, down, *_: x.new_empty(
                (x.shape[0], down.shape[1])
            ),
        )
        return linear, experts

    @staticmethod
    def _define(name: str, schema: str, fake: Callable[..., object]) -> OpOverload:
        _LIBRARY.define(name + schema)
        torch.library.register_fake(f"blockfp8::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.blockfp8, name).default


class Backend(ABC):
    name: ClassVar[str]
    ops: ClassVar[Ops]
    # The kinds of device that it is meant for; None for all.
    device_types: ClassVar[tuple[str, ...] | None] = None
    # Backends with the same packing can run each other's weights.
    packing: ClassVar[str] = "rows"
    # The most that its experts op holds for one activation: a code, and its share of the rest.
    scratch_bytes_per_activation: ClassVar[int] = 2
    has_weight_only_ops: ClassVar[bool] = True

    def is_for(self, device: torch.device) -> bool:
        return self.device_types is None or device.type in self.device_types

    def unsupported(self, device: torch.device) -> str | None:
        """Why it has no kernels for `device`, though that is of the right kind, or None."""
        return None

    def load(self) -> str | None:
        """Loads its native library. Returns why that failed, or None."""
        return None

    def needs_startup_check(self, device: torch.device) -> bool:
        return device.type == "cuda"

    def declines(self, block: Block, dtype: torch.dtype) -> str | None:
        """Why it cannot multiply activations of `dtype` by weights scaled per `block`, or None."""
        return None

    @abstractmethod
    def variants(self, device: torch.device) -> list[str]:
        """Every kernel that its ops can run on `device`."""

    def has_experts_variant(self, variant: str, device: torch.device) -> bool:
        return True

    def row_multiple(self, device: torch.device) -> int:
        """To which a weight's rows are padded."""
        return 8

    def uses_fp8_tensor_cores(self, variant: str) -> bool:
        """These sum a group with fewer bits than float32 has."""
        return False

    def pack(self, weight: Quantized) -> Packed:
        """Takes matrices in blocks that `kernel_block` gives. May share their memory."""
        format, (rows, columns) = format_of(weight.block), weight.shape[-2:]
        extra_rows = -rows % self.row_multiple(weight.device)
        extra_columns = -columns % format.columns
        codes, scales = format.split(weight)
        if extra_rows or extra_columns:
            codes = pad(codes, (0, extra_columns, 0, extra_rows))
        scales = pad(scales, (0, 0, 0, extra_rows if weight.block[0] == 1 else 0))
        return Packed(codes.contiguous(), scales.contiguous())

    def in_rows(self, packed: Packed) -> Packed:
        """Undoes the order that `pack` gave the elements. The padding stays."""
        return packed
