"""Generates the OpenAPI document of the HTTP API. The RPCs and their messages come from the protobuf descriptors."""

import json
import re
from functools import cache
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor, MethodDescriptor

from perdure._shared import blob_format, limits, versions
from perdure._shared.enums import Role
from perdure_server.rpc.services import METHODS
from perdure_server.web.api.connect import RPCS

Json = dict[str, Any]

_TEXT: Json = {"type": "string"}
# Protobuf's JSON writes a 64-bit integer as a string, and reads either.
_LONG: Json = {"type": ["string", "integer"], "format": "int64"}
_SCALARS: dict[int, Json] = {
    FieldDescriptor.CPPTYPE_INT32: {"type": "integer", "format": "int32"},
    FieldDescriptor.CPPTYPE_UINT32: {"type": "integer", "minimum": 0},
    FieldDescriptor.CPPTYPE_INT64: _LONG,
    FieldDescriptor.CPPTYPE_UINT64: _LONG,
    FieldDescriptor.CPPTYPE_DOUBLE: {"type": "number"},
    FieldDescriptor.CPPTYPE_FLOAT: {"type": "number"},
    FieldDescriptor.CPPTYPE_BOOL: {"type": "boolean"},
    FieldDescriptor.CPPTYPE_STRING: _TEXT,
}
# The messages that have a JSON form of their own.
_WELL_KNOWN: dict[str, Json] = {
    "google.protobuf.Timestamp": {"type": "string", "format": "date-time"},
    "google.protobuf.ListValue": {"type": "array", "items": {}},
}
_ERROR: Json = {
    "type": "object",
    "required": ["code", "message"],
    "properties": {"code": _TEXT, "message": _TEXT},
}
_DIGEST: Json = {"type": "string", "pattern": f"^{blob_format.DIGEST_PATTERN}$"}
_BLOB: Json = {
    "type": "object",
    "required": [blob_format.KEY, "size"],
    "properties": {
        blob_format.KEY: _DIGEST,
        "size": {"type": "integer", "minimum": 0, "maximum": limits.BLOB_BYTES},
    },
}

_PARAMETERS = {
    "wait": ("query", "number", "The seconds to wait for the result. Default 30."),
    "delay": ("query", "number", "The seconds after which the run begins."),
    "key": ("query", "string", "Of the runs with this name and key, only one is under way at a time."),
    "if_open": ("query", "string", "What to do if the key has an open run: fail, use, queue or replace."),
    "after": ("query", "string", "Begin after the chunk with this offset, or the event with this id."),
    "keep": ("query", "number", "The seconds to keep the blob if nothing refers to it. Default 86400."),
    "Idempotency-Key": ("header", "string", "A repeated request with the same value does nothing again."),
    "Last-Event-ID": ("header", "string", "Resume after this event."),
}
_RESULT = {
    "200": "The run's result.",
    "202": "The run is still open. The body has its run_id, url, status and waiting_on.",
    "409": "The run was cancelled, or its key has an open run.",
    "422": "The run has failed.",
}
# Each route's method, path, summary, parameters and responses.
_SHORT_ROUTES: list[tuple[str, str, str, list[str], dict[str, str]]] = [
    ("post", "/api/run/{name}", "Start a handler or a workflow, with the body as its input",
     ["wait", "key", "if_open", "delay", "Idempotency-Key"], _RESULT),
    ("post", "/api/entity/{name}/{key}/{method}", "Call an entity, with the body as the method's input",
     ["wait", "delay", "Idempotency-Key"], _RESULT),
    ("get", "/api/runs/{id}", "Wait for a run's result", ["wait"], _RESULT),
    ("post", "/api/runs/{id}/signals/{name}", "Send a signal, with the body as its payload",
     ["Idempotency-Key"], {"200": "The signal is stored."}),
    ("get", "/api/runs/{id}/streams/{name}", "Follow a stream as server-sent events",
     ["after", "Last-Event-ID"], {"200": "Unnamed events for chunks, and the events reset and end."}),
    ("post", "/hooks/{application}/{name}", "Deliver a signed event to a webhook",
     [], {"200": "The delivery is stored."}),
]  # fmt: skip


