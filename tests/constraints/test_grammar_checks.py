"""What checking a new grammar costs, and whom."""

import subprocess
import sys
import threading

import psutil
import pytest

import ct2stream
from ct2stream.constraints import checking, schemas
from tests.constraints.test_constraints import CHAIN
from tests.dialects import tool
from tests.helpers import PATIENCE, wait_for
from tests.puppet import write_puppet


@pytest.fixture(scope="module")
def puppet(tmp_path_factory):
    source = write_puppet(tmp_path_factory.mktemp("puppet"))
    return ct2stream.convert_model(source, quantization="float32", progress=False)


@pytest.fixture
def helpers(monkeypatch):
    """The processes that are started."""
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1]
    )
    return started


@pytest.fixture
def tried(monkeypatch):
    """The grammars that go to the helper."""
    larks, run = [], checking.try_grammar
    monkeypatch.setattr(checking, "try_grammar", lambda *a: larks.append(a[1]) or run(*a))
    return larks


def patterned(count):
    return [tool(f"t{i}", True, a={"type": "string", "pattern": f"^x{i}$"}) for i in range(count)]


def digit(model, end="z"):
    return model.generate("a", regex=f"[0-9]{end}").result().text[1:]


def test_one_helper_tries_each_request_once_and_ends_with_its_model(load, puppet, request):
    model = load(puppet, context_length=20_000)
    helpers, tried = map(request.getfixturevalue, ("helpers", "tried"))
    assert model.generate("a", choices=["a"], max_tokens=1).result() and not helpers
    for letter in "abcdefghij":
        model.generate("a", regex=f"[0-9]{letter}", max_tokens=1).result()
    for turn in ("Hi", "Hello"):
        with model.chat(turn, tools=patterned(130), max_tokens=1, truncate="oldest") as stream:
            stream.cancel()
    assert (len(helpers), len(tried)) == (1, 11)
    model.close()
    assert not psutil.pid_exists(helpers[0].pid)


def test_a_request_s_tools_share_one_budget(load, puppet, monkeypatch):
    model, budgets = load(puppet, context_length=20_000), []

    def slow(_, lark, seconds):
        budgets.append(seconds)
        return ("no" if len(budgets) == 1 else "", 0.5)

    monkeypatch.setattr(checking, "try_grammar", slow)
    for _ in range(2):
        with pytest.raises(ct2stream.ConstraintError, match=r"tools: .* limit of 2 s"):
            model.chat("Hi", tools=patterned(20)).result()
    assert budgets == [2, 1.5, 1, 0.5]


def test_a_lax_required_tool_does_without_a_schema_that_takes_too_long(load, puppet, monkeypatch):
    monkeypatch.setattr(
        checking, "try_grammar", lambda _, lark, seconds: ("", seconds * ("zq" in lark))
    )
    tools = [tool("t", False, a={"type": "string", "pattern": "^zq+$"}), *patterned(1)]
    stream = load(puppet).chat("Hi", tools=tools, tool_choice="required", max_tokens=1)
    assert stream.result().token_ids


@pytest.mark.parametrize("order", [(False, True), (True, False)])
def test_a_strict_tool_and_its_lax_twin_each_get_their_own_verdict(load, puppet, order):
    model = load(puppet)
    for strict in order:
        tools = [tool("t", strict, a={"type": "array", "uniqueItems": "yes"})]
        stream = model.chat("Hi", tools=tools, tool_choice="required", max_tokens=1)
        if strict:
            with pytest.raises(ct2stream.ConstraintError, match="uniqueItems"):
                stream.result()
        else:
            assert stream.result().token_ids


