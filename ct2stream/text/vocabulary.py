"""What each token id means. A tokenizer of any kind is read once, into a `Vocabulary`."""

import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SPACE = "\u2581"


def _byte_alphabet() -> dict[str, int]:
    """GPT-2 spells printable Latin-1 bytes as themselves, and the others from U+0100 up."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(256 + n): b for n, b in enumerate(others)}


_BYTE_ALPHABET = _byte_alphabet()


def _byte_level(token: str) -> bytes:
    try:
        return bytes([_BYTE_ALPHABET[character] for character in token])
    except KeyError:
        return token.encode()


def _piece(token: str) -> bytes:
    return token.replace(_SPACE, " ").encode()


def _piece_or_byte(token: str) -> bytes:
    match = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(match[1]) if match else _piece(token)


def backend_of(tokenizer: Any) -> Any:
    """The `tokenizers.Tokenizer` that `tokenizer` is or holds, or None."""
    if hasattr(tokenizer, "get_added_tokens_decoder"):
        return tokenizer
    return getattr(tokenizer, "backend_tokenizer", None)


def is_sentencepiece(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "id_to_piece")


def is_mistral_common(tokenizer: Any) -> bool:
    """Whether it is transformers' wrapper for a tekken.json, which has no chat template."""
    return type(tokenizer).__name__.startswith("MistralCommon")


class Vocabulary:
    """Token strings and bytes by id. Bytes are worked out on first use, so making one is cheap."""

    size: int
    token: Callable[[int], str]
    # Turns a token's string into its bytes; None if they depend on the tokens around it.
    spell: Callable[[str], bytes] | None = None
    # Decodes several tokens together. It is used only if `spell` is None.
    decode: Callable[[list[int]], str]
    dummy_space = False
    end_id: int | None

    def __init__(self, tokenizer: Any, also_special: Iterable[int] = ()) -> None:
        self.special = set(also_special)
        self.added: dict[int, str] = {}
        self._bytes: dict[int, bytes] = {}
        self.end_id = getattr(tokenizer, "eos_token_id", None)
        self.unknown_id: int | None = getattr(tokenizer, "unk_token_id", None)
        if (backend := backend_of(tokenizer)) is not None:
            self._read_backend(backend)
        elif is_sentencepiece(tokenizer):
            self._read_sentencepiece(tokenizer)
        elif is_mistral_common(tokenizer):
            raise TypeError(
                "This tokenizer belongs to mistral-common. Open it with mistral_format=False."
            )
        elif hasattr(tokenizer, "convert_ids_to_tokens"):
            self._read_python(tokenizer)
        else:
            raise TypeError(
                "tokenizer must be a transformers tokenizer, a tokenizers.Tokenizer or a "
                f"SentencePieceProcessor, not {type(tokenizer).__name__}"
            )
        self.special.update(getattr(tokenizer, "all_special_ids", ()))

    @cached_property
    def hidden(self) -> frozenset[int]:
        """What `skip_special_tokens` leaves out.

        `<unk>` stands for text, so it is shown. But some tokenizers reuse an end token as their
        unknown token, and that one stays hidden.
        """
        unknown = self.unknown_id
        shown = unknown is not None and "unk" in self.token(unknown).lower()
        return frozenset(self.special - {unknown} if shown else self.special)

    def _read_added(self, added: dict[int, Any]) -> None:
        self.added = {i: token.content for i, token in added.items()}
        self.special.update(i for i, token in added.items() if token.special)
        self.size = max(self.size, max(added, default=-1) + 1)

    def _read_backend(self, backend: Any) -> None:
        self.size = backend.get_vocab_size(with_added_tokens=False)
        self._read_added(backend.get_added_tokens_decoder())
        if self.unknown_id is None:
            self.unknown_id = backend.token_to_id("<unk>")
        self.token = lambda i: backend.id_to_token(i) or ""
        self.decode = partial(backend.decode, skip_special_tokens=False)
        try:
            decoder = json.loads(backend.decoder.__getstate__())
        except Exception:  # it has no decoder, or one that is written in Python
            return
        match decoder.get("decoders", [decoder]):
            case [{"type": "ByteLevel"}]:
                self.spell = _byte_level
                # Added tokens are stored as plain text, not in the byte alphabet.
                self._bytes = {i: text.encode() for i, text in self.added.items()}
            case [{"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme}]:
                self.spell, self.dummy_space = _piece, scheme != "never"
            case [
                {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                *rest,
            ] if rest in ([], [{"type": "Strip", "content": " ", "start": 1, "stop": 0}]):
                self.spell, self.dummy_space = _piece_or_byte, bool(rest)

    def _read_sentencepiece(self, processor: Any) -> None:
        self.size = processor.get_piece_size()
        self.token, self.decode = processor.id_to_piece, processor.decode
        self.spell = _piece_or_byte
        self.dummy_space = processor.encode("a", out_type=str)[0].startswith(_SPACE)
        ids = list(range(self.size))
        self.special.update(i for i, flag in enumerate(processor.is_control(ids)) if flag)
        self.unknown_id = processor.unk_id()
        self.special.add(processor.unk_id())
        self.end_id = processor.eos_id() if processor.eos_id() >= 0 else None

    def _read_python(self, tokenizer: Any) -> None:
        self.size = len(tokenizer)
        self._read_added(tokenizer.added_tokens_decoder)
        self.token = tokenizer.convert_ids_to_tokens
        self.decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        if hasattr(tokenizer, "sp_model") or hasattr(tokenizer, "spm_target"):
            self.spell, self.dummy_space = _piece_or_byte, True

    def text(self, ids: Iterable[int]) -> str:
        """The text that these tokens spell, including any special tokens."""
        return b"".join(map(self.bytes, ids)).decode(errors="replace")

    def bytes(self, token_id: int) -> bytes:
        """A token's bytes. An id outside the vocabulary, which models do emit, has none."""
        data = self._bytes.get(token_id)
        if data is None:
            if not 0 <= token_id < self.size:
                return b""
            if self.spell is None:
                data = self.decode([token_id]).encode()
            else:
                data = self.spell(self.token(token_id))
            self._bytes[token_id] = data
        return data
