"""Lists of modules, as configs and users write them."""

import fnmatch
import re
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches

import re2

from blockfp8.checkpoint.errors import CheckpointError

MAX_NAMES = 200_000
MAX_NAME_LENGTH = 500
MAX_PATTERNS = 2_000
PATTERN_BYTES = 64 << 10  # RE2's cap on the memory of each


class NameList:
    """A name or a glob matches whole dotted components, anywhere in a module's name.

    `re:` marks a regular expression, which matches from the start, as in compressed-tensors.
    """

    def __init__(self, entries: Sequence[str] = ()) -> None:
        if len(entries) > MAX_NAMES or any(len(entry) > MAX_NAME_LENGTH for entry in entries):
            raise CheckpointError(
                f"a list of modules may hold {MAX_NAMES} names of {MAX_NAME_LENGTH} characters"
            )
        self.entries = tuple(entries)
        patterns = {entry for entry in entries if re.search(r"^re:|[*?\[]", entry)}
        if len(patterns) > MAX_PATTERNS:
            raise CheckpointError(f"a list of modules may hold {MAX_PATTERNS} patterns")
        self._names = {entry: entry.strip(".") for entry in entries if entry not in patterns}
        self._runs = set(self._names.values())
        self._expressions = {e: _expression(e) for e in patterns if e.startswith("re:")}
        self._globs = {e: _glob(e) for e in patterns if not e.startswith("re:")}

    def __contains__(self, module: str) -> bool:
        is_listed = not self._runs.isdisjoint(_runs_of(module))
        return is_listed or any(self._matching_patterns(module))

    def require_matches(self, modules: Collection[str], option: str) -> None:
        """Refuses an entry that names none of `modules`, since it is most likely misspelt."""
        runs = {run for module in modules for run in _runs_of(module)}
        hits = {entry for module in modules for entry in self._matching_patterns(module)}
        for entry in self.entries:
            if entry not in hits and self._names.get(entry) not in runs:
                guesses = get_close_matches(entry, runs, n=1, cutoff=0.8)
                hint = f" Did you mean {guesses[0]!r}?" if guesses else ""
                raise CheckpointError(
                    f"{option} {entry!r} names no layer that it applies to.{hint}"
                )

    def _matching_patterns(self, module: str) -> Iterator[str]:
        yield from (entry for entry, glob in self._globs.items() if glob.match(f".{module}."))
        yield from (entry for entry, each in self._expressions.items() if each.match(module))


def _runs_of(module: str) -> Iterator[str]:
    words = module.split(".")
    return (".".join(words[start:end]) for end in range(1, len(words) + 1) for start in range(end))


def _glob(entry: str) -> re.Pattern[str]:
    """fnmatch writes its stars so that they never backtrack."""
    return re.compile(fnmatch.translate(f"*.{entry.strip('.')}.*"))


def _expression(entry: str) -> "re2._Regexp":
    """RE2 matches in linear time and bounded memory, whoever wrote the pattern."""
    options = re2.Options()
    options.max_mem, options.log_errors, options.never_capture = PATTERN_BYTES, False, True
    try:
        return re2.compile(entry.removeprefix("re:"), options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
    except UnicodeEncodeError as error:
        cause = error.reason
    raise CheckpointError(
        f"the pattern {entry!r} cannot be used: {cause}. Patterns are in RE2's syntax, which has "
        "no lookaround or backreferences."
    )
