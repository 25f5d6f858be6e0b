"""How many of JSONSchemaBench's schemas are accepted, and whether their grammars can be finished.

    python -m benchmarks.schema_coverage PATH/jsonschemabench/data --seed 1

No model runs: each accepted schema is followed by seeded random tokens of a real tokenizer.
"""

import argparse
import json
import logging
import random
import sys
from collections import Counter
from pathlib import Path

import jsonschema
import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download
from referencing import Registry

from ct2stream import ConstraintError
from ct2stream.constraints.checking import Checker
from ct2stream.constraints.constraint import check_constraint
from ct2stream.constraints.grammars import GrammarMatcher, Grammars
from ct2stream.constraints.validation import Postcondition
from ct2stream.text.encoder import TextEncoder
from ct2stream.text.vocabulary import Vocabulary

MODEL, END, MOST_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 400


def sample(folder: Path, count: int, seed: int, unlike: int | None) -> list[Path]:
    paths = sorted(folder.rglob("*.json"))
    seen = set() if unlike is None else set(sample(folder, count, unlike, None))
    return random.Random(seed).sample([path for path in paths if path not in seen], count)


def wander(
    matcher: GrammarMatcher, vocabulary: Vocabulary, marks: np.ndarray, seed: str
) -> str | None:
    """It favours tokens with punctuation, so that strings end. None if it is cut."""
    draw, tokens = random.Random(seed), []
    while not matcher.finished:
        if len(tokens) > MOST_TOKENS:
            return None
        mask = matcher.mask()
        favoured = mask & marks if draw.random() < 0.5 else mask
        tokens.append(int(draw.choice(np.flatnonzero(favoured if favoured.any() else mask))))
        matcher.commit(tokens[-1])
    return b"".join(vocabulary.bytes(token) for token in tokens if token != END).decode()


def passes(checker: Checker, condition: Postcondition, text: str) -> bool:
    try:
        checker.validation.validate(condition, text)
    except ConstraintError:
        return False
    return True


def fits(schema: dict, text: str) -> bool:
    """By jsonschema alone, on the schema as it was given."""
    validator = jsonschema.validators.validator_for(schema, jsonschema.Draft7Validator)
    return bool(validator(schema, registry=Registry()).is_valid(json.loads(text)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--unlike", type=int, help="leave out the sample of this seed")
    given = parser.parse_args()
    logging.getLogger("ct2stream").setLevel(logging.ERROR)

    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    vocabulary, checker, counts = Vocabulary(tokenizer), Checker(sys.executable), Counter[str]()
    grammars = Grammars(vocabulary, TextEncoder(tokenizer).encode, vocabulary.size)
    marks = np.array([vocabulary.bytes(i) in b'" , } ]'.split() for i in range(vocabulary.size)])
    for path in sample(given.folder, given.count, given.seed, given.unlike):
        schema, failure, note = json.loads(path.read_bytes()), "refused", ""
        try:
            constraint = check_constraint(json_schema=schema)
            checked = checker.checked(constraint.lark, constraint.option)
            assert checked is not None
            matcher = grammars.matcher(checked.lark, [END])
            condition = checked.postconditions.get(None)
            loosened = condition and condition.loosened
            counts["accepted, and loosened" if loosened else "accepted whole"] += 1
            failure = "walk: died"
            text = wander(matcher, vocabulary, marks, path.name)
            outcome = "walk: cut"
            if text is not None:
                passed = condition is None or passes(checker, condition, text)
                outcome = "walk: valid" if passed else "walk: refused at its end"
                if passed != fits(schema, text):
                    outcome, note = f"{outcome}, but jsonschema disagrees", text
        except ConstraintError as error:
            outcome, note = failure, str(error)
        except Exception as error:  # jsonschema cannot read some schemas as they are
            outcome, note = "walk: not judged", repr(error)
        counts[outcome] += 1
        if note:
            print(f"{path.parent.name}/{path.name}: {outcome}: {note!r:.260}", flush=True)
    for outcome, count in sorted(counts.items()):
        print(f"{outcome}: {count} ({count / given.count:.1%})")
    checker.close()


if __name__ == "__main__":
    main()
