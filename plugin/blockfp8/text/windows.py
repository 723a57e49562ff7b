"""Cuts tokenized prompts into the pieces that a model scores."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

EXCERPT_TOKENS = 128

Trie = dict[int, "Trie"]


class Window(NamedTuple):
    tokens: list[int]
    first: int = 1  # the tokens before this one are only context

    @property
    def scored(self) -> int:
        return len(self.tokens) - self.first


def cut_windows(
    prompts: Iterable[list[int]], length: int, limit: int, bos: int | None
) -> list[Window]:
    """With `limit` tokens to score, at most. It takes no more prompts than that needs.

    Logs repeat their system prompt and their earlier turns. A start that two windows share is
    scored once, so that it cannot outweigh the rest.
    """
    windows: list[Window] = []
    starts: Trie = {}
    for tokens in prompts:
        # Some models predict badly without their first token, so each window gets it.
        lead = tokens[:1] if tokens[:1] == [bos] else []
        step = length - len(lead)
        for start in range(len(lead), len(tokens), step):
            piece = lead + tokens[start : start + step]
            first = max(1, _add(starts, piece))
            if first < len(piece):
                windows.append(Window(piece[: first + limit], first))
                if not (limit := limit - windows[-1].scored):
                    return windows
    return windows


def excerpts(windows: Sequence[Window], limit: int, bos: int | None) -> list[Window]:
    """About `limit` tokens in short pieces, spread evenly over what `windows` score."""
    pieces = [
        Window([window.tokens[0 if window.tokens[0] == bos else start - 1], *piece])
        for window in windows
        for start in range(window.first, len(window.tokens), EXCERPT_TOKENS)
        if (piece := window.tokens[start : start + EXCERPT_TOKENS])
    ]
    share = min(1, limit / sum(piece.scored for piece in pieces))
    count = max(1, round(share * len(pieces)))
    return [pieces[(2 * index + 1) * len(pieces) // (2 * count)] for index in range(count)]


def _add(node: Trie, tokens: list[int]) -> int:
    """Returns the length of the start that was there already."""
    known = 0
    for token in tokens:
        known += token in node
        node = node.setdefault(token, {})
    return known
