"""Extract a pydantic object from a text. Run: python examples/extract.py"""

import json
import os
from typing import Literal

from pydantic import BaseModel, Field

import ct2stream

MODEL = os.environ.get("MODEL", "ibm-granite/granite-4.0-350m")
TEXT = "Hello, this is Ada Park. Could I have a table outside on Friday? There will be 4 of us."


class Booking(BaseModel):
    name: str = Field(max_length=40)
    guests: int = Field(ge=1, le=20)
    seating: Literal["inside", "outside"]


# The constraint keeps the reply valid, but only the prompt tells the model what is wanted.
schema = json.dumps(Booking.model_json_schema())
messages = [
    {"role": "system", "content": f"Reply with JSON that fits this schema: {schema}"},
    {"role": "user", "content": TEXT},
]
with ct2stream.load_sync(MODEL) as model:
    stream = model.chat(messages, json_schema=Booking, temperature=0)
    for text in stream:
        print(text, end="", flush=True)
    print(f"\n{stream.result().parsed!r}")
