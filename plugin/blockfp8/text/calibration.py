"""The text that `convert` calibrates on by default. It was written for this project by a model."""

from itertools import cycle
from pathlib import Path

from blockfp8.text.prompts import Chat, Prompt


def built_in_prompts() -> list[Prompt]:
    """In its file, a line of `=` ends a prompt, and a line of `-` ends a turn of a conversation."""
    text = Path(__file__).with_suffix(".txt").read_text("utf-8")
    return [Prompt(_content(each), "the built-in text") for each in text.split("\n=====\n")]


def _content(prompt: str) -> str | Chat:
    turns = zip(cycle(["user", "assistant"]), prompt.split("\n-----\n"))
    messages = [{"role": role, "content": content} for role, content in turns]
    return Chat(messages) if messages[1:] else prompt
