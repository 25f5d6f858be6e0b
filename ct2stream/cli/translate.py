"""`ct2stream translate`: streams a document's translation to standard output."""

import io
import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from tqdm import tqdm

import ct2stream
from ct2stream.cli import arguments, files
from ct2stream.cli.terminal import complain, write

_OPTIONS = "source_lang target_lang max_tokens repetition_penalty no_repeat_ngram_size".split()
_FOR_DECODERS = ("chat_template", "reply_format", "prefix_cache_mb", "speculate", "draft_model")
_FORMATS = {
    **dict.fromkeys([".txt", ".text"], "text"),
    **dict.fromkeys([".md", ".markdown", ".mdown", ".mkd"], "markdown"),
}
# Signs of Markdown, HTML, JSON, subtitles or CSV. Plain prose has none of them.
_MARKUP = re.compile(
    r"\A\s*(?:[<\[]|\{\s*\")|^(?:#+ |~~~|---|===|\+\+\+|!!!|    |\t)|`|\*\*|\][(\[:]|</|-->|\|"
    r'|\A.*?(?:[a-zA-Z"][,;]"?\w|\d[,;]"?[a-zA-Z])',
    re.MULTILINE,
)
_BAR = "{percentage:3.0f}% |{bar}| {elapsed}<{remaining}"
_FLAWS = {
    "length": "its translation was cut off",
    "empty": "its translation came back empty, so it is left as it was",
    "unknown": "the model's vocabulary cannot spell it, or its translation",
}


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("translate", help="translate a text or Markdown file")
    add = parser.add_argument
    add("model", metavar="MODEL", help="an encoder-decoder model, such as google-t5/t5-small")
    add("file", metavar="FILE", help="- is standard input")
    add("--format", type=str.lower, choices=("text", "markdown"), help="default: by its suffix")
    add("--prefix", metavar="TEXT", help="goes before each sentence, as T5's task does")
    add("--beam-size", metavar="N", type=int, default=1, help="default: 1, which is greedy")
    arguments.add_flags(
        parser, "translating", {name: arguments.SAMPLING[name] for name in _OPTIONS}
    )
    loading = {name: flag for name, flag in arguments.LOADING.items() if name not in _FOR_DECODERS}
    arguments.add_flags(parser, "model", loading)
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    text = files.read_text(args.file, keep_line_ends=True)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(newline="")  # This keeps the source's line endings.
    if not text.strip():
        raise ValueError(f"{args.file} has no text to translate.")
    format = args.format or _format_of(args.file, text)
    with ct2stream.load_sync(args.model, **arguments.load_options(args)) as model:
        translation = model.translate(
            text,
            prefix=args.prefix,
            format=format,
            beam_size=args.beam_size,
            **arguments.request_options(args),
        )
        # On a terminal the text itself shows the progress. With None, tqdm checks standard error.
        hidden = True if sys.stdout.isatty() else None
        with tqdm(total=1, disable=hidden, leave=False, bar_format=_BAR) as bar:
            for piece in translation:
                write(piece)
                bar.update(translation.progress - bar.n)
        flaws = translation.result().flaws
    line, counted = 1, 0
    for flaw in flaws:
        line, counted = line + text.count("\n", counted, flaw.start), flaw.start
        complain(f"Line {line}, {flaw.source[:60]!r}: {_FLAWS[flaw.reason]}.")
    return int(bool(flaws))


def _format_of(name: str, text: str) -> Any:
    """Refuse anything but text and Markdown, since the model would translate its syntax too."""
    hint = "If it is one of those, give --format text or --format markdown."
    if (suffix := Path(name).suffix.lower()) and suffix not in _FORMATS:
        raise ValueError(
            f"{name} is a {suffix} file, and only text and Markdown can be translated. {hint}"
        )
    if not suffix and (sign := _MARKUP.search(text)):
        raise ValueError(
            f"{'Standard input' if name == '-' else name} has {sign[0][-9:]!r}, which may be "
            f"markup, and only text and Markdown can be translated. {hint}"
        )
    return _FORMATS.get(suffix, "text")
