"""vLLM's CUDA code with no GPU: which kernels a forward pass asks for. None of them runs."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.paths import ROOT
from tests.serving.cuda_stand_in.models import TOKENS, VOCABULARY

pytestmark = pytest.mark.slow  # they need `make cuda`

CARDS = [(90, "cutlass"), (120, "cutlass"), (89, "triton")]

# The calls that two layers make. Attention is skipped, and with it MLA's kv_b_proj.
CALLS = {
    "qwen3": {"linear": 8},
    "qwen3_moe": {"linear": 4, "experts": 2},
    "deepseek_v3": {"linear": 10, "experts": 1},  # a dense layer, then one with a shared expert
}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Gives the report of run.py for a card. vLLM caches its card, so each takes a process."""
    driver = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", driver / "libcuda.so.1", source], check=True)
    libraries = filter(None, [str(driver), os.environ.get("LD_LIBRARY_PATH")])
    environment = os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        "CUDA_VISIBLE_DEVICES": "",  # vLLM then keeps Triton, though it finds no driver
        "VLLM_USE_DEEP_GEMM": "0",  # its ops take no meta tensors
    }

    @cache
    def run(sm):
        folder = tmp_path_factory.mktemp(f"sm{sm}")
        cases = [f"{kind}:blockfp8" for kind in CALLS] + (["deepseek_v3"] if sm == 90 else [])
        command = [sys.executable, "-m", "tests.serving.cuda_stand_in.run", folder, str(sm), *cases]
        subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=600)
        return json.loads((folder / "report.json").read_text())

    return run


def ours(ops):
    return {name: count for name, count in ops.items() if name.startswith("blockfp8")}


@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.parametrize(("sm", "backend"), CARDS)
def test_every_quantized_layer_runs_on_the_cards_backend(report, sm, backend, kind):
    run = report(sm)["runs"][f"{kind}:blockfp8"]
    assert ours(run["ops"]) == {f"blockfp8::{backend}_{op}": n for op, n in CALLS[kind].items()}
    assert run["logits"] == [TOKENS, VOCABULARY]


@pytest.mark.parametrize(("sm", "backend"), CARDS)
def test_only_the_chosen_backend_has_its_startup_check_and_only_once(report, sm, backend):
    assert report(sm)["checked"] == [backend]


@pytest.mark.parametrize(("sm", "backend"), CARDS)
def test_vllms_warm_up_runs_one_job_for_each_shape_on_triton(report, sm, backend):
    jobs = report(sm)["runs"]["qwen3_moe:blockfp8"]["warmed"]
    assert sorted(jobs) == ["ExpertsWarmup", "LinearWarmup", "LinearWarmup"] * (backend == "triton")


def test_benchs_peers_reach_vllms_kernels(report):
    peers = report(90)["peers"]
    assert "_C::cutlass_scaled_mm" in peers["cutlass"]
    assert any("marlin_gemm" in op for op in peers["marlin"])
    assert "vllm::fused_experts" in peers["fused_moe"]


def test_without_the_flag_vllm_uses_its_own_fp8(report):
    run = report(90)["runs"]["deepseek_v3"]
    assert {"Fp8LinearMethod", "Fp8MoEMethod"} <= set(run["methods"])
    assert "_C::cutlass_scaled_mm" in run["ops"]
    assert not ours(run["ops"])


def test_the_host_platform_stays_inactive(report):
    assert report(90)["platform"] == "vllm.platforms.cuda"
    assert report(90)["host_modules"] == []
