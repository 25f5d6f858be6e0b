"""What responses and messages share: one reply as a series of blocks that open and close."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import ct2stream
from ct2stream.server.body import Generation
from ct2stream.server.conversation import Conversation
from ct2stream.server.errors import Json
from ct2stream.server.exchange import Exchange
from ct2stream.server.site import Site
from ct2stream.sse import event

B = TypeVar("B", bound=Generation)
Delta = ct2stream.TextDelta | ct2stream.ReasoningDelta | ct2stream.ToolCallDelta


@dataclass(slots=True)
class Block:
    kind: Literal["text", "reasoning", "call"]
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    call: ct2stream.ToolCall | None = None  # once it is whole

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Blocks(Exchange[B]):
    """A protocol gives the events of each step. The last holds what `final` gives unstreamed."""

    def __init__(self, site: Site, body: B, conversation: Conversation, truncate: Any) -> None:
        arguments = {"truncate": truncate, **conversation.chat_arguments()}
        super().__init__(site, body, site.model.chat, [conversation.messages], **arguments)
        self.blocks: list[Block] = []

    def began(self) -> list[Json]:
        raise NotImplementedError

    def opened(self, block: Block) -> list[Json]:
        raise NotImplementedError

    def grew(self, block: Block, delta: Delta) -> list[Json]:
        raise NotImplementedError

    def closed(self, block: Block, cut: bool) -> list[Json]:
        """`cut` says that the reply's limit ended it."""
        raise NotImplementedError

    def ended(self, result: ct2stream.Result) -> list[Json]:
        raise NotImplementedError

    def final(self, result: ct2stream.Result) -> Json:
        raise NotImplementedError

    def encode(self, events: list[Json]) -> bytes:
        return b"".join(event(one, one["type"]) for one in events)

    async def reply(self, results: list[ct2stream.Result]) -> Json:
        async for item in self.streams[0].events():
            self._take(item)
        self._close(results[0].finish_reason == "length")
        return self.final(results[0])

    async def send_events(self) -> None:
        await self.write(self.encode(self.began()))
        async for item in self.streams[0].events():
            if events := self._take(item):
                await self.write(self.encode(events))
        result = await self.streams[0].result()
        closing = self._close(result.finish_reason == "length")
        await self.write(self.encode(closing + self.ended(result)))

    def _take(self, item: Delta | ct2stream.ToolCall) -> list[Json]:
        index = len(self.blocks)
        match item:
            case ct2stream.TextDelta():
                block, piece = Block("text", index), item.text
            case ct2stream.ReasoningDelta():
                block, piece = Block("reasoning", index), item.text
            case ct2stream.ToolCallDelta():
                block, piece = Block("call", index, item.id, item.name), item.arguments
            case ct2stream.ToolCall():
                next(b for b in reversed(self.blocks) if b.call_id == item.id).call = item
                return []
        events = []
        last = self.blocks[-1] if self.blocks else None
        if last is not None and (last.kind, last.call_id) == (block.kind, block.call_id):
            block = last
        else:
            events = self._close(False)
            self.blocks.append(block)
            events += self.opened(block)
        block.pieces.append(piece)
        return events + self.grew(block, item) if piece else events

    def _close(self, cut: bool) -> list[Json]:
        return self.closed(self.blocks[-1], cut) if self.blocks else []
