"""Taking a document apart and putting it together, with functions in place of a model."""

import itertools
import random
import re

import pytest
from markdown_it import MarkdownIt

from ct2stream import PromptError, split_sentences
from ct2stream.translation import markdown
from ct2stream.translation.document import Document
from ct2stream.translation.passage import Atom, Passage, plan
from tests.text.test_sentences import MORE


def encode(text):
    """A token for each word, and 0 for one that cannot be spelled."""
    return [int(not re.search("[ñ<🌞]|[а-я]", word)) for word in text.split()]


def translated(text, model=str.upper, format="text", limit=99):
    """The translation, what the model was asked, and the flaws."""
    document, pieces, asked, flaws = Document(text, format, encode, {0}, limit), [], [], []
    for sentence in document.sentences():
        pending = list(sentence.parts)
        while pending:
            if isinstance(part := pending.pop(0), Passage):
                asked.append(part.source)
                document.take(sentence, part, model(part.source), [])
                pending += part.parts
        piece, found = document.finish(sentence)
        pieces.append(piece)
        flaws += found
    return "".join(pieces), asked, flaws


def forgetful(text):
    return re.sub(r"Z\d+", "", text).upper()


@pytest.mark.parametrize("sentences", MORE, ids=lambda sentences: sentences[0])
def test_split_sentences(sentences):
    assert [one.strip() for one in split_sentences(" ".join(sentences))] == sentences


def test_split_sentences_joins_back():
    draw, bits = (
        random.Random(0),
        ["Hi", "a", ". ", "! ", "\n", "\r\n", " ", "1) ", "• ", "。", '"'],
    )
    for _ in range(500):
        text = "".join(draw.choices(bits, k=draw.randrange(12)))
        assert "".join(split_sentences(text)) == text and all(split_sentences(text))
    assert split_sentences("One.\n\n1) Wash 2) Dry\n") == ["One.\n", "\n1) Wash ", "2) Dry\n"]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Dear Anna,\nthank you. I like it.\nBest regards\n", None),
        ("\ufeff  Indented.\n\n\n- one\n- two\n\t3. three\tfour\n", None),
        ("milk\neggs\nbread", None),
        ("The cat sat\non the mat.\nIt slept.", "THE CAT SAT ON THE MAT.\nIT SLEPT."),
        ("> The cat sat\n> on a mat.\nno, it did not", "> THE CAT SAT ON A MAT.\nNO, IT DID NOT"),
        (f"{'word ' * 9}in\nParis.", f"{'WORD ' * 9}IN PARIS."),
    ],
)
def test_lines_are_kept_unless_they_only_wrap(text, expected, ending):
    got, asked, _ = translated(text.replace("\n", ending))
    assert got == (expected or text.upper()).replace("\n", ending)
    assert not any(re.search(r"^\W|\s$|[\r\n\t]", source) for source in asked)


@pytest.mark.parametrize("model", [str.upper, forgetful, lambda text: f"{text} Z1 Z9".upper()])
@pytest.mark.parametrize(
    "kept",
    "Muñoz < 🌞 {name} {{a}} %(n)s %d $HOME a_b /usr/bin a@b.org https://a.b/c?d=(e) </s>".split(),
)
def test_what_a_model_cannot_copy_comes_back_once(model, kept):
    text, asked, _ = translated(f"It is {kept}, or so. Then {kept}.", model)
    assert text.count(kept) == 2 and not any(kept in source for source in asked)
    if model is str.upper or model is forgetful:
        assert text == f"IT IS {kept}, OR SO. THEN {kept}."


