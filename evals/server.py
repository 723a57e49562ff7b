"""Runs `vllm serve` on loopback for the length of a `with` block."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import psutil

HOST = "127.0.0.1"
VLLM = str(Path(sys.executable).with_name("vllm"))
QUANTIZED = ("--quantization", "blockfp8")
START_SECONDS = 3 * 3600  # the largest models take long to download and load
STOP_SECONDS = 30


class ServerError(RuntimeError):
    """A server did not start, or died. The message is its log."""


@dataclass(frozen=True)
class Server:
    port: int
    log_path: Path
    process: subprocess.Popen[bytes]

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    @property
    def processes(self) -> list[psutil.Process]:
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    @property
    def memory_gib(self) -> float:
        return sum(process.memory_full_info().pss for process in self.processes) / 2**30

    def stop(self) -> list[str]:
        """Sends SIGTERM to its first process alone, as a supervisor does. Names those that stay."""
        _, *others = self.processes
        self.process.terminate()
        self.process.wait(STOP_SECONDS)
        _, alive = psutil.wait_procs(others, STOP_SECONDS)
        return [each.name() for each in alive if each.status() != psutil.STATUS_ZOMBIE]

    def is_healthy(self) -> bool:
        connection = HTTPConnection(HOST, self.port, timeout=5)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()


@contextmanager
def serve(model: str | Path, *args: object, launcher: Sequence[object] = ()) -> Iterator[Server]:
    """Yields a healthy server. `launcher` is a command that runs it, such as the simulator."""
    with tempfile.NamedTemporaryFile(prefix="vllm-", suffix=".log") as log:
        port = _free_port()
        command = [*launcher, VLLM, "serve", model, "--host", HOST, "--port", port, *args]
        process = subprocess.Popen(
            [str(part) for part in command], stdout=log, stderr=log, start_new_session=True
        )
        try:
            server = Server(port, Path(log.name), process)
            deadline = time.monotonic() + START_SECONDS
            while not server.is_healthy():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ServerError(f"vllm serve did not start:\n{server.log}")
                time.sleep(0.25)
            yield server
        finally:
            _stop(process)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_SECONDS)
    # The engine and its workers share the server's process group, and can outlive it.
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
