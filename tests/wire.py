"""Speaking HTTP to the server by hand."""

import json
import socket

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
# The least that each route which generates takes.
ASKS = {
    CHAT: {"messages": HI},
    TEXT: {"prompt": "a b"},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HI},
}


def named_events(response):
    """(name or None, data) for each event. Keep-alive comments are passed over."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    assert response.content.isascii() and response.text.endswith("\n\n")
    blocks = [block for block in response.text.split("\n\n")[:-1] if not block.startswith(":")]
    fields = [dict(line.split(": ", 1) for line in block.split("\n")) for block in blocks]
    return [
        (one.get("event"), one["data"] if one["data"] == "[DONE]" else json.loads(one["data"]))
        for one in fields
    ]


def events(response):
    return [data for _, data in named_events(response)]


def send_raw(http, body, path=TEXT):
    """A connection that has sent a request, and reads nothing."""
    data = json.dumps(body).encode()
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect((http.base_url.host, http.base_url.port))
    connection.sendall(b"POST %s HTTP/1.1\r\nHost: localhost\r\n" % path.encode())
    connection.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(data), data))
    return connection
