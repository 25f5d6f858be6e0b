"""Keeping a caller's text from forging the control tokens that only a template may write."""

import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from ct2stream.chat.formats.base import Format
from ct2stream.chat.messages import CallArguments, Message
from ct2stream.text.vocabulary import Vocabulary

# Tags such as <think> are part of what an assistant writes, and templates look for them there.
_TAG = re.compile(r"</?\w+>")
_QUOTED_MARKUP = re.compile(r"""['"]([<\[]+/?\w[\w:]*[>\]]+)""")
_BRACKETS = "<>[]|\uff5c"
# Some templates build a turn's control token from its role.
_ROLES = frozenset("system user assistant tool tool_response function ipython observation".split())
# Digits pass unchanged through a template's filters, such as upper and tojson.
_MARK = str(10**23 + secrets.randbelow(9 * 10**23))
_MASKED = re.compile(rf"{_MARK}(\d{{7}})")


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _hide(text: str) -> str:
    return f"{_MARK}{ord(text[0]):07}{text[1:]}"


class Masker:
    """Masks text that could become part of a control token, so any token in a rendering is real.

    A mask replaces one character with digits, and `split` restores it. Masking only whole tokens
    would not be enough: a template may join two strings, remove a word, or add its own brackets.
    """

    def __init__(self, vocabulary: Vocabulary, source: str, formats: Iterable[Format]) -> None:
        markers = {m for f in formats for m in (*f.openers, *f.markers, *f.prompt_markers)}
        self.control = {
            text: i
            for i, text in vocabulary.added.items()
            if text.strip() and (i in vocabulary.special or text in source or text in markers)
        }
        self._split = re.compile(f"({_any_of(self.control)})")
        bare = [text for text in self.control if set(text).isdisjoint(_BRACKETS)]
        risky = rf"[{re.escape(_BRACKETS)}]|(?={_any_of(bare)})(?s:.)"
        tags = [
            text
            for text, i in self.control.items()
            if i not in vocabulary.special and _TAG.fullmatch(text)
        ]
        # The template may search messages for markup that is not a token, so that stays unmasked.
        markup = [
            text
            for text in set(_QUOTED_MARKUP.findall(source))
            if not self.spells_control(text) and not any(text in token for token in self.control)
        ]
        self._risky = re.compile(f"(?P<kept>{_any_of(markup)})|{risky}")
        self._risky_in_reply = re.compile(f"(?P<kept>{_any_of(markup + tags)})|{risky}")
        # A token's name without its brackets is masked too, unless the template looks for it.
        read = set(re.findall(r"""[.'"](/?\w+)""", source)) | _ROLES
        self._names = {text.strip(_BRACKETS) for text in self.control} - read - {""}

    def mask(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(value, self._risky)
        if isinstance(value, CallArguments):
            arguments = CallArguments(self.mask(dict(value)))
            arguments.text = self.mask(value.text)
            return arguments
        if isinstance(value, Mapping):
            return {self.mask(key): self.mask(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask(item) for item in value]
        # Older releases of transformers let a template print any object.
        return self.mask(str(value)) if self.spells_control(str(value)) else value

    def mask_message(self, message: Message) -> Message:
        masked: dict[str, Any] = self.mask(message)
        if message["role"] == "assistant":
            masked["content"] = self._text(message["content"], self._risky_in_reply)
        return masked

    def _text(self, text: str, risky: re.Pattern[str]) -> str:
        if (name := text.strip()).lower() in self._names or name in self._names:
            return text.replace(name, _hide(name))
        return risky.sub(lambda found: found["kept"] or _hide(found[0]), text)

    def split(self, rendering: str) -> list[str]:
        """Return alternating texts and control tokens, with a text at each end. Undoes masks."""
        parts = self._split.split(rendering)
        parts[::2] = (_MASKED.sub(lambda found: chr(int(found[1])), text) for text in parts[::2])
        return parts

    def spells_control(self, text: str) -> bool:
        return self._split.search(text) is not None
