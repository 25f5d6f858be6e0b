"""`ct2stream generate` with a table for `--input`, and with `--output` and `--resume`."""

import csv
import fcntl
import io
import json
import os
import sys
from contextlib import closing

import pytest

from ct2stream.cli.output import Output
from ct2stream.cli.prompt_file import PromptFile
from ct2stream.cli.template import Template
from tests.commands import call, records

ROWS = [["1", "Café, or tea; or not?", "a"], ["2", 'Two "lines"\n\nhere', ""], ["3", " {id}", "c"]]
NAMES = ["id", "prompt", "note"]


def sheet(rows, delimiter=",", **options):
    csv.writer(text := io.StringIO(), delimiter=delimiter, **options).writerows(rows)
    return text.getvalue()


def cells(path, delimiter=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


@pytest.fixture(autouse=True)
def field_limit():
    """The csv module has one for the whole process."""
    before = csv.field_size_limit()
    yield
    csv.field_size_limit(before)


@pytest.fixture
def read(tmp_path):
    def read(data, template=None, name="rows.csv", kind=None):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        with closing(
            PromptFile(str(tmp_path / name), kind, template and Template(template))
        ) as file:
            total, entries = file.count(), list(file.entries())
        assert total == len(entries)
        return entries

    return read


def prompts(entries):
    return [None if entry.problem else entry.prompt for entry in entries]


@pytest.fixture
def generate(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text(sheet([NAMES, *ROWS]), "utf-8")

    def generate(*flags, name="rows.csv"):
        return call(capsys, "generate", tiny, "--input", name, "--max-tokens", 3, *flags)

    return generate


@pytest.fixture
def pipe(monkeypatch):
    """Puts a text on standard input."""
    reading, writing = os.pipe()

    def pipe(text, encoding="utf-8"):
        os.write(writing, text.encode(encoding))
        os.close(writing)

    with open(reading) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield pipe


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_table_as_spreadsheets_save_it(read, delimiter):
    clean, blank = sheet([NAMES, *ROWS], delimiter), sheet([["", "", ""]], delimiter)
    forms = [
        clean,
        clean.replace("\r\n", "\r").rstrip(),
        clean.encode("utf-8-sig"),
        clean.encode("utf-16"),
        clean.encode("cp1252"),
        f"sep={delimiter}\r\n{clean}",
        f"```csv\n{clean}```\n",
        f'Report, "May; 2026\n\n{blank}{clean}{blank}\n',
        sheet([["Prompt", "", ""], [], NAMES, *ROWS], delimiter),
        sheet([NAMES, *ROWS], delimiter, quoting=csv.QUOTE_ALL),
        sheet([["", *row, "", ""] for row in [NAMES, *ROWS]], delimiter),
        sheet([NAMES, ROWS[0], [], ROWS[1], [*ROWS[2], ""]], delimiter),
        sheet([NAMES, ROWS[0]], delimiter) + "\ufeff" + sheet([NAMES, *ROWS[1:]], delimiter),
    ]
    for form in forms:
        entries = read(form)
        assert prompts(entries) == [row[1] for row in ROWS], form
        assert [e.extra for e in entries] == [dict(zip(NAMES, row, strict=True)) for row in ROWS]
    assert [entry.place["line"] for entry in read(clean)] == [2, 3, 6]


def test_a_table_under_any_name(read):
    assert prompts(read("ID\tPrompt\r\n1\ta\r\n".encode("utf-16"), name="rows.txt")) == ["a"]
    assert prompts(read("sep=:\nid:prompt\n1:a,b", name="rows")) == ["a,b"]
    assert prompts(read("review\ngood", "Is {review}", name="rows.txt")) == ["Is good"]
    assert prompts(read("Title\nprompt\na", name="rows.txt", kind="csv")) == ["a"]
    assert prompts(read("a,b\tc\n1,2\t3", "{a,b}", kind="tsv")) == ["1,2"]
    assert prompts(read("id,prompt\n1,a", kind="text")) == ["id,prompt", "1,a"]
    assert prompts(read("id, prompt\n1, a", name="rows.txt")) == ["a"]


@pytest.mark.parametrize(
    "lines",
    [
        ["Be brief, prompt, and kind", "more"],
        ['"Hi"', "a\tb", "---", "The prompt"],
        ["Translate:\tgood morning", "Translate:\tgood night"],
        ["Q: What is rain?\tA:", "Q: What is snow?\tA:"],
        ["Hello,world", "How are you?"],
        [*["Why is it so?"] * 10, "a\tb", "c\td"],
    ],
)
def test_plain_prompts_are_no_table(read, lines):
    assert prompts(read("\n".join(lines), name="rows.txt")) == lines


@pytest.mark.parametrize("title", [[], [["Report"], []]])
@pytest.mark.parametrize("columns", [slice(1, 2), slice(3)])
def test_excels_unicode_text(read, title, columns):
    rows = [row[columns] for row in [NAMES, *ROWS, ["4", 'Say "hi"', "d"]]]
    found = read(sheet(title + rows, "\t").encode("utf-16"), name="rows.txt")
    assert prompts(found) == [*(row[1] for row in ROWS), 'Say "hi"']


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Report\n\nprompt\na", "header, 'prompt'.*--format csv.*--format text"),
        ("Report\nid,prompt\n1,a", "header, 'id,prompt'"),
        ("id\treview\n1\ta", "no column 'prompt'.*--format text"),
        ("Q: text\tanswer\nWhy\tx\nHow\ty", "no column 'prompt'"),
        ("Report\nBy Ann\nDraft\nid\treview\n1\ta", "no column 'prompt'. Line 4"),
        ("id,Review text\n1,a", "no column 'prompt'"),
        ('review\n"Say ""hi"""', "no column 'prompt'"),
        ("<html>\n<td>a</td>", "HTML or XML"),
    ],
)
def test_a_text_file_that_may_be_a_table(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text, name="rows.txt")
    assert prompts(read(text, name="rows.txt", kind="text")) == list(filter(None, text.split("\n")))


