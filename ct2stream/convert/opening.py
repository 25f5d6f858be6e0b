"""From what a caller names to a folder that the engine runs as transformers would."""

import logging
import threading

from ct2stream.convert.cache import locate, mended_copy
from ct2stream.convert.folder import ModelFolder
from ct2stream.convert.given import TOKENIZER, digest_of
from ct2stream.convert.hub import require_named_tokenizer
from ct2stream.convert.job import Source
from ct2stream.convert.tokenizer import open_given
from ct2stream.errors import ModelLoadError

logger = logging.getLogger("ct2stream")


def open_folder(
    source: Source, abandoned: threading.Event, context_length: int | None
) -> ModelFolder:
    """A stored model is never changed. If its weights need mending, a copy of it is opened."""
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
    review.check_context(context_length, mended=True)
    if review.curable(context_length):
        try:
            return ModelFolder(mended_copy(folder, abandoned))
        except ModelLoadError as error:
            if context_length or not review.context_limit or abandoned.is_set():
                raise
            logger.warning("%s could not be mended. %s", folder.path, error)
    return folder
