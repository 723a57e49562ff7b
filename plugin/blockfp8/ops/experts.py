from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from blockfp8.backends.base import Backend, Packed
from blockfp8.backends.variants import Operands, Work
from blockfp8.formats import Quantized
from blockfp8.formats.fp8 import GATE_ACTIVATIONS, GROUP, REAL_DTYPES, ceil_div, check_tensor
from blockfp8.ops import opaque
from blockfp8.ops.arguments import check_input, check_weight
from blockfp8.ops.inference import without_gradient
from blockfp8.ops.layer import PackedLayer

# Longer batches run in chunks, which bounds a call's scratch memory.
SCRATCH_BYTES = 1 << 30
# But each chunk reads the weights again, so on a GPU one holds a whole step of a server.
LEAST_GPU_CHUNK_TOKENS = 16384


@dataclass(frozen=True)
class ExpertsRecipe:
    """How packed experts are run. Holds no tensor."""

    backend: str
    formats: str
    activation: str
    chunk_routes: int  # 0 if there are no weights, as on a rank that has no block of them

    @classmethod
    def of(
        cls,
        backend: Backend,
        operands: Sequence[Operands],
        weights: Sequence[Packed],
        activation: str,
    ) -> "ExpertsRecipe":
        """Each of `operands` and `weights` has gate_up's and then down's."""
        route_bytes = 0  # of the inputs and the results of both projections
        for (_, activations, dtype, _), weight in zip(operands, weights, strict=True):
            real_bytes = 0 if activations.dtype else dtype.itemsize
            route_bytes += weight.depth * (backend.scratch_bytes_per_activation + real_bytes)
            route_bytes += weight.codes.shape[1] * dtype.itemsize
        chunk_routes = max(1, SCRATCH_BYTES // route_bytes) if weights[1].codes.numel() else 0
        return cls(backend.name, opaque.formats_of(operands), activation, chunk_routes)

    def run(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        packed: list[Tensor],
        expert_map: Tensor | None = None,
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
        experts = opaque.experts_op if torch.compiler.is_compiling() else opaque.experts
        chunk = max(self.chunk_routes // top_k, LEAST_GPU_CHUNK_TOKENS if x.is_cuda else 1)
        y = experts(
            x, ids, weights, expert_map, packed, self.backend, self.formats, self.activation, chunk
        )
        return y if y.shape[1] == hidden else y[:, :hidden].contiguous()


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

    work = Work.EXPERTS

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
        self.activation = activation
        stacks = {"gate_proj": gate, "up_proj": up, "down_proj": down}
        super().__init__(stacks, backend, pow2, dtype)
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
        check_input(x, self._kernels, self.hidden_size, self.device)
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
        recipe = ExpertsRecipe.of(*self._kernels[x.dtype], self._packed, self.activation)
        y = recipe.run(rows, ids, weights, [*self.gate_up[:2], *self.down[:2]])
        return without_gradient(y.reshape(x.shape), x, topk_weights)

    def _join(self, rows: Mapping[str, Packed]) -> list[Packed]:
        """The gate's rows, then up's, each padded to whole blocks."""
        gate, up = rows["gate_proj"], rows["up_proj"]
        if gate.encoding != up.encoding:
            raise ValueError(f"gate is {gate.encoding.name}, but up is {up.encoding.name}")
        width = ceil_div(gate.codes.shape[1], GROUP) * GROUP
        scales = _in_halves((gate.scales, up.scales), width // gate.encoding.block[0])
        codes = _in_halves((gate.codes, up.codes), width)
        return [Packed(codes, scales, gate.encoding), rows["down_proj"]]

    def _split(self, joined: list[Packed]) -> dict[str, Packed]:
        gate_up, down = joined
        codes, scales = (each[:, each.shape[1] // 2 :] for each in gate_up[:2])
        up = Packed(codes, scales, gate_up.encoding)
        return {"gate_proj": gate_up, "up_proj": up, "down_proj": down}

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
