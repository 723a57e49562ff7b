"""Runs a GPU backend's start-up cases in this process, for compute-sanitizer to watch."""

import sys

import torch

from blockfp8.ops.selection import BACKENDS
from blockfp8.selftest.subject import Subject
from blockfp8.selftest.suites import cases


def main(name: str) -> None:
    backend, gpu = BACKENDS[name], torch.device("cuda")
    if reason := backend.load():
        sys.exit(reason)
    for variant in backend.variants(gpu):
        torch.manual_seed(0)
        for case in cases(Subject(backend, variant, gpu), "short"):
            if "CUDA graph" not in case.name:  # a capture needs torch's caching allocator
                print(f"passed {variant.name}, {case.name}: {case.run():.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
