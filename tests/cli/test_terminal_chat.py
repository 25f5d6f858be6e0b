"""`ct2stream chat`, in a pseudo-terminal and in pipes."""

import io
import json
import os
import re
import sys

import pytest

from ct2stream.cli.conversation import ChatHistory
from tests.commands import ENDLESS, WEATHER, call, converted_puppet, on_terminal  # noqa: F401
from tests.helpers import COMMAND, run
from tests.puppet import FORECAST, GREETING, THOUGHT

READY = re.escape("\x1b[?2004h")  # the editor asks the terminal to mark what is pasted
THINKING = ["--template-args", '{"enable_thinking": true}']


def said(role, content):
    return {"role": role, "content": content}


def saved(path):
    return json.loads(path.read_bytes())["messages"]


class Person:
    """Types at a chat, and waits for its next prompt."""

    def __init__(self, *arguments):
        self.terminal = on_terminal("chat", *arguments)
        self.terminal.expect(READY)

    def types(self, keys):
        self.terminal.send(keys)
        self.terminal.expect(re.escape("\x1b[?2004l"))
        self.terminal.expect(READY)
        return self.terminal.before

    def leaves(self):
        self.terminal.send("\x04")
        assert "Traceback" not in self.terminal.read() and self.terminal.wait() == 0


@pytest.fixture
def chat(tiny, capsys, monkeypatch, tmp_path):
    """Pipes lines to a chat, in `tmp_path`."""
    monkeypatch.chdir(tmp_path)

    def chat(*lines, flags=(), model=tiny):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines) + "\n"))
        return call(capsys, "chat", model, "--max-tokens", 12, *flags)

    return chat


def test_typing_pasting_and_commands(puppet, tmp_path):
    person = Person(puppet)
    assert GREETING in person.types("\x1b[200~def f():\r\tpass\r\r/exit\x1b[201~\r")
    person.types("unmarked\r\tpaste\r")
    person.types("one\x1b\rtwo\r")  # Alt-Enter
    person.types("/usr/bin is what?\r")
    person.types(" /spaced\r")
    person.types("\x1b[A\r")  # the up arrow
    person.types("a draft\x03")
    shown = person.types("/hlep\r")
    assert "/hlep is not a command" in shown and GREETING not in shown
    assert "/clear takes nothing" in person.types("/clear all\r")
    assert {"/system", "/retry", "/save", "/load"} <= set(person.types("/he\t\r").split())
    assert "No such file" in person.types(f"/load {tmp_path}/missing\r")
    assert "Saved" in person.types(f"/save '{tmp_path}/a b.json'\r")
    person.leaves()
    assert [message["content"] for message in saved(tmp_path / "a b.json")[::2]] == [
        "def f():\n\tpass\n\n/exit",
        "unmarked\n\tpaste",
        "one\ntwo",
        "/usr/bin is what?",
        " /spaced",
        " /spaced",
    ]


def test_reasoning_is_shown_apart_and_kept(puppet, tmp_path):
    person = Person(puppet, *THINKING)
    replied = person.types("Hi\r")
    person.types(f"/save {tmp_path}/a.json\r")
    for shown in [replied, person.types(f"/load {tmp_path}/a.json\r")]:
        faint = "".join(re.findall(r"\x1b\[2m(.*?)\x1b\[0m", shown.replace("\r\n", "")))
        assert f"[thinking]{THOUGHT}[done thinking]" in faint
        assert GREETING in shown and GREETING not in faint and "<think>" not in shown
    (tmp_path / "b.json").write_text(json.dumps([said("user", "\x1b]0;title\x07")]))
    assert "> \\x1b]0;title\\x07" in person.types(f"/load {tmp_path}/b.json\r")
    person.leaves()
    assert saved(tmp_path / "a.json")[1] == said("assistant", GREETING) | {
        "reasoning_content": THOUGHT
    }


def test_ctrl_c_stops_a_reply_and_keeps_what_was_seen(tiny, tmp_path):
    person = Person(tiny, *ENDLESS, "--boundary", "token", "--logit-bias", "70=100")  # "d"
    person.terminal.send("Hello\r")
    person.terminal.expect("d{9}")
    person.terminal.sendintr()
    person.terminal.expect(r"\[stopped\]")
    person.terminal.expect(READY)
    person.types(f"/save {tmp_path}/a.json\r")
    person.leaves()
    question, reply = saved(tmp_path / "a.json")
    assert question == said("user", "Hello") and reply["content"].startswith("d" * 9)


def test_a_pipe_has_a_message_on_each_line(tiny, load):
    lines = b"Hi\nHo\n/clear\nHi\n/exit\nunread\n"
    done = run(*COMMAND, "chat", tiny, "--max-tokens", 9, input=lines, encoding=None)
    model, talk = load(), [said("user", "Hi")]
    first = model.chat(talk, max_tokens=9).result().text
    talk += [said("assistant", first), said("user", "Ho")]
    second = model.chat(talk, max_tokens=9).result().text
    assert done.stdout.decode() == f"{first}\n{second}\n{first}\n"


def test_a_pipe_gets_reasoning_as_it_was_written(chat, puppet):
    assert chat("Hi", flags=THINKING, model=puppet)[1] == f"<think>{THOUGHT}</think>{GREETING}\n"


