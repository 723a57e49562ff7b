"""vLLM's real layer classes, rank by rank in one process."""

from functools import partial

import pytest
import torch

from blockfp8.checkpoint.files import Header
from blockfp8.checkpoint.plan import Plan
from blockfp8.checkpoint.weights import find_weights
from tests import oracle
from tests.serving.ranks import assert_serves, served_weight

pytestmark = pytest.mark.slow

FP8 = torch.float8_e4m3fn
each_source = pytest.mark.parametrize("source", ["fp8", "bf16"])


@pytest.fixture
def build(as_rank):
    """Builds one of vLLM's linear classes as a rank of a group sees it."""
    from vllm.model_executor.layers import linear

    def build(source, kind, *sizes, rank=0, ranks=1, **options):
        config = as_rank(rank, ranks, source)
        config.packed_modules_mapping = {"fused": ["first", "second"]}
        layer_class = getattr(linear, kind)
        return layer_class(*sizes, bias=False, quant_config=config, prefix="0.m.fused", **options)

    return build


def load(layer, weight, *shard_id):
    """Sends `weight` as the layer's checkpoint would hold it. Returns its rounded values."""
    codes, scales = oracle.quantize(weight, (128, 128))
    if layer.quant_config.scheme:
        layer.weight_scale_inv.weight_loader(layer.weight_scale_inv, scales, *shard_id)
        weight = codes.view(FP8)
    layer.weight.weight_loader(layer.weight, weight, *shard_id)
    return oracle.dequantize(codes, scales, (128, 128)).float()


def weights(*shapes):
    return [oracle.uneven(*shape, torch.bfloat16) for shape in shapes]


