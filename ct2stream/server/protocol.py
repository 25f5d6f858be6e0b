"""From the body of an OpenAI request to streams."""

from dataclasses import dataclass
from typing import Any

import ct2stream
from ct2stream.server.errors import ApiError

MAX_N = 16
MAX_CHOICES = 128  # n times the number of prompts

# Options that we know and cannot honour, with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "store": (False,),
    "echo": (False,),
    "suffix": ("",),
    # From other servers' extensions.
    "min_p": (0,),
    "typical_p": (1,),
    "length_penalty": (1,),
    "ignore_eos": (False,),
    "use_beam_search": (False,),
    "include_stop_str_in_output": (False,),
    "prompt_logprobs": (),
    "structured_outputs": ({},),
    "grammar": ("",),
}


@dataclass(frozen=True, slots=True)
class Ask:
    """A request that has been checked as far as it can be without the model."""

    chat: bool
    prompts: list[Any]
    n: int
    options: dict[str, Any]
    stream: bool
    include_usage: bool
    top_logprobs: bool

    @property
    def prompt_field(self) -> str:
        return "messages" if self.chat else "prompt"

    def start(self, model: ct2stream.Model) -> list[ct2stream.Stream]:
        """One stream a choice, in the order of their indexes."""
        method: Any = model.chat if self.chat else model.generate
        seed = self.options.get("seed")
        try:
            return [
                method(prompt, **{**self.options, "seed": None if seed is None else seed + i})
                for prompt in self.prompts
                for i in range(self.n)
            ]
        except (TypeError, ValueError) as error:
            name = str(error).split()[0]
            raise ApiError(str(error), name if name in self.options else None) from None


def _typed(body: dict[str, Any], name: str, kind: type, default: Any) -> Any:
    value = body.get(name)
    if value is not None and type(value) is not kind:
        names = {bool: "true or false", int: "an integer", dict: "an object"}
        raise ApiError(f"{name} must be {names[kind]}.", name)
    return default if value is None else value


def _unsupported(name: str, cure: str = "Leave it out") -> ApiError:
    return ApiError(
        f"{name} is not supported as given. {cure}.", name, code="unsupported_parameter"
    )


def parse(body: dict[str, Any], chat: bool) -> Ask:
    for name, neutral in _NEUTRAL.items():
        if name in body and body[name] not in neutral:
            raise _unsupported(name)
    n = _typed(body, "n", int, 1)
    if not 1 <= n <= MAX_N:
        raise ApiError(f"n must be from 1 to {MAX_N}.", "n")
    if body.get("best_of", n) not in (1, n):
        raise _unsupported("best_of")
    options = _options(body)
    options["logprobs"], top_logprobs = _logprobs(body, chat)
    prompts = [_messages(body)] if chat else _prompts(body)
    if len(prompts) * n > MAX_CHOICES:
        raise ApiError(f"prompt and n may ask for at most {MAX_CHOICES} choices in all.", "prompt")
    if chat:
        options["truncate"] = body.get("truncate")
        options["template_args"] = _typed(body, "chat_template_kwargs", dict, {})
        if "chat_template" in body or "chat_template" in options["template_args"]:
            raise _unsupported("chat_template")
    stream = _typed(body, "stream", bool, False)
    include_usage = _typed(_typed(body, "stream_options", dict, {}), "include_usage", bool, False)
    return Ask(chat, prompts, n, options, stream, include_usage, top_logprobs)


def _options(body: dict[str, Any]) -> dict[str, Any]:
    options = {name: body[name] for name in ct2stream.Options.__annotations__ if name in body}
    if (limit := _typed(body, "max_completion_tokens", int, None)) is not None:
        if limit < 1:
            raise ApiError("max_completion_tokens must be at least 1.", "max_completion_tokens")
        options["max_tokens"] = limit
    if options.get("top_k") == -1:  # vLLM's way to say "all"
        options["top_k"] = 0
    if options.get("top_p") == 0:  # only the likeliest token is left
        options.update(top_p=None, top_k=1)
    if isinstance(options.get("stop"), dict):
        raise ApiError("stop must be a string or a list of strings.", "stop")
    if "seed" in options:
        options["seed"] = _typed(body, "seed", int, 0) % 2**64
    if _typed(body, "priority", int, 0) < 0:
        raise ApiError("priority cannot be negative: a client may not jump the queue.", "priority")
    if "prediction" in options:
        options["prediction"] = _prediction(options["prediction"])
    return options


def _logprobs(body: dict[str, Any], chat: bool) -> tuple[bool, bool]:
    """Whether log-probs are wanted, and whether the likeliest token's is."""
    name = "top_logprobs" if chat else "logprobs"
    flag = body.get("logprobs")
    top = 0 if not chat and isinstance(flag, bool) else _typed(body, name, int, 0)
    # The engine reports the chosen token alone, which is the likeliest only without sampling.
    if top and (top != 1 or body.get("temperature") != 0):
        raise _unsupported(name, "Only chosen tokens have log-probs: use 0, or 1 at temperature 0")
    if chat:
        return _typed(body, "logprobs", bool, False) or bool(top), bool(top)
    return flag is not None and flag is not False, bool(top)


def _prediction(value: Any) -> str:
    content = value.get("content") if isinstance(value, dict) else value
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get("text") for part in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str):
        raise ApiError('prediction must be {"type": "content", "content": TEXT}.', "prediction")
    return content


def _messages(body: dict[str, Any]) -> list[dict[str, Any]]:
    messages = body.get("messages")
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        raise ApiError("messages must be a list of objects with a role and content.", "messages")
    cleaned = [{key: value for key, value in m.items() if value is not None} for m in messages]
    for index, message in enumerate(cleaned):
        if message.get("role") == "developer":
            message["role"] = "system"
        if message.get("role") not in ("system", "user", "assistant", "tool", "function"):
            raise ApiError(
                f"The role of message {index} must be system, developer, user, assistant or tool.",
                "messages",
            )
        if message["role"] == "assistant":
            message.setdefault("content", "")
    return cleaned


def _prompts(body: dict[str, Any]) -> list[Any]:
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        return prompt
    if not isinstance(prompt, str | list):
        raise ApiError("prompt must be a string, token ids, or a list of either.", "prompt")
    return [prompt]
