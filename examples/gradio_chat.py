"""A Gradio chat. Its users' threads batch together. Run: python examples/gradio_chat.py"""

import os
from collections.abc import Iterator

import gradio

import ct2stream

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")


def reply(message: str, history: list[dict]) -> Iterator[str]:
    messages = [{"role": turn["role"], "content": turn["content"]} for turn in history]
    with model.chat([*messages, {"role": "user", "content": message}], truncate="oldest") as stream:
        for _ in stream:
            yield stream.text


with ct2stream.load_sync(MODEL) as model:
    # Gradio's default is one user at a time.
    gradio.ChatInterface(
        reply,
        chatbot=gradio.Chatbot(render_markdown=False),
        concurrency_limit=32,
        analytics_enabled=False,
    ).launch()
