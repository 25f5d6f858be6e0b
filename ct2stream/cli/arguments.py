"""The flags that several commands share."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

import ct2stream
from ct2stream.cli import files
from ct2stream.cli.terminal import describe, error_line

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MODEL_HELP = "a Hub id, a Hugging Face folder, or a converted model"
Flags = dict[str, tuple[Callable[[str], Any] | None, str]]  # (type, help). None makes a switch.

CHAT_OPTIONS = {"tools", "tool_choice", "parallel_tool_calls", "template_args"}
REQUEST_OPTIONS = {*ct2stream.Options.__annotations__, *CHAT_OPTIONS, "truncate"}


CUT_OFF = "cut off: the reply reached --max-tokens, or the end of the context"


def integers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def text_file(name: str) -> str:
    try:
        return files.read_text(name)
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(describe(error)) from error


def json_or_file(text: str) -> Any:
    inline = text.lstrip().startswith(("{", "["))
    try:
        return files.parse_json(text, "It") if inline else files.parse_json(text_file(text), text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def words(text: str) -> Any:
    return json_or_file(text) if text.startswith("[") else [w.strip() for w in text.split(",")]


def biases(text: str) -> dict[int, float]:
    pairs = (part.split("=") for part in text.split(","))
    return {int(token): float(bias) for token, bias in pairs}


def tool_choice(text: str) -> Any:
    named = {"type": "function", "function": {"name": text}}
    return text if text in ("auto", "none", "required") else named


def boolean(text: str) -> bool:
    return bool(["false", "true"].index(text.lower()))


_METAVARS: dict[Any, str] = {
    str: "TEXT",
    integers: "N,N",
    text_file: "FILE",
    json_or_file: "JSON|FILE",
    words: "A,B",
    biases: "ID=N,ID=N",
    tool_choice: "CHOICE",
    boolean: "true|false",
}
CONVERTING: Flags = {
    "quantization": (str, "int8 (the default, unless it loses too much), int4, float32, ..."),
    "revision": (str, "a branch, tag or commit on the Hub"),
    "trust_remote_code": (None, "let the model's repository run its own code"),
}
LOADING: Flags = {
    **CONVERTING,
    "device": (str, "auto, cpu or cuda"),
    "device_index": (integers, "the GPUs to use, such as 0,1"),
    "compute_type": (str, "the type to compute in (default: the stored type)"),
    "tokenizer": (str, "a Hub id or folder, for a model that has no tokenizer"),
    "context_length": (int, "the most tokens in a prompt and its reply (default: the model's own)"),
    "chat_template": (text_file, "a Jinja template to use in place of the model's"),
    "reply_format": (str, "the format of tool calls, such as hermes (default: the template's)"),
    "threads": (int, "cores to use (default: all that are allowed)"),
    "max_batch_size": (int, "the most requests that run at once"),
    "max_queue": (int, "the most requests that may wait"),
    "prefix_cache_mb": (float, "memory for shared prefixes; 0 turns the cache off"),
    "batch_memory_mb": (float, "memory for the running requests"),
    "speculate": (bool, "draft tokens from the prompt and corpora (default: on if supported)"),
    "draft_model": (str, "a smaller model with the same tokenizer, to draft replies"),
}
SAMPLING: Flags = {
    "max_tokens": (int, "the longest reply (default: the rest of the context in a chat, else 512)"),
    "min_tokens": (int, "the shortest reply"),
    "temperature": (float, "0 is greedy (default: the model's own)"),
    "top_p": (float, "sample from the likeliest tokens that have this much probability"),
    "top_k": (int, "sample from this many tokens; 0 is all"),
    "min_p": (float, "leave out tokens under this share of the likeliest one's probability"),
    "frequency_penalty": (float, "above 0 discourages a token more each time that it appears"),
    "presence_penalty": (float, "above 0 discourages any token that has appeared"),
    "logit_bias": (biases, "add to these tokens' logits, such as 13=-100,198=2.5"),
    "repetition_penalty": (float, "above 1 discourages tokens that were generated already"),
    "no_repeat_ngram_size": (int, "never repeat a run of this many tokens"),
    "seed": (int, "makes sampling repeatable"),
    "stop_token_ids": (integers, "end at any of these ids, such as 13,198"),
    "ignore_eos": (None, "go on past the model's end tokens"),
    "boundary": (str, "the unit that is streamed: word, sentence or token"),
    "prediction": (str, "what the reply is likely to be"),
    "target_prefix": (str, "what an encoder-decoder's reply starts with"),
    "source_lang": (str, "the prompt's language, for a multilingual translation model"),
    "target_lang": (str, "the reply's language"),
}
CONSTRAINTS: Flags = {
    "json_schema": (json_or_file, "the reply is JSON that fits this schema"),
    "regex": (str, "the reply matches this regular expression"),
    "choices": (words, "the reply is one of these; a JSON array works too"),
    "grammar": (text_file, "the reply follows this Lark grammar"),
}
CHATTING: Flags = {
    "tools": (json_or_file, "a list of OpenAI-shaped tools that the model may call"),
    "tool_choice": (tool_choice, "auto, none, required, or a tool's name"),
    "parallel_tool_calls": (boolean, "whether a reply may hold several calls (default: true)"),
    "template_args": (json_or_file, 'template variables, such as {"enable_thinking": false}'),
}


class CommandParser(argparse.ArgumentParser):
    """Its errors take one line, and flags may stand between positional arguments."""

    _mixing = False

    def error(self, message: str) -> NoReturn:
        self.exit(2, error_line(f"{message} (see {self.prog} --help)") + "\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # parse_known_intermixed_args calls this method again, and it mishandles "--".
        if self._mixing or self._subparsers is not None or "--" in (args or ()):
            return super().parse_known_args(args, namespace)
        self._mixing = True
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self._mixing = False


def add_flags(parser: argparse.ArgumentParser, title: str, flags: Flags) -> None:
    group = parser.add_argument_group(title)
    for name, (kind, about) in flags.items():
        flag = "--" + name.replace("_", "-")
        if kind is None:
            group.add_argument(flag, action="store_true", help=about)
        elif kind is bool:  # This adds --no-FLAG too. With neither flag, the value is None.
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=about)
        else:
            group.add_argument(flag, type=kind, metavar=_METAVARS.get(kind, "N"), help=about)
    if flags is SAMPLING:
        group.add_argument("--stop", action="append", metavar="TEXT", help="end here; may repeat")


def add_request_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "sampling", SAMPLING)
    add_flags(parser, "structured output (one at most)", CONSTRAINTS)
    add_flags(parser, "tools and the template", CHATTING)


def load_options(args: argparse.Namespace) -> Any:
    return {k: v for k, v in vars(args).items() if k in ct2stream.LoadOptions.__annotations__}


def request_options(args: argparse.Namespace) -> Any:
    return {k: v for k, v in vars(args).items() if k in REQUEST_OPTIONS and v is not None}


def needs_chat(options: dict[str, Any]) -> bool:
    return not CHAT_OPTIONS.isdisjoint(options)


def has_system(messages: Any) -> bool:
    match messages:
        case [{"role": "system" | "developer"}, *_]:
            return True
    return False


def messages(prompt: Any) -> list[Any]:
    return prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]


def conversation(system: str | None, prompt: Any) -> Any:
    """Put the system message, if there is one, before a user's message or a list of messages."""
    if system is None or prompt == "":  # The model refuses "" as an empty message.
        return prompt
    return [{"role": "system", "content": system}, *messages(prompt)]