@pytest.mark.parametrize("title", ["", "# Prompts\n\n"])
@pytest.mark.parametrize("form", ["| {} | {} |", "{}|{}", " {:<3} | {:<20}"])
@pytest.mark.parametrize("rule", ["---", ":-:"])
def test_a_markdown_table(read, title, form, rule):
    rows = [("id", "prompt"), (rule, rule), (1, '"Good film'), (2, r"a \| C:\b")]
    rows += [*rows[:2], (3, '5"')]
    found = read(title + "\n".join(form.format(*row) for row in rows), name="rows.md")
    assert prompts(found) == ['"Good film', r"a | C:\b", '5"']
    assert found[0].extra == {"id": "1", "prompt": '"Good film'}


@pytest.mark.parametrize(
    "rows",
    [
        'id\tprompt\na\t"Good film\nb\tok\nc\tA nail of 5"\nd\tlast',
        'prompt\tid\n"Good film\ta\nok\n5"\tc\nlast\td',
        'id\tprompt\n\t"Good film\nb\tok\nc\tA nail of 5"\nd\tlast',
        'id,prompt\n1,"Good film\n20,ok\n7,A nail of 5"\n4,last',
        'id,prompt\n10,"Good film\n\n20,A nail of 5"\n4,last',
        'id,prompt\n1,"Good film\n\n2,A nail of 5"\n4,last',
    ],
)
def test_stray_quotes_do_not_join_rows(read, rows):
    joined, last = read(rows)
    assert "takes in all up to line 4" in joined.problem and prompts([last]) == ["last"]


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize(
    "cell", ["def f():\n\treturn 1", "Hello\nDear Bob, thanks", "a\n\n2\n", "It was\n12,000 m"]
)
def test_a_cell_of_several_lines_may_hold_delimiters(read, delimiter, cell):
    assert prompts(read(sheet([["id", "prompt"], [1, cell]], delimiter))) == [cell]


