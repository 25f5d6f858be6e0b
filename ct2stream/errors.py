"""The exceptions that ct2stream raises."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ct2stream.results import Usage


class Error(Exception):
    """The base of ct2stream's errors. One that ends a request has its `request_id` and `usage`."""

    request_id: str | None = None
    usage: Usage | None = None


class ModelLoadError(Error):
    """A model could not be found, converted or opened."""


class ModelKindError(ModelLoadError):
    """An encoder was given to `load`, or a model that generates text to `load_encoder`."""


class PromptError(Error):
    """A prompt or conversation cannot be given to the model."""


class ContextLengthError(PromptError):
    """A prompt leaves no room for a reply.

    If the text was so long that it was refused without tokenizing, `prompt_tokens` is an estimate.
    """

    def __init__(
        self,
        prompt_tokens: int,
        context_length: int,
        estimated: bool = False,
        subject: str = "prompt",
    ) -> None:
        super().__init__(
            f"This model's maximum context length is {context_length} tokens, and the {subject} "
            f"takes {'about ' if estimated else ''}{prompt_tokens}. Shorten it."
        )
        self.prompt_tokens = prompt_tokens
        self.context_length = context_length
        self._estimated = estimated

    def __reduce__(self) -> tuple[Any, ...]:
        given = self.prompt_tokens, self.context_length, self._estimated
        return type(self), given, {**vars(self), "args": self.args}


class ConstraintError(PromptError):
    """A schema, regex or grammar is invalid, unsupported or too large."""


class OverloadedError(Error):
    """The queue is full."""


class GenerationError(Error):
    """Generation failed for this request."""


class ClosedError(Error):
    """The model has been closed."""


@contextmanager
def about(argument: str | None) -> Iterator[None]:
    """Set `argument` on an error raised in this block, which the server reports as `param`.

    If blocks are nested, the innermost one names the argument.
    """
    try:
        yield
    except (PromptError, TypeError, ValueError) as error:
        vars(error).setdefault("argument", argument)
        raise


def of_request(error: Error, request_id: str | None, usage: Usage) -> Error:
    """Return a copy of the error for one request, since the same error may end many."""
    own = type(error).__new__(type(error), *error.args)
    vars(own).update(vars(error), request_id=request_id, usage=usage)
    own.__cause__, own.__context__ = error.__cause__, error.__context__
    own.__suppress_context__ = error.__suppress_context__
    return own.with_traceback(error.__traceback__)


def wrong_kind(name: object, kind: str) -> ModelKindError:
    if kind == "encoder":
        return ModelKindError(
            f"{name} is an encoder: it embeds or reranks, and cannot generate text. Open it with "
            "ct2stream.load_encoder, or serve it with `ct2stream serve`."
        )
    return ModelKindError(
        f"{name} generates text, and cannot embed or rerank. Open it with ct2stream.load."
    )


def forked_error() -> ClosedError:
    return ClosedError("A model cannot be used across a fork. Load it in each process.")
