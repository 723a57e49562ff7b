"""Weight updates of a running engine, as a reinforcement-learning trainer makes them."""

import random
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from tests.checkpoint.forms import read_tensors
from tests.serving.models import block_linears, moe_model, random_model, save_fp8, simulate
from tests.serving.served import assert_same_model, ours

pytestmark = pytest.mark.slow

SCALE = "model.layers.1.mlp.experts.3.up_proj.weight_scale_inv"


def save(model, folder, form):
    if form == "fp8":
        save_fp8(model, folder)
    else:
        model.save_pretrained(folder)


@pytest.fixture
def trained(tmp_path_factory):
    """A new model's tensors in a random order, and what an engine with them should be."""

    def trained(form, kind="deepseek_v3"):
        model, folder = moe_model(kind), tmp_path_factory.mktemp("update")
        save(model, folder, form)
        tensors = list(read_tensors(folder).items())
        random.Random(0).shuffle(tensors)
        return tensors, simulate(model)

    return trained


@pytest.fixture
def start(tmp_path, monkeypatch):
    """An engine whose parameters must stay where they are."""

    def addresses(model):
        places = {name: parameter.data_ptr() for name, parameter in model.named_parameters()}
        return places, getattr(model.lm_head, "cpu_linear", None)  # and the host's own product

    @contextmanager
    def start(mode, form, kind="deepseek_v3"):
        monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
        save(moe_model(kind), tmp_path, form)
        with ours(tmp_path, weight_transfer_config={"backend": "inproc"}) as llm:
            before = llm.apply_model(addresses)
            yield llm
            assert llm.apply_model(addresses) == before

    return start


def buckets(tensors, size):
    return [tensors[first : first + size] for first in range(0, len(tensors), size)]


def transfer(llm, tensors, size=7):
    llm.collective_rpc("start_weight_update")
    for bucket in buckets(tensors, size):
        llm.collective_rpc("update_weights", args=({"weights": bucket},))
    llm.collective_rpc("finish_weight_update")
    llm.reset_prefix_cache()


def reload(llm, tensors):
    llm.collective_rpc("reload_weights", args=(iter(tensors),))
    llm.reset_prefix_cache()


def assert_gives_no_logits(llm, reason="half updated"):
    """They are all that is left to compute after a CUDA graph has run."""
    with pytest.raises(RuntimeError, match=reason):
        llm.apply_model(lambda model: model.compute_logits(torch.ones(1, 192)))


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize(("form", "sent"), [("fp8", ["fp8", "bf16"]), ("bf16", ["bf16"])])
def test_an_update_in_any_order_and_any_buckets(start, trained, mode, form, sent):
    with start(mode, form) as llm:
        for each in sent:
            tensors, model = trained(each)
            transfer(llm, tensors)
            assert_same_model(llm, model)
            if mode == "layerwise":  # vLLM's direct mode takes only whole models in this call
                tensors, model = trained(each)
                for bucket in buckets(tensors, 50 if each == "fp8" else 5):
                    reload(llm, bucket)
                assert_same_model(llm, model)


def test_a_layer_that_lacks_a_tensor_stops_the_model_until_it_comes(start, trained):
    tensors, model = trained("fp8", "qwen3_moe")
    with start("layerwise", "fp8", "qwen3_moe") as llm:
        for name in SCALE, "model.layers.0.self_attn.k_proj.weight":
            reload(llm, [pair for pair in tensors if pair[0] != name])
            assert_gives_no_logits(llm, f"{name} has not arrived")
            reload(llm, [pair for pair in tensors if pair[0] == name])
            assert_same_model(llm, model)


def test_a_failed_update_stops_the_model_until_one_succeeds(start, trained):
    tensors, model = trained("fp8", "qwen3_moe")
    whole = dict(tensors)
    weight, embeddings = SCALE.removesuffix("_scale_inv"), "model.embed_tokens.weight"
    with start("direct", "fp8", "qwen3_moe") as llm:
        for broken, message in [
            ({embeddings: whole[embeddings]}, "did not load"),
            ({name: each for name, each in tensors if name != SCALE}, f"{SCALE} is missing"),
            (whole | {SCALE: -whole[SCALE]}, f"{SCALE} holds a negative"),
            ({weight: whole[weight].bfloat16(), SCALE: whole[SCALE]}, "yet has the scale"),
        ]:
            with pytest.raises((RuntimeError, ValueError), match=message):
                reload(llm, broken.items())
            assert_gives_no_logits(llm)
            reload(llm, tensors)
            assert_same_model(llm, model)


