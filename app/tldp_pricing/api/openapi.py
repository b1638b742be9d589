"""The parts of the OpenAPI document that FastAPI cannot infer, because middleware authenticates and reports errors."""

from typing import Any

from fastapi import FastAPI

from tldp_pricing import schemas
from tldp_pricing.api.error_handlers import PROBLEM_MEDIA_TYPE, list_problem_types

_PROBLEM_RESPONSE = {
    "description": "A problem details document, whose `type` identifies the cause and whose `detail` names the fix",
    "content": {PROBLEM_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
}
PROBLEM_RESPONSES: dict[int | str, dict[str, Any]] = dict.fromkeys(("4XX", 500, 503), _PROBLEM_RESPONSE)


class PricingApi(FastAPI):
    """Adds the bearer scheme and the problem schema to the OpenAPI document."""

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["components"]["schemas"]["Problem"] = _build_problem_schema()
        document["security"] = [{"key": []}]
        return document


def _build_problem_schema() -> dict[str, Any]:
    schema = schemas.Problem.model_json_schema()
    schema["required"] = list(schema["properties"])
    # Not an enum, because a generated client would then fail to parse a type that a later release adds.
    schema["properties"]["type"] = {
        "type": "string",
        "description": "Identifies the cause. The examples list every value of this release",
        "examples": list_problem_types(),
    }
    return schema
