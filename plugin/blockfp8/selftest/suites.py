"""The cases that hold a variant to the definition, which is evaluated on the CPU."""

from collections.abc import Iterator
from typing import Literal

from blockfp8.backends.variants import Work
from blockfp8.selftest.experts import ExpertsChecks
from blockfp8.selftest.linear import LinearChecks
from blockfp8.selftest.subject import Case, Subject

Suite = Literal["short", "all"]  # the short one is the start-up check, and takes seconds


def cases(subject: Subject, suite: Suite) -> Iterator[Case]:
    for work, kind in (Work.LINEAR, LinearChecks), (Work.EXPERTS, ExpertsChecks):
        if subject.variant.work & work:
            yield from kind(*subject).short_cases()
            yield from kind(*subject).further_cases() if suite == "all" else ()
