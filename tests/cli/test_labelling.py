"""`ct2stream generate --choices` over a file."""

import json

import pytest

from tests.cli.test_tables import cells
from tests.commands import call, records

LABELS, TEXTS = ["int", "list", "a string"], ["The type of 5", "An object", "Mutable"]


@pytest.fixture
def generate(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{text},{index}\n" for index, text in enumerate(TEXTS))
    (tmp_path / "rows.csv").write_text(f"prompt,probability\n{rows}")

    def generate(*flags, name="rows.csv"):
        return call(
            capsys, "generate", tiny, "--input", name, "--choices", ",".join(LABELS), *flags
        )

    return generate


def test_a_table_gains_the_likeliest_label_and_its_probability(generate, load, tmp_path):
    assert generate("--chat", "--temperature", 0, "--output", "out.csv") == (0, "", "")
    model = load()
    for index, (text, row) in enumerate(zip(TEXTS, cells(tmp_path / "out.csv"), strict=True)):
        chances = model.classify([{"role": "user", "content": text}], LABELS)
        assert (row["text"], row["input_probability"]) == (next(iter(chances)), str(index))
        assert float(row["probability"]) == pytest.approx(max(chances.values()), abs=1e-4)
        assert json.loads(row["details"])["probabilities"] == pytest.approx(chances, abs=1e-4)
        assert int(row["prompt_tokens"]) > 0 and row["finish_reason"] == "stop"


def test_an_entry_may_have_its_own_labels_or_ask_for_a_reply(generate, load, tmp_path):
    lines = ["a", {"prompt": "a", "choices": ["b", "c"]}, {"prompt": "a", "seed": 1}, ""]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    status, output, _ = generate(name="in.jsonl")
    plain, own, sampled, empty = sorted(records(output), key=lambda record: record["line"])
    assert plain["probabilities"] == pytest.approx(load().classify("a", LABELS), abs=1e-4)
    assert own["parsed"] == own["message"]["content"] == next(iter(own["probabilities"]))
    assert own["text"] in "bc" and sampled["text"] in LABELS and "probability" not in sampled
    assert status == 1 and "empty" in empty["error"]


def test_a_flag_of_sampling_generates_the_choice_and_says_so(generate, tmp_path):
    status, _, errors = generate("--temperature", 1, "--output", "out.csv")
    assert status == 0 and "With --temperature, each choice is generated" in errors
    assert cells(tmp_path / "out.csv")[0]["probability"] == "0"  # the input's own column


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
@pytest.mark.parametrize("labels", [True, False], ids=["labelled", "begun by release 0.2.0"])
def test_a_file_goes_on_as_it_was_begun(generate, tmp_path, monkeypatch, name, labels):
    with monkeypatch.context() as patch:
        patch.setattr("ct2stream.cli.answering._labels", lambda _: labels)
        assert generate("--output", name)[0] == 0
    whole = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: whole.index(b"Mutable")])
    status, _, errors = generate("--output", name, "--resume")
    assert status == 0 and "has 2 of 3 results" in errors
    assert (tmp_path / name).read_bytes().count(b"probabilities") == 3 * labels
    refusal = generate("--output", name, "--resume", "--chat")[2]
    assert ("row 1 does not answer" if labels else "Cannot resume") in refusal


def test_a_table_of_semicolons_gets_decimal_commas(generate, tmp_path):
    (tmp_path / "in.csv").write_text("id;prompt\n1;An object\n")
    assert generate("--choices", "int, list", "--output", "out.csv", name="in.csv")[0] == 0
    (row,) = cells(tmp_path / "out.csv", ";")
    chances = json.loads(row["details"])["probabilities"]
    assert chances.keys() == {"int", "list"}
    assert row["probability"] == f"{max(chances.values()):.6f}".replace(".", ",")
    status, output, errors = generate("--choices", "int,list,", name="in.csv")
    assert status == 0 and "has a blank label" in errors and "probabilit" not in output
    assert "has one label" in generate("--choices", "int;list", name="in.csv")[2]
