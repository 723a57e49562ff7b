import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockfp8.text import prompts
from blockfp8.text.prompts import Chat, TextError, read_prompts
from blockfp8.text.windows import Window, cut_windows, excerpts

ASK = {"role": "user", "content": "Où?\u2028Here"}
REPLY = {"role": "assistant", "content": "[b]There[/b]"}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
RECORDS = [
    ({"text": "a", "id": 1}, "a"),
    ({"prompt": "a", "completion": " b"}, "a b"),
    ({"messages": [ASK, REPLY | {"tool_calls": None}]}, Chat([ASK, REPLY])),
    (
        {"messages": [ASK, CALL | {"content": None}], "tools": [{}]},
        Chat([ASK, CALL | {"content": ""}], [{}]),
    ),
    ({"custom_id": "1", "body": {"messages": [ASK]}}, Chat([ASK])),
    (
        {"request": {"messages": [ASK]}, "response": {"choices": [{"message": REPLY}]}},
        Chat([ASK, REPLY]),
    ),
    ({"conversations": [{"from": "human", "value": ASK["content"]}]}, Chat([ASK])),
    ([ASK | {"content": PARTS}], Chat([ASK | {"content": "a\nb"}])),
]
LINES = [json.dumps(record, ensure_ascii=False) for record, _ in RECORDS]


@pytest.fixture
def read(tmp_path):
    def read(content, name="prompts.jsonl"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [prompt.content for prompt in read_prompts(tmp_path / name)]

    return read


@pytest.mark.parametrize("name", ["a.jsonl", "server.log"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\n" + " \n\n\ufeff".join(LINES) + "\n\n",
        "\n".join(json.dumps(record, indent=2) for record, _ in RECORDS),
        json.dumps([record for record, _ in RECORDS], indent=2),
    ],
    ids=["clean", "windows", "joined", "indented", "array"],
)
def test_records_read_the_same_however_they_are_saved(read, text, name):
    assert read(text, name) == [content for _, content in RECORDS]


def test_plain_text_is_one_running_text(read):
    text = "[1] A note.\n\n{Another}."
    assert read("\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n", "a.txt") == [text]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut o', "not valid JSON"),
        (b"[" * 100_000, "not readable as JSON"),
        (b'{"question": "a"}', 'needs a string in "text".*"question"'),
        (b'{"text": 7}', 'needs a string in "text"'),
        (b'[{"text": "a"}, null]', "entry 2: .* this is null"),
        (b'{"messages": []}', "is empty"),
        (b'{"messages": [{"content": "a"}]}', 'needs a "role"'),
        (b'[{"role": "user", "content": [{"type": "image_url"}]}]', "'image_url'"),
        ('{"text": "é"}'.encode("cp1252"), "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(read, line, message):
    with pytest.raises(TextError, match=f"prompts.jsonl, line 2002.*{message}"):
        read(b'{"text": "good"}\r\n' * 2000 + b"\n" + line + b'\n{"text": "good"}')


@pytest.mark.parametrize(
    ("content", "message"),
    [(" \n", "has no text"), ("ab".encode("utf-16-le"), "UTF-16"), ("a" * 101, "over the limit")],
)
def test_a_file_that_cannot_be_used(read, monkeypatch, content, message):
    monkeypatch.setattr(prompts, "MAX_BYTES", 100)
    with pytest.raises(TextError, match=message):
        read(content, "a.txt")


def test_a_table_is_not_taken_for_prose(read):
    with pytest.raises(TextError, match="is a table"):
        read("id,prompt\n1,Hello", "a.csv")


@given(st.lists(st.lists(st.integers(1, 3), max_size=8), max_size=8), st.integers(1, 40))
def test_each_token_is_scored_once_after_the_same_start(texts, limit):
    windows = cut_windows(texts, 8, limit, bos=None)
    scored = [tuple(w.tokens[: i + 1]) for w in windows for i in range(w.first, len(w.tokens))]
    starts = [tuple(text[: i + 1]) for text in texts for i in range(1, len(text))]
    assert scored == list(dict.fromkeys(starts))[:limit]


def test_each_window_of_a_long_text_begins_as_the_text_does():
    assert cut_windows([[*range(8)]], 4, 99, bos=0) == [
        Window([0, 1, 2, 3]),
        Window([0, 4, 5, 6]),
        Window([0, 7]),
    ]


def test_excerpts_come_from_all_over_the_text():
    pieces = excerpts(cut_windows([[*range(4097)]], 1025, 4096, bos=0), 512, bos=0)
    assert [piece.scored for piece in pieces] == [128] * 4
    assert [(piece.tokens[0], piece.tokens[1] // 1024) for piece in pieces] == [
        (0, quarter) for quarter in range(4)
    ]
