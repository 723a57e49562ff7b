"""What a backend is: a way to pack a weight, and three torch ops that are opaque to compilers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockfp8.formats.fp8 import GROUP, Block, FP8Tensor, ceil_div

_LIBRARY = torch.library.Library("blockfp8", "FRAGMENT")


def scale_pitch(tokens: int) -> int:
    """The length of a row of activation scales. Hopper's TMA reads multiples of 16 bytes."""
    return ceil_div(tokens, 4) * 4


def empty_activations(x: Tensor, lead: int) -> tuple[Tensor, Tensor]:
    tokens, groups = x.shape[0], ceil_div(lead + x.shape[1], GROUP)
    return (
        x.new_empty((tokens, groups * GROUP), dtype=torch.uint8),
        x.new_empty((groups, scale_pitch(tokens)), dtype=torch.float32),
    )


class Ops:
    """Declares a backend's ops. Its native library implements them, or else `implement` does.

    quantize  Puts `lead` zeros before the columns of `x` [tokens, K], pads them to whole groups,
              and returns e4m3 codes [tokens, groups * 128] with scales [groups, scale_pitch].
    gemm      Multiplies those by a packed weight. The result has a column for each packed row.
    linear    Both in one call.

    `variant` names a kernel, for `verify` and `bench`. Left empty, the op chooses by shape.
    """

    def __init__(self, backend: str) -> None:
        self.quantize = self._define(
            f"{backend}_quantize",
            '(Tensor x, int lead, bool pow2, str variant="") -> (Tensor, Tensor)',
            lambda x, lead, *_: empty_activations(x, lead),
        )
        self.gemm = self._define(
            f"{backend}_gemm",
            "(Tensor codes, Tensor scales, Tensor weight, Tensor weight_scales, ScalarType dtype,"
            ' str variant="") -> Tensor',
            lambda codes, _scales, weight, _weight_scales, dtype, *_: codes.new_empty(
                (codes.shape[0], weight.shape[0]), dtype=dtype
            ),
        )
        self.linear = self._define(
            f"{backend}_linear",
            '(Tensor x, Tensor weight, Tensor weight_scales, int lead, bool pow2, str variant="")'
            " -> Tensor",
            lambda x, weight, *_: x.new_empty((x.shape[0], weight.shape[0])),
        )

    def implement(
        self, quantize: Callable[..., tuple[Tensor, Tensor]], gemm: Callable[..., Tensor]
    ) -> None:
        def linear(
            x: Tensor, weight: Tensor, scales: Tensor, lead: int, pow2: bool, variant: str = ""
        ) -> Tensor:
            return gemm(*quantize(x, lead, pow2, variant), weight, scales, x.dtype, variant)

        for op, function in (self.quantize, quantize), (self.gemm, gemm), (self.linear, linear):
            _LIBRARY.impl(op, function, "CompositeExplicitAutograd")

    @staticmethod
    def _define(name: str, schema: str, fake: Callable[..., object]) -> torch._ops.OpOverload:
        _LIBRARY.define(name + schema)
        torch.library.register_fake(f"blockfp8::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.blockfp8, name).default


class Packed(NamedTuple):
    """A weight as a backend's kernels read it."""

    codes: Tensor  # uint8 [padded rows, groups * 128]
    scales: Tensor  # float32 [a row for each 128 rows or for each row, groups or 1]


class Backend(ABC):
    name: ClassVar[str]
    ops: ClassVar[Ops]
    # The kinds of device that it is meant for; None for all.
    device_types: ClassVar[tuple[str, ...] | None] = None
    # Backends with the same packing can run each other's weights.
    packing: ClassVar[str] = "rows"
    row_multiple: ClassVar[int] = 8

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

    def uses_fp8_tensor_cores(self, variant: str) -> bool:
        """These sum a group with fewer bits than float32 has."""
        return False

    def pack(self, weight: FP8Tensor) -> Packed:
        """Takes a matrix in blocks of (128, 128), (1, 128) or (1, -1), and leaves it as it is."""
        rows, columns = weight.values.shape
        extra_rows = -rows % self.row_multiple
        codes = pad(weight.values.view(torch.uint8), (0, -columns % GROUP, 0, extra_rows))
        scales = pad(weight.scales, (0, 0, 0, extra_rows if weight.block[0] == 1 else 0))
        return Packed(codes.contiguous(), scales.contiguous())
