import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def models_inspected_here(monkeypatch):
    """vLLM would start a process for each new architecture, which takes longer than most tests."""
    from vllm.model_executor.models import registry

    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())


@pytest.fixture(scope="module")
def vllm_config(tmp_path_factory):
    """Lets vLLM's layer classes be built outside an engine. Its module must start none."""
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

    config = VllmConfig()
    with set_current_vllm_config(config):
        store = tmp_path_factory.mktemp("group") / "store"
        distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        distributed.initialize_model_parallel()
        init_workspace_manager(torch.device(config.device_config.device))
        yield config
    reset_workspace_manager()
    distributed.cleanup_dist_env_and_memory()


@pytest.fixture
def as_rank(vllm_config, monkeypatch):
    """Makes this process one rank of a tensor-parallel group. Returns a config to build with."""
    from vllm.distributed import get_tp_group

    from blockfp8.checkpoint.scheme import Scheme
    from blockfp8.serving.config import BlockFp8Config

    def as_rank(rank, ranks, source="fp8"):
        monkeypatch.setattr(get_tp_group(), "rank_in_group", rank)
        monkeypatch.setattr(get_tp_group(), "world_size", ranks)
        vllm_config.compilation_config.static_forward_context.clear()  # names are used again
        return BlockFp8Config(Scheme() if source == "fp8" else None)

    return as_rank


@pytest.fixture
def log(caplog):
    logger = logging.getLogger("blockfp8.serving")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