@cache
def document() -> str:
    schemas: Json = {"Error": _ERROR, "Blob": _BLOB}
    paths = {f"/{service}/{name}": {"post": _rpc(rpc, schemas)} for (service, name), rpc in RPCS.items()}
    paths |= {route[1]: {route[0]: _short_route(*route)} for route in _SHORT_ROUTES}
    paths["/api/blobs/{digest}"] = _blob_routes()
    return json.dumps(
        {
            "openapi": "3.1.0",
            "info": {"title": "Perdure", "version": versions.RELEASE},
            # A server that has no API keys needs none.
            "security": [{"key": []}, {}],
            "paths": paths,
            "components": {
                "schemas": schemas,
                "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
            },
        }
    )


def _rpc(rpc: MethodDescriptor, schemas: Json) -> Json:
    roles = ", ".join(role.lower() for role in Role if role in METHODS[rpc.name].roles)
    return {
        "operationId": rpc.name,
        "tags": [rpc.containing_service.name],
        "description": f"The roles that may call this: {roles}.",
        "requestBody": {"required": True, "content": _content(_message(rpc.input_type, schemas))},
        "responses": {
            "200": {"description": "The reply.", "content": _content(_message(rpc.output_type, schemas))},
            "default": _refusal(),
        },
    }


def _short_route(
    method: str, path: str, summary: str, parameters: list[str], responses: dict[str, str]
) -> Json:
    listed = [
        {"name": name, "in": "path", "required": True, "schema": _TEXT}
        for name in re.findall("{(.+?)}", path)
    ]
    listed += map(_parameter, parameters)

    content = {"text/event-stream": {"schema": _TEXT}} if "/streams/" in path else _content({})
    described = {status: {"description": text, "content": content} for status, text in responses.items()}
    operation = {"summary": summary, "parameters": listed, "responses": described | {"default": _refusal()}}
    return operation | {"requestBody": {"content": _content({})}} if method == "post" else operation


def _blob_routes() -> Json:
    content: Json = {"application/octet-stream": {}}
    download = {
        "description": "The content. If a part is damaged, the connection breaks.",
        "content": content,
    }
    stored = {
        "description": "What a payload refers to the blob with.",
        "content": _content(_reference("Blob")),
    }
    return {
        "parameters": [{"name": "digest", "in": "path", "required": True, "schema": _DIGEST}],
        "get": {"summary": "Download a blob", "responses": {"200": download, "default": _refusal()}},
        "head": {
            "summary": "Ask whether a blob is stored",
            "responses": {
                "200": {"description": "It is, and Content-Length is its size."},
                "default": {"description": "The request was refused."},
            },
        },
        "put": {
            "summary": "Upload a blob, with the body as its content and Content-Length as its size",
            "parameters": [_parameter("keep")],
            "requestBody": {"content": content},
            "responses": {"200": stored, "default": _refusal()},
        },
    }


def _parameter(name: str) -> Json:
    place, kind, description = _PARAMETERS[name]
    return {"name": name, "in": place, "description": description, "schema": {"type": kind}}


def _refusal() -> Json:
    return {"description": "The request was refused.", "content": _content(_reference("Error"))}


def _content(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def _reference(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _message(message: Descriptor, schemas: Json) -> Json:
    """Return the schema that stands for a message, and add the message's definition to `schemas`."""
    name = message.full_name
    if name.startswith("google."):
        return _WELL_KNOWN[name]
    if name not in schemas:
        # The entry is made first, since a message may contain itself.
        schemas[name] = {"type": "object"}
        schemas[name]["properties"] = {field.json_name: _field(field, schemas) for field in message.fields}
    return _reference(name)


def _field(field: FieldDescriptor, schemas: Json) -> Json:
    inner = field.message_type
    if inner is not None and inner.GetOptions().map_entry:
        return {"type": "object", "additionalProperties": _field(inner.fields_by_name["value"], schemas)}

    if inner is not None:
        schema = _message(inner, schemas)
    elif field.enum_type is not None:
        schema = {"type": "string", "enum": list(field.enum_type.values_by_name)}
    elif field.type == field.TYPE_BYTES:
        schema = {"type": "string", "contentEncoding": "base64"}
    elif field.name.endswith("_json"):
        schema = {"type": "string", "contentMediaType": "application/json"}
    else:
        schema = _SCALARS[field.cpp_type]
    return {"type": "array", "items": schema} if field.is_repeated else schema
