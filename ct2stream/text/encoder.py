"""Turning text into token ids. Each kind of tokenizer has an adapter, which is chosen once."""

import secrets
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ct2stream.errors import PromptError
from ct2stream.text.vocabulary import backend_of, is_sentencepiece


def check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(
            f"The text has a lone surrogate, U+{ord(text[error.start]):04X}, which is half of a "
            "character. Remove it, or decode the text from its source again."
        ) from None


def rebuilt(backend: Any, added: Iterable[Any]) -> Any:
    """A `tokenizers.Tokenizer` like `backend`, with these added tokens.

    It shares the vocabulary: a copy of that takes up to seconds, and holds the GIL throughout.
    """
    from tokenizers.models import BPE

    # Some parts, such as T5's normalizer, can be copied only within a tokenizer.
    hollow = type(backend)(BPE())
    for part in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        if getattr(backend, part) is not None:
            setattr(hollow, part, getattr(backend, part))
    twin = hollow.from_str(hollow.to_str())
    twin.model = backend.model
    twin.add_tokens(list(added))
    return twin


class _Aliased:
    """A tokenizer that knows its control tokens by secret names only, so no text can spell one.

    It encodes a prompt in one piece, since SentencePiece would put a dummy space before each part.
    """

    def __init__(self, backend: Any, control: Mapping[str, int]) -> None:
        from tokenizers import AddedToken

        secret = secrets.token_hex(12)
        self._aliases = {text: f"<{secret}{i}>" for text, i in control.items()}
        added = {
            i: AddedToken(
                self._aliases.get(token.content, token.content),
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for i, token in backend.get_added_tokens_decoder().items()
        }
        self._backend = rebuilt(backend, added.values())
        self._real = {self._backend.token_to_id(t.content): [i] for i, t in added.items()}
        # Some models also hold control tokens as ordinary pieces. Spell those out.
        model = backend.model
        for text, i in control.items():
            if model.token_to_id(text) == i and text != getattr(model, "unk_token", "<unk>"):
                letters = text if len(text) > 1 else ""
                self._real[i] = [piece.id for letter in letters for piece in model.tokenize(letter)]

    def encode(self, parts: Sequence[str]) -> list[int]:
        text = "".join(self._aliases[part] if n % 2 else part for n, part in enumerate(parts))
        ids = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return [real for i in ids for real in self._real.get(i, (i,))]


class _RustTokenizer:
    """A `tokenizers.Tokenizer`, which most of transformers' tokenizers hold."""

    def __init__(self, backend: Any) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._aliased: dict[int, _Aliased] = {}

    def encode(self, text: str, add_special: bool = False) -> list[int]:
        # Unlike encode, this releases the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special)[0].ids)

    def encode_reply(self, text: str) -> list[int]:
        return self.encode(text)

    def encode_parts(self, parts: Sequence[str], control: Mapping[str, int]) -> list[int]:
        if id(control) not in self._aliased:
            self._aliased[id(control)] = _Aliased(self._backend, control)
        return self._aliased[id(control)].encode(parts)


class _PythonTokenizer:
    """One of transformers' tokenizers that are written in Python, such as Marian's."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()

    def encode(self, text: str, add_special: bool = False, literal: bool = False) -> list[int]:
        with self._lock:
            ids = self._tokenizer.encode(
                text, add_special_tokens=add_special, split_special_tokens=literal, verbose=False
            )
        return list(ids)

    def encode_reply(self, text: str) -> list[int]:
        if not hasattr(self._tokenizer, "spm_target"):
            return self.encode(text)
        with self._lock:
            encoded = self._tokenizer(text_target=text, add_special_tokens=False, verbose=False)
        return list(encoded["input_ids"])

    def encode_parts(self, parts: Sequence[str], control: Mapping[str, int]) -> list[int]:
        ids, banned = [], set(control.values()) - {getattr(self._tokenizer, "unk_token_id", None)}
        for token, text in zip(["", *parts[1::2]], parts[::2], strict=True):
            # Encode each text with the token before it, so that dummy spaces fall as usual.
            opening = [control[token]] if token else []
            whole = self.encode(token + text)
            clean = whole[: len(opening)] == opening and banned.isdisjoint(whole[len(opening) :])
            if clean and not any(spelling in text for spelling in control):
                ids += whole
            else:
                ids += opening + self._literal(text, banned)
        return ids

    def _literal(self, text: str, banned: set[int]) -> list[int]:
        ids = self.encode(text, literal=True)
        if banned.isdisjoint(ids):
            return ids
        if len(text) == 1:
            return []
        middle = len(text) // 2
        return self._literal(text[:middle], banned) + self._literal(text[middle:], banned)


class _SentencePiece(_PythonTokenizer):
    """A `SentencePieceProcessor`, which neither adds special tokens nor reads them in a text."""

    def encode(self, text: str, add_special: bool = False, literal: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, out_type=int))


def _adapted(tokenizer: Any) -> _RustTokenizer | _PythonTokenizer:
    if (backend := backend_of(tokenizer)) is not None:
        return _RustTokenizer(backend)
    return _SentencePiece(tokenizer) if is_sentencepiece(tokenizer) else _PythonTokenizer(tokenizer)


class TextEncoder:
    """Safe to share between threads. It turns off `tokenizer`'s truncation and padding."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = _adapted(tokenizer)
        # The special tokens that the tokenizer puts around a text, such as BOS.
        bare, whole = self.encode("a"), self._tokenizer.encode("a", add_special=True)
        start = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
        self.before, self.after = whole[:start], whole[start + len(bare) :]

    def encode(self, text: str) -> list[int]:
        """The ids of `text` alone. Special tokens spelled in it are read as such."""
        check_text(text)
        return self._tokenizer.encode(text)

    def encode_reply(self, text: str) -> list[int]:
        """The ids of `text` as a reply. Marian has separate source and target tokenizers."""
        check_text(text)
        return self._tokenizer.encode_reply(text)

    def encode_parts(self, parts: Sequence[str], control: Mapping[str, int]) -> list[int]:
        """The ids of alternating texts and control tokens. A token spelled in a text stays text.

        `control` gives the id of each such token, and is cached by identity: keep it unchanged.
        """
        check_text("".join(parts))
        return self._tokenizer.encode_parts(parts, control)
