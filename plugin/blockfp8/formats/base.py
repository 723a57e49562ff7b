"""What the rest of the package needs to know of a format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

Block = tuple[int, int]


@dataclass(frozen=True, eq=False)
class ActivationFormat:
    """How a layer's input is rounded before it is multiplied."""

    name: str
    dtype: torch.dtype | None  # of its codes; None if the input stays as it comes
    group: int  # columns under one scale
    columns: int  # rows are padded to a multiple of this
    # From a padded matrix, its codes and their float32 scales [tokens, groups].
    quantize: Callable[[Tensor], tuple[Tensor, Tensor]]
    pow2: bool = False  # scales are rounded up to powers of two


class Format(ABC):
    """A weight's format. To kernels, a weight is bytes of codes and a grid of scales."""

    name: ClassVar[str]
    dtype: ClassVar[torch.dtype]  # of a weight in a checkpoint
    has_scale_tensor: ClassVar[bool]  # else a checkpoint holds the scales inside the weight
    scale_dtype: ClassVar[torch.dtype]
    needs_pow2: ClassVar[bool] = False  # its scales can only be powers of two
    blocks: ClassVar[tuple[Block, ...]]  # that kernels take, coarsest first
    # Weights are padded to multiples of so many inputs, and cut only between them.
    columns: ClassVar[int]
    stored_bytes: ClassVar[int]  # what those inputs take in a checkpoint's weight
    code_bytes: ClassVar[int]  # what they take once the scales are split off

    def __reduce__(self) -> str:
        """There is one of each, also in the workers to which vLLM sends a config."""
        return "FORMAT"

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of a checkpoint's tensor for a weight of `shape`."""
        return (*shape[:-1], -(-shape[-1] * self.stored_bytes // self.columns))

    def weight_shape(self, stored: tuple[int, ...]) -> tuple[int, ...]:
        return (*stored[:-1], stored[-1] * self.columns // self.stored_bytes)

    def kernel_block(self, blocks: Collection[Block]) -> Block:
        """The coarsest block size that kernels take and that can hold the scales of all these."""
        for own in self.blocks:
            sizes = (pair for block in blocks for pair in zip(block, own, strict=True))
            if all(size == -1 or (finer > 0 and size % finer == 0) for size, finer in sizes):
                return own
        raise ValueError(f"no kernel takes {self.name} in blocks of {sorted(blocks)}")

    def check(self, name: str, stored: Tensor) -> None:
        """Kernels that decode with bit moves would read a NaN as a number."""
        if stored.numel() and not stored.is_meta and self.holds_nan(stored):
            raise ValueError(f"{name} holds NaN or infinity")

    @abstractmethod
    def holds_nan(self, stored: Tensor) -> bool:
        """Of a checkpoint's tensor that is not empty. Takes no copy of it."""

    @abstractmethod
    def activations(self, pow2: bool = False, weight_only: bool = False) -> ActivationFormat:
        """What it is multiplied by, for a checkpoint that asks for these."""

    @abstractmethod
    def from_stored(self, weight: Tensor, scales: Any, block: Block) -> Any:
        """From a checkpoint's tensors, whose memory it shares."""

    @abstractmethod
    def to_stored(self, weight: Any) -> tuple[Tensor, Tensor | None]:
        """Undoes `from_stored`."""

    @abstractmethod
    def random(self, shape: tuple[int, ...], block: Block, size: float, device: Any = None) -> Any:
        """Valid weights of about that `size`, whose scales differ so that a misplaced one shows."""

    @abstractmethod
    def split(self, weight: Any) -> tuple[Tensor, Tensor]:
        """Its codes, as uint8, and its scales."""

    @abstractmethod
    def join(self, codes: Tensor, scales: Tensor, block: Block) -> Any:
        """Undoes `split`."""

    @abstractmethod
    def decode(self, codes: Tensor) -> Tensor:
        """What the scales multiply, in a dtype that holds it exactly."""

    def real_scales(self, scales: Tensor) -> Tensor:
        """In float32."""
        return scales.float()

    def own_scales(self, name: str, reals: Tensor) -> Tensor:
        """Undoes `real_scales`, for a tensor of scales. It rounds none."""
        return reals

    def pack_scales(self, scales: Tensor) -> Tensor:
        """From their grid to what kernels read."""
        return scales

    def unpack_scales(self, scales: Tensor) -> Tensor:
        return scales


class Encoding(NamedTuple):
    """A format and its block size. It is read from a checkpoint once, and travels with a weight."""

    format: Format
    block: Block

    @classmethod
    def for_kernels(cls, stored: Collection["Encoding"]) -> "Encoding":
        """The one in which weights of one format can be multiplied together."""
        [format] = {each.format for each in stored}
        return cls(format, format.kernel_block({each.block for each in stored}))

    @property
    def name(self) -> str:
        return f"{self.format.name} in blocks of ({self.block[0]}, {self.block[1]})"
