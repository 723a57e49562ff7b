"""Decides which of vLLM's modules run quantized, and in which encodings."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.names import NameList
from blockfp8.checkpoint.roles import is_cut_by_column, is_router
from blockfp8.checkpoint.scheme import Scheme
from blockfp8.checkpoint.servable import joint_format
from blockfp8.checkpoint.weights import Weight
from blockfp8.formats.base import Encoding


class Plan:
    """The tensors decide. The config's skip list counts only for modules with no known header."""

    def __init__(
        self, weights: Iterable[Weight], scheme: Scheme | None, others: Iterable[str] = ()
    ) -> None:
        """`others` are the modules in a format that is not ours."""
        self._others = {prefix + module for module in others for prefix in ("model.", "")}
        self._declared = set(scheme.fp8_encodings if scheme else ())
        self._skip_list = scheme.skipped if scheme else ()
        self._skipped: NameList | None = None  # compiled only once a module has no header
        self._encodings: dict[str, set[Encoding]] = {}  # empty for an unquantized module
        self._down_encodings: dict[str, set[Encoding]] = {}  # of the experts' last projection
        self._unquantized_experts: dict[str, set[str]] = {}
        spellings: Counter[str] = Counter()
        self.scale_suffixes: set[str] = set()  # such as `q_proj.scale`
        for weight in weights:
            is_down = weight.is_expert and is_cut_by_column(weight.projection)
            table = self._down_encodings if is_down else self._encodings
            table.setdefault(weight.module, set()).update(filter(None, [weight.encoding]))
            if weight.is_expert and not weight.encoding and scheme:
                matrix = weight.name.removeprefix(f"{weight.module}.").removesuffix(".weight")
                self._unquantized_experts.setdefault(weight.module, set()).add(matrix)
            if weight.scale:
                spellings[weight.scale.rpartition(".")[2]] += 1
                self.scale_suffixes.add(".".join(weight.scale.split(".")[-2:]))
        # From vLLM's name for a module to the checkpoint's. Embedding models store no `model.`
        self.stored_names = {
            prefix + module: module for prefix in ("model.", "") for module in self._encodings
        }
        # Scales keep their name where vLLM's models know it, since some models skip our renaming.
        plain = ("weight_scale", "qscale_weight")
        is_plain = sum(n for s, n in spellings.items() if s.endswith(plain)) > spellings.total() / 2
        self.scale_name = "weight_scale" if is_plain else "weight_scale_inv"

    def add_aliases(self, rename: Callable[[str], str | None]) -> None:
        """Makes each module known by the name that a model's code gives it, too."""

        def alias(module: str) -> str:
            return (rename(f"{module}.weight") or module).removesuffix(".weight")

        self.stored_names |= {alias(name): stored for name, stored in self.stored_names.items()}
        self._others |= set(map(alias, self._others))
        self._skip_list = tuple(dict.fromkeys([*self._skip_list, *map(alias, self._skip_list)]))
        self._skipped = None

    def is_in_other_format(self, module: str, parts: Sequence[str]) -> bool:
        if not (theirs := self._others & {module, *parts}):
            return False
        for part in filter(self.is_stored_quantized, parts):
            raise CheckpointError(
                f"vLLM runs {module} in one kernel, but {min(theirs)} is in another format than "
                f"the FP8 of {part}"
            )
        return True

    def encodings(self, module: str, parts: Sequence[str]) -> frozenset[Encoding]:
        """Those that its weights are stored in, all of one format. Empty if it is unquantized.

        `parts` are the modules that `module` fuses; a checkpoint may hold either.
        """
        parts_are_known = any(part in self.stored_names for part in parts)
        if module in self.stored_names or (not parts_are_known and self._is_skipped(module)):
            parts = [module]
        found = {part: self._encodings_of(part) for part in parts}
        # A part that is not stored is a copy of another, as v is of k in Gemma 4.
        stored = [part for part in parts if part in self.stored_names]
        format = joint_format({p: next((e.format for e in found[p]), None) for p in stored})
        return frozenset(e for each in found.values() for e in each if format in (None, e.format))

    def down_encodings(self, experts: str) -> frozenset[Encoding]:
        """Of their last projection, if the headers tell. `encodings` has those of the first two."""
        return frozenset(self._down_encodings.get(self.stored_names.get(experts, ""), ()))

    def unquantized_experts(self, experts: str) -> frozenset[str]:
        """Those of their matrices that are stored so, by names such as `7.up_proj`."""
        return frozenset(self._unquantized_experts.get(self.stored_names.get(experts, ""), ()))

    def is_named(self, module: str, names: NameList) -> bool:
        """Under vLLM's name for it, or the checkpoint's."""
        return module in names or self.stored_names.get(module, module) in names

    def is_stored_quantized(self, module: str) -> bool:
        return module in self.stored_names and bool(self._encodings_of(module))

    def _encodings_of(self, module: str) -> set[Encoding]:
        if module in self.stored_names:
            return self._encodings[self.stored_names[module]]
        return set() if self._is_skipped(module) else self._declared

    def _is_skipped(self, module: str) -> bool:
        self._skipped = self._skipped or NameList(self._skip_list)
        return is_router(module) or module in self._skipped  # DeepSeek's config lists nothing
