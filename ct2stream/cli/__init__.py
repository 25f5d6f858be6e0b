"""The `ct2stream` command. It uses only the public API."""

import io
import os
import sys
from contextlib import suppress
from typing import NoReturn

import ct2stream
from ct2stream.cli import chat, generate, models, serve, translate
from ct2stream.cli.arguments import CommandParser
from ct2stream.cli.terminal import complain


def build_parser() -> CommandParser:
    parser = CommandParser(prog="ct2stream", description=ct2stream.__doc__)
    parser.add_argument("--version", action="version", version=ct2stream.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (generate, chat, translate, serve, models):
        module.add_commands(commands)
    return parser


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe gets the exact text whatever the locale. A terminal gets what it can show.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    args = build_parser().parse_args(sys.argv[1:] or ["--help"])
    try:
        status = args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        _leave_now(130)
    except BrokenPipeError:  # The reader has left, as `| head` does.
        _leave_now(141)
    except (ct2stream.Error, ValueError, TypeError, OSError, ModuleNotFoundError) as error:
        complain(error)
        status = 1
    sys.exit(status)


def _leave_now(status: int) -> NoReturn:
    """A normal exit would wait for CTranslate2, which cannot be interrupted during a prefill."""
    with suppress(OSError):
        if sys.stdout.isatty():
            print()
        sys.stdout.flush()
    os._exit(status)
