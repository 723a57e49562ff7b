"""Mamba's projections, as vLLM's own models and loader build and fill them."""

import pytest

from blockfp8.convert import Conversion
from blockfp8.convert.target import Request
from tests import oracle
from tests.checkpoint.forms import read_config, read_tensors
from tests.serving.models import random_model
from tests.serving.ranks import assert_serves, checkpoint_weight

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 128, "num_hidden_layers": 2}
MIXER = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 64}
MODELS = {
    "granitemoehybrid": MIXER
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0}
    | {"shared_intermediate_size": 128},
    "falcon_h1": MIXER | {"mamba_d_ssm": 256},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 4}
    | {"num_key_value_heads": 4, "head_dim": 64},
}


def first_mixer(folder, **options):
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
    from vllm.model_executor.model_loader import get_model

    config = EngineArgs(
        str(folder),
        quantization="blockfp8",
        dtype="float32",
        skip_tokenizer_init=True,
        max_model_len=64,
        additional_config={"blockfp8": options},
    ).create_engine_config()
    with set_current_vllm_config(config):
        model = get_model(vllm_config=config)
    return next(each for each in model.modules() if isinstance(each, MambaMixer2))


@pytest.mark.parametrize("kind", MODELS)
def test_they_are_quantized_unless_the_checkpoints_name_spares_them(vllm_config, tmp_path, kind):
    random_model(kind, **SIZES | MODELS[kind]).save_pretrained(tmp_path)
    stored = read_tensors(tmp_path)
    into, out_of = (stored[f"model.layers.0.mamba.{way}_proj.weight"] for way in ("in", "out"))
    mixer = first_mixer(tmp_path, ignore=["layers.0.mamba.out_proj"])
    assert_serves(mixer.in_proj, oracle.rounded(into, (128, 128)).float())
    assert mixer.out_proj.weight.equal(out_of)

    conversion = Conversion(str(tmp_path), out := tmp_path / "out", Request("fp8"))
    conversion.run(workers=1, advance=lambda size: None)
    assert "every number of ranks" in conversion.output.target.notes[-1]
    mixer = first_mixer(out)
    assert_serves(mixer.out_proj, oracle.rounded(out_of, (128, 128)).float())
    assert mixer.in_proj.weight.equal(into)
    assert mixer.in_proj.prefix in read_config(out)["quantization_config"]["modules_to_not_convert"]


@pytest.mark.parametrize("scale_name", ["weight_scale", "weight_scale_inv"])
def test_one_group_is_repeated_on_two_ranks(as_rank, scale_name):
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

    width, state, heads = 320, 48, 4
    weight = checkpoint_weight(2 * width + 2 * state + heads, 128)
    gate, x, b, c, dt = weight.dequantize().split([width, width, state, state, heads])
    for rank in range(2):
        config = as_rank(rank, 2)
        config.plan.scale_name = scale_name
        sizes = {"num_heads": heads, "head_dim": width // heads, "n_groups": 1}
        layer = MambaMixer2(
            128, state, 4, width, True, False, **sizes, quant_config=config, prefix="0.mixer"
        ).in_proj
        for name, tensor in ("weight", weight.values), (scale_name, weight.scales):
            getattr(layer, name).weight_loader(getattr(layer, name), tensor)
        own_gate, own_x, own_dt = (part.chunk(2)[rank] for part in (gate, x, dt))
        assert_serves(layer, own_gate, own_x, b, c, own_dt)
