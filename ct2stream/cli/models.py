"""`ct2stream convert` and `ct2stream models`: converting models, and managing the cache."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import ct2stream
from ct2stream.cli import arguments
from ct2stream.cli.terminal import harmless, write


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("convert", help="convert a Hugging Face model")
    parser.add_argument("model", metavar="MODEL", help="a Hub id or a Hugging Face folder")
    parser.add_argument("--output", metavar="DIR", help="the folder to write (default: the cache)")
    parser.add_argument("--force", action="store_true", help="replace a converted model")
    arguments.add_flags(parser, "model", arguments.CONVERTING)
    parser.set_defaults(run=_convert)

    parser = commands.add_parser("models", help="list, verify or remove cached conversions")
    parser.add_argument("action", nargs="?", choices=["remove"], help="default: list them")
    parser.add_argument("names", metavar="NAME", nargs="*", default=[], help="a name or a source")
    parser.add_argument(
        "--verify",
        metavar="NAME",
        nargs="*",
        help="check the files of these entries, sources or folders against their checksums "
        "(default: the whole cache)",
    )
    parser.set_defaults(run=_models)


def _convert(args: Namespace) -> int:
    options = arguments.load_options(args)
    write(f"{ct2stream.convert_model(args.model, args.output, force=args.force, **options)}\n")
    return 0


def _models(args: Namespace) -> int:
    removing = args.action == "remove"
    if bool(args.names) != removing or (removing and args.verify is not None):
        raise ValueError(
            "Use `ct2stream models`, `ct2stream models --verify [NAME...]` or "
            "`ct2stream models remove NAME...`."
        )
    if args.verify is not None:
        return _verify(args.verify)
    if not removing:
        _list()
    for name in args.names:
        for model in ct2stream.remove_cached_model(name):
            write(f"Removed {model.name} ({model.size / 1e6:.0f} MB)\n")
    return 0


def _verify(names: list[str]) -> int:
    cached = ct2stream.cached_models()
    folders = [] if names else [model.path for model in cached]
    for name in names:
        path = Path(name).expanduser().resolve()
        entries = [m.path for m in cached if m.name == name or m.source in (name, str(path))]
        # A converted folder may have a patched copy in the cache. Both are verified.
        folders += [path, *entries] if (path / "model.bin").exists() else entries or [Path(name)]
    if not folders:
        write("The cache is empty.\n")
    status = 0
    for folder in folders:
        try:
            verdict = "ok" if ct2stream.verify_model(folder) else "complete, but has no checksum"
        except ct2stream.ModelLoadError as error:
            verdict, status = f"FAILED: {error}", 1
        write(harmless(f"{folder.name}: {verdict}") + "\n")
    return status


def _list() -> None:
    models = ct2stream.cached_models()
    if not models:
        write("The cache is empty.\n")
        return
    rows = [["NAME", "TYPE", "SIZE", "SOURCE"]]
    for model in models:
        kind, source = model.quantization or "-", model.source or "(damaged)"
        rows.append(
            [harmless(str(c)) for c in (model.name, kind, f"{model.size / 1e6:.0f} MB", source)]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        write("  ".join(map(str.ljust, row, widths)).rstrip() + "\n")
