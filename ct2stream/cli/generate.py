"""`ct2stream generate`: replies to the prompts on the command line, or in a file."""

import asyncio
import json
import sys
import threading
from argparse import Namespace
from contextlib import closing
from dataclasses import asdict, fields
from typing import Any

from tqdm import tqdm

import ct2stream
from ct2stream.cli import arguments
from ct2stream.cli.entries import Entry
from ct2stream.cli.prompt_file import PromptFile
from ct2stream.cli.terminal import complain, error_line, write

_LINES_IN_FLIGHT = 256
_RECORD_KEYS = {"line", "index", "error", *(f.name for f in fields(ct2stream.Result))}


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("generate", help="stream replies to several prompts at once")
    parser.add_argument("model", metavar="MODEL", help=arguments.MODEL_HELP)
    parser.add_argument("prompts", metavar="PROMPT", nargs="*", default=[])
    add = parser.add_argument
    add("--chat", action="store_true", help="each prompt is a user's message")
    add("--system", metavar="TEXT", help="a system message; implies --chat")
    add("--json", action="store_true", help="print a line of JSON for each result")
    add("--logprobs", action="store_true", default=None, help="add log-probs; implies --json")
    add("--top-logprobs", metavar="N", type=int, help="add the N likeliest tokens; implies --json")
    add("--truncate", choices=["oldest", "end"], help="what to cut from a prompt that is too long")
    add("--input", metavar="FILE", help="a file of prompts, or - for standard input")
    add("--format", choices=["text", "jsonl", "json"], help="of --input (default: a guess)")
    arguments.add_request_flags(parser)
    arguments.add_flags(parser, "model", arguments.LOADING)
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    if bool(args.prompts) == (args.input is not None):
        raise ValueError("Give either prompts or --input FILE.")
    args.chat |= args.system is not None or _needs_chat(arguments.request_options(args))
    if args.input is None:
        if args.format:
            raise ValueError("--format describes --input FILE, and there is none.")
        return _run_prompts(args)
    with closing(PromptFile(args.input, args.format)) as file:
        try:
            return asyncio.run(_run_file(args, file))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None


def _needs_chat(options: dict[str, Any]) -> bool:
    return not arguments.CHAT_OPTIONS.isdisjoint(options)


def _record(outcome: ct2stream.Result | Exception) -> dict[str, Any]:
    if isinstance(outcome, Exception):
        return {"error": str(outcome)}
    record = asdict(outcome)
    record["usage"]["total_tokens"] = outcome.usage.total_tokens
    return record


def _run_prompts(args: Namespace) -> int:
    options = arguments.request_options(args)
    as_json = args.json or any(options.get(name) for name in ("logprobs", "top_logprobs", "tools"))
    with ct2stream.load_sync(args.model, **arguments.load_options(args)) as model:
        if args.chat:
            chats = [arguments.conversation(args.system, prompt) for prompt in args.prompts]
            batch = model.chat_batch(chats, **options)
        else:
            batch = model.generate_batch(args.prompts, **options)
        plain = not as_json and (len(batch) == 1 or not sys.stdout.isatty())
        if not plain and not as_json:
            from ct2stream.cli.panes import show_panes

            show_panes(args.prompts, batch)
        status = 0
        for index, prompt in enumerate(args.prompts):
            stream = batch[index]
            outcome: ct2stream.Result | Exception
            try:
                for piece in stream if plain else ():
                    write(piece)
                outcome = stream.result()
            except ct2stream.Error as error:
                outcome = error
            if as_json:
                write(json.dumps({"index": index, "prompt": prompt, **_record(outcome)}) + "\n")
            elif plain and (len(batch) > 1 or stream.text or not isinstance(outcome, Exception)):
                write("\n")
            if isinstance(outcome, Exception):
                complain(f"prompt {index + 1}: {outcome}" if len(batch) > 1 else outcome)
                status = 1
        return status


def _start(model: ct2stream.Model, args: Namespace, entry: Entry) -> ct2stream.Stream:
    """What an entry says overrides the flags."""
    if entry.problem:
        raise ValueError(entry.problem)
    options = arguments.request_options(args)
    if not entry.options.keys().isdisjoint(arguments.CONSTRAINTS):
        options = {k: v for k, v in options.items() if k not in arguments.CONSTRAINTS}
    options |= entry.options
    if not (entry.is_chat or args.chat or _needs_chat(options)):
        return model.generate(entry.prompt, **options)
    system = None if arguments.has_system(entry.prompt) else args.system
    return model.chat(arguments.conversation(system, entry.prompt), **options)


def _with_extra(entry: Entry, record: dict[str, Any]) -> dict[str, Any]:
    extra = {}
    for key, value in entry.extra.items():
        name = key
        while name in _RECORD_KEYS or (name != key and name in entry.extra):
            name = f"input_{name}"
        extra[name] = value
    return entry.place | extra | record


async def _run_file(args: Namespace, file: PromptFile) -> int:
    status = 0
    room = asyncio.Semaphore(min(_LINES_IN_FLIGHT, args.max_queue or _LINES_IN_FLIGHT))

    async def answer(entry: Entry) -> None:
        nonlocal status
        outcome: ct2stream.Result | Exception
        try:
            outcome = await _start(model, args, entry).result()
        except (ct2stream.Error, TypeError, ValueError) as error:
            outcome, status = error, 1
            place = " ".join(f"{unit} {number}" for unit, number in entry.place.items())
            bar.write(error_line(f"{place}: {error}"), file=sys.stderr)
        bar.write(json.dumps(_with_extra(entry, _record(outcome))))
        sys.stdout.flush()
        bar.update()
        room.release()

    async with ct2stream.load(args.model, **arguments.load_options(args)) as model:
        # A bad flag is one error, not one a line.
        start = model.chat_batch if args.chat else model.generate_batch
        start([], **arguments.request_options(args))
        total = file.count() if sys.stderr.isatty() else None
        tqdm.set_lock(threading.RLock())  # its own is a semaphore, which Ctrl-C would leak
        with tqdm(total=total, unit="prompt", disable=None) as bar:
            async with asyncio.TaskGroup() as tasks:
                async for entry in file:
                    await room.acquire()
                    tasks.create_task(answer(entry))
    return status
