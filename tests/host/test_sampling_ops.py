import pytest
import torch
from torch import inf

from blockfp8.host.ops import sampling


def sample(logits, rows, temperatures, seeds, positions, apply_temperature=True):
    rows, seeds, positions = map(torch.tensor, (rows, seeds, positions))
    return sampling.gumbel_sample_cpu(
        logits, rows, torch.tensor(temperatures), seeds, positions, apply_temperature, False, False
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_temperature_zero_takes_the_best_token(dtype):
    logits = torch.randn(3, 1000).to(dtype)
    assert torch.equal(sample(logits, [1, 1, 1], [1.0, 0.0], [0, 0], [0, 1, 2]), logits.argmax(1))


@pytest.mark.parametrize(("apply_temperature", "divisor"), [(True, 2), (False, 1)])
@pytest.mark.parametrize("varied", ["seed", "position"])
def test_samples_follow_the_softmax(varied, apply_temperature, divisor):
    logits, draws = torch.tensor([2.0, 0.0, -inf, 1.0, -1.0]), 2000
    seeds = list(range(-1000, 1000)) if varied == "seed" else [5] * draws
    positions = list(range(draws)) if varied == "position" else [5] * draws
    samples = sample(
        logits.expand(draws, -1), range(draws), [2.0] * draws, seeds, positions, apply_temperature
    )
    expected = draws * (logits / divisor).softmax(0)
    assert ((samples.bincount(minlength=5) - expected).abs() <= 4 * expected.sqrt()).all()


def test_a_sample_does_not_depend_on_its_batch():
    logits = torch.randn(3, 5000)
    together = sample(logits, [2, 0, 1], [1.0] * 3, [7, 8, 9], [4, 5, 6])
    assert together[1] == sample(logits[1:2], [0], [1.0], [7], [5])


def apply_bias(logits, allowed=(), bias=None, stops=(), position=0, has_grammar=False):
    """Runs one request from row 1 of the tables, whose min_tokens ends at length 5."""

    def table(values, dtype=torch.int32):
        padded = [*values, *[1] * (4 - len(values))]
        return torch.tensor([0, len(values)]).int(), torch.tensor([[2] * 4, padded], dtype=dtype)

    bias, logits = bias or {}, torch.tensor([logits])
    num_stops, stop_ids = table(stops)
    sampling.apply_logit_bias_cpu(
        logits,
        torch.tensor([1]),
        torch.tensor([position]),
        *table(allowed),
        *table(bias),
        table(bias.values(), torch.float32)[1],
        torch.tensor([0, 5]).int(),
        num_stops,
        torch.tensor([0, has_grammar]).int(),
        stop_ids,
        True,
    )
    return logits[0].tolist()


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({}, [1, 2, 3, 4]),
        ({"allowed": [3, 0]}, [1, -inf, -inf, 4]),
        ({"bias": {2: 0.5, 0: -3.0}}, [-2, 2, 3.5, 4]),
        ({"allowed": [2], "bias": {2: 1.0, 3: 100.0}}, [-inf, -inf, 4, -inf]),
        ({"stops": [0, 3], "position": 3}, [-inf, 2, 3, -inf]),
        ({"stops": [0, 3], "position": 4}, [1, 2, 3, 4]),
        ({"stops": [-1, 4, 2]}, [1, 2, -inf, 4]),
        ({"stops": [0], "allowed": [0]}, [-inf] * 4),
        ({"stops": [0], "allowed": [0], "has_grammar": True}, [1, -inf, -inf, -inf]),
        ({"stops": [0], "allowed": [0, 1], "has_grammar": True}, [-inf, 2, -inf, -inf]),
    ],
)
def test_logit_bias(settings, want):
    assert apply_bias([1.0, 2.0, 3.0, 4.0], **settings) == want


@pytest.mark.parametrize(
    ("k", "p", "kept"),
    [
        (4, 1.0, [0, 1, 2, 3]),
        (2, 1.0, [1, 3]),
        (4, 0.75, [0, 1, 3]),
        (4, 0.01, [1]),
        (3, 0.75, [1, 3]),  # top-p sees the probabilities that top-k has left
    ],
)
def test_top_k_and_top_p(k, p, kept):
    logits = torch.tensor([[0.2, 0.4, 0.1, 0.3]]).log()
    sampling.cpu_topk_topp_exact(logits, torch.tensor([k]), torch.tensor([p]))
    assert logits[0].isfinite().nonzero().flatten().tolist() == kept
