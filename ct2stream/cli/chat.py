"""`ct2stream chat`: a conversation in the terminal."""

import sys
import threading
from argparse import Namespace
from contextlib import suppress
from typing import Any

import ct2stream
from ct2stream.cli import arguments
from ct2stream.cli.terminal import complain, write

_GREETING = "Ctrl-C stops a reply, /clear starts again, and Ctrl-D or /exit leaves."


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("chat", help="talk to a model")
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?",
        default=arguments.DEFAULT_MODEL,
        help=f"{arguments.MODEL_HELP} (default: {arguments.DEFAULT_MODEL})",
    )
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    arguments.add_flags(parser, "sampling", arguments.SAMPLING)
    arguments.add_flags(parser, "model", arguments.LOADING)
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    interactive = sys.stdin.isatty()
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() its editing keys and its history)
    options = arguments.request_options(args)
    with ct2stream.load_sync(args.model, **arguments.load_options(args)) as model:
        history = arguments.conversation(args.system)
        # A bad flag, or a model with no template, is better told before anything is typed.
        model.chat_batch([], **options)
        model.count_tokens([*history, {"role": "user", "content": "Hi"}])
        if interactive:
            print(_GREETING)
        while True:
            try:
                if history and interactive:
                    threading.Thread(target=_prefill, args=(model, history), daemon=True).start()
                line = input("\n> " if interactive else "")
                if line.strip() == "/exit":
                    return 0
                if line.strip() == "/clear":
                    history = arguments.conversation(args.system)
                elif line.strip():
                    history = _reply(model, history, line, options)
            except EOFError:
                write("\n" * interactive)
                return 0
            except KeyboardInterrupt:
                if not interactive:
                    raise
                print()
            except ct2stream.Error as error:
                if not interactive:
                    raise
                complain(error)


def _prefill(model: ct2stream.SyncModel, history: list[Any]) -> None:
    with suppress(ct2stream.Error):  # the next turn only takes longer
        model.prefill(history)


def _reply(model: ct2stream.SyncModel, history: list[Any], line: str, options: Any) -> list[Any]:
    """Stream a reply, and return the history with this turn in it, even if it was cut short."""
    asked = [*history, {"role": "user", "content": line}]
    with model.chat(asked, truncate="oldest", **options) as stream:
        try:
            for piece in stream:
                write(piece)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            write(" [stopped]")
    write("\n")
    return [*asked, {"role": "assistant", "content": stream.text}] if stream.text else history
