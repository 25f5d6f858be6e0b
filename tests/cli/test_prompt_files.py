"""`ct2stream generate --input`: files of prompts as people and programs write them."""

import asyncio
import bz2
import gzip
import io
import json
import lzma
import os
import re
import signal
import sys
import zipfile
from contextlib import closing

import pytest

from ct2stream.cli.prompt_file import PromptFile
from tests.commands import WEATHER, call, converted_puppet, on_terminal, records  # noqa: F401
from tests.helpers import COMMAND, PATIENCE, run, started

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def read(tmp_path):
    """The entries of a file that holds these bytes, this text, or this value as a line of JSON."""

    def read(data, name="prompts", kind=None):
        data = data if isinstance(data, bytes | str) else json.dumps(data)
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)

        async def gather():
            return [entry async for entry in file]

        with closing(PromptFile(str(tmp_path / name), kind)) as file:
            total, entries = file.count(), asyncio.run(gather())
        assert total == len(entries)
        return entries

    return read


@pytest.fixture
def answer(tiny, tmp_path, capsys):
    """The records for these lines, in their order."""

    def answer(lines, *flags, model=tiny):
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
        out = call(capsys, "generate", model, "--input", tmp_path / "in.jsonl", *flags)[1]
        return sorted(records(out), key=lambda record: record["line"])

    return answer


def prompts(entries):
    return [(*e.place.values(), None if e.problem else e.prompt) for e in entries]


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
    found = {record["line"]: record for record in records(done.stdout)}
    assert (done.returncode, len(found)) == (1, 606)
    assert sorted(re.findall(r"line (\d+):", done.stderr)) == ["2", "5", "7"]
    assert sorted(line for line, record in found.items() if "error" in record) == [2, 5, 7]
    model = load()
    assert found[1]["text"] == model.generate("The type", max_tokens=3).result().text
    assert found[4]["text"] == model.chat("Hi", max_tokens=5).result().text
    assert found[1]["id"] == "a"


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


@pytest.mark.parametrize(
    ("encoding", "mark"),
    [("utf-8", ""), *((f"utf-{e}", "\ufeff") for e in "8 16-le 16-be 32-le 32-be".split())],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, encoding, mark, newline):
    for form in ["%s", '{"prompt": "%s"}']:
        text = newline.join([mark + form % "café\u2028 ", " ", mark + form % "今天"])
        assert prompts(read(text.encode(encoding))) == [(1, "café\u2028 "), (3, "今天")]
    text = mark + newline.join(["", "[", '"café",', '"今天"', "]"])
    assert prompts(read(text.encode(encoding))) == [(0, "café"), (1, "今天")]


@pytest.mark.parametrize(
    "text", ["é", "Taεṛabt", "Boʻyiga tekisla", "Insulas Åland ○…", "\x1b[1mé", "coding: cp1252 é"]
)
def test_utf_8_is_never_misread(read, capsys, text):
    assert prompts(read(text)) == [(1, text)] and not capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "é",
        "——————",
        "“5 €” – ½",
        "«\xa0été\xa0»\xa0?",
        "Lisäasetukset eivät pääty",
        "a " * 9999 + "ß",
    ],
)
def test_windows_1252_is_read_and_named(read, capsys, text):
    assert prompts(read(text.encode("cp1252"))) == [(1, text)]
    assert capsys.readouterr().err.count("is read as Windows-1252") == 1


def test_a_bad_line_in_a_pipe_is_counted_from_its_start():
    reader, writer = os.pipe()
    with open(reader), closing(PromptFile(f"/dev/fd/{reader}", "text")) as file:
        entries = file.entries()
        os.write(writer, b"One\nTwo\n")
        next(entries)
        os.write(writer, "Что такое\n".encode("cp1251"))
        os.close(writer)
        with pytest.raises(ValueError, match="Line 3 "):
            list(entries)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Что такое", "cp1251"), ("今天天气", "gbk"), ("Καλημέρα", "cp1253"), ("晴れ、", "sjis")],
)
def test_another_script_is_not_taken_for_windows_1252(read, text, encoding):
    with pytest.raises(ValueError, match=r"Line 1 .* Save the file as UTF-8"):
        read(text.encode(encoding))


