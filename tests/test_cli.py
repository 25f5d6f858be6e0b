"""`ct2stream generate` and `ct2stream chat`, in pipes and on a terminal."""

import json
import re
import signal

import pexpect
import pytest

from ct2stream.cli.terminal import harmless
from tests.helpers import COMMAND, PATIENCE, run, started

ENDLESS = ["--max-tokens", "500000", "--context-length", "600000"]


def on_terminal(*arguments):
    words = [*COMMAND, *map(str, arguments)]
    return pexpect.spawn(
        words[0], words[1:], encoding="utf-8", timeout=PATIENCE, dimensions=(24, 100)
    )


def test_a_pipe_gets_exact_text_in_order(tiny, load):
    prompts = ["The type of", "", "An object"]
    done = run(*COMMAND, "generate", tiny, "--max-tokens", 30, *prompts, encoding=None)
    first, last = load().generate_batch(prompts[::2], max_tokens=30).results()
    assert done.stdout.decode() == f"{first.text}\n\n{last.text}\n"
    assert (done.returncode, done.stderr[:40]) == (1, b"ct2stream: prompt 2: The prompt is empty")


def test_json_chat_and_sampling(tiny, load):
    flags = ["--max-tokens", 9, "--temperature", 0.8, "--seed", 3, "--stop", "zzz", "--logprobs"]
    done = run(*COMMAND, "generate", tiny, "Hi", "Ho", "--chat", "--json", *flags)
    records = [json.loads(line) for line in done.stdout.splitlines()]
    expected = load().chat_batch(["Hi", "Ho"], max_tokens=9, temperature=0.8, seed=3).results()
    assert [record["text"] for record in records] == [result.text for result in expected]
    assert len(records[0]["logprobs"]) == records[0]["usage"]["completion_tokens"]
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("generate ./nowhere/at/all Hi", "neither a folder"),
        ("generate MODEL", "either prompts or --input"),
        ("generate MODEL Hi --temperature nan", "temperature"),
        ("generate MODEL Hi --max-tokens many", "--max-tokens"),
        ("generate MODEL --input nowhere.txt", "nowhere.txt: No such file"),
        ("serve MODEL --corpus nowhere.txt", "nowhere.txt: No such file"),
        ("models remove", "NAME"),
    ],
)
def test_a_failure_takes_one_line(tiny, arguments, cause):
    done = run(*COMMAND, *(tiny if word == "MODEL" else word for word in arguments.split()))
    assert done.returncode in (1, 2) and done.stdout == ""
    assert done.stderr.count("\n") == 1 and cause in done.stderr


def test_a_closed_pipe_is_quiet(tiny):
    with started(*COMMAND, "generate", tiny, "Hi", *ENDLESS) as process:
        process.stdout.read(9)
        process.stdout.close()
        assert (process.wait(PATIENCE), process.stderr.read()) == (141, "")


def test_panes_are_live_and_ctrl_c_is_clean(tiny):
    terminal = on_terminal("generate", tiny, "[red]One", "Two\x1b[2J", *ENDLESS)
    terminal.expect(r"\[red\]One[^\n]*Two\\x1b\[2J")
    terminal.sendintr()
    rest = terminal.read()
    assert terminal.wait() == 130
    assert "Traceback" not in rest and "\x1b[?25h" in rest  # the cursor is back


def test_text_cannot_steer_a_terminal():
    assert harmless("a\x1b]0;b\x07\r\x9b\u202e\tc\r\n") == "a\\x1b]0;b\\x07\\r\\x9b\\u202e\tc\n"


def test_a_file_with_bad_lines(tiny, load, tmp_path):
    lines = [
        '{"id": "a", "prompt": "The type", "max_tokens": 3.0}',
        "{broken",
        "",
        '{"messages": [{"role": "user", "content": "Hi"}]}',
        '{"prompt": "x", "temperatur": 1}',
        '"An object"',
        "[1]",
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines + ['"more"'] * 600))
    done = run(*COMMAND, "generate", tiny, "--input", tmp_path / "in.jsonl", "--max-tokens", 5)
    records = {r["line"]: r for r in map(json.loads, done.stdout.splitlines())}
    assert (done.returncode, len(records)) == (1, 606)
    assert sorted(re.findall(r"line (\d+):", done.stderr)) == ["2", "5", "7"]
    assert sorted(line for line, record in records.items() if "error" in record) == [2, 5, 7]
    model = load()
    assert records[1]["text"] == model.generate("The type", max_tokens=3).result().text
    assert records[4]["text"] == model.chat("Hi", max_tokens=5).result().text
    assert records[1]["id"] == "a"


def test_results_come_while_the_input_is_still_open(tiny):
    with started(*COMMAND, "generate", tiny, "--input", "-", "--max-tokens", 2) as process:
        print("The type", file=process.stdin, flush=True)
        assert json.loads(process.stdout.readline())["line"] == 1
        process.send_signal(signal.SIGINT)
        assert (process.wait(PATIENCE), process.stderr.read()) == (130, "")


def test_a_progress_bar_on_a_terminal(tiny, tmp_path):
    (tmp_path / "in.txt").write_text("a\n\nb\nc\n")
    terminal = on_terminal("generate", tiny, "--input", tmp_path / "in.txt", "--max-tokens", 2)
    assert "3/3" in terminal.read() and terminal.wait() == 0
