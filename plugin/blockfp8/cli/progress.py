"""Shows how far long work has come: a bar on a terminal, and plain lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from blockfp8.cli.output import plain_console, printable

SECONDS_BETWEEN_LINES = 30


@contextmanager
def stages() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function that takes a stage, its steps so far, and all of them or 0 if unknown."""
    console = plain_console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    bar = Progress(
        *columns,
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
    )
    current, last_line = "", 0.0

    def report(stage: str, done: int, total: int) -> None:
        nonlocal current, last_line
        if is_new := stage != current:
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(printable(current := stage), total=total or None)
        bar.update(bar.task_ids[0], completed=done)
        if bar.disable and (is_new or time.monotonic() - last_line > SECONDS_BETWEEN_LINES):
            console.print(printable(stage) + (f": {done / total:.0%}" if done else ""))
            last_line = time.monotonic()

    with bar:
        yield report
