"""Runs transformers' batched `generate` for each line of input, and prints a line a step."""

import json
import sys

import torch
import transformers

from benchmarks.common import SMALL


class Steps(transformers.StoppingCriteria):
    def __call__(self, input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        print(flush=True)
        return torch.zeros(len(input_ids), dtype=torch.bool)


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    for line in sys.stdin:
        rows, temperature = json.loads(line)
        width, steps = max(len(ids) for ids, _ in rows), max(count for _, count in rows)
        model.generate(
            torch.tensor([[0] * (width - len(ids)) + ids for ids, _ in rows]),
            attention_mask=torch.tensor([[0] * (width - len(i)) + [1] * len(i) for i, _ in rows]),
            max_new_tokens=steps,
            min_new_tokens=steps,
            stopping_criteria=[Steps()],
            **({"do_sample": True, "temperature": temperature} if temperature else {}),
        )


if __name__ == "__main__":
    main()