def test_a_known_grammar_never_waits_for_a_new_one(load, monkeypatch):
    model, began, go_on, run = load(), threading.Event(), threading.Event(), checking.try_grammar

    def known():
        assert digit(model) == "z"
        assert model.generate_batch(["a", "b"], choices=["x"]).results()[1].text == "x"
        assert model.generate("a", json_schema={"const": 1}).result().parsed == 1
        with pytest.raises(ct2stream.ConstraintError, match="unclosed"):
            digit(model, "(")

    known()
    monkeypatch.setattr(checking, "try_grammar", lambda *a: (began.set(), go_on.wait(), run(*a))[2])
    try:
        new = model.generate_batch(["", "a", "b"], regex="new")
        assert began.wait(PATIENCE)
        known()
    finally:
        go_on.set()
    assert [getattr(r, "text", None) for r in new.results(True)] == [None, "new", "new"]


def test_a_known_grammar_never_waits_for_a_large_schema_to_be_read(load, monkeypatch):
    model, began, go_on, dump = load(), threading.Event(), threading.Event(), schemas._dump
    assert digit(model) == "z"
    monkeypatch.setattr(schemas, "_dump", lambda *a: (began.set(), go_on.wait(), dump(*a))[2])
    try:
        large = model.generate("a", json_schema={"const": "x" * 200_000})
        assert began.wait(PATIENCE)
        assert digit(model) == "z"
    finally:
        go_on.set()
    with pytest.raises(ct2stream.ConstraintError, match="too large"):
        large.result()


def test_a_helper_that_dies_is_replaced_and_only_a_grammar_s_own_fault_is_kept(load, request):
    model, helpers = load(), request.getfixturevalue("helpers")
    with pytest.raises(ct2stream.ConstraintError, match="limit of depth"):
        model.generate("a", grammar=CHAIN).result()
    assert digit(model) == "z" and len(helpers) == 2
    helpers[-1].kill(), helpers[-1].wait()
    assert digit(model, "y") == "y"

    helper = psutil.Process(helpers[-1].pid)
    helper.suspend()
    tried, stream = request.getfixturevalue("tried"), model.generate("a", regex="[0-9]x")
    wait_for(lambda: tried)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(helpers[-1], "poll", lambda: None)
        helper.kill()
        with pytest.raises(ct2stream.GenerationError, match="was stopped"):
            stream.result()
    assert digit(model, "x") == "x"


@pytest.mark.parametrize("executable", ["/usr/bin/uwsgi", "", None])
def test_python_is_found_where_the_program_is_something_else(
    load, source, tmp_path, monkeypatch, tried, executable
):
    monkeypatch.setattr(sys, "executable", executable)
    folder = [ct2stream.convert_model(source, tmp_path, progress=False)] if executable else []
    assert digit(load(*folder)) == "z" and tried


def test_a_frozen_program_has_patterns_and_is_told_what_it_lacks(
    tiny, load, source, tmp_path, monkeypatch, caplog, helpers, converting_process
):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    for name in ("prefix", "base_prefix"):
        monkeypatch.setattr(sys, name, str(tmp_path))
    model = load()
    assert (digit(model), digit(model, "y")) == ("z", "y")
    assert caplog.text.count("no Python to try grammars in") == 1
    with pytest.raises(ct2stream.ConstraintError, match=r"limit is 5,000\. .*sys\.executable"):
        model.generate("a", grammar=CHAIN).result()
    with pytest.raises(ct2stream.ModelLoadError, match=r"not Python\. Run `ct2stream convert`"):
        ct2stream.convert_model(source, tmp_path / "out")
    assert not helpers


@pytest.mark.skipif(sys.platform == "win32", reason="it runs a shell script")
def test_a_python_that_fails_is_not_the_grammar_s_fault(load, tiny, tmp_path, monkeypatch):
    python, real = tmp_path / "python", sys.executable
    python.write_text("#!/bin/sh\nexit 2\n")
    python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))
    model = load()
    with pytest.raises(ct2stream.GenerationError, match="could not be started"):
        digit(model)
    python.write_text(f'#!/bin/sh\nexec "{real}" "$@"\n')
    assert digit(model) == "z"
