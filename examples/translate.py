"""Translate several sentences at once, and print them in order as they come.

Run: python examples/translate.py
With NLLB or M2M100, drop the instruction and pass source_lang and target_lang.
"""

import os

import ct2stream

MODEL = os.environ.get("MODEL", "google/flan-t5-base")
SENTENCES = ["The house is wonderful.", "Where is the station?", "It rains every day."]

with ct2stream.load_sync(MODEL) as model:
    batch = model.generate_batch([f"translate English to German: {text}" for text in SENTENCES])
    for index, sentence in enumerate(SENTENCES):
        print(sentence, end=" -> ")
        for text in batch[index]:
            print(text, end="", flush=True)
        print()
