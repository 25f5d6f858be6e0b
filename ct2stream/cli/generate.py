"""`ct2stream generate`: replies to the prompts on the command line, or in a file."""

import json
import sys
from argparse import Namespace
from typing import Any

import ct2stream
from ct2stream.cli import arguments, records
from ct2stream.cli.terminal import complain, write

_FORMATS = ["text", "jsonl", "json", "csv", "tsv"]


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
    add("--format", choices=_FORMATS, help="the format of --input (default: detected)")
    add("--template", metavar="TEXT", help="a prompt made of columns, as in 'Classify: {review}'")
    add("--output", metavar="FILE", help="write the results in order, as .jsonl, .csv or .tsv")
    add("--resume", action="store_true", help="continue an --output file that was interrupted")
    arguments.add_request_flags(parser)
    arguments.add_flags(parser, "model", arguments.LOADING)
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    if bool(args.prompts) == (args.input is not None):
        raise ValueError("Give either prompts or --input FILE.")
    args.chat |= args.system is not None or arguments.needs_chat(arguments.request_options(args))
    if args.resume and args.output is None:
        raise ValueError("--resume needs --output FILE.")
    if args.json and (args.output or "").lower().endswith((".csv", ".tsv")):
        raise ValueError("For JSON, end --output with .jsonl. For a table, leave out --json.")
    if args.input is not None:
        from ct2stream.cli import answering  # It imports pydantic, which is slow.

        return answering.run(args)
    for flag in ("format", "template", "output"):
        if getattr(args, flag) is not None:
            raise ValueError(f"--{flag} needs --input FILE.")
    return _run_prompts(args)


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
                record = {"index": index, "prompt": prompt, **records.of_outcome(outcome)}
                write(json.dumps(record) + "\n")
            elif plain and (len(batch) > 1 or stream.text or not isinstance(outcome, Exception)):
                write("\n")
            where = f"prompt {index + 1}: " if len(batch) > 1 else ""
            if isinstance(outcome, Exception):
                complain(f"{where}{outcome}")
                status = 1
            elif outcome.finish_reason == "length":
                complain(where + arguments.CUT_OFF)
        return status