@each_source
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_qkv_with_heads_off_the_grid_and_replicated_keys(build, source, ranks):
    whole = weights((4 * 96, 200), (2 * 96, 200), (2 * 96, 200))
    for rank in range(ranks):
        layer = build(source, "QKVParallelLinear", 200, 96, 4, 2, rank=rank, ranks=ranks)
        q, k, v = (load(layer, weight, part) for weight, part in zip(whole, "qkv", strict=True))
        kv_ranks = min(ranks, 2)
        keys, values = (w.chunk(kv_ranks)[rank * kv_ranks // ranks] for w in (k, v))
        assert_serves(layer, q.chunk(ranks)[rank], keys, values)


@each_source
@pytest.mark.parametrize(("depth", "ranks"), [(512, 8), (576, 3), (684, 2), (256, 1)])
def test_row_parallel_shards_that_start_inside_a_block(build, source, depth, ranks):
    [whole] = weights((200, depth))
    for rank in range(ranks):
        layer = build(source, "RowParallelLinear", depth, 200, rank=rank, ranks=ranks)
        assert_serves(layer, load(layer, whole).chunk(ranks, dim=1)[rank])


@each_source
@pytest.mark.parametrize("ranks", [1, 2])
def test_parts_that_are_fused_on_disk_share_one_grid(build, source, ranks):
    [whole] = weights((2 * 192, 130))
    for rank in range(ranks):
        layer = build(source, "MergedColumnParallelLinear", 130, [192, 192], rank=rank, ranks=ranks)
        assert_serves(layer, *(part.chunk(ranks)[rank] for part in load(layer, whole).chunk(2)))


@each_source
def test_a_tuple_of_shard_ids_that_does_not_start_at_zero(build, source):
    head, tail = weights((96, 130), (160 + 64, 130))
    layer = build(source, "MergedColumnParallelLinear", 130, [96, 160, 64], rank=1, ranks=2)
    parts = [load(layer, head, 0), *load(layer, tail, (1, 2)).split([160, 64])]
    assert_serves(layer, *(part.chunk(2)[1] for part in parts))


@each_source
def test_vllms_own_padding_rows_are_zero(build, source):
    layer = build(source, "MergedColumnParallelLinear", 130, [96, 8], padding_size=24)
    parts = [load(layer, weight, part) for part, weight in enumerate(weights((96, 130), (8, 130)))]
    assert_serves(layer, *parts, torch.zeros(24, 130))


@pytest.mark.parametrize(("vocabulary", "ranks"), [(300, 1), (300, 2), (130, 4)])
def test_an_output_head_with_vllms_padding_of_the_vocabulary(as_rank, vocabulary, ranks):
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    [whole], headers = weights((vocabulary, 200)), {}
    headers["lm_head.weight"] = Header("F8_E4M3", (vocabulary, 200), 0)
    headers["lm_head.weight_scale_inv"] = Header("F32", (-(-vocabulary // 128), 2), 0)
    for rank in range(ranks):
        config = as_rank(rank, ranks)
        config.plan = Plan(find_weights(headers, config.scheme).values(), config.scheme)
        layer = ParallelLMHead(vocabulary, 200, quant_config=config, prefix="lm_head")
        padded = torch.nn.functional.pad(load(layer, whole), (0, 0, 0, -vocabulary % 64))
        assert_serves(layer, padded.chunk(ranks)[rank])


@each_source
def test_a_replicated_layer(build, source):
    layer = build(source, "ReplicatedLinear", 300, 130, rank=1, ranks=2)
    assert_serves(layer, load(layer, *weights((130, 300))))


@pytest.mark.parametrize(
    ("parameter", "tensor", "message"),
    [
        ("weight_scale_inv", torch.ones(1, 2), r"m.second.weight_scale_inv has shape \[1, 2\]"),
        ("weight_scale_inv", -torch.ones(2, 2), "m.second.weight_scale_inv holds a negative"),
        ("weight_scale_inv", torch.ones(2, 2) / 0, "m.second.weight_scale_inv holds"),
        ("weight_scale_inv", torch.ones(2, 2).int(), "m.second.weight_scale_inv is torch.int32"),
        ("weight", torch.ones(192, 130).bfloat16(), "m.second.weight is torch.bfloat16, yet"),
        ("weight", torch.ones(192, 130).char(), "m.second.weight is torch.int8"),
        ("weight", torch.full((192, 130), torch.nan).to(FP8), "m.second.weight holds NaN"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(build, parameter, tensor, message):
    layer = build("fp8", "MergedColumnParallelLinear", 130, [192, 192])
    for part, weight in enumerate(weights((192, 130), (192, 130))):
        load(layer, weight, part)
    with pytest.raises(ValueError, match=message):
        getattr(layer, parameter).weight_loader(getattr(layer, parameter), tensor, 1)
        served_weight(layer)


@each_source
@pytest.mark.parametrize(
    ("kind", "sizes", "parts"),
    [
        ("RowParallelLinear", (320, 64), {(): (64, 320)}),
        ("MergedColumnParallelLinear", (130, [192, 320]), {(0,): (192, 130), (1,): (320, 130)}),
        ("QKVParallelLinear", (130, 96, 4, 2), {"q": (384, 130), "k": (192, 130), "v": (192, 130)}),
    ],
)
def test_dummy_weights_lie_where_real_ones_will(
    build, vllm_config, monkeypatch, source, kind, sizes, parts
):
    real = build(source, kind, *sizes, rank=3, ranks=4)
    for shard_id, shape in parts.items():
        load(real, *weights(shape), *shard_id)
    monkeypatch.setattr(vllm_config.load_config, "load_format", "dummy")
    dummy = build(source, kind, *sizes, rank=3, ranks=4)
    dummy.weight.data.zero_()
    assert served_weight(dummy).shape == served_weight(real).shape
    assert dummy.quant_method.placement == real.quant_method.placement
    assert real.quant_method.placement.lead or real.quant_method.placement.outputs[0][0]


def test_fp8_prefill_may_pass_the_caches_own_values(build):
    from vllm.model_executor.layers.attention.mla_attention import _get_kv_b_proj_input_dtype

    layer = build("fp8", "ColumnParallelLinear", 144, 200)
    weight = load(layer, *weights((200, 144)))
    served_weight(layer)
    latents = oracle.uneven(5, 160).to(FP8)[:, :144]
    assert _get_kv_b_proj_input_dtype(layer, use_fp8_prefill=True) is None
    want = oracle.rounded_input(latents.float(), False, False) @ weight.double().T
    assert oracle.error(layer(latents)[0], want) < 1e-5


def test_fp8_weights_with_no_quantization_config_are_refused(build):
    layer = build("bf16", "ReplicatedLinear", 128, 128)
    with pytest.raises(ValueError, match="no quantization_config"):
        layer.weight.weight_loader(layer.weight, torch.ones(128, 128).to(FP8))


def test_a_packed_layer_holds_two_plain_parameters_and_takes_no_more_weights(build):
    layer = build("bf16", "ReplicatedLinear", 256, 384)
    load(layer, *weights((384, 256)))
    served_weight(layer)
    sizes = {name: parameter.nbytes for name, parameter in layer.named_parameters()}
    assert sizes == {"weight": 384 * 256, "weight_scale_inv": 3 * 2 * 4}
    with pytest.raises(RuntimeError, match="reload_weights"):
        load(layer, *weights((384, 256)))


def test_a_trainer_may_send_the_indexers_keys_unquantized(as_rank):
    from vllm.model_executor.layers.linear import ReplicatedLinear
    from vllm.model_executor.layers.quantization.dequant_linear import bf16_linear

    layer = bf16_linear(partial(ReplicatedLinear, 192, 128, bias=False), as_rank(0, 1))
    weight = oracle.uneven(128, 192, torch.bfloat16)
    layer.weight.weight_loader(layer.weight, weight)
    layer.quant_method.process_weights_after_loading(layer)
    assert torch.equal(layer.weight, weight.float())


@pytest.mark.parametrize("lacking", ["weight", "weight_scale_inv"])
def test_a_layer_that_vllm_dequantizes_is_checked_too(as_rank, lacking):
    from vllm.model_executor.layers.linear import ReplicatedLinear
    from vllm.model_executor.layers.quantization.dequant_linear import bf16_linear

    build = partial(ReplicatedLinear, 192, 128, bias=False, prefix="indexer.wk")
    layer = bf16_linear(build, as_rank(0, 1))
    tensors = {"weight": torch.ones(128, 192).to(FP8), "weight_scale_inv": torch.ones(1, 2)}
    for name in tensors.keys() - {lacking}:
        getattr(layer, name).weight_loader(getattr(layer, name), tensors[name])
    with pytest.raises(ValueError, match=f"indexer.wk.{lacking} is missing"):
        layer.quant_method.process_weights_after_loading(layer)
