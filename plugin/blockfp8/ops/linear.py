from typing import NoReturn

import torch
from torch import Tensor, nn

from blockfp8.backends.selection import choose
from blockfp8.formats.fp8 import REAL_DTYPES, FP8Tensor, check_tensor
from blockfp8.ops.packing import Placement, check_scales, check_values, regrid


class Linear(nn.Module):
    """`x @ weight.T + bias` for inference, with `x` quantized in groups of 128 on the fly.

    The weight is packed for a backend on its own device, and the layer stays there. The packing
    is no storage format, so it is not in `state_dict`: save the FP8Tensor's values and scales.

    Args:
        weight: A matrix [out_features, in_features].
        backend: One of `available_backends()`. By default, the best that can run the layer.
        pow2: Round the activations' scales up to powers of two (UE8M0).
        dtype: The only dtype that `x` will have. By default it may have any of bfloat16, float16
            and float32, and `self.backend` names the backend that serves bfloat16.
    """

    def __init__(
        self,
        weight: FP8Tensor,
        bias: Tensor | None = None,
        backend: str | None = None,
        *,
        pow2: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_arguments(weight, bias, dtype)
        weight, device = regrid(weight), weight.values.device
        best = choose(device, weight.block, dtype or torch.bfloat16, backend).backend
        self._backends = {}
        for candidate in (dtype,) if dtype else REAL_DTYPES:
            if not best.declines(weight.block, candidate):
                self._backends[candidate] = best
            elif backend is None:
                stand_in = choose(device, weight.block, candidate, name=None).backend
                assert stand_in.packing == best.packing
                self._backends[candidate] = stand_in

        self.out_features, self.in_features = weight.values.shape
        self.backend = best.name
        self.pow2 = pow2
        self._placement = Placement(lead=0, outputs=((0, self.out_features),))
        # Not buffers, so that casting the module, as in `model.half()`, cannot round the scales.
        self.packed = best.pack(weight)
        self.bias = None if bias is None else bias.detach()
        self.device = device

    def forward(self, x: Tensor) -> Tensor:
        backend = self._backends.get(x.dtype) if isinstance(x, Tensor) else None
        if not (backend and x.ndim and x.shape[-1] == self.in_features and x.device == self.device):
            self._refuse(x)
        if not self.in_features:
            y = x.new_zeros((*x.shape[:-1], self.out_features))
            return y if self.bias is None else y.add_(self.bias)
        return self._placement.multiply(backend, x, self.packed, self.bias, self.pow2)

    def _refuse(self, x: Tensor) -> NoReturn:
        check_tensor("x", x, tuple(self._backends))
        if x.device != self.device:
            raise ValueError(
                f"x is on {x.device}, but this layer stays on {self.device}, where its weight was"
            )
        raise ValueError(f"x must be [..., {self.in_features}], not {list(x.shape)}")

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, backend={self.backend!r}"
        )


def _check_arguments(weight: FP8Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> None:
    if not isinstance(weight, FP8Tensor):
        raise TypeError(
            f"weight must be an FP8Tensor, as from blockfp8.quantize, not {type(weight).__name__}"
        )
    if weight.values.dim() != 2:
        raise ValueError(f"weight must be a matrix, not of shape {list(weight.values.shape)}")
    check_values(weight.values, "weight")
    check_scales(weight.scales, "weight")
    if dtype is not None and dtype not in REAL_DTYPES:
        raise TypeError(f"dtype must be bfloat16, float16 or float32, not {dtype}")
    if bias is not None:
        check_tensor("bias", bias, REAL_DTYPES)
        if bias.shape != weight.values.shape[:1]:
            raise ValueError(f"bias must be [{len(weight.values)}], not {list(bias.shape)}")
        if bias.device != weight.values.device:
            raise ValueError(f"bias is on {bias.device}, the weight on {weight.values.device}")
