"""Where `convert` writes, and what it leaves when it is stopped."""

import errno
import fcntl
import json
import os
import resource
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.convert import Conversion
from blockfp8.convert.target import Request
from tests.checkpoint.forms import edit_tensors, read_tensors, toy_folder
from tests.cli.converting import convert

WRITTEN = {"README.md", "config.json", "model.safetensors"}


def test_it_never_overwrites(source, out):
    toy_folder(source)
    convert(source, out, "fp8")
    before = (out / "model.safetensors").read_bytes()
    for taken in out, source, out / "model.safetensors":
        assert "never overwrites" in convert(source, taken, "bf16", exit_code=1)
    assert (out / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("spelling", ["~/out", ".", "../link"])
def test_an_empty_folder_is_filled_and_stays_the_same_folder(source, out, spelling, monkeypatch):
    toy_folder(source)
    (out / "lost+found").mkdir(parents=True)
    out.chmod(0o700)
    (out.parent / "link").symlink_to(out)
    monkeypatch.setenv("HOME", str(out.parent))
    monkeypatch.chdir(out)
    before = out.stat()
    convert(source, spelling, "fp8")
    assert os.path.samestat(out.stat(), before) and mode(out) == 0o700
    assert {path.name for path in out.iterdir()} == {*WRITTEN, "lost+found"}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_nothing_is_open_to_more_users_than_its_original(source, out):
    def look(size):
        assert mode(out.with_name("out.partial-blockfp8")) & 0o077 == 0

    toy_folder(source)
    (source / "notes").mkdir()
    for name in ".env", "tokenizer.json", "notes/plan.txt":
        (source / name).touch()
    modes = {".": 0o750, "notes": 0o700, ".env": 0o600, "model.safetensors": 0o640}
    modes |= {"tokenizer.json": 0o644, "config.json": 0o644}
    for name, each in modes.items():
        (source / name).chmod(each)
    (source / "model.safetensors").rename(source / "model-00001-of-00001.safetensors")
    before = os.umask(0o022)
    try:
        Conversion(str(source), out, Request("fp8")).run(1, look)
    finally:
        os.umask(before)
    assert {name: mode(out / name) for name in modes} == modes


def test_a_failure_leaves_an_empty_folder_empty(source, out):
    edit_tensors(source, {name: tensor / 0 * 0 for name, tensor in toy_folder(source).items()})
    out.mkdir()
    assert "holds NaN" in convert(source, out, "fp8", exit_code=1)
    assert not list(out.iterdir())


def test_a_failure_to_move_the_last_file_takes_the_others_back(source, out, monkeypatch):
    def rename(path, target):
        if path.name == "config.json":
            raise OSError("the disk is gone")
        os.rename(path, target)  # noqa: PTH104

    toy_folder(source)
    out.mkdir()
    monkeypatch.setattr(Path, "rename", rename)
    assert "the disk is gone" in convert(source, out, "fp8", exit_code=1)
    assert not list(out.iterdir())


@pytest.mark.parametrize("has_locks", [True, False])
@pytest.mark.parametrize("exists", [False, True])
def test_a_second_run_is_refused_at_once_and_the_first_goes_on(
    source, out, monkeypatch, exists, has_locks
):
    def start_another(size):
        with pytest.raises(CheckpointError, match=f"conversion {'is' if has_locks else 'may be'}"):
            Conversion(str(source), out, Request("bf16")).run(1, pytest.fail)

    def no_locks(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", no_locks)
    toy_folder(source, layers=1)
    if exists:
        out.mkdir()
    Conversion(str(source), out, Request("fp8")).run(1, start_another)
    assert {path.name for path in out.iterdir()} == WRITTEN
    assert any(name.endswith("_scale_inv") for name in read_tensors(out))


def start(source, out, **options):
    command = [sys.executable, "-m", "blockfp8", "convert", source, out, "--format", "fp8"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def large_folder(folder, layers):
    """Its weights are holes in a file: 8 MiB of zeros each."""
    toy_folder(folder, layers=0)
    size = 2 * 2048 * 2048
    entries = {
        f"model.layers.{layer}.mlp.up_proj.weight": {
            "dtype": "BF16",
            "shape": [2048, 2048],
            "data_offsets": [layer * size, (layer + 1) * size],
        }
        for layer in range(layers)
    }
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + layers * size)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interruption_leaves_nothing_that_looks_complete(source, out, ending):
    large_folder(source, layers=400)
    process = start(source, out, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    while not any(out.parent.glob("out.partial-*/*/*.safetensors")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    process.send_signal(ending)
    assert "Traceback" not in process.communicate()[1] and process.returncode
    assert not out.exists() and not any(out.parent.glob("out*/**/config.json"))
    assert any(out.parent.glob("out*")) == (ending == signal.SIGKILL)
    toy_folder(source)
    convert(source, out, "fp8")
    assert list(out.parent.glob("out*")) == [out]


@pytest.mark.slow
def test_a_write_that_fails_leaves_nothing(source, out):
    large_folder(source, layers=2)
    limit = (5 << 20,) * 2
    process = start(
        source, out, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    assert "error: [Errno 27] File too large" in process.communicate()[1]
    assert process.returncode == 1 and list(out.parent.iterdir()) == [source]


@pytest.mark.slow
def test_memory_is_flat_at_ten_times_the_size(source, tmp_path):
    peaks = []
    for layers in 10, 100:
        large_folder(source, layers)
        command = [sys.executable, "-c", PEAK, "convert", source, tmp_path / str(layers)]
        result = subprocess.run([*command, "--format", "fp8"], capture_output=True, check=True)
        peaks.append(int(result.stdout.split()[-2]))
    assert peaks[1] - peaks[0] < 100 << 10  # KiB, for 720 MiB more of weights


PEAK = """
import atexit, re
atexit.register(lambda: print(re.search("VmHWM.*", open("/proc/self/status").read())[0]))
from blockfp8.cli import app
app()
"""
