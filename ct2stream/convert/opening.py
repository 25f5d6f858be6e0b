"""From what a caller names to a folder that the engine runs as transformers would."""

import logging
import re
import threading
from dataclasses import replace
from typing import Any

from ct2stream.convert.cache import locate, patched_copy
from ct2stream.convert.folder import ModelFolder
from ct2stream.convert.given import TOKENIZER, digest_of
from ct2stream.convert.hub import require_named_tokenizer
from ct2stream.convert.job import Source
from ct2stream.convert.paging import paged_layers
from ct2stream.convert.tokenizer import has_tokenizer, open_given, open_tokenizer
from ct2stream.errors import ModelLoadError

logger = logging.getLogger("ct2stream")

_PADDING = re.compile(r"<(no_token|extra_id)_\d+>")  # as the two converters spell it


def open_folder(
    source: Source, abandoned: threading.Event, context_length: int | None
) -> ModelFolder:
    """A stored model is never changed. If its weights need patching, a copy of it is opened."""
    require_named_tokenizer(source)
    folder = ModelFolder(locate(source, abandoned), source.name)
    digest, given = folder.manifest.get(TOKENIZER), source.tokenizer
    if (
        digest
        and given is not None
        and digest != digest_of(open_given(given, source.trust_remote_code))
    ):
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
    """Of the main model's options, it takes only those on trust and progress.

    Either model may have a few more tokens than the other at its end, as padding or for images.
    """
    source = replace(main, name=name, revision=None, quantization=None, tokenizer=None)
    try:
        folder = open_folder(source, abandoned, None)
    except ModelLoadError as error:  # a ModelKindError would be taken for the main model's
        raise ModelLoadError(f"The draft_model cannot be opened. {error}") from error
    for own, other in zip(folder.tokens, tokens, strict=False):
        if own != other and not (_PADDING.fullmatch(own) or _PADDING.fullmatch(other)):
            raise ModelLoadError(
                f"The draft_model {name} has another tokenizer than {main.name}. Choose a smaller "
                "model of the same family."
            )
    if not paged_layers(folder.contents):
        raise ModelLoadError(
            f"{name} cannot be a draft_model, since the accelerator cannot batch it continuously. "
            "Choose another decoder-only model."
        )
    return folder
