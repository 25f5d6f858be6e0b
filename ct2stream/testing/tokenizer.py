"""A tokenizer and a chat template that need no files, and no import of transformers."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ct2stream.chat.messages import Message, function_of
from ct2stream.testing.script import call_text

_START, _END = "<|im_start|>", "<|im_end|>"
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


class WordTokenizer:
    """Each word of `texts` is a token, and so is each byte of any other word."""

    chat_template = " ".join([_START, _END, *_TAGS])  # only searched for markers, never rendered

    def __init__(self, texts: Iterable[str]) -> None:
        splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
        words = {word for text in texts for word, _ in splitter.pre_tokenize_str(text)}
        tokens = sorted(words | set(splitter.alphabet()))
        backend: Any = Tokenizer(
            models.BPE({t: i for i, t in enumerate(tokens)}, [], ignore_merges=True)
        )
        backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
        backend.add_special_tokens([_START, _END])
        backend.add_tokens(_TAGS)
        self.backend_tokenizer = backend
        self.eos_token_id: int = backend.token_to_id(_END)

    def encode(self, text: str, **_: Any) -> list[int]:
        return list(self.backend_tokenizer.encode(text).ids)

    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str]:
        return list(map(self.backend_tokenizer.id_to_token, ids))

    def apply_chat_template(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] = (),
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **_: Any,
    ) -> str:
        turns = [f"tools\n{json.dumps(tools, ensure_ascii=False)}"] if tools else []
        for message in messages:
            calls = map(function_of, message.get("tool_calls", ()))
            written = "".join(call_text(call["name"], call["arguments"]) for call in calls)
            turns.append(f"{message['role']}\n{message['content']}{written}")
        text = "".join(f"{_START}{turn}{_END}\n" for turn in turns)
        if continue_final_message:
            return text.removesuffix(f"{_END}\n")
        return text + f"{_START}assistant\n" * add_generation_prompt
