"""What a backend is: its variants, a way to pack a weight, and the stages that run on them.

No stage waits for a GPU, or keeps memory between calls.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockfp8.backends.variants import Launch, Variant
from blockfp8.formats import Quantized, fp8
from blockfp8.formats.base import ActivationFormat, Encoding
from blockfp8.formats.fp8 import GATE_ACTIVATIONS, ceil_div


class Packed(NamedTuple):
    """A weight, or a stack of them, as a backend's kernels read it."""

    codes: Tensor  # uint8 [padded rows, whole blocks]
    scales: Tensor  # a grid, as the encoding's block gives it and its format packs it
    encoding: Encoding = fp8.BLOCKWISE  # the pickles of 0.1.0 hold none; see ops/migration.py

    @classmethod
    def of(cls, weight: Quantized) -> "Packed":
        """In plain rows, with no padding."""
        codes, scales = weight.encoding.format.split(weight)
        return cls(codes, scales, weight.encoding)

    def to(self, device: torch.device) -> "Packed":
        return Packed(self.codes.to(device), self.scales.to(device), self.encoding)

    @property
    def depth(self) -> int:
        """Its inputs, padding included."""
        format = self.encoding.format
        return self.codes.shape[-1] // format.code_bytes * format.columns


class Activations(NamedTuple):
    """A layer's input, once it is quantized."""

    codes: Tensor  # [tokens, whole groups]: uint8, or real if the format leaves them so
    # [groups, tokens or more], with any strides: float32, unless a backend made them for itself.
    scales: Tensor
    format: ActivationFormat

    def pitched_scales(self) -> Tensor:
        """The scales as our quantizers lay them out, for kernels that take no strides."""
        (groups, length), tokens = self.scales.shape, self.codes.shape[0]
        if self.scales.is_contiguous() and length == scale_pitch(tokens):
            return self.scales
        pitched = self.scales.new_empty((groups, scale_pitch(tokens)))
        pitched[:, :tokens] = self.scales[:, :tokens]  # no result depends on the rest
        return pitched


def scale_pitch(tokens: int) -> int:
    """The length of a row of activation scales. Hopper's TMA reads multiples of 16 bytes."""
    return ceil_div(tokens, 4) * 4


Input = Tensor | Activations  # real, or already quantized


