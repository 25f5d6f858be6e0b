"""Convert a tiny model of each family, stream from it, and compare log-probs with transformers.

Each runs with the accelerator and without it, and must give the same result.
"""

import argparse
import gc
import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from compare import errors_over_context, reference
from tiny_families import FAMILIES, build

import ct2stream
from ct2stream.convert import direct
from ct2stream.convert.families import is_official
from ct2stream.convert.job import Source
from ct2stream.convert.original import stated_context
from ct2stream.convert.worker import convert

PAGE = Path(__file__).parent.parent / "docs" / "families.md"
HEADER = "| Family | `model_type` | Direct | Official | Runner |\n|---|---|---|---|---|\n"
TOLERANCE = 0.002


class Outcome(NamedTuple):
    verdict: str
    details: str
    runner: str = ""  # the one that it got, if it was loaded


def check(source: Path, output: Path) -> Outcome:
    output.mkdir()
    try:
        # `convert_model` does this in a new process, which would import torch for each family.
        convert(Source(source.name, None, "float32", False, False), source, None, output)
    except ct2stream.ModelLoadError as error:
        return Outcome("refused", str(error))
    except Exception as error:
        return Outcome("**fails**: does not convert", f"{type(error).__name__}: {error}")
    original = reference(source)
    verdict, details, runner = compare(output, original)
    with mock.patch.dict(os.environ, CT2STREAM_NATIVE="0"):
        plain_verdict, plain_details, _ = compare(output, original)
    if plain_verdict != verdict:
        verdict += f"; with no accelerator, {plain_verdict}"
    return Outcome(verdict, f"{details}; with no accelerator, {plain_details}", runner)


def compare(output: Path, original: transformers.PreTrainedModel) -> Outcome:
    try:
        with ct2stream.load_sync(output, threads=1) as model:
            errors, cached = errors_over_context(model, original)
            context = model.context_length
            runner = type(model._engine.runner).__name__.removesuffix("Runner").lower()
    except ct2stream.Error as error:
        return Outcome("**fails**: converts, but does not run", str(error))
    verdict = "passes"
    if not all(error <= TOLERANCE for error in errors):
        verdict = "**fails**: converts, but log-probs differ"
    elif not cached and not original.config.is_encoder_decoder:
        verdict = "**fails**: no prefix was cached"
    elif context < (stated_context(original.config.to_dict()) or 0):
        verdict = f"passes, to {context:,} tokens"
    details = f"largest error {max(errors):.1e} in {len(errors)} tokens, context {context}"
    return Outcome(verdict, details, runner)


def check_both(name: str, scratch: Path) -> list[str]:
    source, verdicts, runners = scratch / "source", [], []
    build(name, source)
    config = json.loads((source / "config.json").read_text())
    family = config["model_type"]
    knows = {"direct": family in direct.FAMILIES, "official": is_official(family)}
    for converter in knows:
        if converter == "official":
            # The direct converter leaves any model with a setting that it does not know.
            (source / "config.json").write_text(json.dumps({**config, "unknown_setting": 1}))
        if not knows[converter]:
            verdicts.append("")
            continue
        verdict, details, runner = check(source, scratch / converter)
        manifest = scratch / converter / "ct2stream.json"
        if manifest.exists() and json.loads(manifest.read_text())["converter"] != converter:
            verdict = "left to the other"
        print(f"{name}, {converter}: {verdict} ({details})", flush=True)
        verdicts.append(verdict)
        if runner and runner not in runners:
            runners.append(runner)
    return [*verdicts, "; ".join(runners)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="default: all")
    parser.add_argument("--write", action="store_true", help=f"put the table in docs/{PAGE.name}")
    args = parser.parse_args()
    if set(args.families) - set(FAMILIES) or (args.families and args.write):
        parser.error(f"--write takes every family; otherwise choose from {list(FAMILIES)}")
    torch.set_num_threads(1)  # these models are too small for more
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    rows = []
    for name in args.families or FAMILIES:
        with tempfile.TemporaryDirectory() as scratch:
            cells = [name, f"`{FAMILIES[name][0]}`", *check_both(name, Path(scratch))]
        rows.append(f"| {' | '.join(cells)} |\n")
        gc.freeze()  # the official converter collects garbage after every layer

    introduction, _, table = PAGE.read_text().partition(HEADER)
    if args.write:
        PAGE.write_text(introduction + HEADER + "".join(rows))
    elif changed := [row for row in rows if row not in table]:
        raise SystemExit(f"These results are not those in {PAGE}:\n{''.join(changed)}")


if __name__ == "__main__":
    main()
