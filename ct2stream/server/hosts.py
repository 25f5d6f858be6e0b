"""Refusing requests that are addressed to a name which is not this server's.

Any web page can point its own name at 127.0.0.1, and then read a local server as its own origin.
That is DNS rebinding. The name still shows in the Host header.
"""

import ipaddress
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ct2stream.server.errors import ApiError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.*-]+?)\.?)(?::\d*)?", re.ASCII)


def name_of(host: str) -> str | None:
    """The host's name in lower case and without its port, or None if it is malformed."""
    found = _HOST.fullmatch(host.lower())
    return found and (found[1] or found[2])


def is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def check_names(hosts: Sequence[str]) -> list[str]:
    names = []
    for host in hosts:
        if (name := name_of(host)) is None:
            raise ValueError(
                f"The allowed host {host!r} must be a name alone, like llm.example.com, "
                "*.example.com or [fd00::1]."
            )
        names.append(name)
    return names


class HostCheck:
    """ASGI middleware that checks the Host header."""

    def __init__(self, app: ASGIApp, names: Sequence[str]) -> None:
        self._app, self._names = app, names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Browsers always send the header, so a request without it is not a rebinding attack.
        host = Headers(scope=scope).get("host") if scope["type"] == "http" else None
        if host is None or self._allows(name_of(host[:300]) or ""):
            return await self._app(scope, receive, send)
        message = (
            f"This server does not answer to the name {host[:100]!r}. Reach it as localhost, or "
            "start it with that name as --allowed-host."
        )
        await ApiError(message, status=403).response(scope)(scope, receive, send)

    def _allows(self, name: str) -> bool:
        return is_loopback(name) or any(fnmatchcase(name, allowed) for allowed in self._names)
