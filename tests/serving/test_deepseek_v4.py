"""DeepSeek-V4, but for its attention, which runs only on kernels that come without PTX."""

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import silu

from tests import oracle
from tests.checkpoint.forms import UE8M0, Form, edit_config, edit_tensors, read_tensors
from tests.serving.loading import loaded
from tests.serving.models import BLOCK
from tests.serving.tiny import quantize, tiny_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="vLLM builds it only for a GPU"),
]

FORM = Form(UE8M0, scale_name="scale", dtype=torch.float8_e8m0fnu)
NAMES = {"model.": "", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm", "_tokens": ""}
SETTINGS = {"kv_cache_dtype": "fp8", "linear_backend": "triton"}
LIMIT = 0.5  # of SwiGLU, low enough to bite
OURS = {
    "attn.fused_wqa_wkv": ["attn.wq_a", "attn.wkv"],
    "attn.wq_b": ["attn.wq_b"],
    "attn.wo_b": ["attn.wo_b"],
    "attn.indexer.wq_b": ["attn.indexer.wq_b"],
    "ffn.shared_experts.gate_up_proj": ["ffn.shared_experts.w1", "ffn.shared_experts.w3"],
    "ffn.shared_experts.down_proj": ["ffn.shared_experts.w2"],
}


def is_fp8(module):
    leaves = "wq_a", "wq_b", "wkv", "wo_a", "wo_b", "w1", "w2", "w3"
    return module.endswith(leaves) and "compressor" not in module


def save(folder, model=None):
    """Under DeepSeek's own names."""
    (model or tiny_model("deepseek_v4")).save_pretrained(folder)
    tensors = {}
    for name, tensor in read_tensors(folder).items():
        for theirs, own in NAMES.items():
            name = name.replace(theirs, own)
        tensors[name] = tensor
    save_file(tensors, folder / "model.safetensors")
    return quantize(folder, UE8M0 | {"activation_scheme": "dynamic"}, FORM, is_fp8)


def method_of(layer):
    return type(layer.quant_method).__name__


def assert_linear_layers_are_exact(layer, reals):
    """256 is a code, and a code times a power of two is exact in bfloat16."""
    for name, parts in OURS.items():
        linear, want = layer.get_submodule(name), [reals[f"layers.1.{p}.weight"] for p in parts]
        assert method_of(linear) == "BlockFp8LinearMethod"
        x = 256 * torch.eye(linear.input_size, dtype=torch.bfloat16)[::37].cuda()
        got = linear.quant_method.apply(linear, x).cpu().float() / 256
        assert got.equal(torch.cat(want).T[::37])
    wo_a = layer.attn.wo_a
    assert method_of(wo_a) == "Fp8LinearMethod"
    assert dequantized(wo_a.weight, wo_a.weight_scale_inv).equal(reals["layers.1.attn.wo_a.weight"])


def dequantized(codes, scales):
    return oracle.dequantize(codes.cpu().view(torch.uint8), scales.cpu().float(), BLOCK).float()


def test_with_fp8_experts(tmp_path):
    reals = save(tmp_path)
    with loaded(tmp_path, **SETTINGS) as model:
        assert_linear_layers_are_exact(layer := model.model.layers[1], reals)
        experts = layer.ffn.experts.routed_experts
        assert method_of(experts) == "BlockFp8MoEMethod" and experts.quant_method.has_steps
        gate, up, down = (reals[f"layers.1.ffn.experts.3.w{n}.weight"] for n in (1, 3, 2))
        for stack, want in ("w13", torch.cat([gate, up])), ("w2", down):
            packed = (getattr(experts, f"{stack}_weight{end}")[3] for end in ("", "_scale_inv"))
            assert dequantized(*packed).equal(want)


@pytest.mark.parametrize("layer", [0, 1], ids=["routed by hash", "routed by score"])
def test_its_moe_block(tmp_path, layer):
    from vllm.config import get_current_vllm_config
    from vllm.forward_context import set_forward_context

    source = tiny_model("deepseek_v4", swiglu_limit=LIMIT)
    source.model.layers[0].mlp.gate.tid2eid.copy_(random_routes(source.config))
    reals = save(tmp_path, source)
    tokens = torch.arange(20)  # for fewer, the router has a kernel without PTX
    x = torch.randn(len(tokens), source.config.hidden_size).bfloat16()

    def expert(name):
        gate, up, down = (reals[f"layers.{layer}.ffn.{name}.w{n}.weight"] for n in (1, 3, 2))
        gate, up = (product(x, weight).bfloat16().float() for weight in (gate, up))
        return product((silu(gate.clamp(max=LIMIT)) * up.clamp(-LIMIT, LIMIT)).bfloat16(), down)

    with torch.inference_mode():
        router = source.model.layers[layer].mlp.gate.bfloat16().float()
        _, weights, ids = router(x.float(), *[tokens][layer:])
    routed = torch.stack([expert(f"experts.{n}") for n in range(router.num_experts)], dim=1)
    chosen = routed.take_along_dim(ids[..., None], dim=1)
    want = expert("shared_experts") + (chosen * weights[..., None]).sum(dim=1)
    with (
        loaded(tmp_path, **SETTINGS) as model,
        set_forward_context(None, get_current_vllm_config(), num_tokens=len(x)),
        torch.inference_mode(),
    ):
        got = model.model.layers[layer].ffn(x.cuda(), tokens.cuda())
    assert oracle.error(got, want) < 0.01


def product(x, weight):
    return oracle.rounded(x, (1, 128), pow2=True) @ weight.double().T


def random_routes(config):
    scores = torch.rand(config.vocab_size, config.num_local_experts)
    return scores.topk(config.num_experts_per_tok).indices


def test_with_fp4_experts(tmp_path, monkeypatch, log):
    """vLLM's method gets their bytes. Its kernel that reorders them comes without PTX."""
    from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod

    monkeypatch.setattr(Mxfp4MoEMethod, "process_weights_after_loading", lambda *_: None)
    reals, fp4 = save(tmp_path), {}
    for name in (name for name in reals if ".experts." in name):
        fp4[name] = torch.randint(-128, 128, (256, 128), dtype=torch.int8)
        exponents = torch.randint(115, 125, (256, 8), dtype=torch.uint8)
        fp4[name.replace("weight", "scale")] = exponents.view(torch.float8_e8m0fnu)
    edit_tensors(tmp_path, fp4)
    edit_config(tmp_path, expert_dtype="fp4")
    with loaded(tmp_path, **SETTINGS) as model:
        assert_linear_layers_are_exact(layer := model.model.layers[1], reals)
        experts = layer.ffn.experts.routed_experts
        for kind, got in ("weight", experts.w2_weight), ("scale", experts.w2_weight_scale):
            want = fp4[f"layers.1.ffn.experts.3.w2.{kind}"].view(torch.uint8)
            assert got[3, : len(want), : want.shape[1]].cpu().equal(want)
    assert "4 other layers run on vLLM's deepseek_v4_fp8" in log.text
