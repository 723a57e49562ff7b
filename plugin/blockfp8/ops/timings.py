"""Keeps the tuner's timings, so that every start with one card and build picks the same kernels."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from blockfp8.ops.choice import Timings
from blockfp8.ops.warmup import Warmup
from blockfp8.selftest.startup import cache_folder


class TimingsFile:
    """For one shape of layer. If the cache cannot be written, each start measures again."""

    def __init__(self, job: Warmup, most_tokens: int) -> None:
        chooser = job.chooser
        gemms = [(str(gemm.operands), *gemm[2:]) for gemm in chooser.gemms]
        self.shape = f"{gemms} {[variant.name for variant in chooser.variants]} {most_tokens}"
        name = hashlib.sha256(self.shape.encode()).hexdigest()[:16]
        self._path = cache_folder(chooser.backend, chooser.device) / "timings" / f"{name}.json"

    def read(self) -> Timings | None:
        with suppress(OSError, ValueError):
            return {
                int(tokens): each for tokens, each in json.loads(self._path.read_text()).items()
            }
        return None

    def offer(self, timings: Timings) -> Timings:
        """Of the processes that measured side by side, all take the first one's."""
        with suppress(OSError), tempfile.TemporaryDirectory(dir=self._folder()) as folder:
            os.link(self._draft(folder, timings), self._path)
        return self.read() or timings

    def replace(self, timings: Timings) -> None:
        with suppress(OSError), tempfile.TemporaryDirectory(dir=self._folder()) as folder:
            self._draft(folder, timings).replace(self._path)

    def _folder(self) -> Path:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return self._path.parent

    @staticmethod
    def _draft(folder: str, timings: Timings) -> Path:
        """No reader must meet half a file."""
        draft = Path(folder, "draft")
        draft.write_text(json.dumps(timings))
        return draft
