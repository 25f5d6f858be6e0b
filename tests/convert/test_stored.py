"""What the first release stored must go on opening, unchanged, and giving the same text.

stored/ holds a cache entry as that release wrote it, except model.bin, which is made here
from the list of its variables. The replies are that release's. Never update these to pass a test.
"""

import hashlib
import json
import math
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import ct2stream
from ct2stream.convert import cache as cache_module
from tests.helpers import COMMAND, run

STORED = Path(__file__).parent / "stored"
ENTRY = "tiny-int8-ee9260191b38"
REPLIES = [
    "_\ufffd\ufffd1L\r\ufffdW\ufffd\u05c2\ufffd\ufffdF\x14\ufffd\ufffd\ufffd\ufffd\x1e\x1e\x1e\x1e\x1e",
    '"\ufffd\ufffd\x1ej\ufffd\x1e\x0fF\ufffdK\x14F\ufffd\x14\x13\x14\u016e\ufffd\ufffd\ufffd',
]


def write_weights(path):
    def string(text):
        return struct.pack("<H", len(text) + 1) + text.encode() + b"\0"

    variables = json.loads((STORED / "variables.json").read_text())
    data = struct.pack("<I", 6) + string("TransformerDecoderSpec")
    data += struct.pack("<II", 8, len(variables))
    for name, kind, value in variables:
        shape = value if isinstance(value, list) else []
        if shape:
            value = np.frombuffer(hashlib.shake_128(name.encode()).digest(math.prod(shape)), "int8")
            if kind == "float32":
                value = (1 + value / 512) * (300 if name.endswith("_scale") else 1)
        raw = np.asarray(value, kind).tobytes()
        number = ["float32", "int8", "int16", "int32"].index(kind)
        data += string(name)
        data += struct.pack(f"<B{len(shape)}IBI", len(shape), *shape, number, len(raw)) + raw
    path.write_bytes(data + struct.pack("<I", 0))


def replies(source):
    with ct2stream.load_sync(source, compute_type="float32") as model:
        assert model.context_length == 256
        streams = [model.generate("the bridge", max_tokens=24), model.chat("Hi", max_tokens=24)]
        return [stream.result().text for stream in streams]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def entry(tmp_path, monkeypatch):
    monkeypatch.setenv("CT2STREAM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache_module, "run_job", None)  # nothing may be converted again
    folder = shutil.copytree(STORED / ENTRY, tmp_path / "cache" / "models" / ENTRY)
    write_weights(folder / "model.bin")
    return folder


def test_a_stored_hub_model_is_found_in_the_cache(entry):
    before = contents(entry.parent)
    assert replies("example/tiny") == REPLIES
    assert ct2stream.convert_model("example/tiny") == entry
    (model,) = ct2stream.cached_models()
    assert (model.name, model.source, model.quantization) == (ENTRY, "example/tiny", "int8")
    assert model.revision == "0123456789abcdef0123456789abcdef01234567"
    assert contents(entry.parent) == before


def test_a_stored_conversion_of_a_folder_is_found_in_the_cache(entry, tmp_path):
    def digest(value):
        return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]

    source = tmp_path.resolve() / "mine"
    source.mkdir()
    (source / "config.json").write_text("{}")
    manifest = json.loads((entry / "ct2stream.json").read_text())
    fingerprint = digest([("config.json", 2, (source / "config.json").stat().st_mtime_ns)])
    manifest |= {"source": str(source), "revision": None, "fingerprint": fingerprint}
    (entry / "ct2stream.json").write_text(json.dumps(manifest))
    entry.rename(entry.with_name(f"mine-int8-{digest([str(source), None])}"))
    assert replies(source) == REPLIES


def test_a_stored_folder_opens_anywhere_and_needs_no_checksum(entry, tmp_path, caplog):
    folder = entry.rename(tmp_path / "moved")
    assert replies(folder) == REPLIES and not caplog.records
    with ct2stream.load_sync(folder, context_length=1000) as model:
        assert model.generate("the " * 300, max_tokens=3, min_tokens=3).result().token_ids
    done = run(*COMMAND, "models", "--verify", folder)
    assert (done.returncode, done.stdout) == (0, "moved: complete, but has no checksum\n")


def test_a_new_manifest_holds_all_that_the_release_reads(tiny):
    old, new = (json.loads((f / "ct2stream.json").read_text()) for f in (STORED / ENTRY, tiny))
    assert new["format"] == 1 and old.keys() <= new.keys()
    assert new["files"] == {name: (tiny / name).stat().st_size for name in new["files"]}
