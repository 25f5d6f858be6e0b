"""vLLM's /tokenize and /detokenize."""

from starlette.responses import Response

from ct2stream.server.body import Body
from ct2stream.server.errors import ApiError
from ct2stream.server.protocols.choice_requests import ChatFields, Message
from ct2stream.server.site import Site, blaming
from ct2stream.sse import json_response


class TokenizeRequest(ChatFields, Body):
    """Give the token ids of a prompt or of messages, as the model would get them."""

    prompt_field = "messages"

    prompt: str | None = None
    messages: list[Message] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def blame(self, error: Exception) -> str | None:
        return "prompt" if self.messages is None else super().blame(error)


class DetokenizeRequest(Body):
    """Give the text of token ids, special ones included."""

    prompt_field = "tokens"

    tokens: list[int]

    def blame(self, error: Exception) -> str | None:
        return "tokens"


def tokenize(site: Site, body: TokenizeRequest) -> Response:
    model = site.model
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("Send either prompt or messages.", "prompt")
    for name in body.model_fields_set & ChatFields.model_fields.keys():
        if body.messages is None and getattr(body, name):
            raise ApiError(f"{name} applies only to messages.", name)
    if body.messages is not None and body.add_special_tokens:
        raise ApiError.unsupported("add_special_tokens", "The template adds what messages need.")

    with blaming(body):
        if body.messages is not None:
            conversation = body.conversation(site, body.messages)
            ids = model.tokenize(conversation.messages, **conversation.prompt_arguments())
        elif body.add_special_tokens is False or not body.prompt:
            special = body.add_special_tokens is not False
            ids = model.tokenizer.encode(body.prompt, add_special_tokens=special, verbose=False)
        else:
            ids = model.tokenize(body.prompt)
        names = model.tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None
    counts = {"count": len(ids), "max_model_len": model.context_length}
    return json_response({**counts, "tokens": ids, "token_strs": names})


def detokenize(site: Site, body: DetokenizeRequest) -> Response:
    with blaming(body):
        text = site.model.detokenize(body.tokens)
    return json_response({"prompt": text})
