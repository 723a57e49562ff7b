"""Cases that hold a kernel variant to the definition, which is evaluated on the CPU."""

from collections.abc import Iterator

from blockfp8.selftest.experts import ExpertsChecks
from blockfp8.selftest.linear import LinearChecks
from blockfp8.selftest.subject import Case, Subject


def short_cases(subject: Subject) -> Iterator[Case]:
    """What the start-up check runs: few kernels to compile, and seconds to run."""
    yield from LinearChecks(*subject).short_cases()
    if _has_experts(subject):
        yield from ExpertsChecks(*subject).short_cases()


def all_cases(subject: Subject) -> Iterator[Case]:
    yield from short_cases(subject)
    yield from LinearChecks(*subject).further_cases()
    if _has_experts(subject):
        yield from ExpertsChecks(*subject).further_cases()


def _has_experts(subject: Subject) -> bool:
    return subject.backend.has_experts_variant(subject.variant, subject.device)
