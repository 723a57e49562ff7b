"""Reads the pickles of release 0.1.0, which hold a layer as its backend had packed it."""

from typing import Any

import torch

from blockfp8.backends.base import Backend, Packed
from blockfp8.formats import fp8, q3k
from blockfp8.formats.base import Encoding


def migrate_packed_state(state: dict[str, Any]) -> tuple[dict[str, Any], Backend, list[Packed]]:
    """The attributes that a `PackedLayer` has today, and what its weights are unpacked from."""
    if "packed" in state:
        packed = [state.pop("packed")]
        shape = state["out_features"], state["in_features"]
        forms: dict[str, Any] = {"weight": (shape, packed[0])}
        state["_buffers"]["bias"] = state.pop("bias")
    else:
        gate_up, down = packed = [state.pop("gate_up"), state.pop("down")]
        experts, width, hidden = state["num_experts"], state["width"], state["hidden_size"]
        forms = dict.fromkeys(["gate_proj", "up_proj"], ((experts, width, hidden), gate_up))
        forms["down_proj"] = (experts, hidden, width), down
        state["pow2"] = next(iter(state.pop("_recipes").values())).pow2
    (dtype, backend), *other_dtypes = state.pop("_backends").items()
    state |= {
        "_forms": {
            name: (shape, _encoding(weight).format.name, _encoding(weight).block)
            for name, (shape, weight) in forms.items()
        },
        "_dtype": None if other_dtypes else dtype,
        # Whether a backend was named was not kept. Only this one would not be chosen again.
        "_named_backend": "reference" if state["backend"] == "reference" else None,
    }
    return state, backend, [weight._replace(encoding=_encoding(weight)) for weight in packed]


def _encoding(packed: Packed) -> Encoding:
    """That release told it by the scales."""
    if packed.scales.dtype == torch.float16:
        return q3k.ENCODING
    if packed.scales.shape[-2] != packed.codes.shape[-2]:
        return fp8.BLOCKWISE
    return fp8.PER_CHANNEL if packed.scales.shape[-1] == 1 else fp8.PER_GROUP