class Routes(NamedTuple):
    """A route is one of a token's choices of expert. Each stage has a row for each, in order."""

    ids: Tensor  # int32 [tokens, top_k]. One of -1 is skipped; any other bad one gives NaN.
    experts: int  # on this rank
    expert_map: Tensor | None = None  # from an id to this rank's expert, or to -1
    # From a backend that sorts them: the routes by expert, and how many each expert has.
    sorted_routes: Tensor | None = None
    counts: Tensor | None = None
    arrivals: Tensor | None = None  # zeros, in which Triton's GEMMs count their finished tiles
    is_settled: bool = False  # a GEMM has read them, so no kernel that still runs writes them

    @classmethod
    def masked(cls, counts: Tensor, capacity: int) -> "Routes":
        """Each expert has `capacity` rows of its own, of which the first `counts` (int32) are used.

        That is how low-latency all-to-all delivers tokens. Each row is one route.
        """
        unread_ids = counts[:1].expand(len(counts) * capacity, 1)
        return cls(unread_ids, len(counts), counts=counts)

    @property
    def is_masked(self) -> bool:
        return self.counts is not None and self.sorted_routes is None

    def local_ids(self) -> Tensor:
        if self.counts is not None and self.is_masked:
            rows = torch.arange(len(self.ids), dtype=torch.int32, device=self.ids.device)
            capacity = len(rows) // self.experts
            is_used = rows[:capacity] < self.counts[:, None]
            return torch.where(is_used.flatten(), rows // capacity, -1)[:, None]
        if self.expert_map is None:
            return self.ids
        return torch.where(self.ids < 0, self.ids, self.expert_map[self.ids])


class Backend(ABC):
    name: ClassVar[str]
    # The kinds of device that it is meant for; None for all.
    device_types: ClassVar[tuple[str, ...] | None] = None
    # Backends with the same packing can run each other's weights.
    packing: ClassVar[str] = "rows"
    # The most that its experts hold for one activation: a code, and its share of the rest.
    scratch_bytes_per_activation: ClassVar[int] = 2

    def is_for(self, device: torch.device) -> bool:
        return self.device_types is None or device.type in self.device_types

    def unsupported(self, device: torch.device) -> str | None:
        """Why it has no kernels for `device`, though that is of the right kind, or None."""
        return None

    def load(self) -> str | None:
        """Loads its native library. Returns why that failed, or None."""
        return None

    def needs_startup_check(self, device: torch.device) -> bool:
        return device.type == "cuda" and self.is_for(device)

    @abstractmethod
    def variants(self, device: torch.device) -> list[Variant]:
        """Every kernel that it has for `device`. It declines whatever none of them takes."""

    def variant(self, device: torch.device, name: str) -> Variant:
        return {variant.name: variant for variant in self.variants(device)}[name]

    def row_multiple(self, device: torch.device) -> int:
        """To which a weight's rows are padded."""
        return 8

    def pack(self, weight: Quantized) -> Packed:
        """Takes matrices in blocks that their format's kernels take. May share their memory."""
        return self.arrange(Packed.of(weight))

    def arrange(self, rows: Packed) -> Packed:
        """Pads a weight that is in plain rows, and orders its elements as the kernels read them."""
        codes, scales, (format, block) = rows
        extra_rows = -codes.shape[-2] % self.row_multiple(codes.device)
        extra_columns = -codes.shape[-1] % format.code_bytes
        if extra_rows or extra_columns:
            codes = pad(codes, (0, extra_columns, 0, extra_rows))
        scales = pad(scales, (0, 0, 0, extra_rows if block[0] == 1 else 0))
        return Packed(codes.contiguous(), format.pack_scales(scales.contiguous()), rows.encoding)

    def in_rows(self, packed: Packed) -> Packed:
        """Undoes the order that `arrange` gave the elements. The padding stays."""
        return packed._replace(scales=packed.encoding.format.unpack_scales(packed.scales))

    @abstractmethod
    def quantize(
        self, x: Tensor, format: ActivationFormat, lead: int = 0, variant: str = ""
    ) -> Activations:
        """Puts `lead` zeros before the columns of `x` [tokens, K], and pads them to groups."""

    @abstractmethod
    def quantize_rows(self, x: Tensor, pow2: bool, variant: str = "") -> tuple[Tensor, Tensor]:
        """Gives each row of a contiguous `x` one scale. It is made for a few long rows."""

    @abstractmethod
    def linear(self, x: Input, weight: Packed, launch: Launch, lead: int = 0) -> Tensor:
        """`x @ weight.T`, with a column for each packed row. `lead` is for a real `x`."""

    def quantized(self, x: Input, launch: Launch, lead: int = 0) -> Activations:
        if isinstance(x, Activations):
            return x
        return self.quantize(x, launch.operands.activations, lead, launch.variant.name)

    # The stages of backends/pipeline.py. These defaults are in plain torch.

    def route(self, call: "ExpertsCall") -> "ExpertsCall":
        """With its routes as the other stages take them. It may quantize the tokens too."""
        return call._replace(routes=Routes(call.routes.local_ids(), call.routes.experts))

    @abstractmethod
    def grouped_gemm(
        self, x: Input, weights: Packed, routes: Routes, launch: Launch, out: Tensor
    ) -> None:
        """`x` has a row for each token or for each route. A skipped route's result is undefined."""

    def gated_gemm(self, call: "ExpertsCall", scratch: Tensor) -> Input:
        """Gate and up, and then their activated product. A backend may do both in one kernel."""
        self.grouped_gemm(call.x, call.gate_up, call.routes, call.launches[0], scratch)
        gate, up = scratch.float().chunk(2, dim=1)
        gated = GATE_ACTIVATIONS[call.activation](gate) * up
        return gated if call.launches[1].operands.activations.dtype else gated.to(scratch.dtype)

    def combined_gemm(self, call: "ExpertsCall", gated: Input, scratch: Tensor) -> None:
        """Down, and then `combine`. A backend may do both in one kernel."""
        self.grouped_gemm(gated, call.down, call.routes, call.launches[1], scratch)
        self.combine(scratch, call.routes, call.weights, call.out)

    def combine(self, products: Tensor, routes: Routes, weights: Tensor, out: Tensor) -> None:
        ids = routes.ids[..., None]
        weighted = weights[..., None] * products.unflatten(0, routes.ids.shape)
        weighted.masked_fill_((ids < 0) | (ids >= routes.experts), torch.nan)
        out.copy_(weighted.masked_fill_(ids == -1, 0).sum(dim=1))

    def fused_experts(self, call: "ExpertsCall") -> None:
        """All the stages at once, for a variant whose work that is."""
        raise NotImplementedError


class ExpertsCall(NamedTuple):
    x: Input  # [tokens, hidden]
    routes: Routes
    weights: Tensor  # float32 [tokens, top_k]; unread if the routes are masked
    gate_up: Packed  # the gate's rows and then up's, each padded to whole blocks
    down: Packed
    activation: str
    launches: tuple[Launch, ...]  # of the two GEMMs
    out: Tensor  # [tokens, the packed rows of down]. Masked rows that are not in use are undefined.
