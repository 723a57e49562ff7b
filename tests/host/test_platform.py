"""When the host platform is chosen, and what it does to vLLM's settings."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from blockfp8.host import detect
from evals.server import serve
from tests.serving.models import random_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM runs on the GPU"),
]

HOST = "blockfp8.host.platform.HostPlatform"


def test_yields_to_a_built_in_platform(monkeypatch):
    assert detect() == HOST
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    assert detect() is None


@pytest.mark.parametrize(
    ("name", "body", "want"),
    [("active", "return 'a.B'", None), ("idle", "return None", HOST), ("broken", "1 / 0", HOST)],
)
def test_yields_to_another_plugin_that_is_active(tmp_path, monkeypatch, name, body, want):
    (tmp_path / f"{name}_plugin.py").write_text(f"def probe(): {body}")
    metadata = tmp_path / f"{name}_plugin-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {name}_plugin\nVersion: 1")
    (metadata / "entry_points.txt").write_text(f"[vllm.platform_plugins]\nx = {name}_plugin:probe")
    monkeypatch.syspath_prepend(tmp_path)
    assert detect() == want


def test_an_empty_device_list_does_not_enable_triton():
    code = "from vllm.triton_utils import HAS_TRITON; assert not HAS_TRITON"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0


@pytest.mark.parametrize(
    ("settings", "mode"),
    [
        ({}, "NONE"),
        ({"optimization_level": 0}, "NONE"),
        ({"optimization_level": 3}, "DYNAMO_TRACE_ONCE"),
        ({"compilation_config": {"mode": 3}}, "DYNAMO_TRACE_ONCE"),
    ],
)
def test_compiles_only_on_request(settings, mode):
    from vllm.config import VllmConfig

    assert VllmConfig(**settings).compilation_config.mode.name == mode


@pytest.mark.parametrize(("binding", "executor"), [(None, "uni"), ("0", "mp")])
def test_a_worker_gets_its_own_process_only_to_bind_threads(monkeypatch, binding, executor):
    from vllm.config import VllmConfig

    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    monkeypatch.delenv("VLLM_CPU_OMP_THREADS_BIND", raising=False)
    if binding:
        monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", binding)
    assert VllmConfig().parallel_config.distributed_executor_backend == executor


def test_ctrl_c_stops_a_server_cleanly(tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    sizes = "--max-model-len", 64, "--kv-cache-memory-bytes", "8M"
    with serve(tmp_path, "--skip-tokenizer-init", *sizes) as server:
        helpers = psutil.Process(server.process.pid).children(recursive=True)
        before = server.log
        os.killpg(server.process.pid, signal.SIGINT)  # as a terminal sends it
        assert server.process.wait() == 0
        # Python reports a leak from a process of its own, which ends last.
        psutil.wait_procs(helpers, timeout=10)
        log = server.log.removeprefix(before)
        assert "Application shutdown complete" in log
        assert [word for word in ("force kill", "leaked", "Traceback") if word in log] == []


@pytest.mark.parametrize(
    ("needs", "message"),
    [
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype"),
        ({"head_size": 72}, "head_size"),
        ({"use_non_causal": True}, "non-causal"),
        ({"attn_type": "encoder_only"}, "encoder_only"),
        ({"use_mla": True, "use_sparse": True}, "sparse"),
        ({"use_mla": True, "has_sliding_window": True}, "sliding window"),
        ({"use_mla": True, "kv_cache_dtype": "fp8"}, "kv_cache_dtype"),
    ],
)
def test_refuses_attention_by_name(needs, message):
    from vllm.platforms import current_platform
    from vllm.v1.attention.selector import AttentionSelectorConfig

    plain = AttentionSelectorConfig(64, torch.bfloat16, "auto", None)
    with pytest.raises(ValueError, match=message):
        current_platform.get_attn_backend_cls(None, plain._replace(**needs))
