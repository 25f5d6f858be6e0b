"""Merging a LoRA adapter into its base, for each of the two converters."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from ct2stream.convert.direct import Checkpoint, Plan
from ct2stream.convert.direct.checkpoint import short_name
from ct2stream.convert.direct.place import to_float
from ct2stream.convert.lora import Lora


class Misfit(Exception):
    """The adapter does not fit this base. The message says why."""


def _check(lora: Lora, name: str, shape: tuple[int, ...], transposed: bool) -> None:
    """`shape` is that of the base's tensor. A `transposed` one is stored inputs first."""
    shapes = [lora.replacements[name].shape] if name in lora.replacements else []
    if update := lora.updates.get(name):
        shapes.append(update.shape[::-1] if transposed else update.shape)
    for own in shapes:
        if own != shape:
            raise Misfit(f"its {name} has the shape {own}, and the base's has {shape}")


def check_fit(lora: Lora, plan: Plan) -> None:
    """Check the adapter's names and shapes against the plan, without the base's weights."""
    weights = {name: weight for weight in plan.weights for name in weight.names}
    for name in lora.names:
        if weight := weights.get(name):
            _check(lora, name, weight.shape, weight.transposed)
        elif not re.fullmatch(plan.unused, name):
            raise Misfit(f"the base has no tensor {name}")


def _tied_names(plan: Plan, checkpoint: Checkpoint) -> list[str]:
    """List the embeddings and the tensors tied to them. As in transformers, those must be equal."""
    first = checkpoint.find(plan.stack.tensors["embeddings"].names)
    if first is None:
        return []
    tables = [plan.stack.tensors.get(role) for role in ("embeddings", "output")]
    names = {name for table in tables if table and first in table.names for name in table.names}
    others = [
        name
        for name in sorted(names - {first})
        if name not in checkpoint.places
        or all(map(np.array_equal, checkpoint.places[name].view(), checkpoint.places[first].view()))
    ]
    return [first, *others]


def merge_into_checkpoint(lora: Lora, plan: Plan, checkpoint: Checkpoint) -> None:
    """Merge for the direct converter. Nothing is computed until the writer reads a tensor."""
    tied = _tied_names(plan, checkpoint)
    for name in tied[1:]:
        checkpoint.put(name, checkpoint.places[tied[0]])
    for name in {*lora.replacements, *tied}:
        if replacement := lora.replacement(name, tied):
            checkpoint.put(name, replacement)
    checkpoint.updates = lora.updates
    # peft does not save BART's output bias when tokens are added, so the base's may be too short.
    # If it is all zeros it can be dropped, since the plan's default is zeros too.
    bias = checkpoint.places.get("final_logits_bias")
    if bias and not bias.view().any():
        del checkpoint.places["final_logits_bias"]


def merge_into_model(lora: Lora, model: Any, whole: bool) -> None:
    """Merge for the official converter. A model that is not `whole` has only its first layers."""
    import torch
    from transformers.pytorch_utils import Conv1D

    shapes = {path: tensor.shape for path, tensor in model.state_dict().items()}
    if lora.vocabulary_size not in (None, model.get_input_embeddings().num_embeddings):
        model.resize_token_embeddings(lora.vocabulary_size, mean_resizing=False)
    sharing = defaultdict(list)
    for path, tensor in model.state_dict(keep_vars=True).items():
        sharing[id(tensor)].append(path)
    unmerged = set(lora.names)
    for paths in sharing.values():
        tied = [short_name(path) for path in paths]
        for path, name in zip(paths, tied, strict=True):
            parent, _, attribute = path.rpartition(".")
            module = model.get_submodule(parent)
            tensor, transposed = getattr(module, attribute), isinstance(module, Conv1D)
            _check(lora, name, tuple(tensor.shape), transposed)
            unmerged.discard(name)
            replacement, update = lora.replacement(name, tied), lora.updates.get(name)
            if not replacement and tensor.shape != shapes[path] and attribute == "weight":
                raise Misfit(f"it changes the size of the vocabulary, but has no {name}")
            if replacement or update:
                # It stays in float32, since half precision would round a small change away.
                values = tensor.float()
                if replacement:
                    values = torch.tensor(to_float(replacement.view()))
                if update:
                    change = torch.from_numpy(update.read())
                    values = values + (change.T if transposed else change)
                setattr(module, attribute, torch.nn.Parameter(values))
    if whole and unmerged:
        raise Misfit(f"the base has no tensor {min(unmerged)}")
