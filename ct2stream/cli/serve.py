"""`ct2stream serve`: the server's app under uvicorn."""

import asyncio
import os
import signal
import socket
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import ct2stream
from ct2stream.cli import arguments

_LAST_WORDS_SECONDS = 2  # for error events to reach the clients that the drain has cut off


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("serve", help="serve OpenAI's API and a chat page")
    add = parser.add_argument
    add("model", metavar="MODEL", help=arguments.MODEL_HELP)
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--name", help="the model's name in the API (default: its id, or its folder's name)")
    add("--api-key", metavar="KEY", help="require this key; CT2STREAM_API_KEY sets it unseen")
    add("--cors-origin", metavar="URL", action="append", help="let its pages call; may repeat")
    add("--drain", metavar="SECONDS", type=float, default=30, help="on SIGTERM (default: 30)")
    add("--corpus", metavar="FILE", action="append", help="text to draft from; may repeat")
    arguments.add_flags(parser, "model", arguments.LOADING)
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    import ct2stream.server  # noqa: F401  (says what to install, before anything slow)

    if not 0 <= args.drain < 10**6:
        raise ValueError(f"--drain must be a number of seconds, not {args.drain}.")
    corpora = {name: _read_corpus(name) for name in args.corpus or ()}
    args.speculate |= bool(corpora)
    with _bind(args.host, args.port) as listener:
        asyncio.run(_serve(args, listener, corpora))
    return 0


def _read_corpus(name: str) -> str:
    try:
        text = Path(name).read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(f"The corpus {name} is not UTF-8 text. Save it as UTF-8.")
    return text


def _bind(host: str, port: int) -> socket.socket:
    """Before the model is loaded, so that a port in use is told at once."""
    if not 0 <= port <= 65535:
        raise ValueError(f"--port must be from 0 to 65535, not {port}.")
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)[
            0
        ]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
    except OSError as error:
        raise ValueError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Change --host or --port."
        ) from error
    return listener


async def _serve(args: Namespace, listener: socket.socket, corpora: dict[str, str]) -> None:
    import uvicorn

    from ct2stream.server import create_app

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            host, port = listener.getsockname()[:2]
            place = f"[{host}]" if ":" in host else host
            print(f"Serving on http://{place}:{port}", file=sys.stderr, flush=True)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            draining = asyncio.create_task(model.aclose(args.drain))
            await super().shutdown(sockets)
            draining.cancel()

    folder = Path(args.model)
    async with ct2stream.load(args.model, **arguments.load_options(args)) as model:
        for name, text in corpora.items():
            await model.add_corpus(name, text)
        app = create_app(
            model,
            name=args.name or (folder.resolve().name if folder.is_dir() else args.model),
            api_key=os.environ.get("CT2STREAM_API_KEY") if args.api_key is None else args.api_key,
            cors_origins=args.cors_origin or (),
        )
        config = uvicorn.Config(
            app,
            log_level="warning",
            lifespan="off",
            timeout_graceful_shutdown=int(args.drain) + 1 + _LAST_WORDS_SECONDS,
        )
        # Once it has drained, uvicorn raises the signal again. That is a clean end here.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        await Server(config).serve([listener])
        signal.signal(signal.SIGINT, signal.default_int_handler)
