"""The models of one app, and which of them a request is for."""

import functools
import time
from collections.abc import Mapping
from typing import Any, Literal

import ct2stream
from ct2stream.server.errors import ApiError, Json

Served = ct2stream.Model | ct2stream.Encoder
Task = Literal["generate", "embed", "rerank", "translate"]


def task_of(model: Served) -> Task:
    return model.task if isinstance(model, ct2stream.Encoder) else "generate"


def can(model: Served, task: Task) -> bool:
    if task == "translate":
        return isinstance(model, ct2stream.Model) and model.can_translate
    return task_of(model) == task


def _can_chat(model: Served) -> bool:
    try:
        return isinstance(model, ct2stream.Model) and bool(model.render_prompt("Hi"))
    except ct2stream.PromptError:  # it has no chat template
        return False


class Catalog:
    def __init__(self, models: Mapping[str, Served]) -> None:
        if not models:
            raise ValueError("Give at least one model.")
        for name, model in models.items():
            if not isinstance(name, str):
                raise TypeError(f"A model's name must be a string, not {type(name).__name__}.")
            if not isinstance(model, Served):
                raise TypeError(
                    "model must come from `await ct2stream.load(...)`, `await "
                    "ct2stream.load_encoder(...)` or `ct2stream.wrap`, or be a dict of those."
                )
        self.models = dict(models)
        self._created = int(time.time())

    @functools.cached_property
    def _chatting(self) -> list[str]:
        return [name for name, model in self.models.items() if _can_chat(model)]

    def pick(self, task: Task, name: Any, is_chat: bool = False) -> str:
        """Choose a request's model. If only one can do the task, the name does not matter."""
        able = [known for known, model in self.models.items() if can(model, task)]
        if name in able:
            return str(name)
        if is_chat and len(able) > 1:
            able = self._chatting or able
        if len(able) == 1 or (able and name is None):
            return able[0]
        if able:
            raise _not_found(f"No model named {name!r:.200} can {task} here", able)
        message = f"This server has no model that can {task}. Add one: ct2stream serve A B"
        raise ApiError(message, "model", status=404, code="model_not_found")

    def card(self, name: str) -> Json:
        if name not in self.models:
            raise _not_found(f"This server has no model named {name!r:.200}", list(self.models))
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "ct2stream",
            "max_model_len": self.models[name].context_length,
            "task": task_of(self.models[name]),
            "can_chat": name in self._chatting,
        }


def _not_found(cause: str, names: list[str]) -> ApiError:
    message = f"{cause}. Use one of: {', '.join(names)}."
    return ApiError(message, "model", status=404, code="model_not_found")
