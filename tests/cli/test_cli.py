"""`ct2stream generate` and its flags, in pipes and on a terminal."""

import json

import pytest

import ct2stream
from ct2stream.cli import arguments, build_parser
from ct2stream.cli.terminal import harmless
from tests.commands import ENDLESS, WEATHER, call, converted_puppet, on_terminal, records  # noqa: F401
from tests.helpers import COMMAND, PATIENCE, run, started
from tests.puppet import GREETING, THOUGHT


@pytest.mark.parametrize("command", ["", *build_parser()._subparsers._group_actions[0].choices])
def test_help(command, capsys):
    status, out, _ = call(capsys, *command.split(), "--help")
    assert status == 0 and out.startswith(f"usage: ct2stream {command}")


def test_every_option_has_a_flag():
    flags = vars(build_parser().parse_args(["generate", "M"])).keys()
    options = arguments.REQUEST_OPTIONS | ct2stream.LoadOptions.__annotations__.keys()
    among_users = {"priority", "cache_salt", "request_id"}  # and the command has one user
    assert options - flags == {*among_users, "skip_special_tokens", "progress"}
    own = "model prompts run chat system json input format template output resume"
    assert flags - options == set(own.split())


def test_a_pipe_gets_exact_text_in_order(tiny, load):
    prompts = ["The type of", "", "An object"]
    done = run(*COMMAND, "generate", tiny, "--max-tokens", 30, *prompts, encoding=None)
    first, last = load().generate_batch(prompts[::2], max_tokens=30).results()
    assert done.stdout.decode() == f"{first.text}\n\n{last.text}\n"
    assert done.returncode == 1 and done.stderr.startswith(b"ct2stream: prompt 1: cut off: the")
    assert b"\nct2stream: prompt 2: The prompt is empty" in done.stderr


def test_json_chat_and_sampling(tiny, load):
    flags = ["--max-tokens", 9, "--temperature", 0.8, "--seed", 3, "--stop", "zzz", "--logprobs"]
    done = run(*COMMAND, "generate", tiny, "Hi", "Ho", "--chat", "--json", *flags)
    found = records(done.stdout)
    expected = load().chat_batch(["Hi", "Ho"], max_tokens=9, temperature=0.8, seed=3).results()
    assert [record["text"] for record in found] == [result.text for result in expected]
    assert len(found[0]["logprobs"]) == found[0]["usage"]["completion_tokens"]
    assert (done.returncode, done.stderr.count("cut off"), done.stderr.count("\n")) == (0, 2, 2)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("generate ./nowhere/at/all Hi", "neither a folder"),
        ("generate MODEL", "either prompts or --input"),
        ("generate MODEL Hi --temperature nan", "temperature"),
        ("generate MODEL Hi --max-tokens many", "--max-tokens"),
        ("generate MODEL --input nowhere.txt", "nowhere.txt: No such file"),
        ("generate MODEL Hi --template {a}", "--template needs --input"),
        ("generate MODEL Hi --output out.csv", "--output needs --input"),
        ("generate MODEL --input in.csv --resume", "--resume needs --output"),
        ("generate MODEL --input in.csv --output out.csv --json", "leave out --json"),
        ("generate MODEL Hi --json-schema nowhere.json", "nowhere.json: No such file"),
        ("generate MODEL Hi --json-schema {type}", "--json-schema: It is not valid JSON"),
        ("generate MODEL Hi --regex a --choices a,b", "regex"),
        ("generate MODEL Hi --regex (a", "regex"),
        ("generate MODEL Hi --logit-bias 13", "--logit-bias"),
        ("generate MODEL Hi --tool-choice required", "tools"),
        ("generate MODEL Hi --reply-format morse", "hermes"),
        ("chat MODEL --min-p 7", "min_p"),
        ("serve MODEL --corpus nowhere.txt", "nowhere.txt: No such file"),
        ("models remove", "NAME"),
    ],
)
def test_a_failure_takes_one_line(tiny, capsys, line, cause):
    status, out, errors = call(capsys, *(tiny if w == "MODEL" else w for w in line.split()))
    assert status in (1, 2) and out == ""
    assert errors.count("\n") == 1 and cause in errors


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


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--regex [a-c]{5}", {"regex": "[a-c]{5}"}),
        ("--choices yes,no", {"choices": ["yes", "no"]}),
        ('--choices ["a,b"]', {"choices": ["a,b"]}),
        ("--grammar rule.lark", {"grammar": 'start: "é"+'}),
        ("--json-schema schema.json", {"json_schema": {"enum": ["é"]}}),
        ('--json-schema {"type":"boolean"}', {"json_schema": {"type": "boolean"}}),
        ("--logit-bias 70=100,71=-2.5", {"logit_bias": {70: 100, 71: -2.5}}),
        ("--logit-bias 2=100 --ignore-eos", {"logit_bias": {2: 100}, "ignore_eos": True}),
        ("--frequency-penalty -2", {"frequency_penalty": -2}),
        ("--presence-penalty -2", {"presence_penalty": -2}),
        ("--temperature 2 --seed 1 --min-p 0.6", {"temperature": 2, "seed": 1, "min_p": 0.6}),
    ],
)
def test_flags_are_the_options(tiny, load, capsys, tmp_path, monkeypatch, flags, options):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rule.lark").write_text('start: "é"+', "utf-8-sig")
    (tmp_path / "schema.json").write_text('{"enum": ["é"]}', "utf-16")
    (found,) = records(
        call(capsys, "generate", tiny, "Hi", "--max-tokens=30", "--json", *flags.split())[1]
    )
    model = load()
    expected = model.generate("Hi", max_tokens=30, **options).result()
    assert (found["token_ids"], found["parsed"]) == (expected.token_ids, expected.parsed)
    assert found["token_ids"] != model.generate("Hi", max_tokens=30).result().token_ids


def test_top_logprobs_imply_json(tiny, capsys):
    (found,) = records(
        call(capsys, "generate", tiny, "Hi", "--max-tokens=2", "--top-logprobs=3")[1]
    )
    assert [len(top) for top in found["top_logprobs"]] == [3, 3]
    assert [int(next(iter(top))) for top in found["top_logprobs"]] == found["token_ids"]
    assert found["usage"]["total_tokens"] == found["usage"]["prompt_tokens"] + 2


def test_tools_imply_chat_and_json(puppet, capsys):
    flags = ["--tools", json.dumps(WEATHER), "--parallel-tool-calls", "false"]
    (found,) = records(
        call(capsys, "generate", puppet, "Hi", *flags, "--tool-choice=get_weather")[1]
    )
    (made,) = found["tool_calls"]
    assert (made["name"], made["arguments"]) == ("get_weather", {"city": "Lyon"})
    assert found["message"]["tool_calls"][0]["id"] == made["id"]
    assert found["finish_reason"] == "tool_calls"


def test_reasoning_is_a_field_of_its_own(puppet, capsys):
    flags = ["--json", "--template-args", '{"enable_thinking": true}']
    (found,) = records(call(capsys, "generate", puppet, "Hi", *flags)[1])
    assert (found["reasoning"], found["message"]["content"]) == (THOUGHT, GREETING)


def test_a_template_from_a_file(tiny, load, capsys, tmp_path):
    (tmp_path / "t.jinja").write_text("Q: {{ messages[0].content }}")
    flags = ["--chat", "--chat-template", tmp_path / "t.jinja", "--max-tokens", 5]
    expected = load(chat_template="Q: {{ messages[0].content }}").chat("Hi", max_tokens=5)
    assert call(capsys, "generate", tiny, "Hi", *flags)[1] == expected.result().text + "\n"
