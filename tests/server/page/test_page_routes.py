"""The chat page's routes, with no browser."""

import itertools
import random
import re
import textwrap
from collections import Counter

import pytest
from starlette.testclient import TestClient

from ct2stream.server import create_app
from ct2stream.server.page import budget, colours, markdown


@pytest.fixture
def client(shared_model):
    app = create_app(shared_model, api_key="sesame")
    return TestClient(app, headers={"Authorization": "Bearer sesame"})


def parse(client, *texts):
    answer = client.post("/page/markdown", json={"texts": texts}).json()
    return [[node for _, node in blocks] for blocks in answer]


def text_of(node):
    if isinstance(node, str):
        return node
    return node[1].get("data-mark", "") + "".join(map(text_of, node[2:]))


def plain(text):
    return [["p", {}, text]]


def test_only_markdown_needs_the_key(client):
    del client.headers["Authorization"]
    assert client.post("/page/markdown", json={"texts": []}).status_code == 401
    assert client.get("/page/main.js").headers["content-type"].startswith("text/javascript")
    assert client.get("/page/markdown.py").status_code == 404
    policies = {client.get("/").headers["content-security-policy"] for _ in range(2)}
    assert len(policies) == 2  # a nonce is used once


@pytest.mark.parametrize("body", [{}, {"texts": "a"}, {"texts": [1]}])
def test_a_bad_body(client, body):
    response = client.post("/page/markdown", json=body)
    assert response.status_code == 400 and "list of strings" in response.text


@pytest.mark.parametrize(
    "address", ["javascript:x", "JaVa&#115;cript:x", "data:image/png;base64,x", "//x", "x", "tel:1"]
)
def test_links_lead_only_to_the_web_and_to_mail(client, address):
    nodes = parse(client, f"[a]({address}) ![b]({address}) <{address}>\n\n[c]: {address}")
    assert "href" not in str(nodes) and "src" not in str(nodes)


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_code_keeps_its_text_in_every_language(client, start):
    code = start + '\n\tif x < 1: "é" # <b>\n  '
    languages = [*colours.LANGUAGES, "Python", "unknown", ""]
    blocks = parse(client, *(f"```{language}\n{code}\n```" for language in languages))
    assert {text_of(node) for [node] in blocks} == {code}


def test_too_many_texts(client):
    response = client.post("/page/markdown", json={"texts": [""] * (markdown.MAX_TEXTS + 1)})
    assert response.status_code == 400 and "at most 1000 texts" in response.text


def test_what_only_looks_like_markup_stays_as_written(client):
    texts = [
        "[Answer]: 50%",
        "[City]: Zürich\nSee [City].",
        '[Note]: see "this"',
        "[1]: https://example.com/Zürich?50% 'The title'",
        "[1]: <https://example.com/a\\_b>\n(A title)",
        "handlers[0](event), make[1]() and ![a](b.png)",
        "#include <std::vector>",
        "Write &lt; for <, and &#38; for &",
        r"\(x\,y\) \[z\] C:\dir\.git \\host\share",
        "make \\\nall",
        "2*3*4 = a*b*c = x**2 + y**2",
        "(a+b)*(c+d)*(e+f) + x[i]*y[i]*z + 2**n * 3**(n+1)",
        "f(*args, **kwargs) in src/**/*.js",
        'if __name__ == "__main__" in __init__.py',
        "COUNT(*) and COUNT(*), '*' or '*', \"**\" or \"**\", [*] and [*], '_' and '_'",
        r"\(x_i\) and \(y_j\), \(\hat{x}_i + y_{j}\), $x^*y^*$ and $(x^*, y^*)$, \|x\|",
        r"C:\a\_b C:\*.txt \#1 \~ \*a\* \`b\`",
        ".*a.* or *.*, x**y + z**w, é*è*à, /*a*/ /* b */ /* c */ __FILE__",
        "'*a' or 'b*', \"_id\" or \"class_\"",
        r"**C:\Users\** and f(a,**b) or g(c,**d)",
        "* * * * *",
        "* * * * * /bin/job\n*/5 */2 * * * job\n* 9-17 * * MON job\n0 0 */2,*/3 * *",
        "*",
        "1969.",
        "007)",
    ]
    assert ["".join(map(text_of, nodes)) for nodes in parse(client, *texts)] == texts


def test_what_markup_holds_is_shown(client):
    shown = {
        '[a](https://x/ "Its title")': 'a "Its title"',
        "<https://xn--zrich-kva.ch/%41>": "https://xn--zrich-kva.ch/%41",
        "3. a\n3. b\n9. c": "3.a3.b9.c",
        "**B**old ***a*** **_b_** *`c`* (**d**) *“e”* *'f'*": "Bold a b c (d) “e” 'f'",
        "**--all**, **.env**, *$5*, a—*b*, 这是**重点**。": "--all, .env, $5, a—b, 这是重点。",
        "*Use COUNT(*) or '*' here*": "Use COUNT(*) or '*' here",
        "* 2 * 3 = 6\n* 1 2 3 4": "2 * 3 = 61 2 3 4",
        '"**a**"/**b**': '"a"/b',
        "1.**Step**,**two**.**Next** *...and* «*so*»": "1.Step,two.Next ...and «so»",
        "* * *": "",
        "**Step 1** (*a*), __Two__, **(b)**: **src/**.": "Step 1 (a), Two, (b): src/.",
    }
    assert [text_of(node) for [node] in parse(client, *shown)] == [*shown.values()]
    assert parse(client, "```sh ls -l\n```")[0][0][1] == {"language": "sh ls -l"}


