"""The flags that several commands share."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

import ct2stream
from ct2stream.cli.terminal import error_line

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MODEL_HELP = "a Hub id, a Hugging Face folder, or a converted model"
Flags = dict[str, tuple[Callable[[str], Any] | None, str]]  # a type of None makes a switch


def integers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


CONVERTING: Flags = {
    "quantization": (str, "int8 (the default when converting), float32, float16, ..."),
    "revision": (str, "a branch, tag or commit on the Hub"),
    "trust_remote_code": (None, "let the model's repository run its own code"),
}
LOADING: Flags = {
    **CONVERTING,
    "device": (str, "auto, cpu or cuda"),
    "device_index": (integers, "the GPUs to use, such as 0,1"),
    "compute_type": (str, "what to compute in, if not the stored type"),
    "tokenizer": (str, "a Hub id or folder, for a converted model that carries none"),
    "context_length": (int, "if not the model's own"),
    "threads": (int, "cores to use (default: all that are allowed)"),
    "max_batch_size": (int, "rows in one engine call"),
    "max_queue": (int, "requests that may wait"),
    "prefix_cache_mb": (float, "memory for shared prefixes; 0 turns the cache off"),
    "batch_memory_mb": (float, "memory for the rows that run"),
    "speculate": (None, "check drafts of replies that repeat known text"),
}
SAMPLING: Flags = {
    "max_tokens": (int, "the longest reply (default: 512)"),
    "min_tokens": (int, "the shortest reply"),
    "temperature": (float, "0 is greedy (default: the model's own)"),
    "top_p": (float, "sample from the likeliest tokens that have this much probability"),
    "top_k": (int, "sample from this many tokens; 0 is all"),
    "repetition_penalty": (float, "above 1 discourages tokens that were generated already"),
    "no_repeat_ngram_size": (int, "never repeat a run of this many tokens"),
    "seed": (int, "makes sampling repeatable"),
    "stop_token_ids": (integers, "end at any of these ids, such as 13,198"),
    "boundary": (str, "where pieces are cut: word, sentence or token"),
    "prediction": (str, "what the reply is likely to be"),
    "target_prefix": (str, "what an encoder-decoder's reply starts with"),
    "source_lang": (str, "the prompt's language, for a multilingual translation model"),
    "target_lang": (str, "the reply's language"),
}


class Parser(argparse.ArgumentParser):
    """Its errors take one line, and flags may stand between positional arguments."""

    _mixing = False

    def error(self, message: str) -> NoReturn:
        self.exit(2, error_line(f"{message} (see {self.prog} --help)") + "\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # Parsing them intermixed calls back here, and loses a "--".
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
        else:
            group.add_argument(flag, type=kind, metavar="TEXT" if kind is str else "N", help=about)
    if flags is SAMPLING:
        group.add_argument("--stop", action="append", metavar="TEXT", help="end here; may repeat")


def load_options(args: argparse.Namespace) -> Any:
    return {k: v for k, v in vars(args).items() if k in ct2stream.LoadOptions.__annotations__}


def request_options(args: argparse.Namespace) -> Any:
    return {k: v for k, v in vars(args).items() if k in ct2stream.Options.__annotations__}


def conversation(system: str | None, *turns: Any) -> list[Any]:
    return [*([] if system is None else [{"role": "system", "content": system}]), *turns]
