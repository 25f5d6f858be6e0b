"""Each way that the accelerator can be unusable: the model still works, with one warning."""

import logging
import shutil
from importlib.metadata import version

import ctranslate2
import pytest

from ct2stream.native import accelerator, build
from tests.helpers import ids, run
from tests.native.support import kernels_address, needs_accelerator

pytestmark = needs_accelerator
RESIZE = "_ZN11ctranslate211StorageView6resizeESt6vectorIlSaIlEE"


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch, tmp_path):
    """A copy of the library has checked nothing yet, and if its checks fail it changes nothing."""
    monkeypatch.setattr(build, "LIBRARY", shutil.copy(build.LIBRARY, tmp_path / "copy.so"))
    accelerator._install_or_warn.cache_clear()
    yield
    accelerator._install_or_warn.cache_clear()


@pytest.fixture
def warnings(load, alone, caplog):
    def of_two_loads():
        for model in (load(), load()):
            assert not model.accelerated
            assert model.generate(ids(30), max_tokens=9).result().token_ids == alone(ids(30), 9)
        return [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]

    return of_two_loads


def test_the_switch_and_other_systems_are_silent(warnings, monkeypatch):
    monkeypatch.setenv("CT2STREAM_NATIVE", "0")
    assert warnings() == []
    monkeypatch.delenv("CT2STREAM_NATIVE")
    monkeypatch.setattr(build, "is_supported", lambda: False)
    assert warnings() == []


def test_a_setting_that_means_nothing_is_refused(load, monkeypatch):
    monkeypatch.setenv("CT2STREAM_NATIVE", "off")
    with pytest.raises(ValueError, match=r"CT2STREAM_NATIVE is 'off'.* 0, 1, avx2"):
        load()


@pytest.mark.parametrize("content", [None, b"", b"not a library" * 99])
def test_a_library_that_is_missing_or_damaged(warnings, content):
    build.LIBRARY.unlink() if content is None else build.LIBRARY.write_bytes(content)
    (warning,) = warnings()
    assert ("was not built" if content is None else "cannot be loaded") in warning
    assert "g++" in warning and build.__file__ in warning


def test_another_release_of_the_engine(warnings, monkeypatch):
    monkeypatch.setattr(ctranslate2, "__version__", "4.9.99")
    (warning,) = warnings()
    assert "4.9.99" in warning and f"pip install ctranslate2=={version('ctranslate2')}" in warning


@pytest.mark.parametrize("setting", ["1", "AVX-1024"])
def test_a_processor_without_the_instructions(warnings, monkeypatch, setting):
    assert kernels_address("avx_1024") is None
    monkeypatch.setattr(build, "INSTRUCTION_SETS", {"avx_1024": []})
    monkeypatch.setenv("CT2STREAM_NATIVE", setting)
    (warning,) = warnings()
    assert "this processor has no AVX-1024" in warning


@pytest.mark.parametrize(
    ("symbol", "binding", "reason"),
    [
        ("other", "lazy", "library was not found"),
        (RESIZE, "now", "read-only"),
        (RESIZE, "lazy", "does not call _ZN11ctranslate2"),
    ],
)
def test_an_engine_that_is_linked_otherwise(
    warnings, monkeypatch, tmp_path, symbol, binding, reason
):
    source, fake = f'extern "C" void {symbol}() {{}}', tmp_path / "engine.so"
    flags = ["-xc++", "-shared", "-fPIC", f"-Wl,-z,{binding}"]
    assert run("c++", *flags, "-", "-o", fake, input=source).returncode == 0
    monkeypatch.setattr(ctranslate2._ext, "__file__", str(fake))
    (warning,) = warnings()
    assert reason in warning


# An accelerator that assumes something else is in the place of one whose engine has changed.
MISTAKES = {
    "tensor": ("engine.h", "type = kFloat32, device = kCpu", "device, type", "lays out"),
    "tile": ("engine.h", "long axis, repeats;", "long repeats, axis;", "lays out"),
    "matmul": (
        "engine.h",
        "bool transpose_a, transpose_b;",
        "bool transpose_b, transpose_a;",
        "lays out",
    ),
    "linear": ("linear_inputs.h", "? peak *", "? 2 * peak *", "linear layer went wrong"),
    "attention": (
        "attention_kernels.h",
        "- head.skipped",
        "- head.skipped - 1",
        "trial attention differs",
    ),
    "exception": ("install.cc", "values(keys.shape)", "values({1, 3, 99, 99})", "refused a trial"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_assumption(warnings, monkeypatch, tmp_path, mistake):
    name, right, wrong, reason = MISTAKES[mistake]
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "sources"))
    text = (build.SOURCES / name).read_text()
    assert text.count(right) == 1
    (build.SOURCES / name).write_text(text.replace(right, wrong))
    monkeypatch.setattr(build, "INSTRUCTION_SETS", {"avx2": build.INSTRUCTION_SETS["avx2"]})
    build.build(build.LIBRARY, ["-O0", "-Davx512=avx2", "-Davx512_vnni=avx2"])
    (warning,) = warnings()
    assert reason in warning and "pip install" in warning
