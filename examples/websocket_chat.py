"""A WebSocket chat with a stop button.

Run: uvicorn --app-dir examples websocket_chat:app, and open http://localhost:8000
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from fastapi.responses import HTMLResponse

import ct2stream

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")
PAGE = """<!doctype html><title>Chat</title>
<pre id="log" style="white-space: pre-wrap"></pre>
<form id="form"><input id="box" aria-label="Message" required> <button>Send</button>
<button id="halt" type="button">Stop</button></form>
<script>
const socket = new WebSocket(location.origin.replace("http", "ws") + "/chat");
socket.onmessage = ({data}) => {
  const {text, end} = JSON.parse(data);
  log.append(text ?? ` [${end}]\\n\\n`);
};
form.onsubmit = (event) => {
  event.preventDefault();
  log.append(`> ${box.value}\\n`);
  socket.send(JSON.stringify({say: box.value}));
  box.value = "";
};
halt.onclick = () => socket.send("{}");
</script>"""


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with ct2stream.load(MODEL) as app.state.model:
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/")
async def page() -> HTMLResponse:
    return HTMLResponse(PAGE)


@app.websocket("/chat")
async def chat(socket: WebSocket) -> None:
    history: list[dict[str, str]] = []

    async def relay(question: dict[str, str], stream: ct2stream.Stream) -> None:
        with suppress(WebSocketDisconnect):
            try:
                async for text in stream:
                    await socket.send_json({"text": text})
                history.extend([question, {"role": "assistant", "content": stream.text}])
                await socket.send_json({"end": (await stream.result()).finish_reason})
            except ct2stream.Error as error:
                await socket.send_json({"end": str(error)})

    await socket.accept()
    stream = relaying = None
    try:
        async for message in socket.iter_json():
            if stream and relaying:  # any message stops the reply that is running
                stream.cancel()
                await relaying
            if "say" in message:
                question = {"role": "user", "content": message["say"]}
                stream = app.state.model.chat([*history, question], truncate="oldest")
                relaying = asyncio.create_task(relay(question, stream))
    finally:
        if stream:
            stream.cancel()
