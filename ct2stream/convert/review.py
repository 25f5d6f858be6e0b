"""Checking a stored model for faults as it is opened, and choosing its context length."""

import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ct2stream.convert.faults import (
    Fault,
    RawConfig,
    causes,
    check_faults,
    exact_context,
    find_faults,
    text_config,
)
from ct2stream.convert.original import config_at, home_of, stated_context
from ct2stream.convert.tokenizer import declared_context
from ct2stream.convert.weights import Contents

logger = logging.getLogger("ct2stream")

_UNKNOWN_CONTEXT = 2048
# The shortest sliding window that the official converter is known to drop.
_SHORTEST_WINDOW = 2047
# In these families, the official converter can drop a setting and leave no trace of it.
_LOSSY = ("falcon", "gptneox", "phi3", "qwen2", "qwen3", "t5gemma")


def _plain_name(family: str) -> str:
    """Reduce a model_type, or the name of its loader in the official converter, to one form."""
    return re.sub(r"(mt)?loader$|_unified|_text$|_", "", family.lower())


class Review:
    def __init__(
        self, path: Path, manifest: RawConfig, engine_config: RawConfig, contents: Contents
    ) -> None:
        self._path, self._manifest, self._contents = path, manifest, contents
        self._family = _plain_name(str(manifest.get("family") or engine_config.get("loader") or ""))
        stated = manifest.get("context_length") or stated_context(engine_config)
        self.stated_context: int | None = stated
        self.faults = find_faults(self._contents, {})
        if limit := self._manifest.get("context_limit"):
            self.faults.append(Fault("a window or positions that CTranslate2 cannot extend", limit))

    def consult_original(self, tokenizer: Any, fetch: bool = False) -> None:
        """Compare with the original model, if the manifest or the tokenizer leads to it."""
        if "context_limit" in self._manifest:
            return  # ct2stream compared it with the original when it converted it.
        configs = map(config_at, self._places(tokenizer, fetch))
        original = next((config for config in configs if self._came_from(config)), {})
        self.faults = find_faults(self._contents, original)
        self.stated_context = self.stated_context or stated_context(original)
        if not original:
            self._assume_the_worst()

    def _places(self, tokenizer: Any, fetch: bool) -> Iterator[Path | None]:
        yield self._path  # Some people merge the original's config.json into CTranslate2's.
        yield home_of(self._manifest.get("source"), self._manifest.get("revision"))
        yield home_of(tokenizer, fetch=fetch and isinstance(tokenizer, str))

    def _came_from(self, config: RawConfig) -> bool:
        """Whether the configuration is this model's: a tokenizer may come from another model."""
        text = text_config(config)
        width = self._contents.shapes["decoder/embeddings/weight"][1]
        layers = self._contents.layers("decoder")
        return (
            bool(config)
            and self._family in ("", _plain_name(config["model_type"]))
            and text.get("hidden_size", width) == width
            and text.get("num_hidden_layers", layers) == layers
        )

    def _assume_the_worst(self) -> None:
        """With no original, end the context before any setting that may have been lost."""

        def setting(name: str) -> Any:
            return self._contents.settings.get(f"decoder/layer_0/self_attention/{name}")

        stated = self.stated_context
        if self._manifest.get("converter") == "direct":
            # The first release ended the context at a window or at LongRoPE, and recorded neither.
            if stated and self._family == "mistral":
                self.faults.append(Fault("perhaps a sliding window", stated))
            if stated and stated == setting("original_max_position_embeddings"):
                self.faults.append(Fault("perhaps LongRoPE", stated))
            return
        # Only the official converter's loader for Phi-3 writes this, and it drops any window.
        is_phi3 = setting("max_position_embeddings") is not None
        if is_phi3 and not setting("sliding_window"):
            advice = "Name its original with tokenizer=, to check that, or convert it again."
            self.faults.append(Fault("perhaps a sliding window", _SHORTEST_WINDOW, advice=advice))
        if is_phi3 or self._family in _LOSSY:
            logger.warning(
                "%s may lack a sliding window or a RoPE setting of its original, which could not "
                "be found to compare. Name it with tokenizer=, or convert the model again.",
                self._path,
            )

    @property
    def context_limit(self) -> int | None:
        """The longest context in which the unpatched model is exact, or None for any length."""
        return exact_context(self.faults)

    @property
    def patched_limit(self) -> int | None:
        """The same for the model once it is patched."""
        return exact_context(fault for fault in self.faults if not fault.patch)

    def patchable(self, wanted: int | None) -> list[Fault]:
        """Return the faults that can be patched, and that the context would otherwise reach."""
        ends = filter(None, [wanted or self.stated_context, self.patched_limit])
        context = min(ends, default=math.inf)
        return [fault for fault in self.faults if fault.patch and fault.limit < context]

    def check_context(self, wanted: int | None, patched: bool = False) -> None:
        check_faults([f for f in self.faults if not (patched and f.patch)], str(self._path), wanted)

    def context_length(self, tokenizer: Any, wanted: int | None) -> int:
        table = self._contents.shapes.get("decoder/position_encodings/encodings", (0,))[0]
        if table and wanted and wanted > table:
            raise ValueError(f"context_length can be at most {table} for this model")
        self.check_context(wanted)
        length = wanted or self.stated_context or table or declared_context(tokenizer)
        context = min(filter(None, [length or _UNKNOWN_CONTEXT, table, self.context_limit]))
        if not length and self._manifest.get("converter") not in ("direct", "official"):
            logger.warning(
                "%s does not say how long its context is, so %d tokens are assumed. Set it "
                "with context_length= (--context-length on the command line).",
                *(self._path, context),
            )
        elif length and context < min(length, table or length):
            ending = causes(fault for fault in self.faults if fault.limit == context)
            logger.warning(
                "%s has %s, so its context ends at %d tokens.", self._path, ending, context
            )
        return int(context)
