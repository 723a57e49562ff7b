"""Runs kernels in a subprocess, since a bad one can hang or poison its CUDA context."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO, Any

Send = Callable[[tuple], None]


class WorkerLost(Exception):
    """It crashed, hung or never started. The message reads on from "it"."""


class WorkerKilled(WorkerLost):
    """By SIGKILL, which comes from outside: Linux sends it when memory runs out."""


@dataclass
class Worker:
    process: subprocess.Popen[bytes]
    events: Connection
    output: IO[bytes]

    @classmethod
    @contextmanager
    def start(cls, work: Callable[..., None], *arguments: object) -> Iterator["Worker"]:
        """Calls `work(send, *arguments)` there. All of these must be picklable."""
        # Not multiprocessing's Process: vLLM's workers are daemons, which may not start one.
        events, theirs = Pipe()
        with events, tempfile.TemporaryFile() as output:
            try:
                with theirs:
                    events.send((work, arguments))
                    process = subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                        pass_fds=[theirs.fileno()],
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                    )
            except OSError as error:
                raise WorkerLost(f"did not start: {error}") from error
            try:
                yield cls(process, events, output)
            finally:
                process.kill()
                process.wait()

    def receive(self, seconds: float) -> Any:
        if not self.events.poll(seconds):
            raise WorkerLost(f"did not finish in {seconds:g} s")
        try:
            return self.events.recv()
        except (EOFError, ConnectionResetError):
            status = self.process.wait()
            if status == -signal.SIGKILL:
                raise WorkerKilled("was killed") from None
            self.output.seek(0)
            last_line = self.output.read().decode(errors="replace").strip().rpartition("\n")[2]
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise WorkerLost(f"crashed ({cause}) {last_line}".strip()) from None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or repr(error)


if __name__ == "__main__":
    connection = Connection(int(sys.argv[1]))
    function, its_arguments = connection.recv()
    function(connection.send, *its_arguments)
