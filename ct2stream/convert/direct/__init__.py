"""The direct converter, which turns a checkpoint into CTranslate2's files with NumPy alone.

A function in `families` reads a configuration and returns a `Plan`. writer.py carries out any plan.
"""

from collections.abc import Mapping
from typing import Any

from ct2stream.convert.direct.checkpoint import Checkpoint
from ct2stream.convert.direct.config import Config, NotUnderstood
from ct2stream.convert.direct.declaration import Plan
from ct2stream.convert.direct.families import ENCODERS, FAMILIES
from ct2stream.convert.direct.modules import Modules
from ct2stream.convert.direct.writer import write

__all__ = [
    "ENCODERS",
    "FAMILIES",
    "Checkpoint",
    "Modules",
    "NotUnderstood",
    "Plan",
    "plan",
    "write",
]


def plan(given: Mapping[str, Any], trust_remote_code: bool, encoder: bool = False) -> Plan:
    """Raise NotUnderstood if this converter cannot handle it, or ModelLoadError if none can."""
    family = given["model_type"]
    if (declare := (ENCODERS if encoder else FAMILIES).get(family)) is None:
        raise NotUnderstood(f"its model_type is {family}")
    if trust_remote_code and "auto_map" in given:
        raise NotUnderstood("it brings its own code")
    config = Config(given)
    declared = declare(config)
    config.check_all_read()
    # A window that no context can reach is left out, since it would only slow attention down.
    if limit := declared.context_limit:
        for layer in declared.stack.layers:
            if layer.window and layer.window >= limit:
                layer.window = None
    return declared
