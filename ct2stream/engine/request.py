"""A tokenized request, as the scheduler holds it."""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from ct2stream.draft.drafter import Drafter
from ct2stream.engine.channel import Channel
from ct2stream.engine.prefixes import pack

# One level of priority is a head start of this long, so a request that has waited gets its turn.
SECONDS_PER_PRIORITY = 10.0


@dataclass(eq=False, slots=True)
class Request:
    channel: Channel
    prompt: list[int]
    # What an encoder-decoder's reply is made to start with: language tokens, then visible text.
    hidden: list[int] = field(default_factory=list)
    target_prefix: list[int] = field(default_factory=list)
    drafter: Drafter | None = None
    bulk: bool = False
    background: bool = False  # only here to build a prefix
    alone: bool = False  # a call that it shared has failed
    interrupted: bool = False  # its row was ended to go on from further ahead
    due: float = field(init=False)
    packed: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.due = time.monotonic() + SECONDS_PER_PRIORITY * self.priority
        self.packed = pack(self.prompt)

    @property
    def priority(self) -> int:
        return self.channel.settings.priority + self.bulk

    @property
    def ids(self) -> list[int]:
        """What a call starts from: the prompt, and the reply so far if this is not its first."""
        return self.prompt + self.channel.token_ids

    @property
    def min_tokens(self) -> int:
        channel = self.channel
        wanted = min(channel.settings.min_tokens, channel.max_tokens) - len(channel.token_ids)
        return wanted + len(self.hidden) if wanted > 0 else 0

    @property
    def key(self) -> Hashable:
        """Everything that the engine takes once for a whole call."""
        # Rows that may never end early can share the longest one's minimum.
        never = self.min_tokens >= self.channel.tokens_left + len(self.hidden)
        # The engine must know of the stop tokens in order to hold them off.
        minimum = self.min_tokens and (None if never else self.min_tokens, self.channel.end_ids)
        return self.channel.settings.sampling, minimum, self.alone and id(self)
