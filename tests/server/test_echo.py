"""Completions that tell of their prompts, as evaluation harnesses ask for them."""

import asyncio
import itertools

import httpx
import openai
import pytest

import ct2stream
from ct2stream.server import create_app
from tests.helpers import PATIENCE, ids, serving, wait_for
from tests.tiny import write_tiny_t5
from tests.wire import CHAT, HI, TEXT, events, send_raw

PROMPT = "The type of an object"


@pytest.fixture(scope="module")
def http(shared_model):
    with (
        serving(create_app(shared_model)) as url,
        httpx.Client(base_url=url, timeout=PATIENCE) as client,
    ):
        yield client


def scored(model, prompt, **options):
    return asyncio.run(model.score(prompt[:1], [prompt[1:]], **options))[0]


def test_echo_puts_the_prompt_and_its_log_probs_before_the_reply(http, shared_model):
    sdk = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", max_retries=0)
    asked = {"model": "m", "prompt": PROMPT, "max_tokens": 3, "temperature": 0, "logprobs": 2}
    plain, echoed = sdk.completions.create(**asked), sdk.completions.create(**asked, echo=True)
    (reply,), (whole,) = plain.choices, echoed.choices
    score, found = scored(shared_model, shared_model.tokenize(PROMPT)), whole.logprobs
    assert whole.text == PROMPT + reply.text == "".join(found.tokens)
    assert found.token_logprobs == pytest.approx(
        [None, *score.logprobs, *reply.logprobs.token_logprobs], abs=1e-4
    )
    assert found.text_offset == [0, *itertools.accumulate(map(len, found.tokens[:-1]))]
    assert found.top_logprobs[0] is None
    for token, top in zip(found.tokens[1:], found.top_logprobs[1:], strict=True):
        assert token in top and len(top) <= 3
    assert echoed.usage.prompt_tokens == plain.usage.prompt_tokens


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_a_stream_has_the_same_choices(http, max_tokens):
    body = {"prompt": [PROMPT, ids(1)], "n": 2, "echo": True, "logprobs": 1, "temperature": 0}
    body["max_tokens"] = max_tokens
    whole = http.post(TEXT, json=body).json()
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last, _ = events(http.post(TEXT, json=body | stream))
    assert len(whole["choices"]) == 4
    for choice in whole["choices"]:
        own = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        assert own[-1]["finish_reason"] == choice["finish_reason"] == "length"
        for name in ("tokens", "text_offset"):
            parts = [part["logprobs"][name] for part in own if part["logprobs"]]
            assert list(itertools.chain(*parts)) == choice["logprobs"][name]
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    assert whole["usage"]["completion_tokens"] == 4 * max_tokens


@pytest.mark.parametrize("name", ["max_tokens", "n_predict"])
def test_no_tokens_and_no_echo_is_an_empty_reply(http, name):
    reply = http.post(TEXT, json={"prompt": ids(9), name: 0}).json()
    assert reply["choices"] == [
        {"index": 0, "text": "", "logprobs": None, "finish_reason": "length"}
    ]
    assert reply["usage"]["total_tokens"] == 9


@pytest.mark.parametrize("count", [0, 2])
def test_prompt_logprobs_have_ranks(http, shared_model, count):
    body = {"prompt": ids(9), "max_tokens": 1, "prompt_logprobs": count}
    (choice,) = http.post(TEXT, json=body).json()["choices"]
    first, *places = choice["prompt_logprobs"]
    score = scored(shared_model, ids(9), top_logprobs=count)
    assert first is None and choice["logprobs"] is None and len(places) == 8
    for index, place in enumerate(places):
        token = score.token_ids[index]
        assert place[str(token)] == {
            "logprob": pytest.approx(score.logprobs[index], abs=1e-4),
            "rank": score.ranks[index],
            "decoded_token": shared_model.token_bytes(token).decode(errors="replace"),
        }
        assert [place[str(i)]["rank"] for i in score.top_logprobs[index]] == [1, 2][:count]
        assert len(place) == len({token, *score.top_logprobs[index]})


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"suffix": "b"}, "echo"),
        ({"truncate": "end"}, "echo"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"logprobs": 21}, "logprobs"),
        ({"temperature": -1}, "temperature"),
        ({"min_tokens": 1}, "min_tokens"),
        ({"echo": False, "max_tokens": None, "n_predict": 0, "truncate": "end"}, "n_predict"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": [PROMPT, [1000]]}, "prompt"),
        ({"prompt": ids(1025)}, "prompt"),
        ({"prompt": "word " * 100_000, "stream": True}, "prompt"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_names_its_field(http, body, param):
    asked = {"prompt": PROMPT, "echo": True, "logprobs": 1, "max_tokens": 0}
    response = http.post(TEXT, json=asked | body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert param in response.json()["error"]["message"] or param == "prompt"


def test_only_a_decoder_s_completions_have_them(http, load, tmp_path):
    for field in ({"echo": True}, {"prompt_logprobs": 0}):
        assert "/v1/completions" in http.post(CHAT, json={"messages": HI, **field}).text
    model = ct2stream.Model(load(write_tiny_t5(tmp_path))._handle)
    with serving(create_app(model)) as url:
        response = httpx.post(url + TEXT, json={"prompt": "a", "echo": True, "logprobs": 0})
    assert response.status_code == 400 and "does not predict its prompt" in response.text


def test_a_client_that_leaves_ends_its_scoring(spied):
    model, spy = spied()
    results = []
    model.on_result(results.append)
    spy.allow(1)
    with serving(create_app(model)) as url, httpx.Client(base_url=url) as http:
        with send_raw(http, {"prompt": ids(900), "echo": True, "logprobs": 1}):
            wait_for(spy.holds)
        wait_for(lambda: results)
    assert [result.finish_reason for result in results] == ["cancelled"]