def test_a_direct_update_takes_nothing_from_one_that_failed(start, trained):
    (failed, _), (tensors, model) = trained("fp8", "qwen3_moe"), trained("fp8", "qwen3_moe")
    with start("direct", "fp8", "qwen3_moe") as llm:
        for name in SCALE, "model.layers.0.self_attn.k_proj.weight":
            with pytest.raises(RuntimeError, match="did not load"):
                reload(llm, [pair for pair in failed if pair[0] == name])
            with pytest.raises(ValueError, match=f"{name} is missing"):
                reload(llm, [pair for pair in tensors if pair[0] != name])
            assert_gives_no_logits(llm)
        reload(llm, tensors)
        assert_same_model(llm, model)


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_an_update_of_part_of_an_unquantized_layer(tmp_path, monkeypatch, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    random_model("qwen2").save_pretrained(tmp_path)
    model = random_model("qwen2")  # whose q, k and v have a bias
    spared = [name for name in block_linears(model) if "self_attn" in name]
    tensors, keys = model.state_dict(), "model.layers.0.self_attn.k_proj.weight"
    options = {"blockfp8": {"ignore": ["self_attn"]}}
    transport = {"backend": "inproc"}
    with ours(tmp_path, additional_config=options, weight_transfer_config=transport) as llm:
        if mode == "layerwise":
            for pair in tensors.items():
                reload(llm, [pair])
        else:
            with pytest.raises(RuntimeError, match="did not load"):
                reload(llm, [(keys, tensors[keys])])
            reload(llm, [pair for pair in tensors.items() if pair[0] != keys])
            assert_gives_no_logits(llm, "qkv_proj.weight.k has not arrived")
            transfer(llm, list(tensors.items()), size=1)
        assert_same_model(llm, simulate(model, unquantized=spared))


def test_a_request_after_a_failed_update_says_why_it_fails(tmp_path):
    save_fp8(random_model("qwen3"), tmp_path)
    with ours(tmp_path) as llm:
        with pytest.raises(RuntimeError, match="did not load"):
            reload(llm, list(read_tensors(tmp_path).items())[:5])
        with pytest.raises(RuntimeError, match="half updated"):
            llm.generate([[1, 2, 3]], use_tqdm=False)


def test_the_sparse_disk_transfer_takes_our_loader(tmp_path):
    save_fp8(random_model("qwen3"), tmp_path)
    with ours(tmp_path, weight_transfer_config={"backend": "sparse_disk"}) as llm:
        init = {"patch_dir": str(tmp_path), "base_version": 3}
        llm.collective_rpc("init_weight_transfer_engine", args=(init,))
        with pytest.raises(ValueError, match="started from version 3"):
            llm.collective_rpc("init_weight_transfer_engine", args=(init | {"base_version": 4},))


def test_updates_by_vllms_load_plan(start, trained):
    from vllm.distributed.weight_transfer.base import ParamMeta
    from vllm.model_executor.model_loader import reload as vllm_reload

    plans = {}

    def update(worker, form, tensors):
        from vllm.config import set_current_vllm_config

        model = worker.get_model()
        worker.start_weight_update()
        with set_current_vllm_config(worker.vllm_config):
            if form not in plans:
                names = [ParamMeta(name, t.dtype, tuple(t.shape)) for name, t in tensors]
                plans[form] = vllm_reload.plan_loads(model, names)
            vllm_reload.load_planned(model, plans[form], tensors)
        worker.finish_weight_update()

    with start("direct", "fp8", "qwen3_moe") as llm:
        for form in "fp8", "fp8", "bf16":
            tensors, model = trained(form, "qwen3_moe")
            llm.collective_rpc(partial(update, form=form, tensors=tensors))
            llm.reset_prefix_cache()
            assert_same_model(llm, model)
