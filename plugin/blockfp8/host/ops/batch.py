"""Moves tokens between the runner's request tables and the flat batch of one step.

Batch entry i is row `idx_mapping[i]` of the tables, and owns the tokens from `query_start_loc[i]`
to `query_start_loc[i + 1]`. The work is done through numpy views, which cost far less per call
than torch's indexing.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def _entries(idx_mapping: Tensor, query_start_loc: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each batch entry's table row, and the start and end of its tokens."""
    bounds = query_start_loc.tolist()
    for i, row in enumerate(idx_mapping.tolist()):
        yield row, bounds[i], bounds[i + 1]


def gather_block_table_cpu(
    block_table: Tensor,
    output: Tensor,
    idx_mapping: Tensor,
    num_blocks: Tensor,
    num_reqs_padded: int,
) -> None:
    table, gathered, counts = block_table.numpy(), output.numpy(), num_blocks.numpy()
    gathered[len(idx_mapping) : num_reqs_padded] = 0
    for i, row in enumerate(idx_mapping.tolist()):
        gathered[i, : counts[row]] = table[row, : counts[row]]


def compute_slot_mapping_cpu(
    block_table: Tensor,
    slot_mapping: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    block_size: int,
    mapping_enabled: bool,
    pad_slot_id: int,
) -> None:
    slots = slot_mapping.numpy()
    slots[:] = pad_slot_id
    if mapping_enabled:
        query_lens = np.diff(query_start_loc.numpy()[: len(idx_mapping) + 1])
        rows = np.repeat(idx_mapping.numpy(), query_lens)
        blocks, offsets = np.divmod(positions.numpy()[: len(rows)], block_size)
        block_ids = block_table.numpy()[rows, blocks].astype(np.int64)
        slots[: len(rows)] = block_ids * block_size + offsets


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    """Copies in the next chunk of each unfinished prompt, and notes the tokens that follow it."""
    inputs, lookahead = input_ids.numpy(), next_prefill_tokens.numpy()
    tokens, lengths = all_token_ids.numpy(), prefill_len.numpy()
    computed = num_computed_tokens.numpy()
    for row, start, end in _entries(idx_mapping, query_start_loc):
        if computed[row] < lengths[row]:
            chunk_end = computed[row] + end - start
            inputs[start:end] = tokens[row, computed[row] : chunk_end]
            following = tokens[row, chunk_end : lengths[row]][: len(lookahead)]
            lookahead[:, row] = 0
            lookahead[: len(following), row] = following


def prepare_pos_seq_lens_cpu(
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    positions: Tensor,
    seq_lens: Tensor,
) -> None:
    places, lengths, computed = positions.numpy(), seq_lens.numpy(), num_computed_tokens.numpy()
    lengths[:] = 0
    for i, (row, start, end) in enumerate(_entries(idx_mapping, query_start_loc)):
        lengths[i] = computed[row] + end - start
        places[start:end] = np.arange(computed[row], lengths[i])


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int,
) -> Tensor:
    """Feeds each decoding request its last sample. Returns the tokens that need logits."""
    rows = idx_mapping.numpy()
    if num_logits != len(rows) or num_new_sampled_tokens != 1:
        raise NotImplementedError("The host platform has no speculative decoding")
    last_tokens = query_start_loc.numpy()[1 : len(rows) + 1].astype(np.int64) - 1
    decoding = seq_lens.numpy()[: len(rows)] > prefill_len.numpy()[rows]
    input_ids.numpy()[last_tokens[decoding]] = last_sampled_tokens.numpy()[rows[decoding], 0]
    return torch.from_numpy(last_tokens)


def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    """The token that follows each token of the batch, or 0 past the longest sequence."""
    targets = np.zeros(num_tokens, np.int64)
    tokens, computed = all_token_ids.numpy(), num_computed_tokens.numpy()
    for row, start, end in _entries(idx_mapping, query_start_loc):
        following = tokens[row, computed[row] + 1 :][: end - start]
        targets[start : start + len(following)] = following
    return torch.from_numpy(targets)


def post_update_cpu(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
) -> None:
    """Records a step's samples and progress in the tables. A negative row is skipped."""
    tokens, lengths, last = all_token_ids.numpy(), total_len.numpy(), last_sampled_tokens.numpy()
    computed, counts = num_computed_tokens.numpy(), num_sampled.tolist()
    samples, progress = sampled_tokens.tolist(), -num_rejected.numpy()
    if query_start_loc is not None:
        progress += np.diff(query_start_loc.numpy()[: len(progress) + 1])
    for i, row in enumerate(idx_mapping.tolist()):
        if row < 0:
            continue
        computed[row] += progress[i]
        for token in samples[i][: counts[i]]:
            if lengths[row] < tokens.shape[1]:  # a sample past the longest sequence is not fed back
                tokens[row, lengths[row]] = token
            lengths[row] += 1
            last[row] = token
            if output_bin_counts is not None:
                output_bin_counts[row, token] += 1