@pytest.mark.parametrize(
    ("place", "row", "cause"),
    [
        (0, ",kg,EUR", "units"),
        (0, "Unit,(kg),[EUR]", "units"),
        (0, ",-,$", "units"),
        (2, 'Total,5.5,"$1,215"', "totals"),
        (2, "total,5.5,1215", "totals"),
        (1, "Subtotal:,2.5,", "totals"),
        (1, "sum,4,7", None),
        (0, "[INST] Hi [/INST],-,kg", None),
        (0, "😀,n/a,-", None),
        (1, "4,7", "fewer cells"),
        (2, "Exported on Monday", "fewer cells"),
        (0, "fig,n/a,n/a", None),
        (0, ",4,n/a", None),
        (2, "Total Recall,4,7", None),
    ],
)
def test_a_row_that_is_not_data_is_no_prompt(read, place, row, cause):
    rows = ["apple,2.5,1200", "pear,3,15"]
    rows.insert(place, row)
    found = read("\n".join(["name,weight,price", *rows]), "{name} weighs {weight}")
    problem = found.pop(place).problem
    assert cause in problem if cause else problem is None
    assert prompts(found) == ["apple weighs 2.5", "pear weighs 3"]


def test_tables_that_were_typed_or_not_quoted(read):
    assert prompts(read('id, PROMPT \n1, "a, b"\n2, c')) == ["a, b", "c"]
    assert prompts(read('prompt\na, b; c\n"d\ne"\n"f" g\nprompt')) == [
        "a, b; c",
        "d\ne",
        '"f" g',
        "prompt",
    ]
    assert prompts(read('id\tprompt\n1\t"Good" film\n2\t5" nail')) == ['"Good" film', '5" nail']
    for rows in (["Add these numbers", "2+2", "3+3"], ["Hi", "12"]):  # and not a row of units
        assert prompts(read("\n".join(["prompt", *rows]))) == rows
    assert prompts(read("prompt\n==\n!=")) == ["==", "!="]
    assert prompts(read("| prompt |\n|---|\n| a |\n| - |")) == ["a", "-"]
    assert prompts(read(f"prompt\n{'x' * 200_000}")) == ["x" * 200_000]


def test_columns_with_no_name_or_the_same(read):
    (entry,) = read(",prompt,note,note,note_4,\n0,a,b,c,d,")
    assert entry.extra == {
        "column_1": "0",
        "prompt": "a",
        "note": "b",
        "note_4_4": "c",
        "note_4": "d",
    }


def test_a_bad_row_spoils_only_itself(read):
    found = read('id,prompt\n1,a, b\n2,\n3,"c" d\n4,e\n5,"f\n6,g\n')
    assert prompts(found) == [None, None, None, "e", None]
    causes = ["cell 3, ' b'", "nothing under 'prompt'", "starts with a quote", "", "up to line 7"]
    assert all(cause in (e.problem or "") for cause, e in zip(causes, found, strict=True))


@pytest.mark.parametrize(
    ("data", "template", "message"),
    [
        (
            "Title\nid;review\n1;a",
            None,
            "no column 'prompt'. Line 2 has 'id', 'review'.*--template",
        ),
        ("id,review\n1,a", "{id} {reveiw}", "no column 'reveiw'. Line 1 has 'id', 'review'"),
        ("id,review\n1,a", '{"a": 1} {id}', "write {{ or }}"),
        ("id,review\n1,a", "{id} }", "unmatched brace"),
        ("id,review\n1,a", "{{id}}", "names no column"),
        ("prompt,Prompt\na,b", None, "any of 'prompt' and 'Prompt'"),
    ],
)
def test_what_is_unclear_is_named(read, data, template, message):
    with pytest.raises(ValueError, match=message):
        read(data, template)


def test_a_template_takes_whole_names_and_reads_no_cell(read):
    table = "Review Text,a.b: c,n\n{n} {{,1,\n,,2"
    assert prompts(read(table, "{{{review_text}}} {a.b: c}")) == ["{{n} {{} 1", None]


def test_a_template_over_json_and_text(read):
    lines = [{"seed": ["é"], "max_tokens": 2, "id": 1}, {"id": 2}, {"seed": 1, "prompt": "a"}]
    first, *others = found = read("\n".join(map(json.dumps, lines)), "Of {seed}", name="rows")
    assert prompts(found) == ['Of ["é"]', None, None]
    assert (first.options, first.extra) == ({"max_tokens": 2}, {"id": 1, "seed": ["é"]})
    assert "no 'seed'" in others[0].problem and others[0].extra == {"id": 2}
    assert prompts(read("a,b", "Of {prompt}", kind="text")) == ["Of a,b"]


