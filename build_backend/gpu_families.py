"""Which GPUs the CUTLASS kernels are built for. The Makefile runs this file to ask the same."""

import os
import re
import subprocess

# By the major number of a compute capability. Other GPUs run on Triton, which needs no build.
FAMILIES = {9: 90, 10: 100, 12: 120}
# The names that torch takes in TORCH_CUDA_ARCH_LIST.
_NAMED = {"Hopper": [9], "Blackwell": [10, 12], "Rubin": [10]}
_OTHERS = r"(Kepler|Maxwell|Pascal|Volta|Turing|Ampere|Ada)(\+Te(sl|gr)a)?|Blackwell\+Tegra"


def gpu_families() -> list[int]:
    switch = os.environ.get("BLOCKFP8_CUTLASS")
    if switch == "0":
        return []
    if switch:
        raise SystemExit(f"BLOCKFP8_CUTLASS is {switch!r}, but takes only 0, which leaves it out.")
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    entries = _local_capabilities() if listed in ([], ["native"]) else listed
    majors = {major for entry in entries for major in _majors(entry)}
    return [family for major, family in FAMILIES.items() if major in majors]


def _majors(entry: str) -> list[int]:
    if capability := re.fullmatch(r"(\d+)\.\d[af]?(\+PTX)?", entry):
        return [int(capability[1])]
    if entry in _NAMED or re.fullmatch(_OTHERS, entry):
        return _NAMED.get(entry, [])
    raise SystemExit(f"TORCH_CUDA_ARCH_LIST has {entry!r}, which is no capability such as 9.0.")


def _local_capabilities() -> list[str]:
    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True).stdout
    except OSError:
        return []
    return re.findall(r"^\d+\.\d$", listing, re.MULTILINE)


if __name__ == "__main__":
    print(*gpu_families())
