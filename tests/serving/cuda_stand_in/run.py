"""Loads models on a stand-in GPU, runs a forward pass of each, and reports what was dispatched.

python -m tests.serving.cuda_stand_in.run FOLDER SM KIND[:QUANTIZATION]...
"""

import gc
import json
import sys
from pathlib import Path
from unittest import mock

import torch

from tests.serving.cuda_stand_in import card
from tests.serving.cuda_stand_in.models import TOKENS, save_config
from tests.serving.cuda_stand_in.tensors import stand_in_tensors


def main(folder, sm, *cases):
    gc.disable()  # collections over all that vLLM imports would take a third of the time
    card.install(divmod(int(sm), 10))
    from vllm.platforms import current_platform
    from vllm.v1.worker.workspace import init_workspace_manager

    adapt_vllm_to_meta_tensors()
    init_workspace_manager(torch.device("meta"))
    with mock.patch("blockfp8.backends.selection.startup_fault", return_value=None) as check:
        runs = {case: run(Path(folder) / case, *case.split(":")) for case in cases}
    report = {
        "platform": type(current_platform).__module__,
        "host_modules": [name for name in sys.modules if name.startswith("blockfp8.host.")],
        "checked": [backend.name for (backend, _), _ in check.call_args_list],
        "runs": runs,
        "peers": call_peers() if sm == "90" else None,
    }
    (Path(folder) / "report.json").write_text(json.dumps(report))


def call_peers():
    from blockfp8 import FP8Tensor
    from blockfp8.measure import vllm_peers
    from blockfp8.measure.timing import Effort

    def weight(*stack):
        values = torch.empty(*stack, 256, 256, dtype=torch.float8_e4m3fn, device="cuda")
        return FP8Tensor(values, torch.empty(*stack, 2, 2, device="cuda"))

    with stand_in_tensors() as ops:
        x = torch.empty(3, 256, dtype=torch.bfloat16, device="cuda")
        routing = [x.new_empty(3, 2, dtype=torch.int32)], x.new_empty(3, 2, dtype=torch.float32)
        peers = {
            "cutlass": vllm_peers.cutlass(weight(), Effort(1, 0))(x),
            "marlin": vllm_peers.marlin(weight(), Effort(1, 0))(x),
            "fused_moe": vllm_peers.fused_moe(weight(4), weight(4), x, *routing),
        }
        called = {}
        for name, calls in peers.items():
            ops.clear()
            assert calls[0]().shape == x.shape
            called[name] = list(ops)
    return called


def adapt_vllm_to_meta_tensors():
    from vllm.model_executor.layers.fused_moe.runner import moe_runner
    from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    # These two only write or read values.
    mock.patch.object(DummyModelLoader, "load_weights").start()
    mock.patch.object(BaseKVCacheMethod, "process_weights_after_loading").start()
    # These ops hide a whole MoE layer from torch.compile, and their fakes would skip it.
    torch.ops.vllm.moe_forward = moe_runner._moe_forward
    torch.ops.vllm.moe_forward_shared = moe_runner._moe_forward_shared


def warm_up_ours(registry):
    from blockfp8.serving.warmup import BlockFp8Triton

    for kernel in [
        each for each in registry._registrations if not isinstance(each, BlockFp8Triton)
    ]:
        del registry._registrations[kernel]  # vLLM's own would compile
    with mock.patch.object(
        BlockFp8Triton, "compile", autospec=True, side_effect=BlockFp8Triton.compile
    ) as spy:
        registry.warmup()
    return [type(job).__name__ for (_, job), _ in spy.call_args_list]


def run(folder, kind, quantization=None):
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.model_loader import get_model
    from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
    from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

    folder.mkdir()
    save_config(folder, kind)
    config = EngineArgs(
        str(folder),
        quantization=quantization,
        load_format="dummy",
        enforce_eager=True,
        skip_tokenizer_init=True,
    ).create_engine_config()
    config.load_config.device = "meta"
    gc.freeze()  # vLLM asks for more of them as it loads

    with set_current_vllm_config(config):
        init_worker_distributed_environment(config, 0, f"file://{folder}/store", 0, "gloo")
        with stand_in_tensors() as ops, torch.inference_mode():
            with (registry := JitWarmupRegistry(config)).activate():
                model = get_model(vllm_config=config)
            warmed = warm_up_ours(registry)
            tokens = torch.arange(TOKENS, device="cuda")
            ops.clear()
            # With no attention metadata, as in the pass with which vLLM measures memory.
            with set_forward_context(None, config, num_tokens=TOKENS):
                logits = model.compute_logits(model(tokens, positions=tokens))
    destroy_model_parallel()
    destroy_distributed_environment()
    methods = [type(m.quant_method).__name__ for m in model.modules() if hasattr(m, "quant_method")]
    return {"ops": ops, "methods": methods, "logits": list(logits.shape), "warmed": warmed}


if __name__ == "__main__":
    main(*sys.argv[1:])
