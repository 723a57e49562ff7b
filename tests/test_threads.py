import itertools
import signal
import sys
import threading
import time

import pytest

from blockfp8._threads import map_in_threads


@pytest.fixture(autouse=True)
def interruptible():
    """A shell starts background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupt_inside_threading(moment):
    """Sends SIGINT as that many built-in calls, such as a lock's, have returned to `threading`."""
    calls = itertools.count()
    sent = []

    def profile(frame, event, argument):
        is_inside = event == "c_return" and frame.f_code.co_filename == threading.__file__
        if is_inside and next(calls) == moment:
            sent.append(moment)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(profile)
    return sent


def test_an_interrupt_at_any_moment_ends_the_threads_and_is_raised():
    threads = set(threading.enumerate())
    for moment in itertools.count():
        sent = interrupt_inside_threading(moment)
        try:
            results = map_in_threads(abs, [-1, -2, -3], workers=2)
        except KeyboardInterrupt:
            results = None
        finally:
            sys.setprofile(None)
        assert set(threading.enumerate()) <= threads
        assert results == (None if sent else [1, 2, 3])
        if not sent:
            break
    assert moment > 20 and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_interrupt_does_not_wait_for_the_remaining_items():
    begun = []

    def work(item):
        begun.append(item)
        if item == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)

    with pytest.raises(KeyboardInterrupt):
        map_in_threads(work, range(100), workers=1)
    assert len(begun) < 100
