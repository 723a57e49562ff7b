"""A model as vLLM's real loader builds and fills it, with no engine to run it."""

from contextlib import contextmanager
from tempfile import TemporaryDirectory

import pytest
import torch

from tests.engine import one_full_collection


@contextmanager
def loaded(folder, quantization="blockfp8", **changes):
    """It is never run, so the host platform need not refuse what it could not run."""
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model
    from vllm.v1.attention.backend import AttentionBackend
    from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

    settings = {"dtype": "bfloat16", "max_model_len": 64, "max_num_batched_tokens": 64}
    settings |= {"max_num_seqs": 2, "skip_tokenizer_init": True, "enforce_eager": True}
    with pytest.MonkeyPatch.context() as patch, TemporaryDirectory() as store:
        if not torch.cuda.is_available():
            from blockfp8.host.mla import HostMLA
            from blockfp8.host.platform import HostPlatform

            settings["dtype"] = "float32"
            patch.setattr(AttentionBackend, "validate_configuration", lambda **_: [])
            patch.setattr(HostMLA, "is_sparse", True)
            patch.setattr(HostPlatform, "uses_standalone_cpu_model_runner", lambda _: False)
        arguments = EngineArgs(str(folder), quantization=quantization, **settings | changes)
        config = arguments.create_engine_config()
        with set_current_vllm_config(config), one_full_collection():
            try:
                distributed.init_distributed_environment(1, 0, f"file://{store}/file", 0, "gloo")
                distributed.initialize_model_parallel()
                init_workspace_manager(torch.device(config.device_config.device))
                yield get_model(vllm_config=config)
            finally:
                reset_workspace_manager()
                distributed.cleanup_dist_env_and_memory()
