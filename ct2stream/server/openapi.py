"""The OpenAPI document, made from the classes that validate requests."""

from collections.abc import Mapping

from pydantic.json_schema import models_json_schema

import ct2stream
from ct2stream.server.body import Body
from ct2stream.server.errors import Json

_SCHEMAS = "#/components/schemas/{model}"
_OBJECT = {"application/json": {"schema": {"type": "object"}}}
_EVENTS = {"text/event-stream": {"schema": {"type": "string"}}}
_ERROR = {"description": "An error, in its protocol's format.", "content": _OBJECT}


def document(posts: Mapping[str, type[Body]], keyed: bool) -> Json:
    references, schemas = models_json_schema(
        [(body, "validation") for body in posts.values()], ref_template=_SCHEMAS
    )
    paths: Json = {}
    for path, body in posts.items():
        streams = "stream" in body.model_fields
        post = _operation(body.__doc__, _OBJECT | _EVENTS if streams else _OBJECT)
        content = {"application/json": {"schema": references[body, "validation"]}}
        paths[path] = {"post": {**post, "requestBody": {"required": True, "content": content}}}
    name = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
    paths |= {
        "/v1/models": {"get": _operation("List the models.")},
        "/v1/models/{id}": {"get": {**_operation("Describe a model."), "parameters": [name]}},
        "/languages": {"get": {**_operation("List the languages to translate."), "security": []}},
        "/health": {"get": {**_operation("Say whether requests can be served."), "security": []}},
        "/metrics": {"get": _operation("Give Prometheus metrics.", {"text/plain": {}})},
    }
    schemes = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "ct2stream", "version": ct2stream.__version__},
        "servers": [{"url": "."}],  # relative, since the app may be mounted under a path
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": schemes},
        "security": [{scheme: []} for scheme in schemes] if keyed else [],
    }


def _operation(summary: str | None, content: Json = _OBJECT) -> Json:
    reply = {"description": "The reply.", "content": content}
    return {"summary": summary, "responses": {"200": reply, "default": _ERROR}}
