import pickle

import pytest

from blockfp8.checkpoint import names
from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.names import NameList


@pytest.mark.parametrize(
    ("entry", "module", "is_hit"),
    [
        ("linear_attn.in_proj_qkv", "model.layers.0.linear_attn.in_proj_qkv", True),
        ("linear_attn.in_proj_qkv", "model.layers.0.linear_attn.in_proj_qkvz", False),
        ("visual_tokenizer.vit", "visual_tokenizer.vit.encoder.fc1", True),
        ("mlp.gate", "model.layers.0.mlp.gate", True),
        ("mlp.gate", "model.layers.0.mlp.gate_up_proj", False),
        ("b_proj", "model.layers.0.self_attn.q_b_proj", False),
        ("layers.1", "model.layers.10.mlp", False),
        ("layers.1.", "model.layers.1.mlp", True),
        ("", "model", False),
        ("model.layers.0.self_attn*", "model.layers.0.self_attn.q_proj", True),
        ("*.mlp.gate", "model.layers.0.mlp.gate_proj", False),
        ("layers.[01].*_proj", "model.layers.1.mlp.up_proj", True),
        ("layers.?", "model.layers.10.mlp", False),
        ("re:.*mlp.gate$", "model.layers.0.mlp.gate", True),
        ("re:.*mlp.gate$", "model.layers.0.mlp.gate_proj", False),
        ("re:visual", "model.visual", False),
        (r"re:(?!.*experts).*\.\d{1,2}\.", "model.layers.3.mlp", True),
    ],
)
def test_entries_match_at_dot_boundaries(entry, module, is_hit):
    assert (module in pickle.loads(pickle.dumps(NameList([entry])))) == is_hit


@pytest.mark.parametrize(
    "entries",
    [
        ["re:("],
        ["re:((a{999}){999}){999}"],
        ["re:(?x)a{9 9 9 9 9 9 9 9}"],
        ["re:(?R)"],
        ["[a[:alpha:]"],
        ["re:" + "(" * 400],
        ["a" * (names.MAX_NAME_LENGTH + 1)],
        ["a"] * (names.MAX_NAMES + 1),
        ["a*"] * (names.MAX_PATTERNS + 1),
    ],
    ids=lambda entries: entries[0][:24],
)
def test_broken_and_oversized_lists_are_refused(entries):
    with pytest.raises(CheckpointError):
        NameList(entries)


def test_a_pattern_that_backtracks_for_ever_is_cut_short(monkeypatch):
    monkeypatch.setattr(names, "MATCHING_SECONDS", 0.05)
    with pytest.raises(CheckpointError, match="takes too long"):
        list(NameList([r"re:(.|..|...)*(?<=x)\1"]).hits("model.layers.self_attention" * 3))


def test_the_time_limit_is_for_all_matches_together(monkeypatch):
    monkeypatch.setattr(names, "MATCHING_SECONDS", 0.01)
    monkeypatch.setattr(names, "QUICK_SECONDS", 0)
    cheap = NameList(["re:.*x"])
    with pytest.raises(CheckpointError, match="takes too long"):
        for _ in range(10**6):
            assert "model" not in cheap
