"""Server-sent events from FastAPI, with the whole server and its chat page mounted beside them.

Run: uvicorn --app-dir examples fastapi_sse:app
Try: curl -N 'localhost:8000/ask?question=Hello'
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

import ct2stream
from ct2stream.server import create_app
from ct2stream.sse import EventStreamResponse

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with ct2stream.load(MODEL) as app.state.model:
        app.mount("/llm", create_app(app.state.model, name=MODEL))
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/ask")
async def ask(question: str) -> EventStreamResponse:
    """Pieces of text, then an `end` or an `error` event. A client that leaves cancels it."""
    return EventStreamResponse(app.state.model.chat(question))