def test_a_table_keeps_every_cell(client):
    rows = {
        "| a || b | or | c |": ["a || b", "or", "c"],
        "| `||` | `a | b` | c |": ["||", "a | b", "c"],
        r"| a \| b | `\|\|` | c": ["a | b", "||", "c"],
        "|a||c|": ["a", "", "c"],
        "||b||": ["", "b", ""],
        "| P(A|B) | |x| | c |": ["P(A|B)", "|x|", "c"],
        "|P(A|B)|b|c|": ["P(A|B)", "b", "c"],
        "|`a|b`||c|": ["a|b", "", "c"],
        "| int | str | b | c |": ["| int | str | b | c |"],  # any of its bars could be the text
        "| a | b | c | |": ["a", "b", "c"],
        "a": ["a", ""],
    }
    [[table, after]] = parse(client, "\n".join(["|x|y|z|", "|-|-|-|", *rows, "> After"]))
    assert [[*map(text_of, row[2:])] for row in table[3][2:]] == [*rows.values()]
    assert text_of(after) == "After"


def test_a_bar_in_a_table_s_head(client):
    for head, first in {"P(A|B)": "P(A|B)", "`a | b`": "a | b", "|x|": "|x|"}.items():
        [[table]] = parse(client, f"| {head} | y |\n|:-:|--:|\n| 1 | 2 |")
        cells = [(text_of(one), one[1]["class"]) for one in table[2][2][2:]]
        assert cells == [(first, "center"), ("y", "right")]
    unclear = "| a | b | y |\n|---|---|\n| 1 | 2 |"
    assert parse(client, unclear) == [plain(unclear)]


@pytest.mark.parametrize(
    "code",
    [
        "def f(a):\n    if a:\n        b = 1\n\n    return b\n\nf(1)",
        "<ul>\n  <li>\n\t<b>a</b>\n  </li>\n\n  <li>b</li>\n</ul>",
        "if a:\n  # a comment\n  b()",
        "    one\n      two",
    ],
)
def test_code_with_no_fence_keeps_its_indentation(client, code):
    [nodes, [item]] = parse(client, code, "- a\n\n" + textwrap.indent(code.expandtabs(), "  "))
    assert "\n\n".join(map(text_of, nodes)) == code
    assert "\n\n".join(map(text_of, item[2][3:])) == code.expandtabs()


def test_no_word_is_lost_in_any_markup(client):
    pieces = [
        *r"""| || ` ``` * ** _ ~~ [ ] ![ ]( ) ]: < > " ' \ & ; # - 7. % ü 50 https://x/""".split(),
        *["\n", "\n", "\n\n", " ", " ", "    ", "\n|a|b|\n|-|-|\n", "\n[c]: ", "(https://x/ "],
    ]
    choose = random.Random(0).choices
    texts = ["".join(choose(pieces, k=25)) for _ in range(400)]

    def words(text):
        return Counter(re.findall("[ü507%&;]", text))

    def everything(node):  # with the addresses of links, and the labels of code
        if isinstance(node, str):
            return node
        hidden = [node[1].get(name, "") for name in ("href", "language", "data-mark")]
        return "".join([*hidden, *map(everything, node[2:])])

    for text, nodes in zip(texts, parse(client, *texts), strict=True):
        assert words(text) <= words("".join(map(everything, nodes))), text


COSTLY = {
    "brackets": "[" * 300,
    "addresses": "[a](" * 100,
    "one address in many links": f"[a]: https://x/{'a' * 1000}\n\n" + "[a] " * 300,
    "quotes that are read again": "> # a\nb\n" * 400,
    "nested images": "![" * 90 + "a" * 3000 + "](https://x)" * 90,
    "deep emphasis": "*" * 2000 + "a" + "*" * 2000,
    "deep quotes": ">" * 101 + " a" * 1000,
    "length": "*a*" + " " * markdown.MAX_PARSED,
}


@pytest.fixture
def ticking(monkeypatch):
    """A clock by which a text may try its rules at 1,000 places."""
    ticks = itertools.count(0, budget.SECONDS_PER_TEXT / 1000)
    monkeypatch.setattr(budget, "thread_time", ticks.__next__)


@pytest.mark.parametrize("name", COSTLY)
def test_what_costs_too_much_stays_plain_and_spares_the_rest(client, ticking, name):
    assert parse(client, COSTLY[name], "*a*") == [plain(COSTLY[name]), [["p", {}, ["em", {}, "a"]]]]


def test_short_rows_are_not_padded(client):
    text = "|a" * 250 + "\n" + "|-" * 250 + "\n" + "a\n" * 250
    [[table]] = parse(client, text)
    assert table[3][2:] == [["tr", {}, cell("a"), cell(colspan=249)]] * 250


def cell(*text, **attributes):
    return ["td", {"class": "", **attributes}, *text]


def test_a_request_has_one_budget(client, ticking):
    first, *_, last = parse(client, *["*a*"] * 600)
    assert first == [["p", {}, ["em", {}, "a"]]] and last == plain("*a*")


def test_the_links_of_one_request_are_limited(client):
    text = f"[a]: https://example.com/{'x' * 20_000}\n\n" + "[a] " * 15
    linked = [
        str(blocks).count("href") > 1
        for blocks in parse(client, *[text] * 5, "[a](https://a.b) [c](https://c.d)")
    ]
    assert linked == [True, True, True, False, False, True]


def test_code_that_costs_too_much_is_not_coloured(client, monkeypatch):
    gap = "int" + " " * 100 + "a"
    assert parse(client, f"```c\n{gap}\n```") == [[["pre", {"language": "c"}, gap]]]
    ticks = (tick * colours.MAX_SECONDS / 4 for tick in range(100))
    monkeypatch.setattr(colours, "thread_time", ticks.__next__)
    blocks = parse(client, "```c\nint\n```", *["```c\nint a, b, c;\n```"] * 2)
    assert ["keyword" in str(block) for block in blocks] == [True, False, False]