@pytest.mark.parametrize("format", ["text", "markdown"])
@pytest.mark.parametrize(
    "kept",
    [
        *r"C:\Users\me\house.txt \\host\share docs/getting-started.md ~/house read.me".split(),
        *"example.com/help https://a.b/_old_/c*d*?e=1&amp;f=two https://a.b/wiki/北京".split(),
        *["--no-color", "$name", "{ count }", '<a href="house">', "&nbsp;", "10³", "m²", "1½"],
        "\x1b[1;32m",
        *"@everyone #help #123 @a.b@c.social @scope/name me/repo#12 https://{{host}}/a".split(),
        *["<input disabled>", "<td width=9 nowrap>", "<Tab on={() => {go}} />", "<!-- a b -->"],
        '<a href = "house">',
        *["<code>make clean</code>", "${{ a b }}", "{{< a " + "b " * 99 + ">}}", "{% if a\nb %}"],
    ],
)
def test_names_and_numbers_are_kept_whole(kept, format):
    text, asked, _ = translated(f"It is {kept} and/or e.g. so.", format=format)
    assert (text, asked) == (f"IT IS {kept} AND/OR E.G. SO.", ["It is Z1 and/or e.g. so."])


@pytest.mark.parametrize("kept", ["https://a.b/c", "me@a.org", "a_b", "a/bc.txt"])
def test_an_address_may_touch_chinese(kept):
    assert translated(f"请看{kept}了解。")[1] == ["请看 Z1 了解。"]


@pytest.mark.parametrize("marker", ["A.", "b.", "(a)", "(1)", "ii.", "IV)", "1.2.", "- [x]", "##"])
def test_a_model_sees_no_list_marker(marker):
    text = f"{marker} We go home now.\n{marker} the dog is here\n{marker} the cat too"
    assert translated(text)[1] == ["We go home now.", "the dog is here", "the cat too"]


def test_an_initial_is_no_list_marker():
    text = "A. One is here.\n\nB. Two is here.\n\nE. coli is common."
    assert translated(text)[1] == ["One is here.", "Two is here.", "E. coli is common."]


def test_prose_is_not_taken_for_a_name():
    assert translated("We cut R&D; so go¹ now.")[1] == ["We cut R&D; so go Z1 now."]


@pytest.mark.parametrize("frame", ["{}\t{}\n", "{}     {}\n", "| {} | {} |\n"])
def test_the_columns_of_a_plain_table_stay_apart(frame):
    cells = ["the dog is very old and likes to sleep.", "so it is", "the cat", "so is it"]
    text, asked, _ = translated((frame * 2).format(*cells))
    assert (text, asked) == ((frame * 2).format(*cells).upper(), cells)


def test_stand_ins_may_move_but_markup_may_not():
    def backwards(text):
        return " ".join(reversed(text.split()))

    assert translated("{a} likes Z1 and {b}", backwards)[0] == "{b} and Z1 likes {a}"
    assert translated("so *very big* it is", backwards, "markdown")[0] == "so *big very* is it"
    assert translated("an [old](x) b", lambda _: "a Z1-alt Z2 b", "markdown")[0] == "a [alt](x) b"
    assert translated("a *minus 5* b", lambda _: "a Z1-5 Z2 b", "markdown")[0] == "a *-5* b"


@pytest.mark.parametrize("format", ["text", "markdown"])
@pytest.mark.parametrize("output", ["a red car Z1 Z2 now", "a Z1, Z2 red car", "Z2 red car Z1 a"])
def test_a_pair_of_tags_keeps_its_words(format, output):
    def model(text):
        return output if "Z1" in text else text.upper()

    for pair in ('<a href="/car">{}</a>', "<B>{}</b>", "<b><i>{}</i></b>", "<b> {} </b>"):
        text = translated(f"a {pair.format('red car')} now", model, format)[0]
        assert text == f"A {pair.format('RED CAR')} NOW"
    assert (
        translated("put <name> in<b> it </b>now", str, format)[0] == "put <name> in<b> it </b>now"
    )


def test_a_long_sentence_is_cut_at_clauses_and_then_at_words():
    text = "one two three four, five six seven eight nine"
    assert translated(text, limit=5)[:2] == (text.upper(), ["one two three four,", text[20:]])
    for text in ("word " * 3000, "x" * 9000, "{a}b " * 500):
        got, asked, _ = translated(text, str, limit=8)
        assert got == text and all(len(encode(one)) <= 8 and len(one) < 200 for one in asked)


