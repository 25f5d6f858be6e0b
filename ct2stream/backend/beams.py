"""Beam search, which the engine cannot stream. Its results are told as steps afterwards."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple


class BeamStep(NamedTuple):
    """What is read of a `GenerationStepResult`."""

    batch_id: int
    step: int
    token: str
    token_id: int
    is_last: bool
    log_prob: None = None


def replay(
    replies: Sequence[Sequence[str]], ids: Mapping[str, int], on_step: Callable[[BeamStep], bool]
) -> None:
    live, step = dict(enumerate(replies)), 0
    while live := {row: reply for row, reply in live.items() if step < len(reply)}:
        for row, reply in list(live.items()):
            if on_step(BeamStep(row, step, reply[step], ids[reply[step]], step == len(reply) - 1)):
                del live[row]
        step += 1
