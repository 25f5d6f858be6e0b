"""`ct2stream chat`: a conversation in the terminal."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import ct2stream
from ct2stream.cli import arguments
from ct2stream.cli.conversation import ChatHistory, Message
from ct2stream.cli.terminal import complain, write
from ct2stream.cli.transcript import ReplyView, note, show_messages

_HELP = """\
/system TEXT  Set the system message. Alone it shows it, and "/system -" removes it.
/retry        Ask again for the last reply.
/save FILE    Save the conversation as JSON. /save! may overwrite another file.
/load FILE    Resume a saved conversation.
/clear        Start again, with the same system message.
/undo         Take back the last turn, or what any of these commands did.
/help         Show this.
/exit         Leave, as Ctrl-D does.

Enter sends, and Alt-Enter starts a new line. Ctrl-C stops a reply. Up recalls a message."""
_COMMANDS = re.findall(r"^/\w+", _HELP, re.MULTILINE)
_COMMAND = re.compile(r"(/[^\s/*]*)(?:\s+(.*))?", re.DOTALL)  # It skips /usr/bin, // and /*.
_RETRY_TEMPERATURE = 0.7  # Many models are greedy by default, and would repeat the same reply.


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
    arguments.add_request_flags(parser)
    arguments.add_flags(parser, "model", arguments.LOADING)
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    interactive = sys.stdin.isatty()
    with ct2stream.load_sync(args.model, **arguments.load_options(args)) as model:
        chat = ChatSession(model, args.system, arguments.request_options(args), interactive)
        ask: Callable[[str], str] = lambda _: input()  # noqa: E731
        if interactive:
            from ct2stream.cli.editor import open_editor

            ask = open_editor(_COMMANDS).prompt
            note("Ctrl-C stops a reply, and Ctrl-D leaves. /help lists the commands.")
        while True:
            try:
                if interactive:
                    note("")
                chat.take(ask(chat.label()))
            except EOFError:
                return 0
            except KeyboardInterrupt:
                if not interactive:
                    raise
            except (ct2stream.Error, ValueError, TypeError, OSError) as error:
                # An OSError with no file name means that the terminal is gone, and would recur.
                if not interactive or (isinstance(error, OSError) and not error.filename):
                    raise
                complain(error)


class ChatSession:
    def __init__(
        self, model: ct2stream.SyncModel, system: str | None, options: Any, interactive: bool
    ) -> None:
        self._model, self._options, self._interactive = model, options, interactive
        self._tools = {"tools": options["tools"]} if "tools" in options else {}
        self._now = ChatHistory([], self._tools).with_system(system)
        self._past: list[ChatHistory] = []
        self._failed: Message | None = None  # This is the last message, if it got no reply.
        self._retries = self._dropped = 0
        # Report a bad flag or a missing chat template before the user types anything.
        self._check(self._now)

    def label(self) -> str:
        """The input prompt. ct2stream runs no tools, so the user types the result of a call."""
        call = self._now.unanswered_call()
        return "> " if call is None else f"{call['function']['name']} returned> "

    def take(self, line: str) -> None:
        """Act on what was typed. Raises EOFError to leave."""
        found = _COMMAND.fullmatch(line.strip())
        match found and (found[1].lower(), found[2]):
            case "/exit" | "/quit" | "/bye", None:
                raise EOFError
            case "/help" | "/?", _:
                write(_HELP + "\n")
            case "/system", text:
                self._system(text)
            case "/retry", None:
                self._retry()
            case "/save" | "/save!" as command, name:
                self._save(name, force=command == "/save!")
            case "/load", name:
                self._load(name)
            case "/clear", None:
                self._change(ChatHistory(self._now.system, self._tools), "Cleared.")
            case "/undo", None:
                self._undo()
            case command, _ if not line[0].isspace():
                fault = "takes nothing after it" if command in _COMMANDS else "is not a command"
                raise ValueError(
                    f"{command} {fault}: see /help. To send it to the model, put a space before it."
                )
            case _ if line.strip():
                self._say(line)

    def _change(self, conversation: ChatHistory, notice: str | None = None) -> None:
        self._past.append(self._now)
        self._now, self._failed = conversation, None
        if notice:
            self._tell(notice)

    def _tell(self, notice: str) -> None:
        if self._interactive:
            note(notice)

    def _system(self, text: str | None) -> None:
        if text is None:
            show_messages(self._now.system)
            if not self._now.system:
                note("There is no system message. Set one with /system TEXT.")
            return
        changed = self._now.with_system(None if text == "-" else text)
        self._check(changed)
        failed = self._failed
        self._change(changed, f"The system message is {'removed' if text == '-' else 'set'}.")
        self._failed = failed

    def _undo(self) -> None:
        if not self._past:
            raise ValueError("There is nothing to undo.")
        self._now, self._failed = self._past.pop(), None
        self._tell(f"Undone. Messages now: {len(self._now.messages)}.")

    def _save(self, name: str | None, force: bool) -> None:
        path = self._now.file[0] if self._now.file and not name else _path("/save", name)
        self._now = self._now.save(path, force)
        self._tell(f"Saved to {path}.")

    def _load(self, name: str | None) -> None:
        path = _path("/load", name)
        loaded = ChatHistory.load(path)
        loaded = replace(loaded, extra=self._tools | loaded.extra)
        try:
            self._check(loaded)
        except (ct2stream.Error, TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from error
        if self._interactive:
            show_messages(loaded.messages)
        self._change(loaded, f"\nLoaded {path}. /undo brings back the conversation before it.")

    def _options_for(self, conversation: ChatHistory) -> Any:
        return self._options | {"tools": conversation.extra.get("tools") or None}

    def _check(self, conversation: ChatHistory) -> None:
        """Raise if the options are bad, or if the chat template cannot render the messages."""
        options = self._options_for(conversation)
        self._model.chat_batch([], **options)
        if len(conversation.messages) == len(conversation.system):
            conversation = conversation.adding({"role": "user", "content": "Hi"})
        tools, template_args = options["tools"], options.get("template_args")
        self._model.count_tokens(conversation.messages, tools=tools, template_args=template_args)

    def _say(self, text: str) -> None:
        message = {"role": "user", "content": text}
        if call := self._now.unanswered_call():
            message |= {"role": "tool", "tool_call_id": call.get("id", "")}
        asked = self._now.adding(message)
        if asked.unanswered_call():
            self._change(asked)
        else:
            self._failed = message
            self._reply(asked, {})

    def _retry(self) -> None:
        asked = self._now.adding(self._failed) if self._failed else self._now
        if asked.messages and asked.messages[-1]["role"] == "assistant":
            asked = replace(asked, messages=asked.messages[:-1])
        if len(asked.messages) == len(asked.system):
            raise ValueError("There is nothing to retry yet. Send a message first.")
        self._retries += 1
        changes = {"temperature": self._options.get("temperature", _RETRY_TEMPERATURE)}
        if "seed" in self._options:
            changes["seed"] = self._options["seed"] + self._retries
        self._reply(asked, changes)

    def _reply(self, asked: ChatHistory, changes: dict[str, Any]) -> None:
        """Stream a reply. If it is stopped or fails, keep the part that was shown."""
        view, result = ReplyView(), None
        options = self._options_for(asked) | changes
        # A pipe gets the text as the model wrote it, reasoning and all.
        apart = options["separate_reasoning"] = sys.stdout.isatty() or bool(options["tools"])
        with self._model.chat(asked.messages, truncate="oldest", **options) as stream:
            try:
                for event in stream.events() if apart else map(ct2stream.TextDelta, stream):
                    view.show(event)
                result = stream.result()
            except KeyboardInterrupt:
                if not self._interactive:
                    raise
                write(" [stopped]")
            finally:
                if message := result.message if result else view.message:
                    self._change(asked.adding(dict(message)))
                write("\n")
        if result:
            self._report(result)

    def _report(self, result: ct2stream.Result) -> None:
        if result.finish_reason == "length":
            self._tell(f"[{arguments.CUT_OFF}]")
        if result.dropped_messages and result.dropped_messages != self._dropped:
            note(
                f"[The context is full, so the model no longer sees the {result.dropped_messages} "
                "oldest messages. /save keeps them.]"
            )
        self._dropped = result.dropped_messages


def _path(command: str, name: str | None) -> Path:
    if not name:
        raise ValueError(f"Name a file, as in: {command} chat.json")
    # A file that is dragged onto a terminal comes in quotes.
    return Path(os.path.expanduser(name.strip("'\"")))
