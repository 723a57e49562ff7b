"""What makes a layer with packed weights behave as any other `nn.Module`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from blockfp8.backends.base import Backend, Packed
from blockfp8.backends.variants import Operands, Work
from blockfp8.formats import FORMATS, Quantized
from blockfp8.formats.base import Encoding
from blockfp8.formats.fp8 import REAL_DTYPES, check_tensor
from blockfp8.ops.arguments import check_weight
from blockfp8.ops.migration import migrate_packed_state
from blockfp8.ops.packing import cut_out, regrid
from blockfp8.ops.selection import choose

SCALE_SUFFIX = "_scale_inv"  # as in DeepSeek's checkpoints


class PackedLayer(nn.Module, ABC):
    """Its weights are packed for one backend and device, and unpacked to be saved or moved.

    They are no buffers, so that casting the module, as in `model.half()`, cannot round the scales.
    """

    work: ClassVar[Work]

    def __init__(
        self,
        weights: Mapping[str, Quantized],
        backend: str | None,
        pow2: bool,
        dtype: torch.dtype | None,
    ) -> None:
        if dtype is not None and dtype not in REAL_DTYPES:
            raise TypeError(f"dtype must be bfloat16, float16 or float32, not {dtype}")
        super().__init__()
        self._named_backend, self.pow2, self._dtype = backend, pow2, dtype
        self._forms = {
            name: (tuple(w.shape), w.encoding.format.name, w.encoding.block)
            for name, w in weights.items()
        }
        self._pack(weights)

    @abstractmethod
    def _join(self, rows: Mapping[str, Packed]) -> list[Packed]:
        """What its kernels multiply by."""

    @abstractmethod
    def _split(self, joined: list[Packed]) -> dict[str, Packed]:
        """The rows that each weight begins with."""

    def _pack(self, weights: Mapping[str, Quantized]) -> None:
        joined = self._join({name: Packed.of(regrid(weight)) for name, weight in weights.items()})
        device, usual = joined[0].codes.device, self._dtype or torch.bfloat16

        def kernels(dtype: torch.dtype) -> tuple[Backend, list[Operands]]:
            operands = [
                Operands(each, each.format.activations(self.pow2), dtype).with_scales(scales)
                for _, scales, each in joined
            ]
            return choose(device, self.work, operands, self._named_backend).backend, operands

        by_dtype = {usual: kernels(usual)}
        for dtype in () if self._dtype else REAL_DTYPES:
            with suppress(ValueError):  # then `x` may not have that dtype
                by_dtype[dtype] = kernels(dtype)
        best = by_dtype[usual][0]
        assert all(backend.packing == best.packing for backend, _ in by_dtype.values())
        self._packed = [_own_packing(best, weight) for weight in joined]
        self._kernels, self.backend, self.device = by_dtype, best.name, device
        self._finish_writing()

    def _finish_writing(self) -> None:
        """A GPU kernel reads its weights without waiting for the kernel before it."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def _stored(self) -> dict[str, Tensor]:
        backend, _ = next(iter(self._kernels.values()))  # all of them have one packing
        return self._unpack(backend, self._packed)

    def _unpack(self, backend: Backend, packed: list[Packed]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, rows in self._split(list(map(backend.in_rows, packed))).items():
            shape, format, block = self._forms[name]
            weight = cut_out(rows, shape, Encoding(FORMATS[format], block))
            tensors[name], scales = FORMATS[format].to_stored(weight)
            if scales is not None:
                tensors[name + SCALE_SUFFIX] = scales
        return tensors

    def _from_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Quantized]:
        return {
            n: FORMATS[format].from_stored(tensors[n], tensors.get(n + SCALE_SUFFIX), block)
            for n, (_, format, block) in self._forms.items()
        }

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._stored().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        local_metadata, _strict, missing_keys, _unexpected_keys, error_msgs = rest
        stored = self._stored()
        given = {name: state_dict[prefix + name] for name in stored if prefix + name in state_dict}
        missing_keys += [prefix + name for name in stored if name not in given]
        try:
            self._load(stored, given, local_metadata.get("assign_to_params_buffers", False))
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}{error}")
            return
        other = {key: t for key, t in state_dict.items() if key.removeprefix(prefix) not in stored}
        super()._load_from_state_dict(other, prefix, *rest)

    def _load(self, stored: dict[str, Tensor], given: dict[str, Tensor], assign: bool) -> None:
        """Changes nothing unless all that is given is sound."""
        for name, tensor in given.items():
            own = stored[name]
            is_scale = name.endswith(SCALE_SUFFIX)
            check_tensor(name, tensor, REAL_DTYPES if own.dtype in REAL_DTYPES else (own.dtype,))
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
            self._finish_writing()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows a move to another device, where another backend may be the best."""
        if fn(torch.empty(0, dtype=torch.uint8, device=self.device)).device != self.device:
            moved = {name: fn(_as_integers(t)).view(t.dtype) for name, t in self._stored().items()}
            self._pack(self._from_stored(moved))
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_kernels"], state["_packed"]
        return state | {
            "stored": {n: (_as_integers(t), t.dtype) for n, t in self._stored().items()}
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "stored" in state:
            stored = {name: data.view(dtype) for name, (data, dtype) in state.pop("stored").items()}
            super().__setstate__(state)
        else:
            state, backend, packed = migrate_packed_state(state)
            super().__setstate__(state)
            stored = self._unpack(backend, packed)
        self._pack(self._from_stored(stored))


def _own_packing(backend: Backend, rows: Packed) -> Packed:
    """Shares no memory with the caller's weight, so a change of that cannot reach half of it."""
    packed = backend.arrange(rows)
    is_shared = packed.codes.data_ptr() == rows.codes.data_ptr()
    return packed._replace(codes=packed.codes.clone()) if is_shared else packed


def _as_integers(tensor: Tensor) -> Tensor:
    """No cast of a module changes those, and pickle can read them back, which it cannot FP8."""
    return tensor.view(torch.int32 if tensor.dtype == torch.float32 else torch.uint8)
