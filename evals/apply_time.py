"""Times a layer's `apply`, which some models call uncompiled, beside a direct call of its op.

The layers are as small as can be, so that nearly all of the time is Python's and the dispatcher's.
"""

import tempfile
from functools import partial
from typing import Any

import torch
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config

from blockfp8.backends.base import Backend, ExpertsCall, Packed, Routes
from blockfp8.backends.variants import Launch
from blockfp8.measure.timing import Call, interleaved_medians, sampler
from blockfp8.ops.selection import USUAL_OPERANDS
from blockfp8.serving.config import BlockFp8Config
from evals.command import print_table

SIZE = 128


def load_dummy_weights(layer: Any) -> Any:
    """Returns the layer's method. New parameters hold whatever was in their memory."""
    for parameter in layer.parameters():
        parameter.data.fill_(1)
    layer.quant_method.process_weights_after_loading(layer)
    return layer.quant_method


def fastest_launch(backend: Backend) -> Launch:
    return Launch(backend.variants(torch.device("cpu"))[0], USUAL_OPERANDS)


def linear_calls(x: torch.Tensor) -> tuple[Call, Call]:
    from vllm.model_executor.layers.linear import ReplicatedLinear

    layer = ReplicatedLinear(
        SIZE,
        64,
        bias=False,
        params_dtype=x.dtype,
        quant_config=BlockFp8Config(),
        prefix="layers.0.fc",
    )
    method = load_dummy_weights(layer)
    weight = Packed(layer.weight, layer.weight_scale_inv)
    op = partial(method.backend.linear, x, weight, fastest_launch(method.backend))
    return partial(method.apply, layer, x, None), op


def experts_calls(x: torch.Tensor) -> tuple[Call, Call]:
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    options = {
        "params_dtype": x.dtype,
        "quant_config": BlockFp8Config(),
        "prefix": "layers.0.experts",
    }
    layer = FusedMoEFactory(2, 1, SIZE, SIZE, **options).routed_experts
    method, ids, weights = load_dummy_weights(layer), torch.full((1, 1), -1).int(), torch.ones(1, 1)
    gate_up = Packed(layer.w13_weight, layer.w13_weight_scale_inv)
    down, launches = (
        Packed(layer.w2_weight, layer.w2_weight_scale_inv),
        2 * (fastest_launch(method.backend),),
    )
    call = ExpertsCall(x, Routes(ids, 2), weights, gate_up, down, "silu", launches, x.clone())
    op = partial(method.backend.fused_experts, call)
    return partial(method.apply, layer, x, weights, ids), op


def main() -> None:
    config = VllmConfig()
    config.load_config.load_format = "dummy"
    rows = [["", "apply µs", "op µs", "ratio"]]
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        with torch.device(config.device_config.device), torch.inference_mode():
            x = torch.ones(1, SIZE, dtype=torch.bfloat16)
            layers = {"linear": linear_calls(x), "experts": experts_calls(x)}
        with torch.inference_mode():
            for name, calls in layers.items():
                by_clock = (sampler([call], torch.device("cpu")) for call in calls)
                samplers = dict(zip(("apply", "op"), by_clock, strict=True))
                apply, op = interleaved_medians(samplers, candidate_seconds=1).values()
                rows.append([name, f"{apply * 1e6:.1f}", f"{op * 1e6:.1f}", f"{apply / op:.2f}"])
        distributed.cleanup_dist_env_and_memory()
    print_table(rows)


if __name__ == "__main__":
    main()
