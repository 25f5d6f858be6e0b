"""Opening a generator's folder and tokenizer. The folder is converted or patched if need be."""

import logging
import re
import threading
from dataclasses import replace
from typing import Any

from ct2stream.convert.cache import locate, patched_copy
from ct2stream.convert.folder import ModelFolder
from ct2stream.convert.job import Source
from ct2stream.convert.paging import paged_layers
from ct2stream.convert.repository import require_named_tokenizer
from ct2stream.convert.tokenizer import has_tokenizer, open_given, open_tokenizer, vocabulary_digest
from ct2stream.errors import ModelLoadError

logger = logging.getLogger("ct2stream")

_PADDING = re.compile(r"<(no_token|extra_id)_\d+>")  # Each converter has its own spelling.


def open_folder(
    source: Source, abandoned: threading.Event, context_length: int | None
) -> ModelFolder:
    """A stored model is never changed. If its weights need patching, a copy of it is opened."""
    require_named_tokenizer(source)
    folder = ModelFolder(locate(source, abandoned), source.name)
    given = source.tokenizer
    if given is not None and folder.manifest.get("tokenizer"):
        # It was converted with a caller's tokenizer. If this one differs, it is converted again.
        digest = vocabulary_digest(open_given(given, source.trust_remote_code))
        if digest != folder.manifest["tokenizer"]:
            folder = ModelFolder(locate(source, abandoned, force=True), source.name)
    review = folder.review
    review.consult_original(given, fetch=True)
    review.check_context(context_length, patched=True)
    if review.patchable(context_length):
        try:
            return ModelFolder(patched_copy(folder, abandoned))
        except ModelLoadError as error:
            if context_length or not review.context_limit or abandoned.is_set():
                raise
            logger.warning("%s could not be patched. %s", folder.path, error)
    return folder


def load_tokenizer(folder: ModelFolder, given: Any, trust_remote_code: bool) -> Any:
    if given is not None:
        return open_given(given, trust_remote_code)
    if not has_tokenizer(folder.path):
        raise ModelLoadError(
            f"{folder.path} carries no tokenizer. Name the model that it was converted from with "
            "tokenizer= (--tokenizer on the command line)."
        )
    ours = folder.manifest.get("converter") in ("direct", "official")
    saved = ours and (folder.path / "tokenizer.json").is_file()
    return open_tokenizer(folder.path, trust_remote_code, saved)


def open_draft_folder(
    name: str, main: Source, tokens: list[str], abandoned: threading.Event
) -> ModelFolder:
    """Open a draft model. It shares only `trust_remote_code` and `progress` with the main model.

    Either vocabulary may have a few extra tokens at its end, as padding or for images.
    """
    source = replace(main, name=name, revision=None, quantization=None, tokenizer=None)
    try:
        folder = open_folder(source, abandoned, None)
    except ModelLoadError as error:  # A ModelKindError would seem to be about the main model.
        raise ModelLoadError(f"The draft_model cannot be opened. {error}") from error
    for own, other in zip(folder.tokens, tokens, strict=False):
        if own != other and not (_PADDING.fullmatch(own) or _PADDING.fullmatch(other)):
            raise ModelLoadError(
                f"The draft_model {name} has a different tokenizer from {main.name}. Choose a "
                "smaller model of the same family."
            )
    if not paged_layers(folder.contents):
        raise ModelLoadError(
            f"{name} cannot be a draft_model, since the accelerator cannot batch it continuously. "
            "Choose another decoder-only model."
        )
    return folder