def test_columns_are_carried_and_set_no_option(generate, tmp_path, load):
    (tmp_path / "rows.csv").write_text("text,temperature,n\nThe type,-40,7\n")
    status, out, errors = generate("--template", "{text} {n}")
    (found,) = records(out)
    assert found["text"] == load().generate("The type 7", max_tokens=3).result().text
    assert (status, found["input_text"], found["temperature"]) == (0, "The type", "-40")
    assert "set no option: temperature." in errors


@pytest.mark.parametrize("text", ["", "\n \n", "id,prompt\n,\n", ",,\n"])
def test_an_empty_input_says_so(generate, tmp_path, text):
    (tmp_path / "rows.csv").write_text(text)
    assert generate("--output", "out.csv") == (1, "", "ct2stream: rows.csv has no prompts in it.\n")
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_table_from_a_pipe(generate, pipe, encoding):
    pipe(sheet([["Report"], NAMES, *ROWS], "\t"), encoding)
    status, out, _ = generate(name="-")
    assert status == 0 and {r["prompt"] for r in records(out)} == {row[1] for row in ROWS}


def test_an_empty_pipe_says_so(generate, pipe):
    pipe("\n")
    assert generate(name="-") == (1, "", "ct2stream: Standard input has no prompts in it.\n")


def test_output_is_in_the_inputs_order(generate, tmp_path, pipe, load):
    lines = [
        {"prompt": "The type", "max_tokens": 40, "ignore_eos": True, "logprobs": True},
        7,
        {"prompt": "a", "id": 3},
    ]
    pipe("\n".join(map(json.dumps, lines)))
    assert generate("--output", "out.tsv", name="-")[:2] == (1, "")
    long, bad, short = cells(tmp_path / "out.tsv", "\t")
    assert [row["line"] for row in (long, bad, short)] == ["1", "2", "3"]
    assert len(json.loads(long["details"])["logprobs"]) == int(long["completion_tokens"]) == 40
    assert "must be a string" in bad["error"] and (short["id"], short["prompt"]) == ("3", "a")
    assert short["text"] == load().generate("a", max_tokens=3).result().text


def test_no_text_becomes_a_formula(generate, tmp_path):
    given = ["=1+1", " @a", "-1+1", "\t+a", "-5", "+1.5", "a=b"]
    (tmp_path / "rows.csv").write_text(sheet([["prompt", "=a"], *([g, g] for g in given)], ";"))
    assert generate("--output", "out.csv", "--choices", "=A1", "--max-tokens", 9)[0] == 0
    found = cells(tmp_path / "out.csv", ";")
    assert [row["'=a"] for row in found] == [f"'{text}" for text in given[:4]] + given[4:]
    assert {row["text"] for row in found} == {"'=A1"}


def answers(path):
    rows = cells(path) if path.suffix == ".csv" else records(path.read_text())
    return [(str(row["line"]), row["prompt"], row["text"]) for row in rows]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_resume_after_a_kill_within_a_row(generate, tmp_path, name):
    output = tmp_path / name
    assert generate("--output", name, "--resume")[:2] == (0, "")
    whole, right = output.read_bytes(), answers(output)
    assert [row[:2] for row in right] == [(n, row[1]) for n, row in zip("236", ROWS, strict=True)]
    output.write_bytes(whole[: whole.index(b"here", whole.index(b"Two "))])
    status, _, errors = generate("--output", name, "--resume")
    assert (status, answers(output)) == (0, right) and "1 of 3" in errors

    (tmp_path / "rows.csv").write_text(sheet([NAMES, *ROWS, ["4", "", ""]]), "utf-8")
    assert generate("--output", name, "--resume")[0] == 1
    whole = output.read_bytes()
    status, _, errors = generate("--output", name, "--resume")
    assert (status, output.read_bytes()) == (1, whole) and "4 of 4" in errors and "1 fail" in errors


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_a_kill_may_come_at_any_byte(tmp_path, name):
    (tmp_path / "rows.csv").write_text(sheet([NAMES, *ROWS]), "utf-8")
    output = tmp_path / name

    def finish():
        with (
            closing(PromptFile(str(tmp_path / "rows.csv"), None)) as source,
            closing(Output(str(output), source, None, resume=True, labels=False)) as file,
        ):
            for entry in list(source.entries())[file.rows :]:
                file.write(entry, {"text": 'é"\r\n,"\n'})
        return output.read_bytes()

    whole = finish()
    for size in range(len(whole)):
        os.truncate(output, size)
        assert finish() == whole, size


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_an_output_that_is_not_this_runs_is_left_alone(generate, tmp_path, name):
    output, rows = tmp_path / name, tmp_path / "rows.csv"

    def refusal(*flags):
        before = output.read_bytes()
        status, _, errors = generate("--output", name, *flags)
        assert (status, output.read_bytes()) == (1, before)
        return errors

    generate("--output", name)
    whole = output.read_bytes()
    assert "exists. Give --resume" in refusal()
    for flags in (["--seed", 1], ["--template", "Say {prompt}"], ["--chat"]):
        assert "row 1 does not answer line 2" in refusal("--resume", *flags)
    with output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another run" in refusal("--resume")
        fcntl.flock(held, fcntl.LOCK_UN)
    for foreign in (b"my notes", whole + b"my notes", whole.replace(b'"a"', b'"a')):
        output.write_bytes(foreign)
        assert "Cannot resume" in refusal("--resume")
    output.write_bytes(whole)
    rows.write_text(sheet([NAMES, *ROWS[:2]]), "utf-8")
    assert "more rows than the input" in refusal("--resume")
    rows.write_text(sheet([NAMES, *ROWS[:2], ["3", "Other", "c"]]), "utf-8")
    assert "row 3 does not answer line 6" in refusal("--resume")


