"""A pytest plugin for `make sanitize`: its libraries take the place of the usual ones."""

import blockfp8
from blockfp8._native import library_path
from tests.paths import ROOT

blockfp8.__path__ = [str(ROOT / "build/sanitize/lib/blockfp8"), *blockfp8.__path__]
for name in "cpu", "host":
    assert b"__asan_report" in library_path(name).read_bytes(), f"{name} is not instrumented"
