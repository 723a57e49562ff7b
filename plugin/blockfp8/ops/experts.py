from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from blockfp8.backends.base import Backend, Packed
from blockfp8.formats import Quantized, format_of
from blockfp8.formats.fp8 import GATE_ACTIVATIONS, GROUP, REAL_DTYPES, ceil_div, check_tensor
from blockfp8.ops.arguments import check_input, check_weight
from blockfp8.ops.inference import without_gradient
from blockfp8.ops.layer import PackedLayer
from blockfp8.ops.packing import cut_out

# The most scratch memory that a call takes. Longer batches run in chunks.
SCRATCH_BYTES = 1 << 30


@dataclass(frozen=True)
class ExpertsRecipe:
    """How packed experts are run. Holds no tensor."""

    activation: str
    pow2: bool
    chunk_routes: int  # 0 if there are no weights, as on a rank that has no block of them
    weight_only: bool = False

    @classmethod
    def of(
        cls,
        backend: Backend,
        dtype: torch.dtype,
        gate_up: Packed,
        down: Packed,
        activation: str,
        pow2: bool,
        weight_only: bool = False,
    ) -> "ExpertsRecipe":
        if not down.codes.numel():
            return cls(activation, pow2, chunk_routes=0)
        route_bytes = scratch_bytes_per_route(backend, dtype, gate_up, down)
        if weight_only:
            route_bytes += (gate_up.depth + down.depth) * dtype.itemsize
        return cls(activation, pow2, max(1, SCRATCH_BYTES // route_bytes), weight_only)

    def run(
        self, backend: Backend, x: Tensor, ids: Tensor, weights: Tensor, *packed: Tensor
    ) -> Tensor:
        """`packed` are the codes and scales of gate_up, and then of down."""
        top_k, hidden = ids.shape[1], x.shape[1]
        if not (self.chunk_routes and top_k):
            return torch.zeros_like(x)
        # Asking is several times quicker than a conversion that has nothing to do.
        if ids.dtype != torch.int32 or not ids.is_contiguous():
            ids = ids.int().contiguous()
        if weights.dtype != torch.float32 or not weights.is_contiguous():
            weights = weights.float().contiguous()
        chunk_tokens = self.chunk_routes // top_k or 1
        layer = x, ids, weights, *packed, self.activation
        if self.weight_only:
            y = backend.ops.weight_only_experts(*layer, chunk_tokens)
        else:
            y = backend.ops.experts(*layer, self.pow2, chunk_tokens)
        return y if y.shape[1] == hidden else y[:, :hidden].contiguous()


def scratch_bytes_per_route(
    backend: Backend, dtype: torch.dtype, gate_up: Packed, down: Packed
) -> int:
    """The inputs and the results of both projections."""
    inputs = gate_up.depth + down.depth
    results = gate_up.codes.shape[1] + down.codes.shape[1]
    return inputs * backend.scratch_bytes_per_activation + results * dtype.itemsize


class Experts(PackedLayer):
    """`Σ weight · down(activation(gate(x)) * up(x))` over each token's experts, for inference.

    It keeps a copy of the weights. Its state is `gate_proj`, `up_proj` and `down_proj`, for FP8
    each with its `_scale_inv`.

    Args:
        gate, up: Stacks [experts, width, hidden], in one format and blocks of one size.
        down: A stack [experts, hidden, width].
        backend, pow2, dtype: As for `Linear`.
        activation: "silu", "gelu" or "gelu_tanh".
    """

    def __init__(
        self,
        gate: Quantized,
        up: Quantized,
        down: Quantized,
        backend: str | None = None,
        *,
        activation: str = "silu",
        pow2: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        _check_arguments(gate, up, down, activation)
        self.activation, self.pow2 = activation, pow2
        super().__init__({"gate_proj": gate, "up_proj": up, "down_proj": down}, backend, dtype)
        self.num_experts, self.width, self.hidden_size = gate.shape

    @property
    def gate_up(self) -> Packed:
        return self._packed[0]

    @property
    def down(self) -> Packed:
        return self._packed[1]

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """`x` is [..., hidden]; the others are [..., top_k]. An id of -1 is skipped.

        Any other id that is no expert's makes its token NaN, since raising would stall a GPU.
        """
        check_input(x, self._backends, self.hidden_size, self.device)
        check_tensor("topk_ids", topk_ids, (torch.int32, torch.int64))
        check_tensor("topk_weights", topk_weights, REAL_DTYPES)
        for name, routing in ("topk_ids", topk_ids), ("topk_weights", topk_weights):
            if routing.ndim != x.ndim or routing.shape != (*x.shape[:-1], topk_ids.shape[-1]):
                raise ValueError(
                    f"{name} must be [..., top_k] for x of {list(x.shape)}, "
                    f"not {list(routing.shape)}"
                )
            if routing.device != self.device:
                raise ValueError(f"{name} is on {routing.device}, but x is on {self.device}")
        if topk_ids.dtype == torch.int64:  # so that narrowing cannot make a bad id a good one
            topk_ids = topk_ids.clamp(-2, self.num_experts)
        rows, ids, weights = (t.detach()[None].flatten(0, -2) for t in (x, topk_ids, topk_weights))
        recipe, backend = self._recipes[x.dtype], self._backends[x.dtype]
        y = recipe.run(backend, rows, ids, weights, *self.gate_up, *self.down)
        return without_gradient(y.reshape(x.shape), x, topk_weights)

    def _pack(self, weights: Mapping[str, Quantized]) -> None:
        super()._pack(weights)
        self._recipes = {
            dtype: ExpertsRecipe.of(
                backend, dtype, self.gate_up, self.down, self.activation, self.pow2
            )
            for dtype, backend in self._backends.items()
        }

    def _join(self, weights: Mapping[str, Quantized]) -> list[Quantized]:
        """The gate's rows, then up's, each padded to whole blocks."""
        gate, up = weights["gate_proj"], weights["up_proj"]
        if gate.block != up.block:
            raise ValueError(f"gate is in blocks of {gate.block}, but up in blocks of {up.block}")
        format, rows = format_of(gate.block), ceil_div(gate.shape[1], GROUP) * GROUP
        codes, scales = zip(format.split(gate), format.split(up), strict=True)
        halves = _in_halves(codes, rows), _in_halves(scales, rows // gate.block[0])
        return [format.join(*halves, gate.block), weights["down_proj"]]

    def _split(self, joined: list[Packed]) -> dict[str, Quantized]:
        gate_up, down = joined
        up = Packed(*(each[:, each.shape[1] // 2 :] for each in gate_up))
        parts = {"gate_proj": gate_up, "up_proj": up, "down_proj": down}
        return {name: cut_out(rows, *self._forms[name]) for name, rows in parts.items()}

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, width={self.width}, "
            f"activation={self.activation!r}, backend={self.backend!r}"
        )


def _in_halves(pair: tuple[Tensor, ...], rows: int) -> Tensor:
    """Not by `cat`, which under autocast refuses Q3_K's float16 scales."""
    experts, own_rows, columns = pair[0].shape
    joined = pair[0].new_zeros((experts, 2, rows, columns))
    joined[:, 0, :own_rows], joined[:, 1, :own_rows] = pair
    return joined.flatten(1, 2)


def _check_arguments(gate: Quantized, up: Quantized, down: Quantized, activation: str) -> None:
    stacks = {"gate": gate, "up": up, "down": down}
    for name, stack in stacks.items():
        check_weight(name, stack, axes=3)
    experts, hidden, width = down.shape
    if not gate.shape == up.shape == (experts, width, hidden):
        shapes = ", ".join(f"{name} {list(stack.shape)}" for name, stack in stacks.items())
        raise ValueError(
            f"gate and up must be [E, width, hidden] and down [E, hidden, width]: {shapes}"
        )
    if not gate.device == up.device == down.device:
        raise ValueError("gate, up and down must be on one device")
    if activation not in GATE_ACTIVATIONS:
        raise ValueError(
            f"activation must be one of {', '.join(GATE_ACTIVATIONS)}, not {activation!r}"
        )