@pytest.mark.parametrize("labels", [False, True])
def test_the_first_releases_output_goes_on(tmp_path, labels):
    """These rows are as that release wrote them. Never update them to pass a test."""
    rows = 'Title\r\n;id;prompt\r\n0;1;"Café\r\n""au lait"""\r\n1;2;b\r\n'
    (tmp_path / "rows.csv").write_bytes(rows.encode("utf-16"))
    stored = {
        "out.csv": '\ufeff"line";"column_1";"id";"prompt";"text";"finish_reason";"error";'
        '"prompt_tokens";"completion_tokens";"details";"fingerprint"\r\n'
        '3;"0";"1";"Café\n""au lait""";"x";"";"";"";"";"";"f5aca828acff"\r\n',
        "out.jsonl": '{"line": 3, "column_1": "0", "id": "1", "prompt": "Caf\\u00e9\\n'
        '\\"au lait\\"", "text": "x", "fingerprint": "f5aca828acff"}\n',
    }
    for name, text in stored.items():
        (tmp_path / name).write_bytes(text.encode())
        with closing(PromptFile(str(tmp_path / "rows.csv"), None)) as source:
            assert source.count() == 2
            with closing(
                Output(str(tmp_path / name), source, None, resume=True, labels=labels)
            ) as file:
                assert file.rows == 1 and not file.labels


def test_the_first_releases_output_of_batch_lines_goes_on(tmp_path):
    """The fingerprints are as that release wrote them."""
    chat = {
        "model": "m",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_completion_tokens": 4.0,
    }
    chat |= {"n": 1, "temperature": 0.0, "response_format": {"type": "json_object"}}
    text = {"prompt": "Hi", "logprobs": 2, "logit_bias": {"70": 100}, "seed": -1}
    lines = {
        "f79695679c2b": ("/v1/chat/completions", chat),
        "fcd4f96899a9": ("/v1/completions", {**text, "prediction": {"content": "a"}}),
        "f410025e4858": ("/v1/responses", {"input": "Hi"}),
    }
    with (tmp_path / "in.jsonl").open("w") as asked, (tmp_path / "out.jsonl").open("w") as answered:
        for number, (fingerprint, (url, body)) in enumerate(lines.items(), 1):
            print(json.dumps({"custom_id": "a", "url": url, "body": body}), file=asked)
            row = {"line": number, "custom_id": "a", "text": "x", "fingerprint": fingerprint}
            print(json.dumps(row), file=answered)
    with (
        closing(PromptFile(str(tmp_path / "in.jsonl"), None)) as source,
        closing(
            Output(str(tmp_path / "out.jsonl"), source, None, resume=True, labels=False)
        ) as file,
    ):
        assert file.rows == 3


def test_an_output_of_no_known_format(generate, tmp_path):
    assert "must end in .jsonl" in generate("--output", "out.xlsx")[2]
    assert not (tmp_path / "out.xlsx").exists()
