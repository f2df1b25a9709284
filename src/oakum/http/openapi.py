"""``/openapi.json``, and ``/docs``, which shows it with nothing from another host."""

import html
import json
from typing import Any

from oakum.http.errors import JSON

_ERROR = {
    "type": "object",
    "properties": {
        "error": {"type": "string"},
        "kind": {"type": "string"},
        "retry": {"type": "boolean"},
        "request_id": {"type": ["string", "null"]},
    },
}


def describe(
    name: str, version: int, methods: dict[str, Any], yields: dict[str, bool], root: str, has_token: bool
) -> dict[str, Any]:
    paths = {}
    schemas: dict[str, Any] = {}
    for method, found in methods.items():
        arguments = {"schema": found["arguments"]}
        result = {"text/event-stream" if yields[method] else JSON: {"schema": found["result"]}}
        schemas |= found["definitions"]
        paths[f"/call/{method}".rstrip("/")] = {
            "post": {
                "operationId": method or "call",
                "description": found["text"],
                "requestBody": {"content": {JSON: arguments, "multipart/form-data": arguments}},
                "responses": {
                    "200": {"description": "The result.", "content": result},
                    "default": {"description": "An error.", "content": {JSON: {"schema": _ERROR}}},
                },
            }
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": name, "version": str(version)},
        "servers": [{"url": root or "/"}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}] if has_token else [],
    }


def page(document: dict[str, Any]) -> str:
    def block(title: str, value: object) -> str:
        return f"<h3>{title}</h3><pre>{html.escape(json.dumps(value, indent=2, ensure_ascii=False))}</pre>"

    title = html.escape(document["info"]["title"])
    parts = [f'<!doctype html><meta charset="utf-8"><title>{title}</title><h1>{title}</h1>']
    parts.append('<p><a href="openapi.json">openapi.json</a></p>')
    for path, item in document["paths"].items():
        call = item["post"]
        parts.append(f"<h2>POST {html.escape(path)}</h2><pre>{html.escape(call['description'])}</pre>")
        parts.append(block("Arguments", call["requestBody"]["content"][JSON]["schema"]))
        parts.append(block("Result", call["responses"]["200"]["content"]))
    if schemas := document["components"]["schemas"]:
        parts.append(block("Types", schemas))
    return "\n".join(parts)
