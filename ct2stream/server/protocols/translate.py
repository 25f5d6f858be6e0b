"""LibreTranslate's /translate and /languages."""

from dataclasses import asdict
from itertools import chain
from typing import Any, Literal
from urllib.parse import parse_qs

from langcodes import Language, tag_is_valid
from python_multipart.multipart import FormParser, parse_options_header
from starlette.requests import Request
from starlette.responses import Response

import ct2stream
from ct2stream.server import guards
from ct2stream.server.body import Body
from ct2stream.server.errors import ApiError, Json
from ct2stream.server.exchange import ApiResponse
from ct2stream.server.site import LANGUAGES, Site, blaming
from ct2stream.sse import event, json_response

MAX_TEXTS = 128
_MAX_FIELDS = 2 * MAX_TEXTS
_FORM, _MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty")


class TranslateRequest(Body):
    """Translate a document, or each of a list of them."""

    task = "translate"
    prompt_field = "q"

    q: str | list[str]
    source: str | None = None
    target: str | None = None
    format: Literal["text", "markdown"] = "text"
    api_key: Any = None
    alternatives: int = 0  # a maximum, so it is valid to return none
    prefix: str | None = None
    beam_size: int = 1
    stream: bool = False
    request_id: str | None = None


def fields_of(request: Request, data: bytes | bytearray) -> Json:
    """Parse JSON or a form. curl labels any body as a form, so one that starts with { is JSON."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if not data:  # some clients put the fields in the query string
        data, kind = request.scope["query_string"], _FORM
    elif kind not in (_FORM, _MULTIPART) or data.lstrip().startswith(b"{"):
        return guards.parse_object(data)
    try:
        if kind == _MULTIPART:
            form = _parts(request.headers["content-type"], data)
        else:
            form = parse_qs(data.decode(), True, errors="strict", max_num_fields=_MAX_FIELDS)
    except ValueError as error:
        raise ApiError(f"The form cannot be read: {error}") from None
    fields: Json = {name: sent if sent[1:] else sent[0] for name, sent in form.items()}
    for name in ("beam_size", "alternatives"):
        if str(fields.get(name)) in map(str, range(100)):
            fields[name] = int(fields[name])
    if "stream" in fields:
        fields["stream"] = {"true": True, "false": False}.get(str(fields["stream"]).lower(), "")
    return fields


def _parts(content_type: str, data: bytes | bytearray) -> dict[str, list[str]]:
    form: dict[str, list[str]] = {}
    ended = []

    def take(field: Any) -> None:
        form.setdefault(field.field_name.decode(), []).append((field.value or b"").decode())
        if sum(map(len, form.values())) > _MAX_FIELDS:
            raise ValueError(f"It has over {_MAX_FIELDS} fields.")

    def refuse(file: Any) -> None:
        raise ValueError("It has a file. Send the text itself as q.")

    boundary = parse_options_header(content_type)[1].get(b"boundary")
    parser = FormParser(_MULTIPART, take, refuse, lambda: ended.append(True), boundary)
    parser.write(bytes(data))
    if not ended:
        raise ValueError("It is cut off before its last boundary.")
    return form


class Translate(ApiResponse[TranslateRequest]):
    def __init__(self, site: Site, body: TranslateRequest) -> None:
        texts = [body.q] if isinstance(body.q, str) else body.q
        if len(texts) > MAX_TEXTS:
            raise ApiError(f"q may hold at most {MAX_TEXTS} texts. Send fewer.", "q")
        if body.source == "auto" and "source_lang" not in site.languages:
            raise ApiError(
                "This server cannot detect languages. Send source, such as 'en', or start the "
                "server with --source-lang."
            )
        left_out = ("boundary", *_SAMPLING * (body.beam_size > 1))
        options = {name: value for name, value in site.defaults.items() if name not in left_out}
        for name, code in zip(LANGUAGES, (body.source, body.target), strict=True):
            usual = site.languages.get(name) if body.prefix is None else None
            options[name] = usual if code in (None, "auto") else code
        options |= {"prefix": body.prefix, "format": body.format, "beam_size": body.beam_size}
        options["request_id"] = body.request_id  # its texts share one place in the queue
        with blaming(body):
            super().__init__(body, [site.model.translate(text, **options) for text in texts])

    async def whole(self) -> Response | None:
        if self.asked.stream:
            return None
        results = [await translation.result() for translation in self.streams]
        texts, is_one = [result.text for result in results], isinstance(self.asked.q, str)
        reply: Json = {"translatedText": texts[0] if is_one else texts}
        if self.asked.alternatives:
            reply["alternatives"] = [] if is_one else [[] for _ in texts]
        flaws = [flaw for index, result in enumerate(results) for flaw in _flaws(index, result)]
        return json_response(reply | ({"flaws": flaws} if flaws else {}))

    async def send_events(self) -> None:
        for index, translation in enumerate(self.streams):
            async for piece in translation:
                await self.write(event({"index": index, "translatedText": piece}))
            if flaws := _flaws(index, await translation.result()):
                await self.write(event({"index": index, "translatedText": "", "flaws": flaws}))
        await self.write(b"data: [DONE]\n\n")


def _flaws(index: int, result: ct2stream.TranslationResult) -> list[Json]:
    return [{"index": index, **asdict(flaw)} for flaw in result.flaws]


def languages(site: Site) -> Response:
    if not (pairs := site.model.languages):
        raise ApiError("This model does not say what languages it knows.", status=404)
    codes = sorted({*pairs, *chain.from_iterable(pairs.values())})
    listed = [{"code": code, "name": _name(code), "targets": pairs.get(code, [])} for code in codes]
    return json_response(listed)


def _name(code: str) -> str:
    """A model may have codes of its own, such as "ROMANCE"."""
    return Language.get(code).display_name() if tag_is_valid(code) else code
