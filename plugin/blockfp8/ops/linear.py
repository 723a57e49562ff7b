from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockfp8.backends.base import Activations, Packed
from blockfp8.backends.variants import Work
from blockfp8.formats import Quantized, fp8
from blockfp8.formats.fp8 import ACTIVATION_BLOCK, GROUP, REAL_DTYPES, FP8Tensor, check_tensor
from blockfp8.ops.arguments import check_input, check_weight
from blockfp8.ops.inference import without_gradient
from blockfp8.ops.layer import PackedLayer
from blockfp8.ops.packing import Placement


class Linear(PackedLayer):
    """`x @ weight.T + bias` for inference, with `x` quantized in groups on the fly.

    It keeps a copy of the weight. Its state is `weight`, for FP8 `weight_scale_inv`, and `bias`.

    Args:
        weight: A matrix [out_features, in_features].
        backend: One of `available_backends()`. By default, the best that can run the layer.
        pow2: Round FP8 activations' scales up to powers of two (UE8M0).
        dtype: The only dtype that `x` will have. By default it may have any of bfloat16, float16
            and float32, and `self.backend` names the backend that serves bfloat16.
    """

    work = Work.LINEAR
    bias: Tensor | None

    def __init__(
        self,
        weight: Quantized,
        bias: Tensor | None = None,
        backend: str | None = None,
        *,
        pow2: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_weight("weight", weight, axes=2)
        if bias is not None:
            _check_bias(bias, weight)
        super().__init__({"weight": weight}, backend, pow2, dtype)
        self.out_features, self.in_features = weight.shape
        self._placement = Placement(lead=0, outputs=((0, self.out_features),))
        self.register_buffer("bias", None if bias is None else bias.detach().clone())

    @property
    def packed(self) -> Packed:
        return self._packed[0]

    def forward(self, x: Tensor | FP8Tensor) -> Tensor:
        """An `x` that is quantized already gives the layer's `dtype`, or else bfloat16."""
        if isinstance(x, FP8Tensor):
            y = self._multiply(self._as_activations(x), x.values, self._dtype or torch.bfloat16)
            return y.view(*x.shape[:-1], self.out_features)
        check_input(x, self._kernels, self.in_features, self.device)
        return without_gradient(self._multiply(x.detach(), x, x.dtype), x)

    def _multiply(self, x: Tensor | Activations, like: Tensor, dtype: torch.dtype) -> Tensor:
        if self.in_features:
            backend, [operands] = self._kernels[dtype]
            if isinstance(x, Activations):  # whose scales may be anything
                operands = operands._replace(is_pow2=False)
            return self._placement.multiply(backend, operands, x, *self.packed[:2], self.bias)
        y = like.new_zeros((*like.shape[:-1], self.out_features), dtype=dtype)
        return y if self.bias is None else y.add_(self.bias)

    def _as_activations(self, x: FP8Tensor) -> Activations:
        check_input(x.values, (fp8.FP8,), self.in_features, self.device)
        if x.block != ACTIVATION_BLOCK or self.packed.encoding.format is not fp8.FORMAT:
            raise ValueError("only an FP8 weight takes a quantized x, in (1, 128) blocks")
        codes = pad(x.values.view(torch.uint8).flatten(0, -2), (0, -self.in_features % GROUP))
        return Activations(codes.contiguous(), x.scales.flatten(0, -2).T, fp8.E4M3)

    def _join(self, rows: Mapping[str, Packed]) -> list[Packed]:
        return [rows["weight"]]

    def _split(self, joined: list[Packed]) -> dict[str, Packed]:
        return {"weight": joined[0]}

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, backend={self.backend!r}"
        )


def _check_bias(bias: Tensor, weight: Quantized) -> None:
    check_tensor("bias", bias, REAL_DTYPES)
    if bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must be [{weight.shape[0]}], not {list(bias.shape)}")
    if bias.device != weight.device:
        raise ValueError(f"bias is on {bias.device}, the weight on {weight.device}")
