"""Prompts that have a model fill in the middle, between a prefix and a suffix."""

from ct2stream.errors import PromptError, about
from ct2stream.text.encoder import TextEncoder
from ct2stream.text.vocabulary import Vocabulary

# What goes before the prefix, before the suffix and before the middle.
_MARKERS = [
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek Coder
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
]
# These also end the middle, since a chat model's own end tokens may only be those of a turn.
_ENDS = "<|endoftext|> <|fim_pad|> <fim_pad> <|file_sep|> <file_sep> <|file_separator|> ▁<EOT>"


class Infill:
    """The prefix and suffix are a file's contents, so a token spelled in them stays text."""

    def __init__(self, encoder: TextEncoder, vocabulary: Vocabulary) -> None:
        added = {text: i for i, text in vocabulary.added.items()}
        self._markers = next((one for one in _MARKERS if added.keys() >= set(one)), None)
        ends = added.keys() & {*(self._markers or ()), *_ENDS.split()}
        self.end_ids = frozenset(added[text] for text in ends)
        self._control = {t: i for t, i in added.items() if t in ends or i in vocabulary.special}
        self._encoder = encoder

    def ids(self, prefix: str, suffix: str) -> list[int]:
        if self._markers is None:
            with about("suffix"):
                raise PromptError(
                    "suffix needs a model with fill-in-the-middle tokens, such as Qwen2.5-Coder or "
                    "Granite 4, and this one has none. Leave it out."
                )
        first, second, third = self._markers
        parts = ["", first, prefix, second, suffix, third, ""]
        return self._encoder.before + self._encoder.encode_parts(parts, self._control)
