"""How a layer's tensors arrive, and what is asked of each. Both kinds of layer load through it."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from blockfp8.backends.variants import Operands
from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.scales import find_block, read_scales
from blockfp8.checkpoint.scheme import Scheme
from blockfp8.formats.base import Encoding
from blockfp8.formats.fp8 import BLOCKWISE, REAL_DTYPES, grid_shape
from blockfp8.formats.grid import repeat_scales
from blockfp8.ops.quantization import quantize

DUMMY_SIZE = 1e-3  # that of vLLM's other dummy weights


def parameter(data: Tensor, **attributes: object) -> nn.Parameter:
    result = nn.Parameter(data, requires_grad=False)
    vars(result).update(attributes)
    return result


@dataclass(frozen=True)
class Source:
    scheme: Scheme | None = None  # None if the weights are quantized as they load
    stored: frozenset[Encoding] = frozenset([BLOCKWISE])  # those of its tensors, from the headers
    scale_name: str = "weight_scale_inv"
    unquantized_parts: frozenset[str] = frozenset()  # as far as is known before they arrive
    scales_move_with_rows: bool = False  # as the model's code reorders those
    is_transposed: bool = False  # the model's code transposes the weight, but not its scales

    @cached_property
    def encoding(self) -> Encoding:
        """The one in which its kernels get the weights."""
        return Encoding.for_kernels(self.stored)

    def operands(self, dtype: torch.dtype) -> Operands:
        return (self.scheme or Scheme()).operands(self.encoding, dtype)

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Of the scales of a weight of `shape`. It is empty if they lie inside the weight."""
        format, block = self.encoding
        return grid_shape(shape, block) if format.has_scale_tensor else (*shape[:-1], 0)

    def parameters(self, shape: tuple[int, ...]) -> tuple[nn.Parameter, nn.Parameter]:
        """For a weight of `shape` and for its scales, as they are before packing."""
        format = self.encoding.format
        weight = torch.empty(format.stored_shape(shape), dtype=format.dtype)
        scales = torch.empty(self.scale_shape(shape), dtype=format.scale_dtype)
        scales.flatten().view(torch.uint8).fill_(0xFF)  # which is NaN in every type of scale
        # "block" makes vLLM transpose a stack of scales whenever it does their weights.
        return parameter(weight), parameter(scales, quant_method="block")

    def read(
        self, module: str, weight: Tensor, shape: tuple[int, int], device: torch.device
    ) -> tuple[Tensor, Tensor | None]:
        """A whole weight as its format stores it, and its scales unless they arrive separately."""
        format, scales = self.encoding.format, None
        if not self.scheme:
            if weight.dtype not in REAL_DTYPES:
                raise CheckpointError(
                    f"{module}.weight is {weight.dtype}, but the checkpoint has no "
                    "quantization_config that says how to read it"
                )
            # Before it is sharded, so that the model is the same at every parallel size.
            weight, scales = format.to_stored(quantize(weight.to(device)))
        if weight.dtype != format.dtype:
            raise CheckpointError(
                f"{module}.weight is {weight.dtype}, but the checkpoint's quantization_config "
                f"makes it {format.dtype}"
            )
        if list(weight.shape) != (want := list(format.stored_shape(shape))):
            raise CheckpointError(f"{module}.weight has shape {list(weight.shape)}, not {want}")
        return weight, scales if format.has_scale_tensor else torch.empty(self.scale_shape(shape))

    def read_scales(self, module: str, scales: Tensor) -> Tensor:
        name = f"{module}.{self.scale_name}"
        return self.encoding.format.own_scales(name, read_scales(name, scales))

    def scale_grid(self, module: str, scales: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The scales of a weight of `shape`, repeated to have one for each of the kernels' blocks.

        An update has no headers, so the scales' shape is checked against the layer's blocks here.
        """
        if not self.encoding.format.has_scale_tensor:
            return scales
        blocks = sorted(encoding.block for encoding in self.stored)
        name = f"{module}.{self.scale_name}"
        if self.is_transposed:
            block = find_block(name, scales.shape, shape[::-1], [b[::-1] for b in blocks])
            scales = scales.reshape(grid_shape(shape[::-1], block)).T
        block = find_block(name, scales.shape, shape, blocks)
        return repeat_scales(scales, shape, block, self.encoding.block)

    def dummy(self, shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
        """A weight and its scales, as they could have been stored. Random bytes would hold NaN."""
        format, block = min(self.stored, key=lambda encoding: encoding.block)
        weight, scales = format.to_stored(format.random(shape, block, DUMMY_SIZE, device))
        if scales is None:
            return weight, torch.empty(self.scale_shape(shape))
        return weight, scales.T if self.is_transposed else scales
