"""What `inspect` foresees, against what vLLM's own models load and its own planner counts.

This process is each rank in turn, so that any layout can be loaded on one core.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from blockfp8.measure.inspection import inspect_model
from blockfp8.measure.kv_cache import KVCache
from blockfp8.measure.served import open_servable
from blockfp8.measure.sharding import Layout, Sharding
from tests.serving.models import MOE_MODELS, random_model
from tests.serving.served import weight_bytes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="plans the host platform's cache"),
]

LENGTH, BATCH, KV_BYTES = 2048, 128, 1 << 26
SIZES = {"num_hidden_layers": 4, "head_dim": 64, "max_position_embeddings": LENGTH}
SIZES |= {"vocab_size": 2048}
MIXER = {"mamba_n_heads": 6, "mamba_d_head": 64, "mamba_d_state": 64, "mamba_n_groups": 2}
MODELS = MOE_MODELS | {
    "llama": {"tie_word_embeddings": True, "num_hidden_layers": 5},
    "gemma3_text": {"sliding_window": 96, "num_hidden_layers": 7},
    "granitemoe": {"num_local_experts": 5, "head_dim": 48},
    "mixtral": {"num_local_experts": 4},
    "qwen3_next": MOE_MODELS["qwen3_moe"]
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "granitemoehybrid": MIXER
    | {"layer_types": ["mamba", "attention", "mamba"] * 2, "num_hidden_layers": 6}
    | {"num_local_experts": 0}
    | {"shared_intermediate_size": 256, "head_dim": 48},
}
LAYOUTS = [
    ("llama", Layout(pp=3)),
    ("deepseek_v3", Layout(tp=2, dp=2, ep=True)),
    ("granitemoehybrid", Layout(tp=2)),
]
MORE_LAYOUTS = [
    ("qwen3_next", Layout(tp=2)),
    ("gemma3_text", Layout(pp=2)),
    ("qwen3_moe", Layout(tp=2, pp=2, dp=2)),
    ("qwen3_moe", Layout(tp=4, ep=True)),
    ("deepseek_v3", Layout(tp=4, pp=2)),
    ("granitemoe", Layout(tp=2, pp=2, ep=True)),
    ("mixtral", Layout(pp=2)),
    ("granitemoehybrid", Layout(tp=2, pp=2)),
]


@contextmanager
def as_one_of(rank):
    from vllm import distributed

    layout = rank.layout
    places = {
        distributed.get_tp_group(): (rank.tp, layout.tp),
        distributed.get_pp_group(): (rank.pp, layout.pp),
        distributed.get_dp_group(): (rank.dp, layout.dp),
        distributed.get_ep_group(): (rank.dp * layout.tp + rank.tp, layout.dp * layout.tp),
    }
    with pytest.MonkeyPatch.context() as patch:
        for group, (place, size) in places.items():
            own = {"rank": place, "rank_in_group": place, "world_size": size, "ranks": range(size)}
            for name, value in own.items():
                patch.setattr(group, name, value)
        # One process has no communicator, of which a dispatcher asks only its size as it is built.
        manager = SimpleNamespace(world_size=layout.dp * layout.tp)
        communicator = SimpleNamespace(all2all_manager=manager)
        patch.setattr(distributed.get_ep_group(), "device_communicator", communicator)
        # The host platform runs no convolution, and lacks the op that would reorder its weight.
        patch.setattr("vllm._cpu_ops.causal_conv1d_weight_pack", lambda weight: weight)
        yield


def load(folder, rank):
    """Returns vLLM's config, the bytes of the rank's weights, and its layers' caches."""
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model
    from vllm.platforms import current_platform
    from vllm.v1.worker.cpu.attn_utils import get_kv_cache_layer_configs

    config = EngineArgs(
        str(folder),
        quantization="blockfp8",
        dtype="bfloat16",
        skip_tokenizer_init=True,
        max_num_batched_tokens=LENGTH if "deepseek" in folder.name else BATCH,
        max_num_seqs=1,
        block_size=64,
    ).create_engine_config()
    # As on a GPU, for which `inspect` counts.
    config.scheduler_config.async_scheduling = True
    config.cache_config.mamba_ssm_cache_dtype = "auto"
    parallel = config.parallel_config
    sizes = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
    vars(parallel).update(zip((*sizes, "enable_expert_parallel"), rank.layout, strict=True))
    with as_one_of(rank), set_current_vllm_config(config):
        model = get_model(vllm_config=config)
        current_platform.update_block_size_for_backend(config)
        return config, weight_bytes(model), get_kv_cache_layer_configs(config)


def planned_tokens(config, caches):
    from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
    from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity

    config.cache_config.kv_cache_layout = "LBHNC"
    groups = get_global_kv_cache_groups(config, caches)
    plan, _ = plan_kv_cache(config, caches, [KV_BYTES] * len(caches), groups)
    return get_kv_cache_capacity(config, plan)[0]


@pytest.mark.parametrize(
    ("kind", "layout"),
    [*LAYOUTS, *(pytest.param(*each, marks=pytest.mark.long) for each in MORE_LAYOUTS)],
    ids=lambda each: each if isinstance(each, str) else "-".join(map(str, each)),
)
def test_each_ranks_weights_and_the_kv_tokens_are_as_foreseen(vllm_config, tmp_path, kind, layout):
    # vLLM alters the classes that it borrows from transformers, to read its current config.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm.config.vllm._current_vllm_config", None)
        random_model(kind, **SIZES | MODELS[kind]).save_pretrained(folder := tmp_path / kind)
    configs, loaded, caches = zip(*(load(folder, rank) for rank in layout.ranks()), strict=True)
    foreseen = [rank.total for rank in inspect_model(str(folder), layout).fit.ranks]
    cache = KVCache(Sharding(open_servable(str(folder))), layout, "auto")
    tokens = cache.tokens([KV_BYTES] * layout.pp, LENGTH, BATCH)
    want = planned_tokens(configs[0], list(caches[: layout.tp * layout.pp]))
    assert foreseen == pytest.approx(loaded, rel=0.02)
    assert tokens == pytest.approx(want, rel=1e-3)
