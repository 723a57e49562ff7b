"""Decides which modules of a model run in FP8."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from blockfp8.checkpoint.scheme import CheckpointError
from blockfp8.formats.fp8 import GROUP

_UNQUANTIZED = ("BF16", "F16", "F32")
# A weight of one expert, or a stack of all. A layer's experts count as one module.
_EXPERT_WEIGHT = re.compile(r"(?P<module>.*\.experts)\.(\d+\.\w+\.weight|gate_up_proj|down_proj)")
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)$")
# A word in the name of an encoder of images or sound, or of its bridge to the language model.
_IMAGE_OR_SOUND = re.compile(
    r"(^|[._])(visual|vision|vit|vpm|audio|whisper|apm|tower"
    r"|projector|connector|resampler|modality|mlp1)([._]|$)"
)


def is_worth_quantizing(module: str) -> bool:
    """At load. Routers decide by small differences; published checkpoints leave towers alone."""
    return not (_ROUTER.search(module) or _IMAGE_OR_SOUND.search(module))


class Plan:
    """The tensors decide. The config's skip list counts only for modules with no known header."""

    def __init__(self, headers: Mapping[str, Mapping[str, Any]], skipped: Sequence[str]) -> None:
        self._unquantized: dict[str, bool] = {}
        self._fuses_gate_and_up: set[str] = set()
        self._skipped = set(skipped)
        for name, header in headers.items():
            if expert := _EXPERT_WEIGHT.fullmatch(name):
                module = expert["module"]
                if "gate_up_proj" in name and header["dtype"] not in _UNQUANTIZED:
                    self._fuses_gate_and_up.add(module)
            elif name.endswith(".weight") and len(header["shape"]) == 2:
                module = name.removesuffix(".weight")
            else:
                continue
            so_far = self._unquantized.get(module, True)
            self._unquantized[module] = so_far and header["dtype"] in _UNQUANTIZED

    def add_aliases(self, rename: Callable[[str], str | None]) -> None:
        """Makes each module known by the name that a model's code gives it, too."""

        def alias(module: str) -> str:
            return (rename(f"{module}.weight") or module).removesuffix(".weight")

        self._unquantized |= {alias(name): value for name, value in self._unquantized.items()}
        self._fuses_gate_and_up |= set(map(alias, self._fuses_gate_and_up))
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

    def require_unquantized(self, module: str) -> None:
        """For a module that has no FP8 method: vLLM would take its codes for its weights."""
        if not self._unquantized.get(module, True):
            raise CheckpointError(
                f"{module}.weight is quantized, but blockfp8 runs only linear layers and experts "
                "in FP8"
            )

    def check_experts(self, module: str, width: int) -> None:
        if module in self._fuses_gate_and_up and width % GROUP:
            raise CheckpointError(
                f"{module}.gate_up_proj joins gate and up at row {width}, inside a 128-block, so "
                "their scales cannot be told apart. blockfp8 needs them as separate tensors."
            )

    def _is_skipped(self, module: str) -> bool:
        if _ROUTER.search(module):  # DeepSeek's config lists nothing
            return True
        return any(f".{name}." in f".{module}." for name in self._skipped)
