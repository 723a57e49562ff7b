"""A thread pool that Ctrl-C cannot hang."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> list[Result]:
    """After an error or an interrupt, it waits for the calls that have begun, and starts none."""
    with _held_interrupts() as interrupts:

        def call(item: Item) -> Result:
            if interrupts:
                raise KeyboardInterrupt
            return function(item)

        pool = ThreadPoolExecutor(workers)
        try:
            return list(pool.map(call, items))
        finally:
            pool.shutdown(cancel_futures=True)


@contextmanager
def _held_interrupts() -> Iterator[list[int]]:
    """Lists the signals that would raise KeyboardInterrupt, and raises it at the end instead.

    Raised inside the pool's own code, it can leave a lock taken that the workers then wait for.
    """
    arrived: list[int] = []
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # no other is interrupted
            for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
                if signal.getsignal(number) is signal.default_int_handler:
                    restore.callback(signal.signal, number, signal.default_int_handler)
                    signal.signal(number, lambda number, frame: arrived.append(number))
        yield arrived
    if arrived:
        raise KeyboardInterrupt
