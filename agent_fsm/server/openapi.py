"""The OpenAPI document, made from the routes' declarations."""

import inspect
import re
from collections.abc import Sequence
from functools import cached_property
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from starlette.requests import Request
from starlette.responses import Response

from agent_fsm.runtime.inputs import MAX_ID_CHARS
from agent_fsm.server.access import MAX_PUBLIC_ID_CHARS
from agent_fsm.server.guard import Rules
from agent_fsm.server.outputs import ErrorBody
from agent_fsm.server.routes import Content, Operation, by_path, operations_of, route
from agent_fsm.server.wire import NO_NUL, json_response

_JSON = "application/json"
_CALLERS = {"user": "Any user may call it.", "operator": "Only the operator may call it."}
_PATH_VALUE = {"type": "string", "minLength": 1, "maxLength": MAX_ID_CHARS, "pattern": NO_NUL}
_ID = f"The conversation. Write a slash as %2F. A user's ids are their own, of up to {MAX_PUBLIC_ID_CHARS} characters."


class _Untitled(GenerateJsonSchema):
    """A client generator makes a type of every field that has a title."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def tagged_union_schema(self, schema: Any) -> dict[str, Any]:
        """A tag must be sent even if its model has a default for it, as AG-UI's do."""
        described = super().tagged_union_schema(schema)
        tag = described.get("discriminator", {}).get("propertyName")
        return described | {"required": [tag]} if tag else described


class Description:
    """Serves the document of some routes, and of its own."""

    def __init__(self, operations: Sequence[Operation], rules: Rules) -> None:
        self.operations, self._rules = [*operations, *operations_of(self)], rules

    @route("GET", "/openapi.json", "user", {200: dict})
    async def openapi(self, request: Request) -> Response:
        """This document."""
        return json_response(self._document | {"servers": [{"url": request.scope.get("root_path") or "/"}]})

    @cached_property
    def _document(self) -> dict[str, Any]:
        return _document(self.operations, self._rules)


def _document(operations: Sequence[Operation], rules: Rules) -> dict[str, Any]:
    shapes: set[tuple[Any, JsonSchemaMode]] = {(ErrorBody, "serialization")}
    for operation in operations:
        shapes |= {(shape, "serialization") for shape in operation.gives.values() if _is_json(shape)}
        shapes |= {(operation.body, "validation")} if operation.body else set()
    found, definitions = TypeAdapter.json_schemas(
        [(shape, mode, TypeAdapter(shape)) for shape, mode in sorted(shapes, key=str)],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Untitled,
    )
    schemas = {shape: schema for (shape, _), schema in found.items()}
    described: dict[str, Any] = {
        "openapi": "3.1.0",
        "info": {"title": "agent_fsm", "version": version("agent-fsm")},
        "paths": {
            path: {method.lower(): _operation(operation, schemas) for method, operation in methods.items()}
            for path, methods in by_path(operations).items()
        },
        "components": {"schemas": definitions["$defs"]},
    }
    if rules.token:
        described["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        # The empty choice stands for whatever `identify` reads, which only the application knows.
        described["security"] = [{"token": []}, {}] if rules.identify else [{"token": []}]
    return described


def _is_json(content: Content) -> bool:
    return content is not None and not isinstance(content, Sequence)


def _operation(operation: Operation, schemas: dict[Any, Any]) -> dict[str, Any]:
    def response(description: str, content: Content) -> dict[str, Any]:
        if isinstance(content, Sequence):
            return {"description": description, "content": {media_type: {} for media_type in content}}
        return {"description": description} | ({"content": {_JSON: {"schema": schemas[content]}}} if content else {})

    responses = {str(code): response(HTTPStatus(code).phrase, content) for code, content in operation.gives.items()}
    responses["4XX"] = response("The request was refused, or its turn was cancelled.", ErrorBody)
    responses["5XX"] = response("The turn failed, or the service is unavailable.", ErrorBody)
    described = {
        "operationId": "_".join([operation.method.lower(), *re.findall("[a-z]+", operation.path)]),
        "summary": (inspect.getdoc(operation.handler) or "").partition("\n")[0],
        "description": _CALLERS.get(operation.caller, f"A user needs the right `{operation.caller}`."),
        "parameters": _parameters(operation),
        "responses": responses,
    }
    if body := operation.body:
        has_required_field = any(field.is_required() for field in body.model_fields.values())
        is_required = has_required_field or bool(body.model_config.get("json_schema_extra"))
        described["requestBody"] = {"required": is_required, "content": {_JSON: {"schema": schemas[body]}}}
    return described


def _parameters(operation: Operation) -> list[dict[str, Any]]:
    parameters: list[dict[str, Any]] = [
        {"name": name, "in": "path", "required": True, "schema": _PATH_VALUE}
        | ({"description": _ID} if name == "id" else {})
        for name in re.findall(r"{(\w+)", operation.path)
    ]
    query = operation.query.model_json_schema(schema_generator=_Untitled) if operation.query else {}
    for name, schema in query.get("properties", {}).items():
        # A query string has no null: a value is given or left out.
        plain = schema.pop("anyOf", [{}])[0] | {key: value for key, value in schema.items() if value is not None}
        plain |= query.get("$defs", {}).get(plain.pop("$ref", "").rpartition("/")[2], {})
        parameters.append({"name": name, "in": "query", "required": name in query.get("required", ()), "schema": plain})
    return parameters
