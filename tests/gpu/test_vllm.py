"""vLLM's own kernels and choices on a GPU. They work on hardware, so they test the simulator."""

import re
import sys

import pytest
import torch

import blockfp8
from blockfp8.measure import vllm_peers
from blockfp8.measure.timing import Effort
from tests import oracle
from tests.experts import batch, stacks, want
from tests.serving.models import moe_model, save_fp8
from tests.targets import tolerance

GPU, BF16 = torch.device("cuda"), torch.bfloat16


@pytest.mark.parametrize("tokens", [3, 70])
def test_its_triton_gemm(tokens):
    from vllm.model_executor.layers.quantization.utils.fp8_utils import w8a8_triton_block_scaled_mm

    x = oracle.uneven(tokens, 640, BF16).to(GPU)
    a, b = blockfp8.quantize(x, (1, 128)), blockfp8.quantize(oracle.uneven(200, 640).to(GPU))
    got = w8a8_triton_block_scaled_mm(a.values, b.values, a.scales, b.scales, [128, 128], BF16)
    assert oracle.error(got, oracle.linear(x, b)) <= tolerance(BF16, GPU)


@pytest.mark.parametrize("tokens", [1, 40])
def test_its_fused_moe_as_bench_calls_it(tokens):
    gate, _, down = stacks(8, 256, 128, GPU)
    x, ids, routing = batch(tokens, 256, 2, 8, BF16, GPU)
    ids = ids.clamp(min=0).int()
    gate_up = blockfp8.FP8Tensor(gate.values[0].repeat(2, 1), gate.scales[0].repeat(2, 1))
    layer = vllm_peers.fused_moe(gate_up, blockfp8.FP8Tensor(down.values[0], down.scales[0]), 8)
    call = layer(x, ids, routing)
    expected = want([gate, gate, down], x, torch.zeros_like(ids), routing)  # all are the first
    # It also rounds the gated product to bfloat16, which moves some of down's inputs by a code.
    assert oracle.error(call(), expected) <= 0.03


def test_its_top_k_and_top_p_whose_blocks_wait_for_each_other():
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
    from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton

    inputs = torch.randn(2, 700), torch.tensor([50, 700]), torch.tensor([0.9, 0.5])
    got = apply_top_k_top_p_triton(*(each.to(GPU) for each in inputs))
    assert torch.equal(got.cpu(), apply_top_k_top_p_pytorch(*inputs))


def test_without_the_flag_it_takes_its_own_platform_and_fp8(tmp_path):
    from vllm import EngineArgs
    from vllm.platforms import current_platform

    save_fp8(moe_model("qwen3_moe"), tmp_path)
    config = EngineArgs(str(tmp_path), skip_tokenizer_init=True).create_engine_config()
    assert type(config.quant_config).__name__ == "Fp8Config"
    assert type(current_platform).__module__ == "vllm.platforms.cuda"
    assert not [name for name in sys.modules if name.startswith("blockfp8.host.")]


@pytest.mark.parametrize("peer", [vllm_peers.marlin, vllm_peers.cutlass], ids=lambda f: f.__name__)
def test_benchs_dense_peers_reach_its_kernels(peer, capfd):
    x, weight = oracle.uneven(4, 256, BF16), blockfp8.quantize(oracle.uneven(256, 256).to(GPU))
    if peer is vllm_peers.cutlass and torch.cuda.get_device_capability() < (9, 0):
        with pytest.raises(RuntimeError, match="no CUTLASS kernel for block scales"):
            peer(weight, Effort(1, 0))
        return
    try:
        got = peer(weight, Effort(1, 0))(x.to(GPU))[0]()
    except RuntimeError:
        # That is as far as the simulator goes with a kernel that comes as machine code alone.
        assert re.search(f"no PTX for this card of .*{peer.__name__}", capfd.readouterr().err)
    else:
        assert oracle.error(got, x.double() @ weight.dequantize().cpu().double().T) <= 0.04
