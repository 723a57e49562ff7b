"""What the rest of the package needs to know of a format."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

Block = tuple[int, int]


class Format(ABC):
    """To kernels, a weight is bytes of codes and a grid of scales. Their dtype tells the format."""

    name: ClassVar[str]
    dtype: ClassVar[torch.dtype]  # of a weight in a checkpoint
    scale_dtype: ClassVar[torch.dtype]
    # Weights are padded to multiples of so many inputs, and cut only between them.
    columns: ClassVar[int]
    stored_bytes: ClassVar[int]  # that they take in a checkpoint's weight
    code_bytes: ClassVar[int]  # and in the codes
    activation_dtype: ClassVar[torch.dtype | None]  # None if they stay as they come
    activation_group: ClassVar[int]  # under one scale

    @abstractmethod
    def split(self, weight: Any) -> tuple[Tensor, Tensor]:
        """Its codes, as uint8, and its scales."""

    @abstractmethod
    def join(self, codes: Tensor, scales: Tensor, block: Block) -> Any:
        """Undoes `split`."""

    @abstractmethod
    def decode(self, codes: Tensor) -> Tensor:
        """What the scales multiply, in a dtype that holds it exactly."""

    @abstractmethod
    def quantize_activations(self, x: Tensor, pow2: bool) -> tuple[Tensor, Tensor]:
        """The values and the float32 scales [tokens, groups] of a matrix of whole groups."""
