"""Lists of modules, as configs and users write them."""

import fnmatch
import math
import re
import time
from collections.abc import Iterator, Sequence

import regex

from blockfp8.checkpoint.errors import CheckpointError

MAX_NAMES = 200_000
MAX_PATTERNS = 2_000
MAX_NAME_LENGTH = 500
MAX_REPEATS = 1_000  # the product of a pattern's counts, as in `x{3}`, which compiling unrolls
MATCHING_SECONDS = 5.0  # for all the slow matches of one list together
QUICK_SECONDS = 50e-6  # an honest pattern takes a tenth of this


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
        patterns = [entry for entry in entries if re.search(r"^re:|[*?\[]", entry)]
        if len(patterns) > MAX_PATTERNS:
            raise CheckpointError(f"a list of modules may hold {MAX_PATTERNS} patterns")
        self._seconds_left = MATCHING_SECONDS
        self._patterns = {entry: _compile(entry) for entry in patterns}
        self._names = {entry.strip("."): entry for entry in entries if entry not in self._patterns}

    def __contains__(self, module: str) -> bool:
        return next(self.hits(module), None) is not None

    def hits(self, module: str) -> Iterator[str]:
        """The entries that match `module`."""
        words = module.split(".")
        for end in range(1, len(words) + 1):
            runs = (".".join(words[start:end]) for start in range(end))
            yield from (self._names[run] for run in runs if run in self._names)
        yield from (entry for entry in self._patterns if self._matches(entry, module))

    def _matches(self, entry: str, module: str) -> bool:
        start = time.thread_time()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            text = module if entry.startswith("re:") else f".{module}."
            return bool(self._patterns[entry].match(text, timeout=self._seconds_left))
        except TimeoutError:
            raise CheckpointError(f"the pattern {entry!r} takes too long to match") from None
        finally:
            self._seconds_left -= max(0, time.thread_time() - start - QUICK_SECONDS)


def _compile(entry: str) -> regex.Pattern[str]:
    """With `regex`, since `re` cannot be given a time limit."""
    source = entry.removeprefix("re:")
    counts = [max(1, int(count)) for count in re.findall(r"\{(\d+)", source)]
    try:
        if source == entry:
            return regex.compile(fnmatch.translate(f"*.{entry.strip('.')}.*"))
        if math.prod(counts) > MAX_REPEATS or re.search(r"\s", source):  # spaces can hide a count
            raise ValueError(f"it has a space, or repeats more than {MAX_REPEATS} times")
        re.compile(source)  # refuses what only `regex` would take, such as recursion
        return regex.compile(source)
    except (re.error, regex.error, ValueError, OverflowError, RecursionError, KeyError) as error:
        raise CheckpointError(f"the pattern {entry!r} cannot be used: {error}") from None
