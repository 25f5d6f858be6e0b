"""`ct2stream serve`: the server's app under uvicorn."""

import logging
import os
import socket
from argparse import Namespace
from collections.abc import Mapping
from itertools import product
from typing import Any

import ct2stream
from ct2stream.cli import arguments, files

_LOG_LEVELS = ("debug", "info", "warning", "error")
# The options that make sense for every request of a server.
_DEFAULTS = """
    max_tokens temperature top_p top_k min_p repetition_penalty frequency_penalty presence_penalty
    no_repeat_ngram_size boundary source_lang target_lang
""".split()


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("serve", help="serve OpenAI's and Anthropic's APIs, and a page")
    add = parser.add_argument
    add("models", metavar="[NAME=]MODEL", nargs="+", help=f"{arguments.MODEL_HELP}; or an encoder")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--name", help="a single model's name in the API (default: its id, or its folder's name)")
    add(
        "--api-key",
        metavar="KEY",
        action="append",
        help="require this key; may repeat; CT2STREAM_API_KEY keeps one off the command line",
    )
    add("--cors-origin", metavar="URL", action="append", help="allow this origin; may repeat")
    add("--allowed-host", metavar="NAME", action="append", help="accept this Host too; may repeat")
    add("--drain", metavar="SECONDS", type=float, default=30, help="wait on SIGTERM (default: 30)")
    add("--corpus", metavar="FILE", action="append", help="text to draft from; may repeat")
    add("--log-level", type=str.lower, choices=_LOG_LEVELS, default="info", help="default: info")
    add("--system", metavar="TEXT", help="a system prompt for conversations that have none")
    add("--separate-reasoning", action="store_true", help="send reasoning_content by default")
    add("--truncate", dest="cuts_texts", action="store_true", help="fit long texts to an encoder")
    defaults = {name: flag for name, flag in arguments.SAMPLING.items() if name in _DEFAULTS}
    arguments.add_flags(parser, "defaults, for requests that leave them out", defaults)
    arguments.add_flags(parser, "model", arguments.LOADING)
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    from ct2stream.server import create_app, hosts, sources  # This fails if the extra is missing.

    if not 0 <= args.drain < 10**6:
        raise ValueError(f"--drain must be a number of seconds, not {args.drain}.")
    corpora = {name: files.read_text(name) for name in args.corpus or ()}
    if corpora and args.speculate is False:
        raise ValueError("--corpus is for drafts, which --no-speculate turns off. Leave one out.")
    args.speculate = True if corpora else args.speculate
    named = sources.named(args.models, vars(args))
    api_key = os.environ.get("CT2STREAM_API_KEY") if args.api_key is None else args.api_key
    allowed_hosts = args.allowed_host
    hosts.check_names(allowed_hosts or ())
    _start_logging(args.log_level)

    async def prepare(models: Mapping[str, ct2stream.Model | ct2stream.Encoder]) -> Any:
        for model, (name, text) in product(models.values(), corpora.items()):
            if isinstance(model, ct2stream.Model):
                await model.add_corpus(name, text)
        return create_app(
            models,
            api_key=api_key,
            cors_origins=args.cors_origin or (),
            defaults=arguments.request_options(args),
            system=args.system,
            separate_reasoning=args.separate_reasoning,
            allowed_hosts=allowed_hosts,
            truncate=args.cuts_texts,
        )

    from ct2stream.cli.draining import DrainingServer

    with _bind(args.host, args.port) as listener:
        # A keyless server on loopback checks the Host header, to stop DNS rebinding.
        if api_key is None and hosts.is_loopback(listener.getsockname()[0]):
            own = [] if hosts.is_loopback(args.host) else [args.host]
            allowed_hosts = [*own, *(allowed_hosts or ())]
        loading = sources.opened(named, arguments.load_options(args))
        DrainingServer(loading, prepare, args.drain).run([listener])
    return 0


def _start_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for name in ("ct2stream", "uvicorn"):
        logger = logging.getLogger(name)
        logger.addHandler(handler)
        logger.setLevel(level.upper())


def _bind(host: str, port: int) -> socket.socket:
    """This runs before the model is loaded, so that a port in use is reported at once."""
    if not 0 <= port <= 65535:
        raise ValueError(f"--port must be from 0 to 65535, not {port}.")
    try:
        (family, kind, protocol, _, address), *_ = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
    except OSError as error:
        raise ValueError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Change --host or --port."
        ) from error
    return listener
