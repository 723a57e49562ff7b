"""Decides which modules of an FP8 checkpoint hold FP8 weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from blockfp8.checkpoint.scheme import CheckpointError

_UNQUANTIZED = ("BF16", "F16", "F32")


class Plan:
    """The tensors decide. The config's skip list counts only for modules with no known header."""

    def __init__(self, headers: Mapping[str, Mapping[str, Any]], skipped: Sequence[str]) -> None:
        self._unquantized = {
            name.removesuffix(".weight"): header["dtype"] in _UNQUANTIZED
            for name, header in headers.items()
            if name.endswith(".weight") and len(header["shape"]) == 2
        }
        self._skipped = set(skipped)

    def add_aliases(self, rename: Callable[[str], str | None]) -> None:
        """Makes each module known by the name that a model's code gives it, too."""

        def alias(module: str) -> str:
            return (rename(f"{module}.weight") or module).removesuffix(".weight")

        self._unquantized |= {alias(name): value for name, value in self._unquantized.items()}
        self._skipped |= set(map(alias, self._skipped))

    def is_fp8(self, module: str, parts: Sequence[str]) -> bool:
        """`parts` are the modules that `module` fuses; a checkpoint may hold either."""
        parts_are_known = any(part in self._unquantized for part in parts)
        if module in self._unquantized or (self._is_skipped(module) and not parts_are_known):
            parts = [module]
        fp8_parts = [p for p in parts if not self._unquantized.get(p, self._is_skipped(p))]
        if fp8_parts and len(fp8_parts) < len(parts):
            raise CheckpointError(
                f"{module} fuses {', '.join(parts)}, of which only {', '.join(fp8_parts)} is FP8. "
                "blockfp8 needs the parts of a fused layer to be quantized alike."
            )
        return bool(fp8_parts)

    def _is_skipped(self, module: str) -> bool:
        return any(f".{name}." in f".{module}." for name in self._skipped)
