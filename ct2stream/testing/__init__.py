"""Models that reply from a script, for testing an app. They need no weights and no download."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ct2stream.batch import Batch
from ct2stream.chat.tools import Toolset
from ct2stream.core.engine import Handle
from ct2stream.core.request import Request
from ct2stream.model import BaseModel, Model
from ct2stream.options import Options, check_integer, check_number
from ct2stream.prompts.prompts import Chat, Plain
from ct2stream.scoring.continuations import Continued
from ct2stream.stream import Stream
from ct2stream.sync import SyncBatch, SyncModel, SyncStream
from ct2stream.testing.engine import Cue, ScriptedEngine
from ct2stream.testing.script import Reply, Script

__all__ = ["ScriptedModel", "ScriptedRequest", "SyncScriptedModel", "scripted", "scripted_sync"]

S = TypeVar("S")
B = TypeVar("B")
_CONTEXT_LENGTH = 2**20


@dataclass(frozen=True, slots=True)
class ScriptedRequest:
    """What a scripted model was asked: the `messages` of a chat, or else a `prompt`."""

    messages: list[dict[str, Any]] | None
    prompt: str | list[int] | None
    tools: list[dict[str, Any]]
    options: dict[str, Any]
    tool_choice: str | None = None  # "auto", "none", "required", or the one tool that it must call
    template_args: dict[str, Any] = field(default_factory=dict)


def _choice(toolset: Toolset | None) -> str | None:
    if toolset is None:
        return None
    if not toolset.required:
        return "auto" if toolset.allowed else "none"
    return toolset.allowed[0]["name"] if len(toolset.allowed) < len(toolset.specs) else "required"


class _Recording(BaseModel[S, B, Any]):
    def __init__(self, replies: Iterable[Reply], delay: float, context_length: int) -> None:
        self.requests: list[ScriptedRequest] = []
        self._script, self._recording = Script(replies), threading.Lock()
        delay = check_number("delay", delay)
        context_length = check_integer("context_length", context_length, 1)
        super().__init__(Handle(ScriptedEngine(self._script.texts(), delay, context_length)))

    def _submit(self, prompt: Any, options: Options, toolset: Toolset | None = None) -> S:
        self._engine.settings(options, toolset)  # so that a bad option uses up no reply
        return super()._submit(self._cue(prompt, options, toolset), options, toolset)

    def _submit_batch(
        self, prompts: Iterable[Any], options: Options, toolset: Toolset | None = None
    ) -> B:
        return super()._submit_batch(
            (self._cue(p, options, toolset) for p in prompts), options, toolset
        )

    def _submit_scoring(self, asked: Continued, options: Options) -> Request:
        settings = self._engine.settings(options)
        return self._engine.submit(
            Cue(asked, self._cue(asked.prompt, options, None).line), settings
        )

    def _cue(self, prompt: Chat | Plain, options: Options, toolset: Toolset | None) -> Cue:
        given = {name: value for name, value in options.items() if value is not None}
        if isinstance(prompt, Plain):
            asked = ScriptedRequest(None, prompt.prompt, [], given)
        else:
            said = prompt.messages
            messages = [{"role": "user", "content": said}] if isinstance(said, str) else said
            asked = ScriptedRequest(
                messages,
                None,
                list(prompt.tools),
                given,
                _choice(toolset),
                dict(prompt.template_args),
            )
        with self._recording:
            self.requests.append(asked)
            return Cue(prompt, self._script.next())


class ScriptedModel(_Recording[Stream, Batch], Model):
    """Made by `scripted`. `requests` lists what it has been asked."""


class SyncScriptedModel(_Recording[SyncStream, SyncBatch], SyncModel):
    """Made by `scripted_sync`. `requests` lists what it has been asked."""


def scripted(
    replies: Iterable[Reply], *, delay: float = 0, context_length: int = _CONTEXT_LENGTH
) -> ScriptedModel:
    """A `Model` that gives each request the next of `replies`, taking `delay` seconds per token.

    A reply is a text, a call like `{"name": ..., "arguments": {...}}`, one of ct2stream's errors,
    or a list of these.
    """
    return ScriptedModel(replies, delay, context_length)


def scripted_sync(
    replies: Iterable[Reply], *, delay: float = 0, context_length: int = _CONTEXT_LENGTH
) -> SyncScriptedModel:
    """`scripted` for threads."""
    return SyncScriptedModel(replies, delay, context_length)
