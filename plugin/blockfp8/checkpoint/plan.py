"""Decides which of vLLM's modules run quantized, and in blocks of which size."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.names import NameList
from blockfp8.checkpoint.roles import TIED_HEAD, is_cut_by_column, is_router
from blockfp8.checkpoint.scheme import Scheme
from blockfp8.checkpoint.servable import only_partly_q3k
from blockfp8.checkpoint.weights import Weight
from blockfp8.formats import q3k
from blockfp8.formats.fp8 import Block
from blockfp8.formats.grid import kernel_block


class Plan:
    """The tensors decide. The config's skip list counts only for modules with no known header."""

    def __init__(self, weights: Iterable[Weight], scheme: Scheme | None) -> None:
        self._declared = set(scheme.blocks if scheme else ())
        self._skip_list = scheme.skipped if scheme else ()
        self._skipped: NameList | None = None  # compiled only once a module has no header
        self._blocks: dict[str, set[Block]] = {}  # empty for an unquantized module
        self._down_blocks: dict[str, set[Block]] = {}  # experts have these apart
        spellings: Counter[str] = Counter()
        self.scale_suffixes: set[str] = set()  # such as `q_proj.scale`
        for weight in weights:
            is_down = weight.is_expert and is_cut_by_column(weight.projection)
            blocks = self._down_blocks if is_down else self._blocks
            blocks.setdefault(weight.module, set()).update(filter(None, [weight.block]))
            if weight.scale:
                spellings[weight.scale.rpartition(".")[2]] += 1
                self.scale_suffixes.add(".".join(weight.scale.split(".")[-2:]))
        # vLLM puts the prefix before the names of an embedding model, which are stored without it.
        self._stored_names = {
            prefix + module: module for prefix in ("model.", "") for module in self._blocks
        }
        # Scales keep their name where vLLM's models know it, since some models skip our renaming.
        is_plain = spellings["weight_scale"] + spellings["qscale_weight"] > spellings.total() / 2
        self.scale_name = "weight_scale" if is_plain else "weight_scale_inv"

    def add_aliases(self, rename: Callable[[str], str | None]) -> None:
        """Makes each module known by the name that a model's code gives it, too."""

        def alias(module: str) -> str:
            return (rename(f"{module}.weight") or module).removesuffix(".weight")

        self._stored_names |= {alias(name): stored for name, stored in self._stored_names.items()}
        self._skip_list = tuple(dict.fromkeys([*self._skip_list, *map(alias, self._skip_list)]))
        self._skipped = None

    def block(self, module: str, parts: Sequence[str]) -> Block | None:
        """What its kernels take, or None if no part of it is quantized.

        `parts` are the modules that `module` fuses; a checkpoint may hold either.
        """
        parts_are_known = any(part in self._stored_names for part in parts)
        if module in self._stored_names or (not parts_are_known and self._is_skipped(module)):
            parts = [module]
        blocks = set().union(*map(self._blocks_of, parts))
        if q3k.BLOCK not in blocks:
            return kernel_block(blocks) if blocks else None
        # A part that is not stored is a copy of another, as v is of k in Gemma 4.
        stored = [part for part in parts if part in self._stored_names]
        if any(self._blocks_of(part) != {q3k.BLOCK} for part in stored):
            raise only_partly_q3k(*stored)
        return q3k.BLOCK

    def down_block(self, experts: str) -> Block | None:
        """Of their last projection, if the headers tell. `block` gives that of the first two."""
        blocks = self._down_blocks.get(self._stored_names.get(experts, ""))
        return kernel_block(blocks) if blocks else None

    def is_named(self, module: str, names: NameList) -> bool:
        """Under vLLM's name for it, or the checkpoint's."""
        return module in names or self._stored_names.get(module, module) in names

    def require_matches(
        self, names: NameList, fused: Mapping[str, Sequence[str]], option: str
    ) -> None:
        """Refuses an entry that names no module, if the headers tell.

        `fused` has the parts of each layer that vLLM joins, as its `packed_modules_mapping` does.
        """
        if not self._stored_names:
            return
        modules = {*self._stored_names, TIED_HEAD}
        for module in self._stored_names:
            parent, dot, leaf = module.rpartition(".")
            modules.update(parent + dot + whole for whole, parts in fused.items() if leaf in parts)
        names.require_matches(modules, option)

    def require_unquantized(self, module: str) -> None:
        """For a module that has no FP8 method: vLLM would take its codes for its weights."""
        if module in self._stored_names and self._blocks_of(module):
            raise CheckpointError(
                f"{module}.weight is quantized, but blockfp8 runs only linear layers and experts "
                "in FP8"
            )

    def _blocks_of(self, module: str) -> set[Block]:
        if module in self._stored_names:
            return self._blocks[self._stored_names[module]]
        return set() if self._is_skipped(module) else self._declared

    def _is_skipped(self, module: str) -> bool:
        self._skipped = self._skipped or NameList(self._skip_list)
        return is_router(module) or module in self._skipped  # DeepSeek's config lists nothing
