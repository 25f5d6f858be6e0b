"""The worker process, which downloads a model, chooses a converter and completes the folder."""

import importlib.metadata
import importlib.util
import os
import pickle
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ct2stream._version import __version__
from ct2stream.convert import direct, families
from ct2stream.convert.encoder_folder import EncoderFolder, write_head
from ct2stream.convert.faults import check_faults, likely_faults, text_config, unconvertible
from ct2stream.convert.files import (
    CHECKPOINTS,
    HEAD,
    MODULES,
    WEIGHTS,
    copy_small_files,
    read_json,
    read_manifest,
    vocabulary_file,
    write_json,
)
from ct2stream.convert.folder import ModelFolder
from ct2stream.convert.job import WRONG_KIND, Source
from ct2stream.convert.loss import describe_loss, loss_name
from ct2stream.convert.manifest import COMPLETE, write_manifest
from ct2stream.convert.merging import check_fit, merge_into_checkpoint
from ct2stream.convert.parts import Parts, open_parts
from ct2stream.convert.repository import Repository
from ct2stream.convert.staging import link_or_copy, write_error
from ct2stream.convert.tokenizer import (
    declared_context,
    for_conversion,
    has_tokenizer,
    open_given,
    open_tokenizer,
    vocabulary_digest,
)
from ct2stream.errors import ModelKindError, ModelLoadError
from ct2stream.generation_config import KEYS
from ct2stream.text.vocabulary import Vocabulary


def main(
    parent: int, source: dict[str, Any], local: str | None, fingerprint: str | None, output: str
) -> None:
    """Convert and exit. Standard output carries only the reason for a failure."""
    report = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    os.dup2(2, 1)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    message, status = "", 1
    try:
        convert(Source(**source), Path(local) if local else None, fingerprint, Path(output))
    except ModelLoadError as error:
        message, status = str(error), WRONG_KIND if isinstance(error, ModelKindError) else 1
    except Exception as error:
        message = f"Cannot convert {source['name']}: {type(error).__name__}: {error}"
        if isinstance(error, OSError) and error.errno:
            message = str(write_error(Path(error.filename or output).parent, error))
    report.write(" ".join(message.split())[:2000])
    report.close()
    sys.stderr.flush()
    os._exit(status if message else 0)


def _exit_with(parent: int) -> None:
    """Exit when the parent does. On Windows, waiting on a pipe could hang the loading of a DLL."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)
    os._exit(1)


def convert(source: Source, local: Path | None, fingerprint: str | None, output: Path) -> None:
    """Convert in this process. `local` is the source's folder, or None for a Hub model."""
    repository = Repository.open(source, local)
    with open_parts(repository) as parts:
        details = _write_model(source, parts, output)
    if parts.base_origin:
        details["base"] = parts.base_origin
    versions = {"ct2stream": __version__}
    for name in ("ctranslate2", "transformers", "tokenizers"):
        versions[name] = importlib.metadata.version(name)
    manifest = {
        **repository.origin,
        "fingerprint": fingerprint,
        COMPLETE: True,
        **details,
        "versions": versions,
    }
    write_manifest(output, manifest)
    loss = None if "copied" in details else details[loss_name(details["quantization"])]
    if source.progress and loss is not None:
        print(f"{describe_loss(source.name, read_manifest(output))}.", file=sys.stderr)


def _write_model(source: Source, parts: Parts, output: Path) -> dict[str, Any]:
    """Write the model, and return the details for its manifest."""
    base, folder = parts.base, parts.base.folder
    encoder = families.is_encoder(source, parts.holder(MODULES).folder, parts.config)
    if vocabulary_file(folder) and base.remote:  # The repository is converted already.
        base.require("*.json", "*.txt", f"*{HEAD}")
        source.check_stored(read_manifest(folder))
        base.require_tokenizer(chats=not encoder)
        base.fetch_weights([WEIGHTS])
        # Opening the folder refuses a model that is damaged, or from a later release.
        (EncoderFolder if encoder else ModelFolder)(folder, source.name)
        return _copy(folder, output)
    family = families.check(base.source, folder, parts.config, encoder)
    if encoder:
        source.refuse_int4("an encoder reads many tokens at once, so it would be no faster")
        return _from_encoder(source, parts, output) | {"family": family}
    return _from_generator(source, parts, output) | {"family": family}


def _copy(folder: Path, output: Path) -> dict[str, Any]:
    copy_small_files(folder, output)
    link_or_copy((folder / WEIGHTS).resolve(), output / WEIGHTS)
    earlier = read_manifest(folder)
    names = ("quantization", loss_name(earlier.get("quantization")), "context_length", "family")
    kept = {name: earlier.get(name) for name in names}
    if "context_limit" in earlier:
        kept["context_limit"] = earlier["context_limit"]
    return {**kept, "converter": earlier.get("converter", "none"), "copied": True}


def _announce(source: Source) -> str:
    quantization = source.quantization or "int8"
    if source.progress:
        print(f"Converting {source.name} to {quantization}...", file=sys.stderr)
    return quantization


