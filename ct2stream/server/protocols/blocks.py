"""The base of Responses and Messages, which send a reply as blocks that open, grow and close."""

import json
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

import ct2stream
from ct2stream.server.errors import Json
from ct2stream.server.exchange import Exchange
from ct2stream.server.generation import Generation
from ct2stream.server.site import Site
from ct2stream.sse import event

B = TypeVar("B", bound=Generation)
Delta = ct2stream.TextDelta | ct2stream.ReasoningDelta | ct2stream.ToolCallDelta


@dataclass(slots=True)
class ContentBlock:
    kind: Literal["text", "reasoning", "call"]
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    call: ct2stream.ToolCall | None = None  # set once the call is complete

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Blocks(Exchange[B]):
    """A protocol implements the events for each step, and `final` for the complete reply."""

    def __init__(self, site: Site, body: B) -> None:
        super().__init__(site, body)
        self.blocks: list[ContentBlock] = []
        self._held: list[ct2stream.ToolCallDelta] = []

    def holds(self, name: str) -> bool:
        """Whether this tool's calls are buffered until complete, and sent as text if broken.

        That is needed where a client could mistake a partial call for a complete one, and run it.
        """
        raise NotImplementedError

    def began(self) -> list[Json]:
        raise NotImplementedError

    def opened(self, block: ContentBlock) -> list[Json]:
        raise NotImplementedError

    def grew(self, block: ContentBlock, delta: Delta) -> list[Json]:
        raise NotImplementedError

    def closed(self, block: ContentBlock, cut: bool) -> list[Json]:
        """`cut` is true if the token limit ended the block."""
        raise NotImplementedError

    def ended(self, result: ct2stream.Result) -> list[Json]:
        raise NotImplementedError

    def final(self, result: ct2stream.Result) -> Json:
        raise NotImplementedError

    def encode(self, events: list[Json]) -> bytes:
        return b"".join(event(one, one["type"]) for one in events)

    async def reply(self) -> Json:
        result = await self.streams[0].result()
        async for item in self.streams[0].events():
            self._take(item)
        self._finish(result)
        return self.final(result)

    async def send_events(self) -> None:
        await self.write(self.encode(self.began()))
        async for item in self.streams[0].events():
            if events := self._take(item):
                await self.write(self.encode(events))
        result = await self.streams[0].result()
        await self.write(self.encode(self._finish(result) + self.ended(result)))

    def _finish(self, result: ct2stream.Result) -> list[Json]:
        return self._release() + self._close(result.finish_reason == "length")

    def _take(self, item: ct2stream.Event) -> list[Json]:
        """Add one of the library's events to the blocks, and return the protocol's events."""
        if isinstance(item, ct2stream.ToolCall):
            events = self._release(item)
            self.blocks[-1].call = item
            return events
        if not isinstance(item, ct2stream.ToolCallDelta) or not self.holds(item.name):
            return self._release() + self._add(item)
        events = self._release() if self._held and self._held[0].id != item.id else []
        self._held.append(item)
        return events

    def _release(self, whole: ct2stream.ToolCall | None = None) -> list[Json]:
        """Send the buffered call: as a call if it is `whole`, and otherwise as text."""
        if not self._held:
            return []
        first, text = self._held[0], "".join(delta.arguments for delta in self._held)
        self._held = []
        if whole is None:
            name = json.dumps(first.name, ensure_ascii=False)
            return self._add(ct2stream.TextDelta(f'{{"name": {name}, "arguments": {text}'))
        return self._add(replace(first, arguments=text))

    def _add(self, item: Delta) -> list[Json]:
        index = len(self.blocks)
        match item:
            case ct2stream.TextDelta():
                block, piece = ContentBlock("text", index), item.text
            case ct2stream.ReasoningDelta():
                block, piece = ContentBlock("reasoning", index), item.text
            case ct2stream.ToolCallDelta():
                block, piece = ContentBlock("call", index, item.id, item.name), item.arguments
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
