"""Where each part of a model comes from: one repository, or a PEFT adapter and its base."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ct2stream.convert.direct import NotUnderstood
from ct2stream.convert.files import (
    TEMPLATES,
    copy_small_files,
    fingerprint_of,
    read_json,
    vocabulary_file,
    write_json,
)
from ct2stream.convert.lora import ADAPTER_WEIGHTS, Lora, LoraSettings
from ct2stream.convert.merging import Misfit
from ct2stream.convert.repository import VOCABULARIES, Repository, local_folder
from ct2stream.errors import ModelLoadError

logger = logging.getLogger("ct2stream")

_ADAPTER = "adapter_config.json"
_SETTINGS = "tokenizer_config.json"
_BASE_ADVICE = (
    f"In the adapter's {_ADAPTER}, set base_model_name_or_path to the Hub id or the folder of the "
    "original, unquantized model. To get an editable copy of a Hub adapter, run `hf download "
    "ADAPTER --local-dir FOLDER`."
)


@dataclass(frozen=True, slots=True)
class Parts:
    base: Repository
    config: dict[str, Any]
    tokenizer_folder: Path
    adapter: Repository | None = None
    lora: Lora | None = None
    base_origin: dict[str, str | None] | None = None  # Only an adapter has this.

    def holder(self, name: str) -> Repository:
        """Return the adapter if it has that file, and otherwise the base."""
        if self.adapter:
            self.adapter.require(name)
            if (self.adapter.folder / name).is_file():
                return self.adapter
        return self.base


@contextmanager
def open_parts(given: Repository) -> Iterator[Parts]:
    """Download all that is needed to check the model. That excludes the base's weights."""
    name, has_adapter = given.source.name, (given.folder / _ADAPTER).is_file()
    # Trainers may leave a config.json beside an adapter, or an adapter beside a merged model.
    if not has_adapter or ((given.folder / "config.json").is_file() and given.has_weights()):
        if has_adapter:
            logger.warning(
                "%s has a whole model, so the adapter beside it is not merged. If it should be, "
                "move the adapter's files to a folder of their own, and give that.",
                name,
            )
        yield Parts(given, given.read_config(), given.folder)
        return
    with tempfile.TemporaryDirectory() as scratch:
        try:
            yield _adapted(given, Path(scratch))
        except Misfit as reason:
            message = f"{name} does not fit its base: {reason}. {_BASE_ADVICE}"
            raise ModelLoadError(message) from None
        except ModelLoadError as error:  # The temporary folder's path would mean nothing to users.
            raise type(error)(str(error).replace(scratch, name)) from None


def _adapted(adapter: Repository, scratch: Path) -> Parts:
    stated = read_json(adapter.folder / _ADAPTER)
    try:
        settings = LoraSettings(stated)
        base, config = _open_base(adapter, stated)
        fingerprint = None if base.remote else fingerprint_of(base.folder)
        origin = base.origin | {"name": base.source.name, "fingerprint": fingerprint}
        adapter.fetch_weights(ADAPTER_WEIGHTS)
        lora = Lora(settings, adapter.folder)
        classifies = settings.classifies or any(n.startswith("classifier.") for n in lora.names)
        if classifies and "ForSequenceClassification" not in str(config.get("architectures")):
            raise NotUnderstood("it adds a classifier, as for the task_type SEQ_CLS")
    except NotUnderstood as reason:
        raise ModelLoadError(
            f"The adapter {adapter.source.name} cannot be merged: {reason}. If peft can merge it, "
            "save the result of merge_and_unload() with the tokenizer, and give that folder."
        ) from None
    if lora.vocabulary_size:
        (config.get("text_config") or config)["vocab_size"] = lora.vocabulary_size
    _gather_tokenizer(adapter, base, scratch)
    return Parts(base, config, scratch, adapter, lora, origin)


def _open_base(adapter: Repository, stated: dict[str, Any]) -> tuple[Repository, dict[str, Any]]:
    """Return the base and its configuration. As in peft, a path may be relative to the cwd."""
    name, subject = stated.get("base_model_name_or_path"), f"The adapter {adapter.source.name}"
    if not name or not isinstance(name, str):
        raise ModelLoadError(f"{subject} names no base model. {_BASE_ADVICE}")
    source = replace(adapter.source, name=name, revision=stated.get("revision") or None)
    try:
        base = Repository.open(source, local_folder(name))
        config = base.read_config()
        if vocabulary_file(base.folder):
            raise ModelLoadError(f"{name} is converted already.")
        if "model_type" not in config:
            raise ModelLoadError(f"{name} has no config.json with a model_type.")
        if quantized := config.get("quantization_config"):
            method = quantized.get("quant_method", "see its quantization_config")
            raise ModelLoadError(f"{name} is a quantized copy ({method}).")
    except ModelLoadError as error:
        raise ModelLoadError(f"{subject} needs its base model. {error} {_BASE_ADVICE}") from None
    return base, config


def _template_files(folder: Path) -> list[Path]:
    return [*folder.glob("chat_template.jinja"), *folder.glob(f"{TEMPLATES}/*.jinja")]


def _inline_template(folder: Path) -> Any:
    return read_json(folder / _SETTINGS).get("chat_template")


def _gather_tokenizer(adapter: Repository, base: Repository, output: Path) -> None:
    """Take the vocabulary, settings and templates from the adapter, or else from the base."""
    for repository in (adapter, base):
        repository.require_tokenizer(chats=True)
    own = adapter.folder
    has_vocabulary = any(any(own.glob(pattern)) for pattern in ("tokenizer.json", *VOCABULARIES))
    if not has_vocabulary:
        copy_small_files(base.folder, output)
    elif not (own / _SETTINGS).is_file():
        for name in (_SETTINGS, "special_tokens_map.json"):
            write_json(output / name, read_json(base.folder / name))
    copy_small_files(own, output)
    shutil.copyfile(base.folder / "config.json", output / "config.json")

    for path in _template_files(output):
        path.unlink()
    home = own if _template_files(own) or _inline_template(own) else base.folder
    (output / TEMPLATES).mkdir(exist_ok=True)
    for path in _template_files(home):
        shutil.copyfile(path, output / path.relative_to(home))
    if template := _inline_template(home):
        write_json(output / _SETTINGS, read_json(output / _SETTINGS) | {"chat_template": template})