def _block_torch() -> None:
    """Keep transformers from importing torch, which the direct converter does not need."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def _plan(source: Source, parts: Parts, encoder: bool = False) -> direct.Plan:
    plan = direct.plan(parts.config, source.trust_remote_code, encoder)
    if parts.lora:
        check_fit(parts.lora, plan)
    return plan


def _checkpoint(parts: Parts, plan: direct.Plan | None) -> direct.Checkpoint:
    checkpoint = direct.Checkpoint(parts.base.folder)
    if plan:
        if parts.lora:
            merge_into_checkpoint(parts.lora, plan, checkpoint)
        plan.check(checkpoint)
    return checkpoint


def _from_encoder(source: Source, parts: Parts, output: Path) -> dict[str, Any]:
    holder = parts.holder(MODULES)
    try:
        plan = _plan(source, parts, encoder=True)
        modules = direct.Modules.read(holder.folder, parts.config, plan.stack, holder.require)
        parts.base.require_tokenizer(chats=False)
        if not has_tokenizer(parts.tokenizer_folder):
            raise _no_tokenizer(source)
        parts.base.fetch_weights(CHECKPOINTS)
        for subfolder in modules.weight_folders:
            holder.fetch_weights(CHECKPOINTS, subfolder)
        checkpoint = _checkpoint(parts, plan)
        head = modules.head(checkpoint)
    except direct.NotUnderstood as reason:
        raise _refusal(source, reason, families.generating_hint(parts.config)) from None
    _block_torch()
    quantization = _announce(source)
    tokenizer = open_tokenizer(parts.tokenizer_folder, source.trust_remote_code)
    loss = direct.write(plan, checkpoint, tokenizer, output, quantization, source.progress)
    tokenizer.save_pretrained(output)
    if not (output / "tokenizer.json").is_file():
        raise _refusal(source, f"its {type(tokenizer).__name__} has no tokenizer.json")
    types = plan.stack.tensors.get("token_types")
    marked = "token_type_ids" in tokenizer.model_input_names and bool(types and types.count > 1)
    modules.settings.token_types = marked and modules.settings.task == "rerank"
    write_head(output, modules.settings, head)
    lengths = (modules.max_length or declared_context(tokenizer), plan.context_length)
    return {
        "quantization": quantization,
        loss_name(quantization): loss,
        "context_length": min(filter(None, lengths)),
        "context_limit": plan.context_length,
        "converter": "direct",
    }


def _from_generator(source: Source, parts: Parts, output: Path) -> dict[str, Any]:
    config = parts.config
    plan: direct.Plan | None = None
    try:
        plan = _plan(source, parts)
    except direct.NotUnderstood as reason:
        _require_official(source, config, reason)
    parts.base.require_tokenizer(chats=True)
    has_own = has_tokenizer(parts.tokenizer_folder)
    if not has_own and source.tokenizer is None:
        raise _no_tokenizer(source, ", or give tokenizer= a folder or Hub id that has one")
    holder = parts.holder("generation_config.json")
    holder.require("generation_config.json")
    parts.base.fetch_weights(CHECKPOINTS)
    try:
        checkpoint = _checkpoint(parts, plan)
    except direct.NotUnderstood as reason:
        _require_official(source, config, reason)
        plan = None

    quantization = _announce(source)
    if plan:
        _block_torch()
    if has_own:
        tokenizer, digest = open_tokenizer(parts.tokenizer_folder, source.trust_remote_code), None
    else:
        given = open_given(pickle.loads(bytes.fromhex(source.tokenizer)), source.trust_remote_code)
        digest, tokenizer = vocabulary_digest(given), for_conversion(given, config)
    if plan:
        loss = direct.write(plan, checkpoint, tokenizer, output, quantization, source.progress)
        context_length = plan.context_length or declared_context(tokenizer)
        limit = plan.context_limit
    else:
        from ct2stream.convert.official import convert_officially

        context_length, limit, loss = convert_officially(
            source, parts.base.folder, tokenizer, output, quantization, parts.lora
        )
    if has_own:
        tokenizer.save_pretrained(output)
    generation = read_json(holder.folder / "generation_config.json")
    inherited = {
        name: section[name]
        for section in (text_config(config), config)
        for name in KEYS
        if section.get(name) is not None
    }
    write_json(output / "generation_config.json", generation or inherited)
    ModelFolder(output).check_tokenizer(Vocabulary(tokenizer))
    return {
        "quantization": quantization,
        loss_name(quantization): loss,
        "context_length": context_length and min(context_length, limit or context_length),
        "context_limit": limit,
        "converter": "direct" if plan else "official",
        "tokenizer": digest,
    }


def _no_tokenizer(source: Source, hint: str = "") -> ModelLoadError:
    return ModelLoadError(
        f"{source.name} has no tokenizer. Save one beside the weights with save_pretrained{hint}."
    )


def _refusal(source: Source, reason: object, hint: str = "") -> ModelLoadError:
    return ModelLoadError(f"{source.name} cannot be converted: {reason}. Use another model.{hint}")


def _require_official(source: Source, config: dict[str, Any], reason: Exception) -> None:
    """Refuse the model unless the official converter can take over from the direct one."""
    if not families.is_official(config["model_type"]):
        raise _refusal(source, reason)
    if feature := unconvertible(config):
        raise _refusal(source, f"{reason}, and CTranslate2's converter has no {feature}")
    check_faults([fault for fault in likely_faults(config) if not fault.patch], source.name, None)
    source.refuse_int4(f"{reason}, so it needs CTranslate2's own converter, which has no int4")
    text = text_config(config)
    size = 4 * text.get("vocab_size", 0) * text.get("hidden_size", 0)
    if source.quantization == "float32" and size >= 2**32:
        raise ModelLoadError(
            f"In float32, the embeddings of {source.name} take {size / 2**30:.1f} GiB, and "
            "CTranslate2 allows at most 4 GiB per tensor. Use a smaller type, such as bfloat16."
        )
    # Our checks of that converter need configurations in the layout of transformers 5.
    is_old = importlib.metadata.version("transformers").startswith("4.")
    if is_old or importlib.util.find_spec("torch") is None:
        raise ModelLoadError(
            f"{source.name} needs CTranslate2's own converter ({reason}), and that needs torch and "
            "transformers 5. Run: pip install torch 'transformers>=5,<6'"
        )
