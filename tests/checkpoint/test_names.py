import pickle
import subprocess
import sys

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
        (r"re:.*\.\d{1,2}\.", "model.layers.3.mlp", True),
    ],
)
def test_entries_match_at_dot_boundaries(entry, module, is_hit):
    assert (module in pickle.loads(pickle.dumps(NameList([entry])))) == is_hit


@pytest.mark.parametrize(
    "entries",
    [
        ["re:("],
        ["re:((a{999}){999}){999}"],
        ["re:(?!.*experts)"],
        ["re:\ud800"],
        ["re:(?R)"],
        ["re:" + "(" * 400],
        ["a" * (names.MAX_NAME_LENGTH + 1)],
        ["a"] * (names.MAX_NAMES + 1),
        [f"{number}*" for number in range(names.MAX_PATTERNS + 1)],
    ],
    ids=lambda entries: ascii(entries[0][:24]),
)
def test_broken_and_oversized_lists_are_refused(entries):
    with pytest.raises(CheckpointError):
        NameList(entries)


def test_an_entry_that_matches_nothing_is_refused():
    modules = ["model.layers.0.mlp.down_proj"]
    NameList(["mlp", "mlp.", "*.down_proj", "re:.*down"]).require_matches(modules, "ignore")
    for entry in "down_porj", "layers.1", "*.up_proj", "re:down", "":
        with pytest.raises(CheckpointError, match="names no layer"):
            NameList(["mlp", entry]).require_matches(modules, "ignore")


UNDER_A_CAP = r"""
import re, resource
from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.names import MAX_PATTERNS, NameList

used = int(re.search(r"VmSize:\s*(\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for entries in [
    ["re:" + "(" * 30 + "a" + ")+" * 30],
    ["re:" + "(" * 90 + ".*" + ")*" * 90 + "x"],
    ["re:(.|..|...)*x"],
    ["re:" + "a{0,1000}" * 55],
    ["re:((a{999}){999}){999}"],
    ["*e" * 240 + "x"],
    [f"re:.*e.{{100}}x{number}" for number in range(MAX_PATTERNS)],
]:
    try:
        print("model.layers.self_attention." * 15 in NameList(entries))
    except CheckpointError:
        print("refused")
"""


@pytest.mark.slow
def test_no_pattern_exhausts_memory_or_time():
    printed = subprocess.check_output([sys.executable, "-c", UNDER_A_CAP], text=True)
    assert printed.split() == ["False"] * 3 + ["refused"] * 2 + ["False"] * 2