def test_what_is_not_translated_is_kept_and_reported():
    text, _, flaws = translated("Hello there.\nмир мир\n42", lambda _: " ")
    assert text == "Hello there.\nмир мир\n42"
    assert [(flaw.reason, flaw.start) for flaw in flaws] == [("empty", 0), ("unknown", 13)]


def test_sentences_from_chinese_get_a_space():
    assert translated("你好。再见。", lambda _: "Hi.")[0] == "Hi. Hi."


# All that is prose is in capitals already, so that making it small must give back the rest.
PAGE = """\
---
title: Kept
---
# A **BIG** HOUSE # 

SETEXT
======

> RUN `pip Install` NOW. DO **NOT** STOP.  
> SEE [THE *BOOK*](http://x.y/Z "Title") OR [THAT][Ref] OR [Ref] OR <http://A.b>.

- [x] BUY ~~OLD~~ MILK\\
  AND EGGS

      Indented code
  1. WASH

```py
print("Hello")
```

| NAME | NAME |
|---|:-:|
| DOG \\| CAT | IT IS <B Class="X">BLACK</B> &Auml; <code>Kept</code> |

<div>
Kept
</div>

![Kept](C.png) IT IS $X^2$ TODAY.[^Note]

[Ref]: http://r.s/Kept
"""  # noqa: W291
PROSE = re.compile(r"\b(?!B\b|X\b|Z\b|C\b|A\.)[A-Z]+\b")


@pytest.mark.parametrize("lines", [2, 200])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("drops", [False, True])
def test_only_the_prose_of_markdown_changes(monkeypatch, ending, lines, drops):
    def model(text):
        return re.sub(r"z(\d)", "" if drops else r"Z\1", text.lower())

    monkeypatch.setattr(markdown, "_LINES", lines)
    page = PAGE.replace("\n", ending)
    assert translated(page, model, "markdown")[0] == PROSE.sub(lambda m: m[0].lower(), page)


def test_what_the_model_writes_is_no_markup():
    text = translated("| Hi |\n|---|\n", lambda _: "a|b\n<i>*c*", "markdown")[0]
    assert MarkdownIt("js-default").render(text).count("<th>a|b &lt;i&gt;*c*</th>") == 1


@pytest.mark.parametrize("output", ["2. Stock", "1) a", "## a", ">a", "- a", "---", "+"])
@pytest.mark.parametrize("page", ["{}", "- {}", "> {}", "# {}", "`a`\\\n{}"])
def test_what_the_model_writes_starts_no_block(page, output):
    text, parser = translated(page.format("Hi"), lambda _: output, "markdown")[0], MarkdownIt()
    expected = parser.render(page.format("Hi")).replace("Hi", output.replace(">", "&gt;"))
    assert parser.render(text) == expected and text.count("\\") <= 1 + page.count("\\")


