"""From what a caller names to a folder that the engine can be given."""

import threading
from typing import Any

from ct2stream.convert.cache import locate
from ct2stream.convert.folder import ModelFolder
from ct2stream.convert.job import Source


def open_folder(
    source: Source, abandoned: threading.Event, tokenizer: Any, context_length: int | None
) -> ModelFolder:
    return ModelFolder(locate(source, abandoned))
