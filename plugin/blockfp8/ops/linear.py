import torch
from torch import Tensor, nn

from blockfp8.backends.selection import choose_for_dtypes
from blockfp8.formats import Quantized
from blockfp8.formats.fp8 import REAL_DTYPES, check_tensor
from blockfp8.ops.arguments import check_input, check_weight
from blockfp8.ops.packing import Placement, regrid


class Linear(nn.Module):
    """`x @ weight.T + bias` for inference, with `x` quantized in groups on the fly.

    The weight is packed for a backend on its own device, and the layer stays there. The packing
    is no storage format, so it is not in `state_dict`: save the weight's own tensors.

    Args:
        weight: A matrix [out_features, in_features].
        backend: One of `available_backends()`. By default, the best that can run the layer.
        pow2: Round FP8 activations' scales up to powers of two (UE8M0).
        dtype: The only dtype that `x` will have. By default it may have any of bfloat16, float16
            and float32, and `self.backend` names the backend that serves bfloat16.
    """

    def __init__(
        self,
        weight: Quantized,
        bias: Tensor | None = None,
        backend: str | None = None,
        *,
        pow2: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_weight("weight", weight, axes=2)
        if bias is not None:
            _check_bias(bias, weight)
        weight, device = regrid(weight), weight.device
        best, self._backends = choose_for_dtypes(device, weight.block, dtype, backend)
        self.out_features, self.in_features = weight.shape
        self.backend = best.name
        self.pow2 = pow2
        self._placement = Placement(lead=0, outputs=((0, self.out_features),))
        # Not buffers, so that casting the module, as in `model.half()`, cannot round the scales.
        self.packed = best.pack(weight)
        self.bias = None if bias is None else bias.detach()
        self.device = device

    def forward(self, x: Tensor) -> Tensor:
        check_input(x, self._backends, self.in_features, self.device)
        if not self.in_features:
            y = x.new_zeros((*x.shape[:-1], self.out_features))
            return y if self.bias is None else y.add_(self.bias)
        return self._placement.multiply(
            self._backends[x.dtype], x, self.packed, self.bias, self.pow2
        )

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
