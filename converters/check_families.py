"""Convert a tiny model of each family, stream from it, and compare log-probs with transformers."""

import argparse
import json
import random
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import transformers
from compare import logprob_errors
from tiny_families import FAMILIES, VOCABULARY, build

import ct2stream

PAGE = Path(__file__).parent.parent / "docs" / "families.md"
HEADER = "| Family | `model_type` | Converter | Result |\n|---|---|---|---|\n"
TOLERANCE = 0.002


def check(source: Path, conversion: "Future[Path]") -> tuple[str, str, str]:
    """The converter that was used, the result, and the details behind it."""
    try:
        folder = conversion.result()
    except ct2stream.ModelLoadError as error:
        why = "disagrees with transformers" if "disagrees" in str(error) else "cannot be converted"
        return "official", f"**fails**: {why}, so it is refused", str(error)
    converter = json.loads((folder / "ct2stream.json").read_text())["converter"]
    draw = random.Random(0)
    prompts = [[draw.randrange(4, VOCABULARY - 1) for _ in range(n)] for n in (10, 15, 61)]
    try:
        with ct2stream.load_sync(folder) as model:
            results = model.generate_batch(prompts, max_tokens=12, logprobs=True).results()
    except ct2stream.Error as error:
        return converter, "**fails**: converts, but does not run", str(error)
    pairs = zip(prompts, results, strict=True)
    errors = [error for prompt, result in pairs for error in logprob_errors(source, prompt, result)]
    error = max(errors)
    verdict = "passes" if error <= TOLERANCE else "**fails**: converts, but log-probs differ"
    return converter, verdict, f"largest error {error:.1e} in {len(errors)} tokens"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="default: all")
    parser.add_argument("--write", action="store_true", help=f"put the table in docs/{PAGE.name}")
    args = parser.parse_args()
    if set(args.families) - set(FAMILIES) or (args.families and args.write):
        parser.error(f"--write takes every family; otherwise choose from {list(FAMILIES)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    rows = []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        jobs = []
        for index, name in enumerate(args.families or FAMILIES):
            source, output = Path(scratch, f"{index}"), Path(scratch, f"{index}-converted")
            build(name, source)
            options = {"quantization": "float32", "progress": False}
            jobs.append(
                (name, source, pool.submit(ct2stream.convert_model, source, output, **options))
            )
        for name, source, conversion in jobs:
            converter, verdict, details = check(source, conversion)
            rows.append(f"| {name} | `{FAMILIES[name][0]}` | {converter} | {verdict} |\n")
            print(f"{name}: {verdict} ({converter}; {details})", flush=True)

    introduction, _, table = PAGE.read_text().partition(HEADER)
    if args.write:
        PAGE.write_text(introduction + HEADER + "".join(rows))
    elif changed := [row for row in rows if row not in table]:
        raise SystemExit(f"These results are not those in {PAGE}:\n{''.join(changed)}")


if __name__ == "__main__":
    main()
