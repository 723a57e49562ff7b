"""Turns sample text into windows of tokens, all of one length."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from blockfp8.text.prompts import MAX_CHARACTERS_PER_TOKEN, Chat, Prompt, TextError, shuffled
from blockfp8.text.windows import cut_windows

WINDOW_TOKENS = 512
LEAST_WINDOWS = 4


def load_tokenizer(folder: Path, config: Any) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    if not any((folder / name).exists() for name in tokenizer.vocab_files_names.values()):
        raise ValueError("it has no tokenizer")  # transformers would make an empty one
    return tokenizer


def tokenize(tokenizer: Any, prompts: Sequence[Prompt], limit: int) -> Tensor:
    """[windows, WINDOW_TOKENS], from at most about `limit` tokens."""
    texts = (_encode(tokenizer, prompt, limit) for prompt in shuffled(prompts))
    # A start that several prompts share, such as a system prompt, is kept once.
    pieces = cut_windows(texts, limit + 1, limit, bos=None)
    tokens = [token for each in pieces for token in each.tokens[each.first - 1 :]]
    # Some models predict badly without their first token, so each window gets it.
    lead = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
    step = WINDOW_TOKENS - len(lead)
    windows = [lead + tokens[end - step : end] for end in range(step, len(tokens) + 1, step)]
    if len(windows) < LEAST_WINDOWS:
        raise TextError(
            f"the text has {len(tokens)} tokens, and calibrating needs {LEAST_WINDOWS * step}"
        )
    return torch.tensor(windows)


def _encode(tokenizer: Any, prompt: Prompt, needed: int) -> list[int]:
    content = prompt.content
    try:
        if isinstance(content, Chat) and tokenizer.chat_template:
            text = tokenizer.apply_chat_template(content.messages, content.tools, tokenize=False)
            return tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if isinstance(content, Chat):
            content = "\n\n".join(message["content"] for message in content.messages)
        return tokenizer.encode(
            f"{content[: needed * MAX_CHARACTERS_PER_TOKEN]}\n\n", verbose=False
        )
    except Exception as error:  # a chat template may raise anything
        raise TextError(f"{prompt.place}: the model cannot take it: {error}") from None
