"""`ct2stream generate`: replies to the prompts on the command line, or in a file."""

import asyncio
import json
import sys
from argparse import Namespace
from contextlib import closing
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

import ct2stream
from ct2stream.cli import arguments
from ct2stream.cli.prompt_file import Entry, PromptFile
from ct2stream.cli.terminal import complain, error_line, write

_LINES_IN_FLIGHT = 256


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("generate", help="stream replies to several prompts at once")
    parser.add_argument("model", metavar="MODEL", help=arguments.MODEL_HELP)
    parser.add_argument("prompts", metavar="PROMPT", nargs="*", default=[])
    parser.add_argument("--chat", action="store_true", help="each prompt is a user's message")
    parser.add_argument("--system", metavar="TEXT", help="a system message; implies --chat")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each result")
    parser.add_argument("--logprobs", action="store_true", help="add log-probs; implies --json")
    parser.add_argument("--input", metavar="FILE", help="a prompt a line, or - for standard input")
    parser.add_argument("--format", choices=["text", "jsonl"], help="of --input (default: a guess)")
    arguments.add_flags(parser, "sampling", arguments.SAMPLING)
    arguments.add_flags(parser, "model", arguments.LOADING)
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    if bool(args.prompts) == (args.input is not None):
        raise ValueError("Give either prompts or --input FILE.")
    args.chat |= args.system is not None
    if args.input is None:
        if args.format:
            raise ValueError("--format describes --input FILE, and there is none.")
        return _run_prompts(args)
    with closing(PromptFile(args.input, args.format)) as file:
        try:
            return asyncio.run(_run_file(args, file))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None


def _as_chat(args: Namespace, prompt: Any) -> Any:
    if prompt == "":
        return prompt  # which is refused as an empty message
    return arguments.conversation(args.system, {"role": "user", "content": prompt})


def _record(outcome: ct2stream.Result | Exception) -> dict[str, Any]:
    return {"error": str(outcome)} if isinstance(outcome, Exception) else asdict(outcome)


def _run_prompts(args: Namespace) -> int:
    options, as_json = arguments.request_options(args), args.json or args.logprobs
    with ct2stream.load_sync(args.model, **arguments.load_options(args)) as model:
        if args.chat:
            batch = model.chat_batch([_as_chat(args, p) for p in args.prompts], **options)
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


async def _run_file(args: Namespace, file: PromptFile) -> int:
    options, status = arguments.request_options(args), 0
    room = asyncio.Semaphore(min(_LINES_IN_FLIGHT, args.max_queue or _LINES_IN_FLIGHT))

    async def answer(entry: Entry) -> None:
        nonlocal status
        outcome: ct2stream.Result | Exception
        try:
            if entry.problem:
                raise ValueError(entry.problem)
            chosen: Any = options | entry.options
            if entry.is_chat or args.chat:
                stream = model.chat(
                    entry.prompt if entry.is_chat else _as_chat(args, entry.prompt), **chosen
                )
            else:
                stream = model.generate(entry.prompt, **chosen)
            outcome = await stream.result()
        except (ct2stream.Error, TypeError, ValueError) as error:
            outcome, status = error, 1
            bar.write(error_line(f"line {entry.line}: {error}"), file=sys.stderr)
        bar.write(json.dumps({"line": entry.line, **entry.label, **_record(outcome)}))
        sys.stdout.flush()
        bar.update()
        room.release()

    async with ct2stream.load(args.model, **arguments.load_options(args)) as model:
        model.generate_batch([], **options)  # a bad flag is one error, not one a line
        total = file.count() if sys.stderr.isatty() else None
        with tqdm(total=total, unit="prompt", disable=None) as bar:
            async with asyncio.TaskGroup() as tasks:
                async for entry in file:
                    await room.acquire()
                    tasks.create_task(answer(entry))
    return status
