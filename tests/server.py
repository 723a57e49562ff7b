"""Runs `vllm serve` for the length of a `with` block."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOST = "127.0.0.1"
START_SECONDS = 600
STOP_SECONDS = 30


@dataclass(frozen=True)
class Server:
    port: int
    log_path: Path

    @property
    def url(self):
        return f"http://{HOST}:{self.port}"

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def is_healthy(self):
        connection = HTTPConnection(HOST, self.port, timeout=5)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()


@contextmanager
def serve(model, *args):
    """Yields a healthy Server. If it does not start, raises RuntimeError with its log."""
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        server = Server(_free_port(), Path(log.name))
        vllm = Path(sys.executable).with_name("vllm")
        command = [vllm, "serve", model, "--host", HOST, "--port", server.port, *args]
        process = subprocess.Popen(
            [str(part) for part in command], stdout=log, stderr=log, start_new_session=True
        )
        try:
            deadline = time.monotonic() + START_SECONDS
            while not server.is_healthy():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"vllm serve did not start:\n{server.log}")
                time.sleep(0.25)
            yield server
        finally:
            _stop(process)


def _free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def _stop(process):
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_SECONDS)
    # The engine and its workers share the server's process group, and can outlive it.
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
