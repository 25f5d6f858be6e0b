"""Decides which sequences can share a call, and how much memory each reserves. Pure."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from ct2stream.batched.prefixes import Entry
from ct2stream.config import ModelConfig
from ct2stream.core.sequence import Sequence

# A call prefills only as far as its shortest prompt, and feeds the rest one token per step. So the
# lengths in a call may differ by at most this.
_LENGTH_SLACK = 32
# A row reserves the largest of: this share of the memory, this many tokens, and its own length. A
# reply that outgrows that restarts with a new reservation, which costs a prefill.
_SHARE, _RESERVED_STEPS = 1 / 32, 512
# A call keeps every step's logits until it ends, so a row that needs them restarts periodically.
LOGITS_BYTES, _FEWEST_STEPS = 512 * 2**20, 16


@dataclass(eq=False, slots=True)
class Row:
    """A sequence, with what it would need if it joined a call now."""

    sequence: Sequence
    static: Entry | None  # its cached prefix
    key: Hashable  # rows can share a call only if their keys are equal
    length: int
    steps: int  # the most tokens that it may generate in this call
    bytes: int
    resumable: bool  # whether it can restart at any token without changing its reply
    has_preempted: bool = False  # a call was stopped to make room for it
    # For a scored sequence: each run of tokens to feed, and the continuations that it scores.
    paths: dict[tuple[int, ...], list[int]] = field(default_factory=dict)


def cache_bytes(config: ModelConfig, tokens: int) -> int:
    """Return the size of the KV cache of a running row with this many tokens."""
    return (config.state_tokens + tokens) * config.bytes_per_token * config.cache_copies


def logits_bytes(config: ModelConfig) -> int:
    """Return the size of one row's logits in one step, doubled to allow for fragmentation."""
    return 8 * len(config.tokens)


def prefill_bytes(config: ModelConfig, length: int) -> int:
    """Return the size of the attention scores for a prompt of this length."""
    return 8 * config.heads * length**2


def make_row(
    sequence: Sequence, static: Entry | None, config: ModelConfig, memory: float, alone: bool
) -> Row:
    """`memory` is the limit for all running rows together. A row that is `alone` shares no call."""
    request, rules, length = sequence.request, sequence.rules, len(sequence.tokens)
    sampling, fewest = rules.sampling, sequence.min_remaining
    seeded = request.settings.seed is not None
    resumable = not (seeded or sampling.penalized or sampling.beam_size > 1)

    token_bytes = config.bytes_per_token * config.cache_copies
    step_bytes = logits_bytes(config) if rules.needs_logits else 0
    steps = request.remaining
    # In int8 a restart can change a reply, so a seeded one must not depend on free memory.
    if resumable or request.settings.max_tokens is None:
        share = 0 if seeded else int(_SHARE * memory / token_bytes)
        steps = min(steps, max(_RESERVED_STEPS, length, share))
    if step_bytes:
        room = LOGITS_BYTES if seeded else min(LOGITS_BYTES, memory / 4)
        steps = min(steps, max(_FEWEST_STEPS, int(room / step_bytes)))
    size = cache_bytes(config, length + steps) + prefill_bytes(config, length)
    size += (steps + _LENGTH_SLACK) * step_bytes

    # Rows that cannot end before their max_tokens can all use the largest min_tokens.
    minimum = None if fewest >= request.remaining else (fewest, len(request.output.token_ids))
    # CTranslate2 needs the end tokens in order to suppress them until min_tokens.
    ending = (minimum, request.end_ids) if fewest else request.settings.ignore_eos
    # These rows need equal lengths. CTranslate2's penalties would count the prompt tokens that it
    # feeds to a longer row, and a one-token prompt makes it stream the longer rows' prompts.
    exact = config.kind == "decoder" and (sampling.penalized or length == 1) and length
    own = sequence if alone or seeded or sequence.prefill else None
    options = sampling, ending, rules.needs_logits, rules.suppressed
    key = options, static, exact, sequence.bulk, own
    return Row(sequence, static, key, length, steps, size, resumable)


def group(first: Row, candidates: list[Row], most: int, memory: float) -> list[Row]:
    """Return `first` and the compatible rows closest to it in length, with the shortest first."""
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
