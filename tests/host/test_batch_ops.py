"""One step's bookkeeping, worked out by hand for three requests.

The batch is table row 2 (decoding), row 0 (in the middle of its prompt) and row 3 (a whole prompt).
"""

import pytest
import torch

from blockfp8.host.ops import batch


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def unset(*shape, dtype=torch.int32):
    return torch.full(shape, -7, dtype=dtype)


ROWS = torch.tensor([2, 0, 3])
STARTS = ints(0, 1, 4, 6)
COMPUTED = ints(2, 0, 7, 0)
PROMPT_LENS = ints(6, 0, 3, 2)
POSITIONS = torch.tensor([7, 2, 3, 4, 0, 1])
SEQ_LENS = ints(8, 5, 2)
TOKENS = (100 * torch.arange(4)[:, None] + torch.arange(8)).int()  # 100 * row + position
BLOCKS = ints([5, 9], [0, 0], [4, 1], [8, 6])


def test_gather_block_table():
    output = torch.cat([torch.zeros(3, 2).int(), unset(2, 2)])
    batch.gather_block_table_cpu(BLOCKS, output, ROWS, ints(2, 0, 2, 1), 4)
    assert output.tolist() == [[4, 1], [5, 9], [8, 0], [0, 0], [-7, -7]]


@pytest.mark.parametrize(
    ("enabled", "want"), [(True, [7, 22, 23, 36, 32, 33, -1]), (False, [-1] * 7)]
)
def test_slot_mapping(enabled, want):
    slots = unset(7, dtype=torch.int64)
    batch.compute_slot_mapping_cpu(BLOCKS, slots, ROWS, STARTS, POSITIONS, 4, enabled, -1)
    assert slots.tolist() == want


def test_prefill_inputs():
    inputs, lookahead = unset(7), unset(2, 4)
    batch.prepare_prefill_inputs_cpu(inputs, lookahead, ROWS, STARTS, TOKENS, PROMPT_LENS, COMPUTED)
    assert inputs.tolist() == [-7, 2, 3, 4, 300, 301, -7]
    assert lookahead.T.tolist() == [[5, 0], [-7, -7], [-7, -7], [0, 0]]


def test_positions_and_lengths():
    positions, lengths = unset(6, dtype=torch.int64), unset(4)
    batch.prepare_pos_seq_lens_cpu(ROWS, STARTS, COMPUTED, positions, lengths)
    assert positions.tolist() == POSITIONS.tolist()
    assert lengths.tolist() == [*SEQ_LENS.tolist(), 0]


def combine(inputs, num_logits):
    last = torch.tensor([[10], [11], [12], [13]])
    return batch.combine_sampled_and_draft_tokens_cpu(
        inputs, ROWS, last, STARTS, SEQ_LENS, PROMPT_LENS, last[:, :0], None, num_logits, 1
    )


def test_only_decoding_requests_are_fed_their_sample():
    inputs = unset(6)
    assert combine(inputs, num_logits=3).tolist() == [0, 3, 5]
    assert inputs.tolist() == [12, -7, -7, -7, -7, -7]


def test_draft_tokens_are_refused():
    with pytest.raises(NotImplementedError, match="speculative"):
        combine(unset(6), num_logits=5)


def test_prompt_logprob_targets_stop_at_the_end_of_the_table():
    targets = batch.get_prompt_logprobs_token_ids_cpu(6, STARTS, ROWS, COMPUTED, TOKENS)
    assert targets.tolist() == [0, 3, 4, 5, 301, 302]


def post_update(rows, starts):
    computed, tokens, lengths = COMPUTED.clone(), TOKENS.clone(), ints(6, 0, 8, 2)
    last, counts = unset(4, 1, dtype=torch.int64), torch.zeros(4, 60).int()
    samples, sampled, rejected = torch.tensor([[50], [51], [52]]), ints(1, 0, 1), ints(0, 0, 0)
    batch.post_update_cpu(
        rows, computed, last, counts, samples, sampled, rejected, starts, tokens, lengths
    )
    return {
        "computed": computed.tolist(),
        "lengths": lengths.tolist(),
        "last": last.flatten().tolist(),
        "written": [(*at, tokens[tuple(at)]) for at in (tokens != TOKENS).nonzero().tolist()],
        "counted": counts.nonzero().tolist(),
    }


def test_post_update():
    assert post_update(ROWS, STARTS) == {
        "computed": [5, 0, 8, 2],
        "lengths": [6, 0, 9, 3],
        "last": [-7, -7, 50, 52],
        "written": [(3, 2, 52)],  # row 2 is full
        "counted": [[2, 50], [3, 52]],
    }


def test_post_update_on_an_earlier_pipeline_stage():
    assert post_update(torch.tensor([2, 0, -1]), None) == {
        "computed": COMPUTED.tolist(),
        "lengths": [6, 0, 9, 2],
        "last": [-7, -7, 50, -7],
        "written": [],
        "counted": [[2, 50]],
    }
