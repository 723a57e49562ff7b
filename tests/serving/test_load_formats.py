"""vLLM's other ways to bring weights to a worker."""

import shutil

import pytest
import torch

from tests.checkpoint.forms import FORMS, edit_config, edit_tensors, read_config, read_tensors
from tests.gpusim.simulator import long
from tests.serving.loading import loaded
from tests.serving.models import moe_model, random_model
from tests.serving.served import assert_same_model, ours
from tests.serving.test_dialects import ATTENTION, prepare

pytestmark = pytest.mark.slow


def with_only_the_config(source, folder):
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    return folder


@pytest.mark.parametrize(
    ("form", "settings"),
    [("deepseek", {}), long("compressed-tensors, per channel", {"tensor_parallel_size": 2})],
    ids=str,
)
def test_a_sharded_state(tmp_path, form, settings):
    source, unquantized = tmp_path / "source", [f"{ATTENTION}.k_proj"]
    want = prepare(moe_model("qwen3_moe"), source, FORMS[form], unquantized)
    edit_config(source, quantization_config=FORMS[form].config | {"ignore": unquantized})
    state = with_only_the_config(source, tmp_path / "state")
    with ours(source, **settings) as llm:
        llm.llm_engine.engine_core.save_sharded_state(str(state), max_size=2**18)
    with ours(state, load_format="sharded_state", **settings) as llm:
        assert_same_model(llm, want)


def test_a_state_that_would_be_misread_is_refused(tmp_path):
    from vllm.model_executor.model_loader import ShardedStateLoader

    def assert_refused(cause, **settings):
        with pytest.raises(ValueError, match=cause):
            loaded(state, load_format="sharded_state", **settings).__enter__()

    source = tmp_path / "source"
    prepare(random_model("qwen3", hidden_size=256, head_dim=64), source, FORMS["deepseek"])
    state = with_only_the_config(source, tmp_path / "state")
    with loaded(source) as model:
        ShardedStateLoader.save_model(model, str(state))
    for shard in list(state.glob("*.safetensors")):  # a link must be as good as the file
        shard.symlink_to(shard.rename(tmp_path / shard.name))
    options = {"blockfp8": {"backend": "reference"}}
    assert_refused("down_proj is packed in another way", additional_config=options)
    skips = read_config(source)["quantization_config"] | {"ignore": ["o_proj"]}
    edit_config(state, quantization_config=skips)
    assert_refused(r"o_proj\.\w+, which this model lacks|o_proj.weight is quantized, but not")


def test_runais_streamer(tmp_path):
    want = prepare(moe_model("qwen3_moe"), tmp_path, FORMS["deepseek"])
    with ours(tmp_path, load_format="runai_streamer") as llm:
        assert_same_model(llm, want)
    edit_tensors(tmp_path, {f"{ATTENTION}.k_proj.weight_scale_inv": None})
    with pytest.raises(ValueError, match=r"k_proj\.weight_scale_inv is missing"):
        loaded(tmp_path, load_format="runai_streamer").__enter__()


def test_tensorizer(tmp_path):
    import tensorizer

    def serialized(tensors):
        serializer = tensorizer.TensorSerializer(file := folder / "model.tensors")
        serializer.write_state_dict(tensors)
        serializer.close()
        extra = {"tensorizer_config": {"tensorizer_uri": str(file)}}
        return {"load_format": "tensorizer", "model_loader_extra_config": extra}

    want = prepare(random_model("qwen3"), source := tmp_path / "source", FORMS["deepseek"])
    tensors, folder = read_tensors(source), with_only_the_config(source, tmp_path / "config")
    with ours(folder, **serialized(tensors)) as llm:
        assert_same_model(llm, want)
    settings = serialized(tensors | {".vllm_tensorized_marker": torch.ones(1)})
    with pytest.raises(ValueError, match="would round the scales"):
        loaded(folder, **settings).__enter__()
