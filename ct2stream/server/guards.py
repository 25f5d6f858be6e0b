"""The checks that come before a request is validated: its API key, and limits on its body."""

import hashlib
import hmac
import json
import math
from collections.abc import Sequence
from itertools import product
from typing import Any

from starlette.requests import Request

from ct2stream.server.errors import ApiError

MAX_BODY_BYTES = 2 * 2**20
MAX_DEPTH = 64  # each object of a JSON schema takes two to four levels
MAX_VALUES = 100_000  # of any kind, in the whole body, not counting token ids
MAX_ITEMS = {"messages": 4096, "input": 4096, "documents": 4096, "tools": 512}
_TOKEN_IDS = ("prompt", "tokens", "input")


def check_key(request: Request, api_keys: Sequence[str], in_body: Any = None) -> int:
    """The index of the key that was sent, or 0 if the server needs no key."""
    if not api_keys:
        return 0
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    given = [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    keys = [key.strip().encode("latin-1") for key in given]
    keys += [in_body.encode(errors="replace")] if isinstance(in_body, str) else []
    # All digests have the same length, so the comparison's time does not reveal the key's length.
    digests = [hashlib.sha256(key).digest() for key in keys]
    wanted = [hashlib.sha256(key.encode()).digest() for key in api_keys]
    for digest, (place, other) in product(digests, enumerate(wanted)):
        if hmac.compare_digest(digest, other):
            return place
    raise ApiError(
        "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or as "
        "'x-api-key: KEY'.",
        status=401,
        code="invalid_api_key",
    )


def parse_object(data: bytes | bytearray) -> dict[str, Any]:
    """Parse a body as a JSON object, and check the limits on its size and depth."""
    too_deep = ApiError(f"The body nests more than {MAX_DEPTH} levels deep. Flatten it.")
    too_many = ApiError(f"The body holds more than {MAX_VALUES:,} values. Send less at a time.")
    if len(data) > MAX_VALUES and _count_containers(data) > MAX_VALUES:
        raise too_many
    try:
        value = json.loads(data, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError("The body must be a JSON object.")
    for name, most in MAX_ITEMS.items():
        if isinstance(items := value.get(name), list) and len(items) > most:
            message = f"{name} has {len(items):,} items, and the limit is {most:,}. Send fewer."
            raise ApiError(message, name)
    level: list[Any] = [value]
    count = -sum(_count_ids(value.get(name)) for name in _TOKEN_IDS)
    for _ in range(MAX_DEPTH):
        count += sum(map(len, level))
        if count > MAX_VALUES:
            raise too_many
        members = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in members for item in items if type(item) in (dict, list)]
        if not level:
            return value
    raise too_deep


def _count_containers(data: bytes | bytearray) -> int:
    """Count lists and objects without parsing, which holds the GIL and is slowest for those."""
    unescaped = bytes(data).replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    return outside_strings.count(b"[") + outside_strings.count(b"{")


def _count_ids(value: Any) -> int:
    """The number of token ids in a list of them, or in a list of such lists."""
    if not isinstance(value, list) or not value:
        return 0
    rows = value[:MAX_VALUES] if isinstance(value[0], list) else [value]
    return sum(len(row) for row in rows if isinstance(row, list) and set(map(type, row)) == {int})


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


async def read_bytes(request: Request) -> bytearray:
    # A browser lets any page post a form or plain text here, but it posts JSON only if CORS allows.
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if "origin" in request.headers and kind != "application/json":
        raise ApiError("From a browser, send Content-Type: application/json.", status=415)
    too_large = ApiError(
        f"The body is larger than {MAX_BODY_BYTES} bytes. Send less at a time.", status=413
    )
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    return data
