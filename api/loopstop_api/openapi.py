"""What the OpenAPI document cannot learn from the routes: access, errors, and the bodies of OTLP."""

from typing import Any, get_args

from loopstop_api.access import UNGUARDED, allows
from loopstop_api.problems import Problem
from loopstop_api.tokens import Role

DESCRIPTION = (
    "Takes OpenTelemetry traces of LLM agents, reports on them, and holds the orders that stop them. "
    "A server with no tokens needs none, and answers on loopback only."
)

_PROBLEM = {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}}
_OTLP = {
    "application/x-protobuf": {"schema": {"type": "string", "format": "binary"}},
    "application/json": {"schema": {"type": "object"}},
}
_FOR_ANY = {
    "401": "The token is missing or unknown.",
    "403": "The token's role does not allow this, or the request is from another site's page.",
    "503": "A store that this needs is failing, or the server is full. Nothing has changed.",
}
_FOR_BODIES = {
    "400": "The body cannot be read.",
    "413": "The body is too large.",
    "415": "The body is of another type.",
}


def completed(document: dict[str, Any]) -> dict[str, Any]:
    components = document["components"]
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    components["schemas"]["Problem"] = Problem.model_json_schema()
    for name in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(name, None)
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            _complete(operation, method.upper(), path)
    return document


def _complete(operation: dict[str, Any], method: str, path: str) -> None:
    responses, is_otlp = operation["responses"], path.startswith("/v1/")
    if is_otlp:
        signal = path.removeprefix("/v1/")
        fate = "Answered when they are stored" if signal == "traces" else "Read, and declined"
        operation["description"] = f"An OTLP export of {signal}, plain or compressed. {fate}."
        operation["requestBody"] = {"required": True, "content": _OTLP}
        responses["200"] = {"description": "`partial_success` counts what was not kept.", "content": _OTLP}
    errors = {} if path in UNGUARDED else dict(_FOR_ANY)
    if "requestBody" in operation:
        errors |= _FOR_BODIES
    if "422" in responses:
        errors["422"] = "The request is invalid, and `detail` names each fault. Nothing has changed."
    for status, meaning in errors.items():
        responses[status] = {"description": meaning, "content": _OTLP if is_otlp else _PROBLEM}
    if path not in UNGUARDED:
        operation["security"] = [{"token": []}]
        operation["x-roles"] = [role for role in get_args(Role) if allows(role, method, path)]
