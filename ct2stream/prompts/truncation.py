"""What to leave out of a prompt that is too long."""

import bisect
import itertools
from collections.abc import Callable, Sequence

from ct2stream.chat.messages import Message


def _first_true(test: Callable[[int], bool], guess: int, last: int) -> int:
    """The smallest number that passes `test`, or else `last`. It gallops out from `guess`."""
    low, high, step = 0, last, 1
    while low <= guess < high:
        if test(guess):
            high, guess = guess, guess - step
        else:
            low, guess = guess + 1, guess + step
        step *= 2
    return bisect.bisect_left(range(last), True, low, high, key=test)


def keep_newest(
    messages: Sequence[Message],
    sizes: Sequence[int],
    length: Callable[[list[int]], float],
    room: int,
    most: int,
) -> list[int]:
    """The indices of the messages to keep, so that their `length` is within `room` if it can be.

    The last turn loses its oldest tool calls only if the length is still over `most`. Calling
    `length` is slow, so the search starts from an estimate based on the `sizes` in characters.
    """
    roles, end = [message["role"] for message in messages], len(messages)
    head = next((i for i in range(end) if roles[i] != "system"), end)

    def first_fitting(kept: list[int], starts: list[int], limit: int) -> list[int]:
        def fits(choice: int) -> bool:
            return length([*kept, *range(starts[choice], end)]) <= limit

        whole, first = length([*kept, *range(starts[0], end)]), 0
        if whole > limit:
            before = [0, *itertools.accumulate(sizes)]
            excess = (before[end] - before[starts[0]]) * (1 - limit / whole)
            guess = bisect.bisect_left(starts, before[starts[0]] + excess, key=before.__getitem__)
            first = _first_true(fits, min(guess, len(starts) - 2), len(starts) - 1)
        return [*kept, *range(starts[first], end)]

    # Only whole turns are dropped, because templates require the user to speak first.
    turns, awaited = [], False
    for place in range(end - 1, head, -1):
        if roles[place] == "user" and not awaited:
            turns.append(place)
        elif roles[place] in ("assistant", "tool", "function"):
            awaited = roles[place] != "assistant"  # a result, whose call lies further back
    turns = [head, *reversed(turns)]
    kept = first_fitting(list(range(head)), turns, room)
    last = turns[-1]
    rounds = [i for i in range(last + 1, end) if "tool_calls" in messages[i]]
    if rounds and roles[last] == "user" and length(kept) > most:
        return first_fitting([*range(head), last], rounds, room)
    return kept


def cut_ids(ids: list[int], count: int, keep_end: bool, spell: Callable[[int], bytes]) -> list[int]:
    """At most `count` ids from one end, cut between characters if that is possible."""
    if len(ids) <= count:
        return ids
    cut, step = (len(ids) - count, 1) if keep_end else (count, -1)
    for place in range(cut, cut + 4 * step, step):
        if 0 < place < len(ids) and not b"\x80" <= spell(ids[place]) < b"\xc0":
            cut = place
            break
    return ids[cut:] if keep_end else ids[:cut]
