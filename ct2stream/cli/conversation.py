"""A terminal chat's conversation, and the file that it is saved in."""

import json
import os
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ct2stream.cli import files
from ct2stream.cli.arguments import has_system

Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ChatHistory:
    """It is immutable, so that /undo only has to keep the earlier values."""

    messages: list[Message]
    extra: dict[str, Any] = field(default_factory=dict)  # "tools", and a loaded file's other keys
    # The file that was last saved or loaded, and its contents at that time.
    file: tuple[Path, bytes] | None = None

    @property
    def system(self) -> list[Message]:
        return self.messages[:1] if has_system(self.messages) else []

    def with_system(self, text: str | None) -> Self:
        system = [] if text is None else [{"role": "system", "content": text}]
        return replace(self, messages=system + self.messages[len(self.system) :])

    def adding(self, message: Message) -> Self:
        return replace(self, messages=[*self.messages, message])

    def unanswered_call(self) -> Message | None:
        """The first of the last reply's tool calls that has no result yet."""
        for answered, message in enumerate(reversed(self.messages)):
            if message["role"] != "tool":
                return next(iter((message.get("tool_calls") or [])[answered:]), None)
        return None

    def save(self, path: Path, force: bool) -> Self:
        path = path.resolve()
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a file. Name a file.")
        if path.exists() and not (force or self.file == (path, path.read_bytes())):
            raise ValueError(f"{path} holds something else. Use /save! to overwrite it.")
        document = {**self.extra, "messages": self.messages}
        # UTF-8 cannot hold a lone surrogate. Its backslash escape is also valid JSON.
        data = json.dumps(document, ensure_ascii=False, indent=2).encode(errors="backslashreplace")
        _write_whole(path, data + b"\n")
        return replace(self, file=(path, data + b"\n"))

    @classmethod
    def load(cls, path: Path) -> Self:
        document = files.parse_json(files.read_text(str(path.absolute())), str(path))
        extra = document if isinstance(document, dict) else {"messages": document}
        if not isinstance(messages := extra.pop("messages", None), list):
            raise ValueError(f'{path} must hold a list of messages, or an object with "messages".')
        for number, message in enumerate(messages):
            _check_message(message, f"Message {number} of {path}")
        return cls(messages, extra, (path.resolve(), path.read_bytes()))


def _check_message(message: Any, name: str) -> None:
    """Check only the fields that the chat itself reads. The model checks the rest."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f'{name} must be like {{"role": "user", "content": "Hi"}}.')
    calls = message.get("tool_calls") or []
    for call in calls if isinstance(calls, list) else [None]:
        match call:
            case {"function": {"name": str()}}:
                continue
        raise ValueError(f'{name} must list its tool_calls like {{"function": {{"name": "f"}}}}.')


def _write_whole(path: Path, data: bytes) -> None:
    """Write atomically, so that a full disk or Ctrl-C leaves the old file as it was.

    The new file is always private, because the old file's mode may have been only a default.
    """
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".ct2stream-") as folder:
            new = Path(folder, path.name)
            new.write_bytes(data)
            new.chmod(0o600)
            os.replace(new, path)
    except OSError as error:
        raise ValueError(f"Cannot save to {path}: {error.strerror}. Name another file.") from error
