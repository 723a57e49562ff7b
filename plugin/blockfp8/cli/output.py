"""Prints what a checkpoint or a user wrote as the text that it is."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer
from rich.console import Console


def plain_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 1000  # so that no name is folded
    return console


def printable(text: object) -> str:
    """A tensor's name can hold a terminal's control codes."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(text))


@contextmanager
def errors_as_messages(*kinds: type[Exception], status: int = 1) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        plain_console(stderr=True).print(f"error: {printable(error)}")
        raise typer.Exit(status) from None