@pytest.mark.parametrize(
    "page",
    [
        "---\n\ntitle: Kept\n---\n{}",
        "$$\na = b\n\n- c\n$$\n{}",
        "- $$ a\n  + b $$\n\n{}",
        ":::note\n{}\n:::",
        '!!! note "Kept"\n    {}',
        "!!! note\n\n    {0}\n\n        Kept\n\n    ```\n    Kept\n    ```\n\n{0}\n\n    Kept",
        '{0}\n=== "Tab"\n    {0}\n\n    ???+ tip "Kept"\n\n\t\t- {0}\n=== "Other"\n\n    {0}',
        "- {0}\n\n    !!! note\n\n        {0}\n- {0}",
        "{0}[^a]\n\n[^a]: {0}\n[^b]: {0}\n\n    {0}\n\n        Kept",
        "> [!warning]\n> {0}\n\n> [!tip]- {0}\n> {0}\n\n> [!NOTE]\n> {0}",
        "{0}\n:::note Kept\n{0}\n:::\n{0}\n{{: .kept }}",
        "import X from 'y';\nimport {{\n  a as b,\n}} from \"c\"\n{}\n\nexport let a = {{\n b\n}}",
        "{0}\n:   {0}\n\n    {0}\n\n{0}\n: {0}\n: {0}",
        ":::{{note}}\n:class: kept\n{0}\n:::\n\n::: a.b\n    options:\n      kept: true\n\n{0}",
        "[[Kept page]] {} :smile:",
        "$$\n\n{}",
        "1:\n$$\na\n\n$$\n\n{}\n\n$$\nb\n$$",
        pytest.param("\n" * 195 + "$$\n\na\n\nb\n\n$$\n\n{}\n\n$$\n\nc\n\n$$", id="two parts"),
    ],
)
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_the_usual_extensions_of_markdown_are_kept(page, ending):
    page = page.replace("\n", ending)
    assert translated(page.format("Go home"), format="markdown")[0] == page.format("GO HOME")


@pytest.mark.parametrize("format", ["text", "markdown"])
@pytest.mark.parametrize(
    "kept",
    [
        '{{< figure\n  src="a house"\n\n  - caption="it is old"\n>}}',
        "{{% note %}} {{< tab >}}",
        "{% include house\n   with a door %}",
        "{% highlight sh %}\nmake clean\n\nmake all\n{% endhighlight %}",
        "{{< highlight sh >}}\nmake clean\n{{< /highlight >}}",
        '<img\n  alt="a house"\n  hidden>',
        "<script>\nlet house\n\nlet door\n</script>",
    ],
)
def test_syntax_stays_on_its_own_lines(kept, format):
    text = translated(f"So. We all go to\n{kept}\nthe old house.", forgetful, format)[0]
    assert text == f"SO. WE ALL GO TO\n{kept}\nTHE OLD HOUSE."


def test_syntax_that_is_only_quoted_hides_no_prose():
    page = "`{{<` A `>}}` B `<code>` C `</code>`\n\n    {%d} {{a\n\nD\n\n    {9%} a}}"
    assert translated(page, str, "markdown")[1] == ["A Z1 B Z2 C Z3", "D"]


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("pair", ["<script> </script>", "<pre> </pre>", "<!-- -->"])
@pytest.mark.parametrize(
    ("page", "format"),
    [
        ("Use {} now.\n\nGo home.\n\nUse {} now.", "text"),
        ("Use `a {}` now.\n\nGo home.\n\nUse `a {}` now.", "markdown"),
        ("```\n{}\n```\nGo home.\n```\n{}\n```", "markdown"),
    ],
)
def test_two_mentions_of_a_tag_hide_no_prose_between_them(page, format, pair, ending):
    assert (
        "Go home." in translated(page.format(*pair.split()).replace("\n", ending), str, format)[1]
    )


def test_a_wrapped_sentence_is_not_taken_for_javascript():
    page = "We can\nexport default values (if any)."
    assert translated(page, format="markdown")[0] == "WE CAN EXPORT DEFAULT VALUES (IF ANY)."
    assert (
        translated("We can\nexport let a = 1", format="markdown")[0] == "WE CAN\nexport let a = 1"
    )


@pytest.mark.parametrize(
    ("link", "heading", "id"),
    [
        ("[A](#known-problems)", "## {}KNOWN PROBLEMS", "known-problems"),
        ("[a]: README.md#q--a", "{}Q &amp; *A*?\n---", "q--a"),
        ('<a href="#caf%C3%A9-x">A</a>', "# {}[CAFÉ](u) `x` #", "café-x"),
        ("[A](#cafe_1)", "# CAFÉ\n# {}CAFÉ\n# CAFÉ", "cafe_1"),
        ('[A](#house) `f(name="house")`', "# {}HOUSE", "house"),
        ("[A](#house)", "# {}HOUSE {{.wide}}", "house"),
        ("[A](#other)", "# {}HOUSE", None),
        ("[A](#house)", '# {}<a name="house"></a>HOUSE', None),
        ("[A](#house)", "# {}HOUSE {{#house}}", None),
    ],
)
def test_a_link_to_a_heading_still_resolves(link, heading, id):
    written = heading.format(f'<a id="{id}"></a>' if id else "")
    assert translated(f"{link}\n\n{heading.format('')}", str, "markdown")[0].endswith(written)


