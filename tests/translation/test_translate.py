"""`model.translate`, its command and its route, on the real engine."""

import asyncio
import json
import re
import threading

import ctranslate2
import httpx
import pytest
import transformers

import ct2stream
from ct2stream.server import create_app
from tests.commands import call, on_terminal
from tests.helpers import PATIENCE, T5, handed_over, serving, wait_for
from tests.tiny import write_tiny_t5
from tests.wire import events

HOUSE, HAUS = "The house is wonderful.", "Das Haus ist schön."
WORDS = "the value of a type is an object".split()
SENTENCES = [f"An {' '.join(WORDS[n % 5 : n % 5 + 1 + n % 4])} {n}x!" for n in range(40)]


@pytest.fixture(scope="module")
def t5():
    return ct2stream.convert_model(T5, quantization="float32", progress=False)


@pytest.fixture(scope="module")
def german(t5):
    async def load():
        return await ct2stream.load(t5)

    model = asyncio.run(load())
    yield model
    asyncio.run(model.aclose())


@pytest.fixture(scope="module")
def babbler(tmp_path_factory):
    source = write_tiny_t5(tmp_path_factory.mktemp("t5"))
    return ct2stream.convert_model(source, quantization="float32", progress=False)


@pytest.mark.anyio
async def test_nothing_vanishes(german):
    text = f"{HOUSE} 🌞 Where is Mr Muñoz?\r\n\r\n  - It must be < 5 for {{name}}.\r\nÑandú"
    translation = german.translate(text, target_lang="de")
    first, second, third, last = [sentence async for sentence in translation]
    assert first == HAUS + " " and second.startswith("🌞 ") and second.endswith("?\r\n\r\n")
    assert "Muñoz" in second and third.startswith("  - ") and third.count("<") == 1
    assert third.count("{name}") == 1 and last == "Ñandú"
    result = await translation.result()
    assert (result.text, translation.progress) == (first + second + third + last, 1)
    assert ct2stream.Flaw("unknown", text.index("Ñ"), "Ñandú") in result.flaws
    forced = {"logit_bias": {german.tokenizer.unk_token_id: 100}, "max_tokens": 1}
    unknown = await german.translate(HOUSE, target_lang="de", **forced).result()
    assert (unknown.text, unknown.flaws[-1].reason) == ("<unk>", "unknown")
    cut = await german.translate(HOUSE, target_lang="de", max_tokens=2).result()
    assert (cut.text, [flaw.reason for flaw in cut.flaws]) == ("Das Haus", ["length"])
    assert (await german.translate("", target_lang="de").result()).text == ""


def test_sentences_come_in_order_from_shared_calls(load, babbler):
    model = load(babbler, max_batch_size=4)
    pieces = list(model.translate("\n".join(SENTENCES * 3), max_tokens=5))
    assert model.stats().engine_calls < 90
    alone = [model.translate(text, max_tokens=5).result().text for text in SENTENCES]
    assert [piece.removesuffix("\n") for piece in pieces] == alone * 3 and len(set(alone)) > 9


