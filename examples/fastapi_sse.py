"""Server-sent events from FastAPI, with OpenAI's API and the chat page mounted beside them.

Run: uvicorn examples.fastapi_sse:app
Try: curl -N 'localhost:8000/ask?question=Hello'
"""

import json
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException
from fastapi.responses import StreamingResponse

import ct2stream
from ct2stream.server import create_app

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with ct2stream.load(MODEL) as app.state.model:
        app.mount("/llm", create_app(app.state.model, name=MODEL))
        yield


app = FastAPI(lifespan=lifespan)


async def reply(question: str) -> AsyncIterator[ct2stream.Stream]:
    """Refuses before any header is sent, and frees the row when the client leaves."""
    async with AsyncExitStack() as stack:
        try:
            stream = await stack.enter_async_context(app.state.model.chat(question))
        except ct2stream.PromptError as error:
            raise HTTPException(400, str(error)) from error
        except ct2stream.OverloadedError as error:
            raise HTTPException(429, str(error), {"Retry-After": "1"}) from error
        yield stream


@app.get("/ask")
async def ask(stream: Annotated[ct2stream.Stream, Depends(reply)]) -> StreamingResponse:
    # As JSON, a piece that holds a line break is still one event.
    events = (f"data: {json.dumps(text)}\n\n" async for text in stream)
    return StreamingResponse(events, media_type="text/event-stream")