@pytest.mark.parametrize("label", ["old\nhouse", r"old \] house", r"\[old\]"])
@pytest.mark.parametrize("margin", ["", "> "])
def test_a_reference_may_have_any_label(label, margin):
    page = margin + f"{{0}} [{{0}}][{label}] [{label}]\n\n[{label}]: /a".replace(
        "\n", "\n" + margin
    )
    assert translated(page.format("go"), forgetful, "markdown")[0] == page.format("GO")


def test_any_markdown_keeps_its_structure():
    bits = (
        "a|b c|Go. |*|**|_|`|[|](u)|]|<b>|&amp;|\\|\n|\n\n|> |- |# |\t|    | |!|\0|\xa0|~~".split(
            "|"
        )
    )
    draw, parser = random.Random(0), MarkdownIt("commonmark").enable(["table", "strikethrough"])
    for _ in range(1500):
        text = "".join(draw.choices([*bits, "|", "\n-|-\n"], k=14))
        got = translated(text, str, "markdown")[0]
        # Only a line break within a sentence may go, with the margin after it.
        assert "".join(parser.render(got).split()) == "".join(parser.render(text).split()), text


def test_a_huge_paragraph_loses_no_markup_between_its_parts():
    image = f"![kept](data:image/png;base64,{'ab+/' * 10**4})"
    page = "{0} [*{0}* {0}](/a_b 'kept. So') `[kept] *so*` {0}. " * 700 + image
    assert translated(page.format("go"), format="markdown")[0] == page.format("GO")


@pytest.mark.parametrize("unit", ["*a ", "[a ", "&a", "- a\n", "[a]: b\n", "# 1\n"])
def test_a_huge_block_is_parsed_a_part_at_a_time(monkeypatch, unit):
    """No other document moves on meanwhile, and a cancel waits."""
    sizes, (blocks, inline) = [], markdown._parsers()
    for parser in (blocks.block, inline.inline):

        def tokenize(state, *lines, real=parser.tokenize):
            sizes.append(state.lineMax if lines else len(state.src))
            return real(state, *lines)

        monkeypatch.setattr(parser, "tokenize", tokenize)
    next(Document(unit * 200_000, "markdown", encode, {0}, 99).sentences())
    assert max(sizes) < 10_000 and len(sizes) < 2000


def test_a_block_that_cannot_be_parsed_in_parts_is_refused():
    with pytest.raises(PromptError, match="'> - a' is one block of over 5,000 lines"):
        translated("Hi\n\n" + "> - a\n" * 200_000, format="markdown")
    page = "$$\n\n```\n" + "a\n" * 20_000 + "```\n{0}" + "\n" * 20_000 + "{0}"
    assert translated(page.format("go"), format="markdown")[0] == page.format("GO")


def test_only_the_start_of_a_document_is_read_for_its_first_sentence():
    read = []
    for format in ("text", "markdown"):
        document = Document("One. Two.\n\n" * 10**5, format, lambda t: read.append(t) or [1], (), 9)
        assert len(list(itertools.islice(document.sentences(), 3))) == 3
    assert len(read) < 20


def test_a_long_lead_of_marks_and_punctuation_is_skipped_in_one_pass():
    lead = [Atom("$.$", "mark"), Atom(".)", "text")] * 2000
    before, passage, after = plan([*lead, Atom("Hello", "text")])
    assert (before, passage.source, after) == ("$.$.)" * 2000, "Hello", "")
