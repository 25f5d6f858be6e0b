"""Opening a list of `[NAME=]MODEL`, for the command and for Ray Serve."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import ct2stream
from ct2stream.server.catalog import Served

_OF_ONE_MODEL = {
    "name": "Write NAME=MODEL",
    "revision": "Convert that one first",
    "tokenizer": "Convert that one first",
    "draft_model": "Serve that one by itself",
}


def named(entries: Sequence[str], options: Mapping[str, Any]) -> dict[str, str]:
    """Map API names to sources. The default name is the Hub id, or the folder's name."""
    if not entries:
        raise ValueError("Give at least one model.")
    for option, advice in _OF_ONE_MODEL.items():
        if len(entries) > 1 and options.get(option) is not None:
            raise ValueError(f"{option} is for a single model, and there are several. {advice}.")
    sources: dict[str, str] = {}
    for entry in entries:
        name, equals, source = entry.partition("=")
        if Path(entry).is_dir():
            name, source = Path(entry).resolve().name, entry
        elif not equals:
            source = entry
        elif not (name and source) or options.get("name"):
            raise ValueError(f"Write {entry!r} as NAME=MODEL, and give it no other name.")
        if name in sources:
            raise ValueError(f"Two models are named {name!r}. Name each, as in NAME=MODEL.")
        sources[options.get("name") or name] = source
    return sources


@asynccontextmanager
async def opened(
    sources: Mapping[str, str], options: Mapping[str, Any]
) -> AsyncIterator[dict[str, Served]]:
    """Load the models. `options` are those of `load`, and encoders get the ones that they take."""
    models: dict[str, Served] = {}
    async with AsyncExitStack() as stack:
        for name, source in sources.items():
            with suppress(ct2stream.ModelKindError):
                models[name] = await stack.enter_async_context(ct2stream.load(source, **options))
        theirs = set(ct2stream.EncoderOptions.__annotations__)
        given = {
            name for name, value in options.items() if value is not None and value is not False
        }
        if models:  # a generating model's context length would be too long for an encoder
            theirs.remove("context_length")
        elif given - theirs:
            raise ValueError(f"{min(given - theirs)} is for models that generate. Leave it out.")
        for name, source in sources.items():
            if name not in models:
                loading = ct2stream.load_encoder(
                    source, **{k: options[k] for k in theirs & {*options}}
                )
                models[name] = await stack.enter_async_context(loading)
        yield {name: models[name] for name in sources}
