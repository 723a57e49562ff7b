"""Tokenizes prompts as the server would, chat template included."""

from vllm.renderers import ChatParams
from vllm.renderers.chat_utils import load_chat_template
from vllm.renderers.registry import renderer_from_config

from blockfp8.measure.compare import settings
from blockfp8.measure.compare.engine import Side
from blockfp8.measure.compare.errors import CompareError
from blockfp8.text.prompts import MAX_CHARACTERS_PER_TOKEN, Chat, Prompt


class Tokenizer:
    def __init__(self, side: Side) -> None:
        """It makes vLLM's whole config, so that what vLLM refuses is said before any loading."""
        config = settings.engine_args(side).create_engine_config()
        self._renderer = renderer_from_config(config)
        self._tokenizer = self._renderer.get_tokenizer()
        options = settings.parse(side)
        self._template = load_chat_template(options.chat_template)
        self._template_options = options.default_chat_template_kwargs or {}
        self.bos: int | None = self._tokenizer.bos_token_id
        self.context: int = config.model_config.max_model_len - 1  # vLLM also samples one

    def encode(self, prompt: Prompt, needed: int) -> list[int]:
        """Of a long text, only a start that holds the `needed` tokens."""
        try:
            if isinstance(prompt.content, Chat):
                return self._encode_chat(prompt.content)
            return self._tokenizer.encode(prompt.content[: needed * MAX_CHARACTERS_PER_TOKEN])
        except Exception as error:  # a chat template may raise anything
            raise CompareError(f"{prompt.place}: the model cannot take it: {error}") from None

    def _encode_chat(self, chat: Chat) -> list[int]:
        is_answered = chat.messages[-1]["role"] == "assistant"
        is_mistral = self._renderer.is_mistral_tokenizer
        options = self._template_options | {
            "tools": chat.tools,
            "add_generation_prompt": not is_answered,
            "continue_final_message": is_answered and is_mistral,  # it takes a reply no other way
            "tokenize": is_mistral,
        }
        params = ChatParams(chat_template=self._template, chat_template_kwargs=options)
        _, rendered = self._renderer.render_messages(chat.messages, params)
        return rendered.get("prompt_token_ids") or self._tokenizer.encode(
            rendered["prompt"], add_special_tokens=False
        )
