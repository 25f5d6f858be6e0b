"""Replacing a converted model loses nothing, wherever it stops."""

import itertools
import json
import linecache
import os
import shutil
import sys
from contextlib import contextmanager, suppress

import pytest

import ct2stream
from ct2stream import ModelLoadError, convert_model
from ct2stream.convert import cache as cache_module
from ct2stream.convert import staging
from ct2stream.convert.manifest import write_manifest

MINE = {
    "notes.txt": "mine",
    "tokenizer_notes.txt": "named much like a model's file",
    "my.model": "so is this",
    "runs/one/log": "nested",
    "additional_chat_templates/mine.jinja": "{{ messages }}",
}


@pytest.fixture
def prepare(tiny, monkeypatch):
    """Makes a model with a user's files beside it. Conversion is a copy, to be quick."""

    def write(folder, age):
        shutil.copytree(tiny, folder, dirs_exist_ok=True)
        (folder / "ct2stream.json").unlink()
        (folder / f"{age}.json").write_text("{}")
        write_manifest(folder, {"age": age, "converter": "direct", "context_length": 64})

    def make(parent):
        write(parent / "model", "old")
        for name, text in MINE.items():
            (parent / "model" / name).parent.mkdir(parents=True, exist_ok=True)
            (parent / "model" / name).write_text(text)
        return parent / "model"

    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(cache_module, "run_job", lambda *job: write(job[3], "new"))
    return make


def age_of_whole(folder):
    assert ct2stream.verify_model(folder)
    assert {name: (folder / name).read_text() for name in MINE} == MINE
    age = json.loads((folder / "ct2stream.json").read_text())["age"]
    assert [(folder / f"{n}.json").exists() for n in ("old", "new")] == [age == "old", age == "new"]
    return age


@contextmanager
def before_each_step(action):
    """A step is a line of the staging module, at its first run from each caller, or an unlink."""
    seen = set()

    def trace(frame, event, _):
        file, line = frame.f_code.co_filename, frame.f_lineno
        if file not in (staging.__file__, shutil.__file__):
            return None
        place = (file, line, frame.f_back.f_lineno)
        counts = file == staging.__file__ or "os.unlink(" in linecache.getline(file, line)
        if event == "line" and counts and place not in seen:
            seen.add(place)
            action()
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


def test_ctrl_c_at_any_step(prepare, source, tmp_path):
    ages, left = [], 0

    def interrupt():
        nonlocal left
        left -= 1
        if left == -1:
            raise KeyboardInterrupt

    for step in itertools.count():
        folder, left = prepare(tmp_path / "place"), step
        with suppress(KeyboardInterrupt), before_each_step(interrupt):
            convert_model(source, folder, force=True)
        ages.append(age_of_whole(folder))
        if left >= 0:
            break
        shutil.rmtree(folder.parent)
    assert ages == sorted(ages, reverse=True) and min(map(ages.count, ("old", "new"))) > 5
    assert os.listdir(folder.parent) == ["model"]


@pytest.mark.parametrize("next_use", ["load", "convert"])
def test_a_kill_at_any_step(prepare, source, tmp_path, next_use, load):
    """A kill leaves the disk as it was at that step."""
    folder, states = prepare(tmp_path / "place"), {}

    def remember():
        if (state := frozenset(folder.parent.rglob("*"))) not in states:
            states[state] = shutil.copytree(folder.parent, tmp_path / str(len(states))) / "model"

    with before_each_step(remember):
        convert_model(source, folder, force=True)
    assert sum(not left.exists() for left in states.values()) == 1
    for left in states.values():
        if next_use == "convert":
            with pytest.raises(ModelLoadError, match="holds a converted model"):
                convert_model(source, left)
            assert os.listdir(left.parent) == ["model"]
        elif not left.exists():
            assert load(left).context_length == 64
        age_of_whole(left)


def test_a_failed_rename_puts_the_old_model_back(prepare, source, tmp_path, monkeypatch):
    folder, rename = prepare(tmp_path), os.rename

    def fail(old, new):
        if ".partial-" in str(old):
            raise PermissionError(13, "Permission denied")
        rename(old, new)

    monkeypatch.setattr(os, "rename", fail)
    with pytest.raises(ModelLoadError, match="Cannot write"):
        convert_model(source, folder, force=True)
    assert age_of_whole(folder) == "old" and os.listdir(tmp_path) == ["model"]


def test_a_user_s_file_that_has_a_new_file_s_name_is_kept(prepare, source, tmp_path):
    folder = prepare(tmp_path)
    (folder / "new.json").write_text("first")
    (folder / "new.json.1").write_text("second")
    (folder / "link").symlink_to("nowhere")
    convert_model(source, folder, force=True)
    assert age_of_whole(folder) == "new" and os.readlink(folder / "link") == "nowhere"
    assert [(folder / f"new.json.{n}").read_text() for n in (2, 1)] == ["first", "second"]


def test_with_no_manifest_only_a_model_s_usual_files_are_replaced(prepare, source, tmp_path):
    folder = prepare(tmp_path)
    (folder / "ct2stream.json").unlink()
    (folder / "old.json").rename(folder / "added_tokens.json")
    convert_model(source, folder, force=True)
    assert age_of_whole(folder) == "new" and not (folder / "added_tokens.json").exists()
    assert not list(folder.glob("*.1"))
