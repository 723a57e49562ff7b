"""The cases that hold a variant to the definition, which is evaluated on the CPU."""

from collections.abc import Iterator

from blockfp8.backends.variants import Work
from blockfp8.selftest.experts import ExpertsChecks
from blockfp8.selftest.linear import LinearChecks
from blockfp8.selftest.subject import Case, Subject


def short_cases(subject: Subject) -> Iterator[Case]:
    """What the start-up check runs: few kernels to compile, and seconds to run."""
    for checks in _checks(subject):
        yield from checks.short_cases()


def all_cases(subject: Subject) -> Iterator[Case]:
    for checks in _checks(subject):
        yield from checks.short_cases()
        yield from checks.further_cases()


def _checks(subject: Subject) -> Iterator[LinearChecks | ExpertsChecks]:
    if subject.variant.work & Work.LINEAR:
        yield LinearChecks(*subject)
    if subject.variant.work & Work.EXPERTS:
        yield ExpertsChecks(*subject)