def test_beams_equal_the_engines_own(load, t5):
    sentences = [
        HOUSE,
        "We walked to the station in the rain.",
        "Thank you.",
        "She sells old books.",
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(t5)
    engine, expected = ctranslate2.Translator(str(t5), intra_threads=1), []
    for text in sentences:
        source = tokenizer(f"translate English to French: {text}").tokens()
        (best,) = engine.translate_batch([source], beam_size=4)[0].hypotheses
        expected.append(tokenizer.convert_tokens_to_string(best).strip())
    model, text = load(t5), " ".join(sentences)
    options = {"target_lang": "fr", "temperature": 0}
    beamed, greedy = (list(model.translate(text, beam_size=n, **options)) for n in (4, 1))
    assert [piece.strip() for piece in beamed] == expected and beamed != greedy


@pytest.fixture
def held(babbler, monkeypatch, load):
    """A model whose calls of several rows wait for the event."""
    free = threading.Event()

    class Translator(ctranslate2.Translator):
        def translate_batch(self, rows, **options):
            assert len(rows) == 1 or free.wait(PATIENCE)
            return super().translate_batch(rows, **options)

    monkeypatch.setattr(ctranslate2, "Translator", Translator)
    yield load(babbler, max_batch_size=4), free
    free.set()


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("ending", ["cancel", "drop", "close"])
def test_a_long_document_is_bounded_lets_others_by_and_can_be_ended(held, ending, beams):
    model, free = held
    ended = []
    model.on_result(ended.append)
    translation = model.translate(
        "An object! " * 10**5, max_tokens=3, beam_size=beams, request_id="long"
    )
    assert next(translation) and translation.progress < 0.001
    assert model.translate("A type!", max_tokens=3).result().text
    if ending == "cancel":
        translation.cancel()
        assert (list(translation), translation.result().finish_reason) == ([], "cancelled")
    elif ending == "drop":
        del translation
    else:
        threading.Thread(target=model.close).start()
        with pytest.raises(ct2stream.ClosedError) as closed:
            list(translation)
        assert closed.value.request_id == "long" and closed.value.usage.completion_tokens >= 3
    wait_for(lambda: not model._engine._live)
    free.set()
    wait_for(lambda: not model.stats().running)
    assert len(ended) < 100 and not model.stats().waiting


def test_the_documents_of_one_request_share_a_window(held):
    model, free = held
    options = {"max_tokens": 3, "request_id": "many"}
    many = [model.translate("An object! " * 10, **options) for _ in range(128)]
    wait_for(lambda: handed_over(model) >= 16)
    # Its penalty gives it a call of one row, which is not held.
    assert model.translate("A type!", max_tokens=3, repetition_penalty=1.1).result().text
    assert handed_over(model) < 64
    free.set()
    assert {translation.result().usage.completion_tokens for translation in many[:20]} == {30}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "needs target_lang"),
        ({"target_lang": "German"}, "one of: de, fr, ro"),
        ({"target_lang": "es"}, "'es' is not one of this model's languages.* a prefix"),
        ({"source_lang": "de", "target_lang": "en"}, "source_lang 'de' is not"),
        ({"target_lang": "de", "prefix": "a"}, "but not both"),
        ({"prefix": "", "format": "html"}, "format"),
        ({"prefix": "", "stop": "a"}, "stop cannot be used with translate"),
        ({"prefix": "", "beam_size": 2, "top_k": 3}, "top_k cannot be used with beam_size"),
        ({"prefix": "a " * 999}, "Shorten"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_honoured_is_refused(german, options, cause):
    with pytest.raises(ValueError, match=cause):
        german.translate(HOUSE, **options)


def test_a_decoder_is_refused(shared_model):
    with pytest.raises(ValueError, match="decoder-only"):
        shared_model.translate(HOUSE)


def test_the_command(capsys, t5, tmp_path):
    (path := tmp_path / "a.MD").write_bytes(f"# {HOUSE}\r\n\r\n    {HOUSE}\r\n".encode("utf-8-sig"))
    status, output, _ = call(capsys, "translate", t5, path, "--target-lang", "de")
    assert (status, output) == (0, f"# {HAUS}\r\n\r\n    {HOUSE}\r\n")
    flags = ["--target-lang", "de", "--max-tokens", 2, "--format", "text"]
    status, _, errors = call(capsys, "translate", t5, path, *flags)
    assert status == 1 and f"Line 3, '{HOUSE}': its translation was cut off." in errors


def test_a_word_that_the_model_cannot_spell_fails_the_command(capsys, tmp_path):
    (path := tmp_path / "door").write_text('Open the door. "It is 1,000 years old," he said.')
    flags = ["--target-lang", "de", "--quantization", "float32"]
    status, output, errors = call(capsys, "translate", "google-t5/t5-small", path, *flags)
    assert status == 1 and output.startswith("<unk>ffnen") and "cannot spell" in errors


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        *((f"a.{kind}", HOUSE, f"a .{kind} file") for kind in "html json csv srt vtt mdx".split()),
        ("-", "Run:\n\n```\nmake clean\n```", "Standard input has '`'"),
        ("-", '{"open": true}', "Standard input has"),
        ("-", "1\n00:01,0 --> 00:02,0\nHi", "Standard input has"),
        *(("-", text, "input has") for text in ("id,name\n1,a", '"a";"b"', "1,red\n2,blue")),
        ("README", "Hi\n\n    make clean", "README has"),
    ],
)
def test_the_command_refuses_other_formats(capsys, monkeypatch, tmp_path, name, text, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(text)
    with open(name) as file:
        monkeypatch.setattr("sys.stdin", file)
        status, output, errors = call(capsys, "translate", "no-model", name)
    assert (status, output) == (1, "") and cause in errors and "--format" in errors


@pytest.mark.anyio
async def test_tags_and_mentions_come_through(german):
    text = 'I want a <a href="/car">red car</a>. Ask @everyone in #help about #123.'
    result = await german.translate(text, target_lang="de").result()
    assert re.search('<a href="/car">[^<]*(Auto|Car)</a>', result.text)
    assert all(kept in result.text for kept in ("@everyone", "#help", "#123"))


def test_the_command_writes_no_control_character_to_a_terminal(babbler, tmp_path):
    (tmp_path / "a.txt").write_text("An object!\n\x1b[2J\n")
    terminal = on_terminal("translate", babbler, tmp_path / "a.txt", "--max-tokens", 3)
    shown = terminal.read()
    assert "\\x1b" in shown and "\x1b[2J" not in shown and "Traceback" not in shown


def test_the_command_shows_a_bar_while_it_writes_to_a_file(babbler, tmp_path, capsys, monkeypatch):
    (tmp_path / "a.txt").write_text("An object!")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    _, output, errors = call(capsys, "translate", babbler, tmp_path / "a.txt", "--max-tokens", 3)
    assert "% |" in errors and "% |" not in output


def test_libretranslates_requests(german, shared_model):
    asked = {"q": HOUSE, "source": "en", "target": "de", "api_key": "k"}
    app = create_app({"chat": shared_model, "t5": german}, api_key="k")
    with serving(app) as url, httpx.Client(base_url=url, timeout=PATIENCE) as http:
        for way in ("json", "data", "params"):
            assert http.post("/translate", **{way: asked}).json() == {"translatedText": HAUS}
        listed = {one["code"]: one for one in http.get("/languages").json()}
        assert listed["en"] == {"code": "en", "name": "English", "targets": ["de", "fr", "ro"]}
        assert (listed["ro"]["name"], listed["ro"]["targets"]) == ("Romanian", [])
        # As its own page posts it.
        form = {**asked, "q": f"{HOUSE}\r\n🌞", "target": "de-AT", "alternatives": "3"}
        parts = {name: (None, value) for name, value in form.items()}
        reply = http.post("/translate", files=parts).json()
        assert reply == {"translatedText": f"{HAUS}\r\n🌞", "alternatives": []}
        whole = http.build_request("POST", "/translate", files=parts)
        kind = {"content-type": whole.headers["content-type"]}
        for request, words in [
            ({"files": {**parts, "q": ("a.txt", b"Hi")}}, "has a file"),
            ({"files": {**parts, "q": (None, b"\xff")}}, "decode"),
            ({"files": [("q", (None, "a"))] * 300}, "over 256 fields"),
            ({"content": whole.read()[:-30], "headers": kind}, "cut off"),
            ({"content": "a", "headers": kind}, "cannot be read"),
            ({"content": "a", "headers": {"content-type": "multipart/form-data"}}, "boundary"),
        ]:
            response = http.post("/translate", **request)
            assert response.status_code == 400 and words in response.json()["error"]
        several = {**asked, "q": [f"{HOUSE} {HOUSE}", "Ñandú"]}
        whole = http.post("/translate", json=several).json()
        assert whole["translatedText"][0] == f"{HAUS} {HAUS}" and whole["flaws"][0]["index"] == 1
        *pieces, flawed, done = events(http.post("/translate", json={**several, "stream": True}))
        assert [piece["index"] for piece in pieces] == [0, 0, 1] and done == "[DONE]"
        assert "".join(piece["translatedText"] for piece in pieces) == "".join(
            whole["translatedText"]
        )
        assert flawed["flaws"] == whole["flaws"]
        for name, value, status, words in [
            ("api_key", "wrong", 401, "key"),
            ("source", "auto", 400, "--source-lang"),
            ("target", "xx", 400, "one of: de, fr, ro"),
            ("format", "html", 400, "format"),
        ]:
            response = http.post("/translate", content=json.dumps({**asked, name: value}))
            assert response.status_code == status and words in response.json()["error"]
    with serving(
        create_app(
            {"chat": shared_model, "t5": german},
            defaults={"source_lang": "en", "target_lang": "de"},
        )
    ) as url:
        reply = httpx.post(
            f"{url}/translate", data={"q": HOUSE, "source": "auto"}, timeout=PATIENCE
        )
        assert reply.json() == {"translatedText": HAUS}
