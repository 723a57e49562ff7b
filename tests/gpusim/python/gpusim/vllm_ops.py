"""Stands in for vLLM's own CUDA ops, as far as Llama, Qwen3, DeepSeek and its `fp8` need them.

Its wheel holds no PTX for them. Each function here takes its op's arguments, as CPU tensors.
"""

import warnings
from functools import partial

import torch
from torch.nn.functional import silu, softplus

from gpusim.on_host import run_on_host

_libraries = []
_FUSED_QUANTIZER = 1 / 512, -448, 448, False  # the least amax, the range, and no powers of two


def install():
    for namespace, functions in {
        "_C": [
            rms_norm,
            fused_add_rms_norm,
            silu_and_mul,
            silu_and_mul_with_clamp,
            rotary_embedding,
            merge_attn_states,
            per_token_group_fp8_quant,
            rms_norm_per_block_quant,
            silu_and_mul_per_block_quant,
        ],
        "_C_cache_ops": [concat_and_cache_mla, gather_and_maybe_dequant_cache],
        "_moe_C": [topk_softmax, topk_softplus_sqrt, moe_align_block_size, moe_sum],
    }.items():
        _libraries.append(library := torch.library.Library(namespace, "IMPL"))
        for function in functions:
            op = getattr(getattr(torch.ops, namespace), function.__name__).default
            with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
                library.impl(op, partial(run_on_host, op, function), "CUDA")


def rms_norm(result, x, weight, epsilon):
    normal = x.float() * x.float().square().mean(-1, keepdim=True).add(epsilon).rsqrt()
    result.copy_(normal if weight is None else normal.to(result.dtype) * weight)


def fused_add_rms_norm(x, residual, weight, epsilon):
    rms_norm(x, residual.add_(x), weight, epsilon)


def silu_and_mul(result, x):
    gate, up = x.chunk(2, dim=-1)
    result.copy_(silu(gate) * up)


def silu_and_mul_with_clamp(result, x, limit, alpha=1.0, beta=0.0):
    gate, up = x.float().chunk(2, -1)
    gate = gate.clamp(max=limit)
    result.copy_(gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + beta))


def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox):
    cos, sin = cos_sin_cache[positions.flatten(), None].float().chunk(2, dim=-1)
    half = cos.shape[-1]
    for heads in [query] if key is None else [query, key]:
        turned = heads.view(positions.numel(), -1, head_size)[..., : 2 * half]
        x, y = turned.chunk(2, dim=-1) if is_neox else (turned[..., ::2], turned[..., 1::2])
        x[:], y[:] = x * cos - y * sin, y * cos + x * sin


def concat_and_cache_mla(latents, rope_keys, cache, slots, cache_dtype, scale):
    assert cache_dtype == "auto", f"the simulator lacks an MLA cache in {cache_dtype}"
    [tokens] = (slots >= 0).nonzero().T
    blocks, places = slots[tokens] // cache.shape[1], slots[tokens] % cache.shape[1]
    cache[blocks, places] = torch.cat([latents[tokens], rope_keys[tokens]], dim=-1)


def gather_and_maybe_dequant_cache(
    cache, result, block_table, first_tokens, requests, count, cache_dtype, scale, starts=None
):
    assert cache_dtype == "auto", f"the simulator lacks an MLA cache in {cache_dtype}"
    requests = requests[:count]
    places = (
        torch.arange(count) - first_tokens[requests] + (0 if starts is None else starts[requests])
    )
    result[:count] = cache[block_table[requests, places // cache.shape[1]], places % cache.shape[1]]


def merge_attn_states(result, result_lse, *parts_and_options):
    from vllm.v1.attention.ops.merge_attn_states import _merge_attn_states_torch

    _merge_attn_states_torch(result, *parts_and_options[:4], result_lse, *parts_and_options[4:])


def per_token_group_fp8_quant(x, codes, scales, size, least_amax, low, high, is_pow2, *layout):
    groups = x.float().unflatten(-1, (-1, size))
    exact = groups.abs().amax(-1).clamp(min=least_amax) / high
    scales.copy_(exact.log2().ceil().exp2() if is_pow2 else exact)
    codes.copy_((groups / scales[..., None]).clamp(low, high).flatten(-2))


def rms_norm_per_block_quant(codes, x, weight, scales, epsilon, limit, residual, size, *layout):
    assert limit is None, "the simulator lacks a limit on scales"
    rms_norm(
        normal := torch.empty_like(x), x if residual is None else residual.add_(x), weight, epsilon
    )
    per_token_group_fp8_quant(normal, codes, scales, size, *_FUSED_QUANTIZER)


def silu_and_mul_per_block_quant(codes, x, scales, size, limit=None, *layout):
    assert limit is None, "the simulator lacks a limit on scales"
    silu_and_mul(gated := torch.empty(codes.shape), x.float())
    per_token_group_fp8_quant(gated, codes, scales, size, *_FUSED_QUANTIZER)


def topk_softmax(weights, ids, source_rows, logits, renormalize, bias=None, is_padding=None):
    scores = logits.float().softmax(-1)
    chosen = (scores if bias is None else scores + bias).topk(ids.shape[1]).indices
    weights.copy_(scores.gather(1, chosen))
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)
    ids.copy_(chosen if is_padding is None else chosen.masked_fill(is_padding[:, None], -1))
    source_rows.copy_(torch.arange(ids.numel()).view(-1, len(ids)).T)


def topk_softplus_sqrt(
    weights, ids, source_rows, logits, renormalize, factor, bias, tokens, table, is_padding, *vision
):
    """With a table, a token's id picks its experts."""
    assert not any(vision), "the simulator lacks the routing of image tokens"
    scores = softplus(logits.float()).sqrt()
    if table is None:
        chosen = (scores if bias is None else scores + bias).topk(ids.shape[1]).indices
    else:
        chosen = table[tokens].long()
    weights.copy_(scores.gather(1, chosen))
    weights *= factor / weights.sum(-1, keepdim=True) if renormalize else factor
    ids.copy_(chosen if is_padding is None else chosen.masked_fill(is_padding[:, None], -1))


def moe_align_block_size(ids, experts, size, routes, tile_experts, total, *options):
    """Lists each expert's routes in whole tiles, padded with a number that no route has."""
    assert all(each is None for each in options), "the simulator lacks expert maps"
    routes.fill_(ids.numel())
    tile_experts.fill_(-1)
    tiles = 0
    for expert in range(experts):
        [own] = (ids.flatten() == expert).nonzero().T
        routes[tiles * size :][: len(own)] = own
        first, tiles = tiles, tiles + -(-len(own) // size)
        tile_experts[first:tiles] = expert
    total.fill_(tiles * size)


def moe_sum(products, result, ids=None, expert_map=None):
    assert expert_map is None, "the simulator lacks expert maps"
    routed = products if ids is None else products.masked_fill(ids[..., None] < 0, 0)
    result.copy_(routed.float().sum(1))
