"""Builds the OpenAPI document. Request schemas come from the models that check the requests."""

from collections.abc import Mapping
from importlib import metadata
from typing import Any

from pydantic import BaseModel

Schema = dict[str, Any]

STRING: Schema = {"type": "string"}
INTEGER: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
BOOLEAN: Schema = {"type": "boolean"}
OPTIONAL_STRING: Schema = {"type": ["string", "null"]}


def record(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": True}


def array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def operation(
    summary: str,
    returns: Schema,
    *,
    body: type[BaseModel] | None = None,
    query: type[BaseModel] | None = None,
    media_type: str = "application/json",
    needs_key: bool = True,
) -> Schema:
    error = record(error=record(message=STRING, type=STRING, param=OPTIONAL_STRING, code=OPTIONAL_STRING))
    result: Schema = {
        "summary": summary,
        "responses": {
            "200": {"description": "Done.", "content": {media_type: {"schema": returns}}},
            "default": {"description": "Refused. 429 and 503 carry Retry-After.", "content": _json(error)},
        },
    }
    if body:
        result["requestBody"] = {"required": True, "content": _json(body.model_json_schema())}
    if query:
        fields = query.model_json_schema()["properties"]
        result["parameters"] = [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
    if not needs_key:
        result["security"] = []
    return result


def document(paths: Mapping[str, Any]) -> Schema:
    schemes = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "apiKey": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "token-dedup", "version": metadata.version("token-dedup")},
        "paths": paths,
        "components": {"securitySchemes": schemes},
        "security": [{name: []} for name in schemes],
    }


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}
