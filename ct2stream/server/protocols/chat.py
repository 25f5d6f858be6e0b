"""OpenAI's chat completions."""

import ct2stream
from ct2stream.server.errors import Json
from ct2stream.server.logprobs import Describer
from ct2stream.server.protocols.choice_requests import ChatRequest
from ct2stream.server.protocols.choices import Choices, choice, usage
from ct2stream.server.site import Site


class ChatCompletion(Choices[ChatRequest]):
    def __init__(self, site: Site, body: ChatRequest) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(site, body, "chatcmpl", kind)
        self._split: bool = self.call.arguments["separate_reasoning"]

    async def whole_choice(self, index: int) -> Json:
        result = await self.streams[index].result()
        tokens, items = Describer(self.site.model), []
        if not self._split:
            message: Json = {"role": "assistant", "content": result.text}
            items = tokens.as_items(result)
        else:
            message = dict(result.message)
            if "tool_calls" in message and not message["content"]:
                message["content"] = None
            if result.logprobs:  # report only the content's log-probs, as a stream does
                async for item in self.streams[index].events():
                    if isinstance(item, ct2stream.TextDelta):
                        items += tokens.as_items(item)
        return self._last_choice(index, {"message": message}, items, result)

    async def send_choice(self, index: int) -> None:
        stream, tokens = self.streams[index], Describer(self.site.model)
        opening = choice(index, {"delta": {"role": "assistant", "content": ""}})
        if self.asked.truncate:  # a client may stop before the last chunk, which also has it
            opening["dropped_messages"] = stream.dropped_messages
        await self.send_chunk(opening)
        begun: set[int] = set()
        async for item in stream.events() if self._split else stream.chunks():
            logprobs = None
            delta: Json
            match item:
                case ct2stream.Chunk() | ct2stream.TextDelta():
                    delta = {"content": item.text}
                    logprobs = {"content": tokens.as_items(item)} if item.logprobs else None
                case ct2stream.ReasoningDelta():
                    delta = {"reasoning_content": item.text}
                case ct2stream.ToolCallDelta():
                    call: Json = {"index": item.index, "function": {"arguments": item.arguments}}
                    if item.index not in begun:  # clients concatenate a field that is sent twice
                        begun.add(item.index)
                        call |= {"id": item.id, "type": "function"}
                        call["function"]["name"] = item.name
                    delta = {"tool_calls": [call]}
                case _:
                    continue
            await self.send_chunk(choice(index, {"delta": delta}, logprobs))
        # The last chunk has the log-probs of any final tokens that produced no text.
        result = await stream.result()
        items = [] if self._split else tokens.as_items(result, tokens.described)
        await self.send_chunk(self._last_choice(index, {"delta": {}}, items, result))

    def _last_choice(
        self, index: int, content: Json, items: list[Json], result: ct2stream.Result
    ) -> Json:
        ending = choice(index, content, {"content": items} if items else None, result.finish_reason)
        if self.asked.truncate:
            ending["dropped_messages"] = result.dropped_messages
        if self.asked.separate_reasoning:  # only clients written for this server send that field
            ending["usage"] = usage([result.usage])
        return ending
