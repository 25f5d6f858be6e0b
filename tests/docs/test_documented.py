"""Every name, argument, option, flag, route and metric that the user docs show exists.

test_examples.py and test_guide.py run the docs' programs. This covers their prose and tables.
"""

import ast
import importlib.util
import inspect
import pkgutil
import re
import shlex

import httpx
from markdown_it import MarkdownIt

import ct2stream
import ct2stream.testing
from ct2stream.cli import build_parser
from ct2stream.server import create_app
from tests.helpers import PATIENCE, ROOT, serving

FOR_CONTRIBUTORS = ("benchmarks.md", "contributing.md", "design.md")
PAGES = {
    page.name: page.read_text("utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if page.name not in FOR_CONTRIBUTORS
}
# The variables that the docs use, and what they stand for.
OWNERS = {
    "model": [ct2stream.Model, ct2stream.testing.ScriptedModel],
    "stream": [ct2stream.Stream],
    "batch": [ct2stream.Batch],
    "encoder": [ct2stream.Encoder],
}
OPTIONS = {
    name
    for kind in ("Options", "LoadOptions", "EncoderOptions", "ScoreOptions")
    for name in getattr(ct2stream, kind).__annotations__
}


def inline_code(*names):
    """The code spans of these pages, or of all of them."""
    parser = MarkdownIt().enable("table")
    blocks = [block for name in names or PAGES for block in parser.parse(PAGES[name])]
    tokens = [token for block in blocks for token in block.children or ()]
    return [token.content for token in tokens if token.type == "code_inline"]


def matches(pattern, texts):
    found = {match for text in texts for match in re.findall(pattern, text)}
    assert found, f"The docs have nothing like {pattern}"
    return found


def meanings(name):
    """The public objects that a name such as `load` or `model.chat` may refer to."""
    owner, _, attribute = name.rpartition(".")
    if name.startswith("ct2stream."):
        return [pkgutil.resolve_name(name)]
    places = OWNERS.get(owner, []) if owner else [ct2stream, ct2stream.testing]
    return [getattr(place, attribute) for place in places if hasattr(place, attribute)]


def test_every_exported_name_exists():
    for module in (ct2stream, ct2stream.testing):
        assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_names_in_the_package():
    names = matches(r"^(?:await )?(ct2stream(?:\.\w+)+)", inline_code())
    if not importlib.util.find_spec("ray"):  # the quick tests run without that extra
        names = {name for name in names if not name.startswith("ct2stream.server.ray")}
    for name in names - {"ct2stream.json"}:  # that is a file
        assert pkgutil.resolve_name(name) is not None


def test_methods_and_properties():
    names = matches(rf"^(?:await )?((?:{'|'.join(OWNERS)})\.\w+)", inline_code())
    # The first is a file, and the second is set on each scripted model.
    assert {name for name in names if not meanings(name)} <= {"model.bin", "model.requests"}


def test_keyword_arguments():
    calls = matches(r"^(?:await )?([\w.]+)\((.*=.*)\)$", inline_code())
    known = [(name, arguments) for name, arguments in calls if meanings(name)]
    assert len(known) > 5
    for name, arguments in known:
        parameters = inspect.signature(meanings(name)[0]).parameters
        takes_options = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        taken = {*parameters, *(OPTIONS if takes_options else ())}
        for keyword, value in re.findall(r"(\w+)=([^,]*)", arguments):
            assert keyword in taken, (name, keyword)
            # A `*` shows that this is the signature, so its values are the defaults.
            if "*," in arguments and keyword in parameters:
                assert parameters[keyword].default == ast.literal_eval(value), (name, keyword)


def first_column(page, heading):
    """The names that the first column holds, in each table whose heading starts so."""
    tables = matches(rf"(?m)^\| {heading}.*\n((?:\|.*\n)+)", [PAGES[page]])
    return matches(r"`(\w+)`", matches(r"(?m)^\|([^|]*)", tables))


def test_the_tables_of_options_results_and_errors():
    assert first_column("api.md", "Option") <= OPTIONS
    assert first_column("api.md", "`Result`") == set(ct2stream.Result.__annotations__)
    for name in first_column("api.md", "Error"):
        assert issubclass(getattr(ct2stream, name), ct2stream.Error)


def test_no_option_is_undocumented():
    assert matches(r"\w+", inline_code()) >= OPTIONS


def test_command_lines():
    pages = [text.replace("\\\n", "") for text in PAGES.values()]
    blocks = matches(r"(?s)```sh\n(.*?)```", pages)
    for line in matches(r"(?m)^ct2stream ([^|<>\n]*)", blocks):
        assert callable(build_parser().parse_args(shlex.split(line, comments=True)).run), line


def test_flags():
    (commands,) = build_parser()._subparsers._group_actions
    flags = matches(r"--[a-z-]+", [parser.format_help() for parser in commands.choices.values()])
    pages = ("cli.md", "clients.md", "drafts.md", "models.md", "server.md")
    assert matches(r"^--[a-z-]+", inline_code(*pages)) <= flags


def test_routes_and_metrics(shared_model):
    spans, app = inline_code("server.md"), create_app(shared_model)
    assert matches(r"^(?:GET|POST) (/\S*)", spans) <= {route.path for route in app.routes}
    with serving(app) as url:
        report = httpx.get(f"{url}/metrics", timeout=PATIENCE).text
    rows = matches(r"(?m)^\| (?:Gauges|Counters|Histograms) .*", [PAGES["server.md"]])
    assert matches(r"`(\w+)`", rows) <= matches(r"# TYPE ct2stream:(\w+) ", [report])
