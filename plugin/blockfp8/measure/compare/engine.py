"""A vLLM engine in a process of its own, so that all of its memory is free when it ends."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from blockfp8.measure.compare.errors import CompareError

STOP_SECONDS = 60


class Side(NamedTuple):
    """One of the two models."""

    model: str
    size: int  # of its weights, in bytes
    arguments: Sequence[str]  # as `vllm serve` takes them
    is_baseline: bool


class Engine:
    def __init__(self, connection: Connection, log: Path) -> None:
        self._connection, self._log = connection, log

    def call(self, method: str, *arguments: object) -> Any:
        """Runs a method of `scorer.Scorer` in the engine's process."""
        try:
            self._connection.send((method, arguments))
            result = self._connection.recv()
        except (EOFError, ConnectionError):
            result = RuntimeError("its process died, as it does when memory runs out")
        if isinstance(result, CompareError):
            raise result
        if isinstance(result, Exception):
            raise _EngineFailure(f"vLLM failed: {result}. Its log is {self._log}")
        return result


class _EngineFailure(CompareError):
    """One that the log explains."""


@contextmanager
def start_engine() -> Iterator[Engine]:
    """Its output goes to a log, which stays only if vLLM fails."""
    ours, theirs = Pipe()
    command = [sys.executable, "-P", "-m", f"{__package__}.scorer", str(theirs.fileno())]
    with theirs, tempfile.NamedTemporaryFile(prefix="vllm-", suffix=".log", delete=False) as log:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[theirs.fileno()],
            # That process is there for the engine, which so needs no further one.
            env={"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **os.environ},
            start_new_session=True,
        )
    keeps_log = False
    try:
        yield Engine(ours, Path(log.name))
        ours.close()  # which tells it to stop
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
    except _EngineFailure:
        keeps_log = True
        raise
    finally:
        ours.close()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with the workers of other ranks
        process.wait()
        if not keeps_log:
            Path(log.name).unlink()
