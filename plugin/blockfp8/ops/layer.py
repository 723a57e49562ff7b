"""What makes a layer with packed weights behave as any other `nn.Module`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from blockfp8.backends.base import Backend, Packed
from blockfp8.formats import Quantized
from blockfp8.formats.fp8 import REAL_DTYPES, FP8Tensor, check_tensor
from blockfp8.formats.q3k import Q3KTensor
from blockfp8.ops.arguments import check_weight
from blockfp8.ops.migration import migrate_packed_state
from blockfp8.ops.packing import regrid
from blockfp8.ops.selection import choose_for_dtypes

SCALE_SUFFIX = "_scale_inv"  # as in DeepSeek's checkpoints


class PackedLayer(nn.Module, ABC):
    """Its weights are packed for one backend and device, and unpacked to be saved or moved.

    They are no buffers, so that casting the module, as in `model.half()`, cannot round the scales.
    """

    def __init__(
        self, weights: Mapping[str, Quantized], backend: str | None, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self._named_backend, self._dtype = backend, dtype
        self._forms = {name: (tuple(w.shape), w.block) for name, w in weights.items()}
        self._pack(weights)

    @abstractmethod
    def _join(self, weights: Mapping[str, Quantized]) -> list[Quantized]:
        """What its kernels multiply by."""

    @abstractmethod
    def _split(self, joined: list[Packed]) -> dict[str, Quantized]:
        """Undoes `_join`."""

    def _pack(self, weights: Mapping[str, Quantized]) -> None:
        joined = self._join({name: regrid(weight) for name, weight in weights.items()})
        device, finest = joined[0].device, min(weight.block for weight in joined)
        best, backends = choose_for_dtypes(device, finest, self._dtype, self._named_backend)
        self._packed = [_own_packing(best, weight) for weight in joined]
        self._backends, self.backend, self.device = backends, best.name, device

    def _unpack(self) -> dict[str, Quantized]:
        backend = next(iter(self._backends.values()))  # all of them have one packing
        return self._split([backend.in_rows(packed) for packed in self._packed])

    def _stored(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, weight in self._unpack().items():
            if isinstance(weight, FP8Tensor):
                tensors |= {name: weight.values, name + SCALE_SUFFIX: weight.scales}
            else:
                tensors[name] = weight.blocks
        return tensors

    def _from_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Quantized]:
        return {
            name: FP8Tensor(tensors[name], tensors[name + SCALE_SUFFIX], block)
            if name + SCALE_SUFFIX in tensors
            else Q3KTensor(tensors[name])
            for name, (_, block) in self._forms.items()
        }

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._stored().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        stored = self._stored()
        given = {name: state_dict[prefix + name] for name in stored if prefix + name in state_dict}
        missing_keys += [prefix + name for name in stored if name not in given]
        try:
            self._load(stored, given, local_metadata.get("assign_to_params_buffers", False))
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}{error}")
            return
        rest = {key: t for key, t in state_dict.items() if key.removeprefix(prefix) not in stored}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load(self, stored: dict[str, Tensor], given: dict[str, Tensor], assign: bool) -> None:
        """Changes nothing unless all that is given is sound."""
        for name, tensor in given.items():
            own = stored[name]
            is_scale = name.endswith(SCALE_SUFFIX)
            check_tensor(name, tensor, REAL_DTYPES if is_scale else (own.dtype,))
            if tensor.shape != own.shape:
                raise ValueError(f"{name} must be {list(own.shape)}, not {list(tensor.shape)}")
            partner = name.removesuffix(SCALE_SUFFIX) if is_scale else name + SCALE_SUFFIX
            if partner in stored and partner not in given:
                raise ValueError(f"{name} cannot be loaded without {partner}")
        if not given:
            return
        device = next(iter(given.values())).device if assign else self.device
        tensors = {n: t.detach().to(device, stored[n].dtype) for n, t in (stored | given).items()}
        weights = self._from_stored(tensors)
        for name, weight in weights.items():
            check_weight(name, weight, axes=len(weight.shape))
        old = self._packed
        self._pack(weights)
        if not assign:  # a CUDA graph may hold their addresses
            for before, after in zip(old, self._packed, strict=True):
                before.codes.copy_(after.codes)
                before.scales.copy_(after.scales)
            self._packed = old

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows a move to another device, where another backend may be the best."""
        if fn(torch.empty(0, dtype=torch.uint8, device=self.device)).device != self.device:
            moved = {name: fn(_as_integers(t)).view(t.dtype) for name, t in self._stored().items()}
            self._pack(self._from_stored(moved))
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_backends"], state["_packed"]
        return state | {
            "stored": {n: (_as_integers(t), t.dtype) for n, t in self._stored().items()}
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "stored" not in state:
            super().__setstate__(migrate_packed_state(state))
            self._pack(self._unpack())
            return
        stored = {name: data.view(dtype) for name, (data, dtype) in state.pop("stored").items()}
        super().__setstate__(state)
        self._pack(self._from_stored(stored))


def _own_packing(backend: Backend, weight: Quantized) -> Packed:
    """Shares no memory with `weight`, so a later change of that cannot reach half of it."""
    codes, scales = backend.pack(weight)
    is_shared = isinstance(weight, FP8Tensor) and codes.data_ptr() == weight.values.data_ptr()
    return Packed(codes.clone() if is_shared else codes, scales)


def _as_integers(tensor: Tensor) -> Tensor:
    """No cast of a module changes those, and pickle can read them back, which it cannot FP8."""
    return tensor.view(torch.int32 if tensor.dtype == torch.float32 else torch.uint8)
