"""Reads the pickles of release 0.1.0, which hold a layer as its backend had packed it."""

from typing import Any

from blockfp8.backends.base import Packed
from blockfp8.formats import q3k
from blockfp8.formats.fp8 import CHANNEL_BLOCK, GROUP, WEIGHT_BLOCK, Block


def migrate_packed_state(state: dict[str, Any]) -> dict[str, Any]:
    """Gives the attributes that a `PackedLayer` has today, from which it can unpack itself."""
    forms: dict[str, tuple[tuple[int, ...], Block]]  # each weight's shape and block
    if "packed" in state:
        packed = [state.pop("packed")]
        forms = {"weight": ((state["out_features"], state["in_features"]), _block_of(packed[0]))}
        state["_buffers"]["bias"] = state.pop("bias")
    else:
        gate_up, down = packed = [state.pop("gate_up"), state.pop("down")]
        experts, width, hidden = state["num_experts"], state["width"], state["hidden_size"]
        forms = dict.fromkeys(
            ["gate_proj", "up_proj"], ((experts, width, hidden), _block_of(gate_up))
        )
        forms["down_proj"] = (experts, hidden, width), _block_of(down)
        state["pow2"] = next(iter(state["_recipes"].values())).pow2
    dtype, *other_dtypes = state["_backends"]
    return state | {
        "_packed": packed,
        "_forms": forms,
        "_dtype": None if other_dtypes else dtype,
        # Whether a backend was named was not kept. Only this one would not be chosen again.
        "_named_backend": "reference" if state["backend"] == "reference" else None,
    }


def _block_of(packed: Packed) -> Block:
    if packed.format is q3k.FORMAT:
        return q3k.BLOCK
    if packed.scales.shape[-2] != packed.codes.shape[-2]:
        return WEIGHT_BLOCK
    return CHANNEL_BLOCK if packed.scales.shape[-1] == 1 else (1, GROUP)
