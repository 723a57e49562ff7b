from collections.abc import Mapping

import torch
from torch import Tensor

from blockfp8.backends.base import Packed
from blockfp8.formats import Quantized
from blockfp8.formats.fp8 import REAL_DTYPES, check_tensor
from blockfp8.ops.arguments import check_input, check_weight
from blockfp8.ops.inference import without_gradient
from blockfp8.ops.layer import PackedLayer
from blockfp8.ops.packing import Placement, cut_out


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
        super().__init__({"weight": weight}, backend, dtype)
        self.out_features, self.in_features = weight.shape
        self.pow2 = pow2
        self._placement = Placement(lead=0, outputs=((0, self.out_features),))
        self.register_buffer("bias", None if bias is None else bias.detach().clone())

    @property
    def packed(self) -> Packed:
        return self._packed[0]

    def forward(self, x: Tensor) -> Tensor:
        check_input(x, self._backends, self.in_features, self.device)
        if self.in_features:
            backend = self._backends[x.dtype]
            y = self._placement.multiply(backend, x.detach(), self.packed, self.bias, self.pow2)
        else:
            y = x.new_zeros((*x.shape[:-1], self.out_features))
            y = y if self.bias is None else y.add_(self.bias)
        return without_gradient(y, x)

    def _join(self, weights: Mapping[str, Quantized]) -> list[Quantized]:
        return [weights["weight"]]

    def _split(self, joined: list[Packed]) -> dict[str, Quantized]:
        return {"weight": cut_out(joined[0], *self._forms["weight"])}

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