def test_system(chat, tmp_path):
    lines = ["Hi", "/system New", "/system", "/save a", "/clear", "/save b", "/system -", "/save c"]
    status, out, _ = chat(*lines, flags=["--system", "Old"])
    assert status == 0 and "system> New" in out
    assert saved(tmp_path / "a")[:2] == [said("system", "New"), said("user", "Hi")]
    assert (saved(tmp_path / "b"), saved(tmp_path / "c")) == ([said("system", "New")], [])


@pytest.mark.parametrize("flags", [[], ["--temperature", 1, "--seed", 1]])
def test_retry_replaces_the_last_reply_with_another(chat, tmp_path, flags):
    chat("Hi", "/save a", "/retry", "/save b", "/undo", "/save c", flags=flags)
    first, second, undone = (saved(tmp_path / name) for name in "abc")
    assert len(second) == 2 and second[0] == first[0] and second[1] != first[1]
    assert undone == first


def test_a_message_that_failed_can_be_retried(tiny, tmp_path):
    person = Person(tiny, "--context-length", 60, "--max-tokens", 2, "--system", "é" * 19)
    assert "context length" in person.types("Hello there, how are you today?\r")
    person.types("/system -\r")
    assert "cut off" in person.types("/retry\r")
    person.types(f"/save {tmp_path}/a\r")
    person.leaves()
    assert saved(tmp_path / "a")[0] == said("user", "Hello there, how are you today?")


def test_dropped_turns_are_told_and_still_saved(chat, tmp_path):
    _, _, errors = chat(*["Hi"] * 6, "/save a", flags=["--context-length", 100])
    assert re.search(r"no longer sees the \d+ oldest messages", errors)
    assert len(saved(tmp_path / "a")) == 12


def test_the_user_answers_a_tool_call(chat, puppet, tmp_path):
    _, out, _ = chat("Hi", "/save a", flags=["--tools", json.dumps(WEATHER)], model=puppet)
    assert out == 'get_weather({"city": "Lyon"})\n'
    assert chat("/load a", "21 degrees", "/save", model=puppet)[1] == f"{FORECAST}\n"
    _, asked, result, _ = saved(tmp_path / "a")
    assert result == said("tool", "21 degrees") | {"tool_call_id": asked["tool_calls"][0]["id"]}
    assert json.loads((tmp_path / "a").read_bytes())["tools"] == WEATHER


def test_a_loaded_conversation_goes_on_as_if_never_left(chat):
    whole = chat("Hi", "Ho", flags=["--system", "Be brief."])[1]
    first = chat("Hi", "/save a", flags=["--system", "Be brief."])[1]
    assert first + chat("/load a", "Ho")[1] == whole


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_keeps_all_that_it_held(chat, tmp_path, encoding):
    parts = [{"type": "text", "text": "今天\r\n\u2028"}]
    document = {"title": "\ud800", "messages": [said("user", parts) | {"name": "a", "at": 1.5}]}
    (tmp_path / "a").write_text(json.dumps(document, indent=1), encoding, newline="\r\n")
    assert chat("/load a", "/save b")[0] == 0
    assert json.loads((tmp_path / "b").read_text("utf-8")) == document


def test_load_and_clear_can_be_undone(chat, tmp_path):
    chat("Hi", "/save a", "/clear", "Ho", "/save b", "/load a", "/undo", "/save c")
    assert saved(tmp_path / "c") == saved(tmp_path / "b") != saved(tmp_path / "a")
    chat("Hi", "/clear", "/undo", "/save d")
    assert saved(tmp_path / "d") == saved(tmp_path / "a")


def test_save_replaces_only_its_own_conversation(chat, tmp_path):
    assert "is not a file" in chat("/save! .")[2]
    (tmp_path / "notes").write_text("mine")
    status, _, errors = chat("/save notes")
    assert status == 1 and "/save!" in errors and (tmp_path / "notes").read_text() == "mine"
    assert chat("Hi", "/save a", "Ho", "/save a", "/clear", "/save a")[0] == 1
    assert len(saved(tmp_path / "a")) == 4
    assert chat("/save! a")[0] == 0 and saved(tmp_path / "a") == []

    loaded = ChatHistory.load(tmp_path / "a")
    (tmp_path / "a").write_text(json.dumps([said("user", "from another chat")]))
    with pytest.raises(ValueError, match="something else"):
        loaded.save(tmp_path / "a", force=False)


def test_a_saved_chat_is_private_whatever_it_replaces(chat, tmp_path):
    (tmp_path / "old").write_text("[]")
    (tmp_path / "old").chmod(0o644)
    assert chat("/load old", "Hi", "/save", "/save new")[0] == 0
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("old", "new")] == [0o600] * 2


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    first = ChatHistory([said("user", "Hi")]).save(tmp_path / "a", force=False)
    monkeypatch.setattr(os, "replace", full)
    with pytest.raises(ValueError, match="No space"):
        first.adding(said("assistant", "Ho")).save(tmp_path / "a", force=False)
    assert saved(tmp_path / "a") == first.messages and os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"title": "x"}', 'an object with "messages"'),
        (b'["Hi"]', "Message 0"),
        (b'[{"role": "assistant", "tool_calls": [1]}]', "tool_calls"),
        (b'[{"role": "user", "content": 1}]', "content"),
        (b'[{"role": "tool", "content": "Hi"}]', "no tools"),
        (b'[{"role": "user", "content": "caf\0"}]', "UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(chat, tmp_path, content, cause):
    (tmp_path / "bad.json").write_bytes(content)
    status, _, errors = chat("/load bad.json")
    assert status == 1 and "bad.json" in errors and cause in errors
