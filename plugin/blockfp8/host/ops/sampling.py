"""Picks tokens from logits. Row i of the logits is row `idx_mapping[i]` of the request tables."""

import numpy as np
import torch
from torch import Tensor


def gumbel_sample_cpu(
    logits: Tensor,
    idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Samples each row, or takes its best token at temperature 0. Noise is always float64.

    The noise depends on the seed and the position alone, and so not on the rest of the batch.
    """
    temperatures, unsigned_seeds = temperature.numpy(), seeds.numpy().view(np.uint64)
    sampled = np.empty(len(logits), np.int64)
    for i, (row, position) in enumerate(zip(idx_mapping.tolist(), positions.tolist(), strict=True)):
        scores = logits[i].float().numpy()
        if temperatures[row] != 0:
            stream = np.random.SeedSequence(unsigned_seeds[row], spawn_key=(position, is_drafting))
            waits = np.random.default_rng(stream).standard_exponential(len(scores))
            gumbel = torch.from_numpy(waits).log_().neg_().numpy()
            scores = gumbel + (scores / temperatures[row] if apply_temperature else scores)
        sampled[i] = scores.argmax()
    return torch.from_numpy(sampled)


def apply_logit_bias_cpu(
    logits: Tensor,
    idx_mapping: Tensor,
    positions: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool,
) -> None:
    """Applies allowed_token_ids, logit_bias and min_tokens, in that order, to float32 logits."""
    rows = zip(logits.numpy(), idx_mapping.tolist(), positions.tolist(), strict=True)
    for scores, row, position in rows:
        allowed = _listed(allowed_token_ids, num_allowed_token_ids, row)
        if len(allowed):
            kept = scores[allowed]
            scores[:] = -np.inf
            scores[allowed] = kept

        biased = _listed(logit_bias_token_ids, num_logit_bias, row)
        scores[biased] += _listed(logit_bias, num_logit_bias, row)

        if position + 1 < min_lens.numpy()[row]:
            stops = _listed(stop_token_ids, num_stop_token_ids, row)
            stops = stops[(stops >= 0) & (stops < len(scores))]  # no others can be sampled
            masked = scores[stops]
            scores[stops] = -np.inf
            # A finished grammar allows nothing but a stop, and then outranks min_tokens.
            if check_all_masked_rows and restore_when_all_masked[row] and scores.max() == -np.inf:
                scores[stops] = masked


def _listed(table: Tensor, counts: Tensor, row: int) -> np.ndarray:
    return table.numpy()[row, : counts.numpy()[row]]


def cpu_topk_sampling(logits: Tensor, k: Tensor) -> None:
    """Masks what is below each row's k-th best logit."""
    for scores, count in zip(logits, k.tolist(), strict=True):
        if count < len(scores):
            scores[scores < scores.topk(count).values[-1]] = -torch.inf


def cpu_topp_sampling(logits: Tensor, p: Tensor) -> None:
    """Masks all but each row's fewest tokens whose probability reaches p."""
    for scores, mass in zip(logits, p.tolist(), strict=True):
        if mass < 1:
            ranked, tokens = scores.sort(descending=True)
            kept = 1 + (ranked.double().softmax(0).cumsum(0) < mass).sum()
            scores[tokens[kept:]] = -torch.inf


def cpu_topk_topp_exact(logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    """vLLM calls this on x86, and the other three on ARM."""
    if k is not None:
        cpu_topk_sampling(logits, k)
    if p is not None:
        cpu_topp_sampling(logits, p)
