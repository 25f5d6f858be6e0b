"""The reply of OpenAI's Responses API."""

import itertools
import json
import secrets
import time
from typing import Any

import ct2stream
from ct2stream.server.errors import ApiError, Json
from ct2stream.server.logprobs import Describer
from ct2stream.server.protocols.blocks import Blocks, ContentBlock, Delta
from ct2stream.server.protocols.response_request import ResponseRequest
from ct2stream.server.protocols.response_tools import custom_input
from ct2stream.server.site import Site

# For each kind of block: the prefix of its item's id, and that of its events' types.
_NAMES = {
    "text": ("msg", "response.output_text"),
    "reasoning": ("rs", "response.reasoning_text"),
    "call": ("fc", "response.function_call_arguments"),
    "custom": ("ctc", "response.custom_tool_call_input"),
}


class Response(Blocks[ResponseRequest]):
    def __init__(self, site: Site, body: ResponseRequest) -> None:
        super().__init__(site, body)
        self._id, self._created = secrets.token_hex(12), int(time.time())
        self._numbers = itertools.count()
        self._tokens = Describer(site.model)
        self._logprobs: list[Json] = []  # of the open block
        self._output: list[Json] = []

    def holds(self, name: str) -> bool:
        return self.asked.toolbox.is_custom(name)  # partial free text looks complete

    def keep_alive(self) -> bytes:
        """Codex ignores SSE comments when it times out an idle stream, so send a real event."""
        response = self._response("in_progress", output=[])
        return self.encode([{"type": "response.in_progress", "response": response}])

    def encode(self, events: list[Json]) -> bytes:
        return super().encode([{**one, "sequence_number": next(self._numbers)} for one in events])

    def began(self) -> list[Json]:
        response = self._response("in_progress")
        return [{"type": f"response.{s}", "response": response} for s in ("created", "in_progress")]

    def opened(self, block: ContentBlock) -> list[Json]:
        self._logprobs = []
        item = self._item(block, "in_progress")
        events = [{"type": "response.output_item.added", "output_index": block.index, "item": item}]
        if block.kind != "call":
            events.append(self._event(block, "response.content_part.added", part=self._part(block)))
        return events

    def grew(self, block: ContentBlock, delta: Delta) -> list[Json]:
        piece = self._input(block) if self._is_custom(block) else block.pieces[-1]
        growth = self._event(block, f"{self._names(block)[1]}.delta", delta=piece)
        if isinstance(delta, ct2stream.TextDelta):
            growth["logprobs"] = self._tokens.as_items(delta)
            self._logprobs += growth["logprobs"]
        return [growth]

    def closed(self, block: ContentBlock, cut: bool) -> list[Json]:
        done = f"{self._names(block)[1]}.done"
        if self._is_custom(block):
            cut, events = False, [self._event(block, done, input=self._input(block))]
        elif block.kind == "call":
            cut, name = block.call is None, self.asked.toolbox.address(block.name)["name"]
            events = [self._event(block, done, name=name, arguments=block.text)]
        else:
            scores = {"logprobs": self._logprobs} if block.kind == "text" else {}
            events = [
                self._event(block, done, text=block.text, **scores),
                self._event(block, "response.content_part.done", part=self._part(block)),
            ]
        item = self._item(block, "incomplete" if cut else "completed")
        self._output.append(item)
        last = {"type": "response.output_item.done", "output_index": block.index, "item": item}
        return [*events, last]

    def ended(self, result: ct2stream.Result) -> list[Json]:
        response = self.final(result)
        return [{"type": f"response.{response['status']}", "response": response}]

    def final(self, result: ct2stream.Result) -> Json:
        counts = result.usage
        # The library does not say where the reasoning ended, so its text is counted again.
        reasoning = self.site.model.count_tokens(result.reasoning) if result.reasoning else 0
        usage = {
            "input_tokens": counts.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": counts.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": counts.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": min(reasoning, counts.completion_tokens)},
            "total_tokens": counts.total_tokens,
        }
        if result.finish_reason == "length":
            reason = {"reason": "max_output_tokens"}
            return self._response("incomplete", usage=usage, incomplete_details=reason)
        return self._response("completed", usage=usage, completed_at=int(time.time()))

    def error_events(self, error: ApiError) -> bytes:
        details = error.for_openai()["error"]
        failed = self._response("failed", error={"code": "server_error", "message": str(error)})
        return self.encode(
            [
                # The SDK raises only for a nested `error`, but its types describe flat fields.
                {**details, "type": "error", "error": details},
                {"type": "response.failed", "response": failed},
            ]
        )

    def _response(self, status: str, **fields: Any) -> Json:
        body = self.asked
        echoed = {"tool_choice", "text", "reasoning"}
        tools = [t.model_dump(exclude_unset=True) for t in body.tools if t.type != "hosted"]
        usual = {"tools": tools, "tool_choice": "auto", "text": {"format": {"type": "text"}}}
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self.site.name,
            "status": status,
            "output": self._output,
            **dict.fromkeys(["error", "incomplete_details", "usage", "previous_response_id"]),
            **usual,
            **body.model_dump(include=echoed, by_alias=True, exclude_unset=True),
            "instructions": body.instructions,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls,
            "truncation": body.truncation,
            "max_output_tokens": self.options.get("max_tokens"),
            "temperature": self.options.get("temperature"),
            "top_p": self.options.get("top_p"),
            "store": False,
            **fields,
        }

    def _item_id(self, block: ContentBlock) -> str:
        return f"{self._names(block)[0]}_{self._id}{block.index}"

    def _is_custom(self, block: ContentBlock) -> bool:
        return block.kind == "call" and self.holds(block.name)

    def _names(self, block: ContentBlock) -> tuple[str, str]:
        return _NAMES["custom" if self._is_custom(block) else block.kind]

    def _input(self, block: ContentBlock) -> str:
        return custom_input(json.loads(block.text)) if block.pieces else ""

    def _event(self, block: ContentBlock, kind: str, **fields: Any) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        part = {} if block.kind == "call" else {"content_index": 0}
        return {"type": kind, **place, **part, **fields}

    def _part(self, block: ContentBlock) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        scores = list(self._logprobs)
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": scores}

    def _item(self, block: ContentBlock, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            item |= {"call_id": block.call_id, **self.asked.toolbox.address(block.name)}
            if self._is_custom(block):
                return {"type": "custom_tool_call", **item, "input": self._input(block)}
            return {"type": "function_call", **item, "arguments": block.text}
        content = [] if status == "in_progress" else [self._part(block)]
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}
