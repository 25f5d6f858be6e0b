"""Which sequences can share a call, and the memory that each takes in one. Pure."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from ct2stream.batched.prefixes import Entry
from ct2stream.config import ModelConfig
from ct2stream.core.sequence import Sequence

# A call prefills only its shortest prompt's length, and feeds the rest a token a step.
_LENGTH_SLACK = 32
# A row reserves a share of the memory, or room for this many tokens, or for as many as it has. A
# longer reply restarts to ask for more, which costs a prefill.
_SHARE, _RESERVED_STEPS = 1 / 32, 512
# A call keeps each step's logits to its end, so a row that needs them restarts now and then.
LOGITS_BYTES, _FEWEST_STEPS = 512 * 2**20, 16


@dataclass(eq=False, slots=True)
class Row:
    """A sequence, as it would take part in a call now."""

    sequence: Sequence
    static: Entry | None
    key: Hashable  # all that must be the same for the rows of a call
    length: int
    steps: int  # the most that it may take
    bytes: int
    resumable: bool  # whether it can restart at any token without changing its reply
    has_preempted: bool = False  # a call has stopped to make room for it
    # If it is scored: the tokens to feed, each with the continuations that need their logits.
    paths: dict[tuple[int, ...], list[int]] = field(default_factory=dict)


def cache_bytes(config: ModelConfig, tokens: int) -> int:
    """What a running row of so many tokens keeps."""
    return (config.state_tokens + tokens) * config.bytes_per_token * config.cache_copies


def logits_bytes(config: ModelConfig) -> int:
    """Of one row in one step. Half is lost to fragmentation."""
    return 8 * len(config.tokens)


def prefill_bytes(config: ModelConfig, length: int) -> int:
    """Attention's scores for a prompt of this length."""
    return 8 * config.heads * length**2


def make_row(
    sequence: Sequence, static: Entry | None, config: ModelConfig, memory: float, alone: bool
) -> Row:
    """`memory` is what all the running rows have between them."""
    request, rules, length = sequence.request, sequence.rules, len(sequence.tokens)
    sampling, fewest = rules.sampling, sequence.min_remaining
    seeded = request.settings.seed is not None
    resumable = not (seeded or sampling.penalized or sampling.beam_size > 1)

    token_bytes = config.bytes_per_token * config.cache_copies
    step_bytes = logits_bytes(config) if rules.needs_logits else 0
    steps = request.remaining
    # In int8 a restart can change the wording, so a seeded reply's must not depend on memory.
    if resumable or request.settings.max_tokens is None:
        share = 0 if seeded else int(_SHARE * memory / token_bytes)
        steps = min(steps, max(_RESERVED_STEPS, length, share))
    if step_bytes:
        room = LOGITS_BYTES if seeded else min(LOGITS_BYTES, memory / 4)
        steps = min(steps, max(_FEWEST_STEPS, int(room / step_bytes)))
    size = cache_bytes(config, length + steps) + prefill_bytes(config, length)
    size += (steps + _LENGTH_SLACK) * step_bytes

    # Rows that may never end early can share the longest one's minimum.
    minimum = None if fewest >= request.remaining else (fewest, len(request.output.token_ids))
    # CTranslate2 must know of the stop tokens in order to hold them off.
    ending = (minimum, request.end_ids) if fewest else request.settings.ignore_eos
    # Penalties see the prompt tokens that a longer row is fed, and only those. And a one-token
    # prompt makes CTranslate2 stream those of longer ones.
    exact = config.kind == "decoder" and (sampling.penalized or length == 1) and length
    own = sequence if alone or seeded or sequence.prefill else None
    options = sampling, ending, rules.needs_logits, rules.suppressed
    key = options, static, exact, sequence.bulk, own
    return Row(sequence, static, key, length, steps, size, resumable)


def group(first: Row, candidates: list[Row], most: int, memory: float) -> list[Row]:
    """`first`, and those nearest to its length that can share its call. The shortest come first."""
    alike = (row for row in candidates if row.key == first.key and row is not first)
    rows, shortest, longest = [first], first.length, first.length
    memory -= first.bytes
    for row in sorted(alike, key=lambda row: abs(row.length - first.length)):
        spread = max(longest, row.length) - min(shortest, row.length)
        if len(rows) < most and spread <= _LENGTH_SLACK and row.bytes <= memory:
            rows.append(row)
            shortest, longest = min(shortest, row.length), max(longest, row.length)
            memory -= row.bytes
    return sorted(rows, key=lambda row: row.length)
