"""Reads sample text: plain text, JSON records or chat logs."""

import json
import random
import re
from collections.abc import Iterator, Sequence
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any, NamedTuple

SAMPLE = Path(__file__).with_name("sample.txt")
MAX_BYTES = 64 << 20
MAX_CHARACTERS_PER_TOKEN = 32  # on average, in any real text

Message = dict[str, Any]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")
_STARTS_AS_JSON = re.compile(r'[\s\[]*\{\s*"')
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # files that were joined keep their BOMs
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class TextError(ValueError):
    """Text that cannot be used. The message names the place."""


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None


class Prompt(NamedTuple):
    content: str | Chat
    place: str  # where it came from, for an error to name


def read_prompts(file: Path) -> list[Prompt]:
    """Plain text is one running text. JSON has a prompt in each record."""
    if file.suffix.lower() in _TABLE_SUFFIXES:
        raise TextError(f"{file} is a table. Save its prompts as JSONL, or as plain text.")
    text = _read_text(file)
    if file.suffix.lower() in _JSON_SUFFIXES or _STARTS_AS_JSON.match(text):
        prompts = [_prompt(record, place) for record, place in _records(text, file)]
    else:
        prompts = [Prompt(text.strip(), str(file))]
    if not (prompts := [prompt for prompt in prompts if prompt.content]):
        raise TextError(f"{file} has no text")
    return prompts


def shuffled(prompts: Sequence[Prompt]) -> list[Prompt]:
    """In a fixed order, since a log's start is no fair sample of it."""
    return random.Random(0).sample(prompts, len(prompts))


def _read_text(file: Path) -> str:
    with file.open("rb") as stream:
        content = stream.read(MAX_BYTES + 1)  # a pipe has no size to ask for
    if len(content) > MAX_BYTES:
        raise TextError(f"{file} is over the limit of {MAX_BYTES >> 20} MiB. Pass a part of it.")
    try:
        text = TextIOWrapper(BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TextError(f"{file}, line {line}: not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise TextError(f"{file} holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
    return text


def _records(text: str, file: Path) -> Iterator[tuple[Any, str]]:
    """Of JSON Lines, also where a record spans lines, or of one array."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (gap := _BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        place = f"{file}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            at = f"line {error.lineno}, column {error.colno}"
            raise TextError(f"{place}: not valid JSON ({error.msg}: {at})") from None
        except (RecursionError, ValueError) as error:
            raise TextError(f"{place}: not readable as JSON ({error})") from None
        match value:
            case [{"role": _}, *_]:
                yield value, place
            case list():
                yield from ((each, f"{place}, entry {n}") for n, each in enumerate(value, 1))
            case _:
                yield value, place


def _prompt(record: Any, place: str) -> Prompt:
    try:
        return Prompt(_content(record), place)
    except ValueError as error:
        raise TextError(f"{place}: {error}") from None


def _content(record: Any) -> str | Chat:
    match record:
        case {"request": dict(request), "response": {"choices": [{"message": reply}, *_]}} if (
            isinstance(request.get("messages"), list)
        ):
            return _chat([*request["messages"], reply], request.get("tools"))
        case {"request": dict(request)} | {"body": dict(request)}:  # a log, or a batch file
            return _content(request)
        case {"messages": list(messages)} | {"conversations": list(messages)}:
            return _chat(messages, record.get("tools"))
        case {"prompt": str(prompt), "completion": str(completion)}:
            return prompt + completion
        case str(text) | {"text": str(text)} | {"prompt": str(text)}:
            return text
        case list(messages):
            return _chat(messages, None)
    raise ValueError(
        'a record needs a string in "text" or "prompt", or a list in "messages", and this is '
        + _outline(record)
    )


def _chat(messages: list[Any], tools: Any) -> Chat:
    if not messages:
        raise ValueError("the list of messages is empty")
    return Chat([_message(each) for each in messages], tools or None)


def _message(message: Any) -> Message:
    match message:
        case {"from": str(speaker), "value": str(text)}:
            return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": text}
        case {"role": str(), "content": list(parts)}:
            return _message(message | {"content": "\n".join(map(_text_of, parts))})
        case {"role": str(), "content": str() | None} | {"role": str(), "tool_calls": list()}:
            # OpenAI's client saves every field of a reply, and most are null.
            return {"content": ""} | {k: v for k, v in message.items() if v is not None}
    raise ValueError(f'a message needs a "role" and a "content", and this is {_outline(message)}')


def _text_of(part: Any) -> str:
    match part:
        case str(text) | {"text": str(text)}:
            return text
        case {"type": str(kind)}:  # vLLM would fetch an image from wherever the log points
            raise ValueError(f"a message has a part of type {kind!r}, and only text is read")
    raise ValueError(f'a part of a message needs a "text", and this is {_outline(part)}')


def _outline(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."
