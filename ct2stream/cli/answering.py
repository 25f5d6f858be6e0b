"""Running the entries of a file of prompts."""

import asyncio
import json
import os
import sys
import threading
from argparse import Namespace
from contextlib import ExitStack, closing
from typing import Any

from tqdm import tqdm

import ct2stream
from ct2stream.cli import arguments, batch_lines, records
from ct2stream.cli.entries import FileEntry, is_option
from ct2stream.cli.labelling import Labeller, generation_option, has_blank
from ct2stream.cli.output import Output
from ct2stream.cli.prompt_file import PromptFile
from ct2stream.cli.template import Template
from ct2stream.cli.terminal import complain, error_line

_LINES_IN_FLIGHT = 256
_FINGERPRINT_FLAGS = (
    "chat",
    "system",
    "revision",
    "quantization",
    "chat_template",
    "context_length",
)


def run(args: Namespace) -> int:
    template = None if args.template is None else Template(args.template)
    with ExitStack() as stack:
        file = stack.enter_context(closing(PromptFile(args.input, args.format, template)))
        if args.output is not None:
            file.spool()
        if (total := file.count()) == 0:
            raise _empty(args.input)
        output, status, labels = None, 0, _labels(args)
        if args.output is not None:
            output = Output(args.output, file, _settings(args), args.resume, labels)
            labels = output.labels
            stack.callback(output.close)
            if output.rows:
                failed = f" Of those, {output.failures} failed." if output.failures else ""
                complain(f"{args.output} has {output.rows} of {total} results already.{failed}")
            status = int(output.failures > 0)
            if output.rows == total:
                return status
            file.skip(output.rows)
        try:
            return asyncio.run(_answer_all(args, file, total, output, labels)) or status
        except ExceptionGroup as group:
            raise group.exceptions[0] from None


def _empty(name: str) -> ValueError:
    return ValueError(f"{'Standard input' if name == '-' else name} has no prompts in it.")


def _settings(args: Namespace) -> Any:
    model = os.path.realpath(args.model) if os.path.isdir(args.model) else args.model
    flags = {name: getattr(args, name) for name in _FINGERPRINT_FLAGS}
    return [model, flags, arguments.request_options(args)]


def _labels(args: Namespace) -> bool:
    """Whether the entries are to be classified."""
    if args.choices is None:
        return False
    if has_blank(args.choices):
        complain("--choices has a blank label, so there are no probabilities. Remove the blank.")
        return False
    if len(args.choices) == 1:
        complain("--choices has one label, so every entry gets it. Separate labels with commas.")
    if name := generation_option(arguments.request_options(args)):
        flag = "--" + name.replace("_", "-")
        complain(f"With {flag}, each choice is generated. Leave it out to get probabilities.")
    return name is None


def _read(
    args: Namespace, entry: FileEntry, lines: batch_lines.BodyReader
) -> tuple[bool, Any, dict[str, Any]]:
    """Return (is_chat, prompt, options). An entry's own options override the flags."""
    if entry.problem:
        raise ValueError(entry.problem)
    if entry.request:
        is_chat, prompt, own = lines.read(*entry.request)
    else:
        is_chat, prompt = entry.is_chat, entry.prompt
        own = batch_lines.library_options(entry.options)
    options = arguments.request_options(args)
    if not own.keys().isdisjoint(arguments.CONSTRAINTS):
        options = {k: v for k, v in options.items() if k not in arguments.CONSTRAINTS}
    options |= own
    if not (is_chat or args.chat or arguments.needs_chat(options)):
        return False, prompt, options
    system = None if arguments.has_system(prompt) else args.system
    return True, arguments.conversation(system, prompt), options


def _warn_of_options(file: PromptFile) -> None:
    if names := list(filter(is_option, file.table.unused_columns if file.table else ())):
        note = (
            f"A table's columns are only copied, and set no option: {', '.join(names)}. To set an "
            "option, give its flag, or use JSON Lines."
        )
        tqdm.write(error_line(note), file=sys.stderr)


async def _answer_all(
    args: Namespace, file: PromptFile, total: int | None, output: Output | None, labels: bool
) -> int:
    status = cuts = 0
    room = asyncio.Semaphore(min(_LINES_IN_FLIGHT, args.max_queue or _LINES_IN_FLIGHT))

    async def record_of(entry: FileEntry) -> records.Record:
        is_chat, prompt, options = _read(args, entry, lines)
        has_labels = options.get("choices") and not has_blank(options["choices"])
        if labeller and prompt and has_labels and not generation_option(options):
            return await labeller.label(arguments.messages(prompt) if is_chat else prompt, options)
        stream = (model.chat if is_chat else model.generate)(prompt, **options)
        return records.of_outcome(await stream.result())

    async def answer(entry: FileEntry, earlier: asyncio.Task[None] | None) -> None:
        nonlocal status, cuts
        try:
            record = await record_of(entry)
            cuts += record["finish_reason"] == "length"
        except (ct2stream.Error, TypeError, ValueError) as error:
            record, status = records.of_outcome(error), 1
            bar.write(error_line(f"{entry.where}: {error}"), file=sys.stderr)
        if earlier:
            await earlier
        if output:
            output.write(entry, record)
        else:
            bar.write(json.dumps(records.of_entry(entry, labels) | record))
            sys.stdout.flush()
        bar.update()
        room.release()

    async with ct2stream.load(args.model, **arguments.load_options(args)) as model:
        lines, labeller = batch_lines.BodyReader(model), Labeller(model) if labels else None
        # An empty batch checks the flags, so that a bad one is not reported for every entry.
        start = model.chat_batch if args.chat else model.generate_batch
        start([], **arguments.request_options(args))
        tqdm.set_lock(threading.RLock())  # The default is a semaphore, which Ctrl-C would leak.
        done, last = output.rows if output else 0, None
        with tqdm(total=total, initial=done, unit="prompt", disable=None) as bar:
            async with asyncio.TaskGroup() as tasks:
                async for entry in file:
                    if last is None:
                        _warn_of_options(file)
                    await room.acquire()
                    last = tasks.create_task(answer(entry, last if output else None))
    if last is None:
        raise _empty(args.input)
    if cuts:
        complain(f'{cuts} {arguments.CUT_OFF}. Their finish_reason is "length".')
    return status
