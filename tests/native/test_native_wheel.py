"""The wheel, with and without the accelerator."""

import re
import shlex
import sys
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.helpers import ROOT, run
from tests.native.support import needs_accelerator

pytestmark = needs_accelerator
SHOW = """
import sys, ct2stream
assert ct2stream.__file__.startswith(sys.argv[2])
with ct2stream.load_sync(sys.argv[1]) as model:
    print(model.accelerated, model.generate("Hi", max_tokens=3).result().usage.completion_tokens)
"""


@pytest.fixture
def quick_compiler(tmp_path):
    """The compiler with no optimization, which these tests would otherwise spend their time on."""
    (script := tmp_path / "compile.sh").write_text('exec c++ "$@" -O0')
    return shlex.join(["sh", str(script)])


@pytest.fixture
def use(tmp_path, tiny):
    """What a program says that uses the installed wheel, where there is no compiler."""
    site = tmp_path / "site"
    return lambda: run(sys.executable, "-c", SHOW, tiny, site, cwd=site, env={"PATH": ""})


@pytest.fixture
def install(tmp_path):
    def tag():
        (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(tmp_path / "site")
        return "-".join(wheel.removesuffix(".whl").rsplit("-", 3)[1:])

    return tag


def test_a_wheel_holds_it_and_needs_no_compiler(
    install, use, tmp_path, quick_compiler, monkeypatch
):
    monkeypatch.setenv("CXX", quick_compiler)
    assert install() == "py3-none-linux_x86_64"
    done = use()
    assert (done.stdout, done.stderr) == ("True 3\n", "")
    with (tmp_path / "site/ct2stream/native/engine.h").open("a") as header:
        header.write("// as in another release")
    assert use().stdout == "False 3\n"


def test_without_a_compiler_it_installs_and_names_a_cure_that_works(
    install, use, quick_compiler, monkeypatch
):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert install() == "py3-none-any"
    done = use()
    assert done.stdout == "False 3\n" and done.stderr.count("it was not built") == 1
    cure = shlex.split(re.search("run: (.*)", done.stderr)[1])
    for compiler in ("no-such-compiler", "false"):
        failed = run(*cure, env={"CXX": compiler})
        assert failed.returncode == 1 and compiler in failed.stderr
    assert run(*cure, cwd=ROOT, env={"CXX": quick_compiler}).returncode == 0
    assert use().stdout == "True 3\n"


def test_nothing_is_compiled_for_another_system(install, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    assert install() == "py3-none-any"