@pytest.mark.parametrize("text", ["naïve", "Straße", "😀", "it’s", "今天", "\ufeffa"])
def test_one_bad_byte_does_not_garble_the_rest_of_utf_8(read, text):
    with pytest.raises(ValueError, match=r"Line 2 .* is not UTF-8"):
        read(text.encode() + b"\ncaf\xe9")


def zipped(*names):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        for name in names:
            file.writestr(name, "a")
    return archive.getvalue()


NOT_TEXT = {
    "gz. Unpack it": gzip.compress(b"a"),
    "bz2. Unpack it": bz2.compress(b"a"),
    "xz. Unpack it": lzma.compress(b"a"),
    "zip. Unpack it": zipped("prompts.txt"),
    "xlsx. Save its sheet as CSV": zipped("[Content_Types].xml", "_rels/.rels", "xl/workbook.xml"),
    "rtf. Save it as plain text": b"{\\rtf1\\ansi\nHello\\par\n}",
    "pdf. Save it as plain text": b"%PDF-1.4\n1 0 obj\n",
    "zero bytes. Save it": "no mark".encode("utf-16-le"),
}


@pytest.mark.parametrize("message", NOT_TEXT)
def test_what_is_not_text_is_refused_by_name(read, message):
    with pytest.raises(ValueError, match=message):
        read(NOT_TEXT[message])


@pytest.mark.parametrize("name", ["prompts", "prompts.JSON", "prompts.jsonl"])
@pytest.mark.parametrize("indent", [None, 0, 2])
def test_an_array_has_a_prompt_for_each_item(read, name, indent):
    items = ["a", {"prompt": "b"}, {"messages": HI}, HI, 7]
    found = read(json.dumps(items, indent=indent), name)
    assert prompts(found) == [(0, "a"), (1, "b"), (2, HI), (3, HI), (4, None)]
    assert [entry.is_chat for entry in found[:4]] == [False, False, True, True]
    assert [e.prompt for e in read(json.dumps({"prompt": "b"}, indent=indent), name)] == ["b"]
    assert read("[]", name) == read("", name) == []


@pytest.mark.parametrize("first", ["[INST] Hi", "[1, 2]", '["a"] is a list', '["a"]', "{x}", "MZ"])
def test_text_that_starts_like_something_else(read, first):
    assert prompts(read(f"{first}\nmore")) == [(1, first), (2, "more")]


def test_lines_of_json_under_any_name(read):
    assert prompts(read('"a"\n"b"', "in.json")) == [(1, "a"), (2, "b")]
    assert prompts(read('{"prompt": "a"\n"b"', "in.json")) == [(1, None), (2, "b")]
    for name in "in.jsonl", "in.txt":
        assert prompts(read(f"{json.dumps(HI)}\n" * 2, name)) == [(1, HI), (2, HI)]


def test_a_broken_array_is_never_taken_for_text(read):
    broken = '[\n "a"\n "b"\n]'
    with pytest.raises(ValueError, match=r"line 3, column 2.*--format text"):
        read(broken)
    assert len(read(broken, kind="text")) == 4


def test_keys_in_any_case_and_spelling(read):
    (entry,) = read({"Prompt": "a", "maxTokens": 3.0, "TOP-K": "2", "ID": 1, "_id": 2, "n": None})
    assert (entry.prompt, entry.options) == ("a", {"max_tokens": 3, "top_k": 2})
    assert entry.extra == {"id": 1, "_id": 2}


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("temperatur", "temperature"),
        ("max_token", "max_tokens"),
        ("max_new_tokens", "max_tokens"),
        ("Temp", "temperature"),
        ("jsonshema", "json_schema"),
    ],
)
def test_a_near_miss_is_named(read, key, meant):
    (entry,) = read({"id": 7, "prompt": "a", key: 1})
    assert f"{key!r}: did you mean {meant}?" in entry.problem and entry.extra["id"] == 7


