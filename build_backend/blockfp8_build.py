"""scikit-build-core's hooks, with CUTLASS and nvcc asked for only where a GPU needs them."""

import os
import re
import shutil
import subprocess
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpu_families import gpu_families
from scikit_build_core import build
from scikit_build_core.build import (  # noqa: F401 (hooks that need no change)
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

Settings = dict[str, Any] | None

OLDEST_NVCC = 12, 9  # the first with targets for a whole family, such as sm_100f


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *_requirements()]


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *_requirements()]


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return _build(build.build_wheel, wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return _build(build.build_editable, wheel_directory, config_settings, metadata_directory)


def _requirements() -> list[str]:
    """torch is not in `requires`: pip would find its cuda-toolkit there, and skip our extras."""
    groups = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["dependency-groups"]
    if not gpu_families():
        return groups["torch"]
    return groups["torch"] + groups["cutlass"] + ([] if _system_nvcc() else groups["nvcc"])


def _system_nvcc() -> str | None:
    if named := os.environ.get("CUDACXX"):
        return named
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    for nvcc in filter(None, map(shutil.which, ("nvcc", str(toolkit / "bin/nvcc")))):
        banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
        release = re.search(r"release (\d+)\.(\d+)", banner)
        if release and (int(release[1]), int(release[2])) >= OLDEST_NVCC:
            return nvcc
    return None


def _build(hook: Callable[..., str], folder: str, settings: Settings, metadata: str | None) -> str:
    if not (families := gpu_families()):
        print("blockfp8: building the CPU kernels. There is no Hopper or Blackwell to build for.")
        return hook(folder, settings, metadata)

    names = ", ".join(f"sm{family}" for family in families)
    print(f"blockfp8: building the CPU kernels, and the CUTLASS ones for {names}.", flush=True)
    defines = {"BLOCKFP8_CUDA": "ON", "BLOCKFP8_ARCHITECTURES": ";".join(map(str, families))}
    if nvcc := _system_nvcc():
        defines["CMAKE_CUDA_COMPILER"] = nvcc
    ours = {f"cmake.define.{name}": value for name, value in defines.items()}
    try:
        return hook(folder, ours | (settings or {}), metadata)
    except SystemExit:  # which is how scikit-build-core reports a failure of CMake's
        raise SystemExit(
            f"blockfp8's build for {names} failed, for the reason above. CUDACXX names another "
            "nvcc. To go without the CUTLASS kernels and serve on the slower Triton ones, install "
            "again with BLOCKFP8_CUTLASS=0."
        ) from None