def test_extra_keys_come_through(answer):
    extra = {"source": "web", "topic": None, "tokens": 2.0, "target": {"a": [1]}, "prompt_id": 4}
    taken = {"text": "mine", "input_text": "mine too", "error": 0, "line": 9}
    (found,) = answer([{"prompt": "Hi", "max_tokens": 2, **extra, **taken}])
    assert found.items() >= extra.items() and "error" not in found
    assert (found["input_input_text"], found["input_text"]) == ("mine", "mine too")
    assert (found["line"], found["input_line"], found["input_error"]) == (1, 9, 0)
    assert found["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("key", ["request_id", "requestId", "request"])
def test_a_request_id_is_the_user_s_data(answer, key):
    (record,) = answer([{"prompt": "a", "max_tokens": 1, key: 17}])
    assert record[key] == 17 and record["finish_reason"] == "length"


def test_system_reaches_every_line_that_has_none(answer, load):
    ours, own = ({"role": "system", "content": text} for text in ["Be brief.", "Be very long."])
    lines = ["Hi", {"messages": HI}, {"messages": [own, *HI]}]
    lines.append({"prompt": "Hi", "system": own["content"]})
    found = answer(lines, "--system", ours["content"], "--max-tokens", 5)
    expected = load().chat_batch([[s, *HI] for s in [ours, ours, own, own]], max_tokens=5).results()
    assert [record["text"] for record in found] == [result.text for result in expected]
    assert expected[0].text != expected[2].text


def test_a_lines_constraint_replaces_the_flags(answer):
    lines = ["Hi", {"prompt": "Hi", "regex": "z"}, {"prompt": "Hi", "json_schema": {"const": [1]}}]
    found = answer(lines, "--choices", "yes")
    assert [found[0]["text"], found[1]["text"], found[2]["parsed"]] == ["yes", "z", [1]]


def test_tools_on_a_line(answer, puppet):
    line = {"prompt": "Hi", "tools": WEATHER}
    found = answer([line, {**line, "tool_choice": "none"}], "--max-tokens", 20, model=puppet)
    assert [[call["name"] for call in r["tool_calls"]] for r in found] == [["get_weather"], []]


def test_openais_batch_format(answer, load):
    def line(name, url="/v1/chat/completions", **body):
        return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "m", **body}}

    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 4}}}
    lines = [
        line("chat", messages=HI, max_completion_tokens=4, n=1, user="u", stream=False),
        line(
            "text", "/v1/completions", prompt="Hi", max_tokens=2, logprobs=2, logit_bias={"70": 100}
        ),
        line("schema", messages=HI, response_format=schema),
        line("url", "/v1/embeddings", input="Hi"),
        line("n", messages=HI, n=2),
        line("audio", messages=HI, audio={"voice": "alloy"}),
    ]
    chat, text, shaped, *refused = found = answer(lines)
    assert [record["custom_id"] for record in found] == [line["custom_id"] for line in lines]
    assert chat["text"] == load().chat(HI, max_tokens=4).result().text
    assert (text["token_ids"], len(text["top_logprobs"][0]), shaped["parsed"]) == ([70, 70], 2, 4)
    assert all(re.search(rf"\b{r['custom_id']}\b", r["error"]) for r in refused)


def test_a_batch_line_is_read_as_the_server_reads_it(answer, puppet):
    thinks = {"chat_template_kwargs": {"enable_thinking": True}}
    bodies = [
        ("/v1/responses", {"input": "Hi", "reasoning": {"effort": "low"}, "max_output_tokens": 20}),
        ("/v1/chat/completions", {"messages": HI, "reasoning_effort": "low", "seed": -1}),
        (None, {"messages": HI, "Max-Tokens": 20.0, **thinks}),
        ("/v1/chat/completions", {"messages": HI, "max_token": 1}),
    ]
    lines = [{"custom_id": "a", "url": url, "body": body} for url, body in bodies]
    *good, bad = answer(lines, model=puppet)
    assert {record["reasoning"] for record in good} == {"Let me see."}
    assert "Did you mean max_tokens?" in bad["error"]


def test_batch_lines_need_no_server_extra(tiny):
    line = json.dumps({"url": "/v1/responses", "body": {"input": "Hi", "max_output_tokens": 2}})
    code = "import sys; sys.modules['starlette'] = None; import ct2stream.cli as c; c.main()"
    done = run(sys.executable, "-c", code, "generate", tiny, "--input", "-", input=line)
    assert json.loads(done.stdout)["finish_reason"] == "length"
    assert done.returncode == 0 and "1 cut off" in done.stderr
