"""Conversion of exceptions to RFC 9457 problem details responses."""

import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any, get_args

from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from tldp_pricing import schemas
from tldp_pricing.errors import MAX_ECHOED_LENGTH, PROBLEM_TYPE_PREFIX, TldpError, format_suggestion

PROBLEM_MEDIA_TYPE = "application/problem+json"

_MAX_REPORTED_ERRORS = 5
_MAX_INSPECTED_ERRORS = 1000
"""Above this count only the count is reported, because listing the errors would dominate the request's latency."""
_HEADERS_BY_STATUS_CODE = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
_ROUTING_PROBLEM_NAMES = {404: "route-not-found", 405: "method-not-allowed"}
_INTERNAL_PROBLEM_NAME = "internal-error"
_MESSAGES_BY_ERROR_TYPE = {
    "missing": "is required",
    "string_pattern_mismatch": "must not contain control characters",
    "too_long": "may have at most {max_length:,} items; split the request",
}

logger = logging.getLogger(__name__)


def build_error_response(error: Exception) -> Response:
    """Return the problem details response for `error`. An unexpected exception is logged and reported as 500."""
    headers: Mapping[str, str] | None = None
    if isinstance(error, TldpError):
        status_code, problem_name, detail = error.status_code, error.problem_name, str(error)
    elif isinstance(error, HTTPException):
        status_code, headers = error.status_code, error.headers
        problem_name = _ROUTING_PROBLEM_NAMES.get(status_code, TldpError.problem_name)
        detail = f"{error.detail}; the routes are in /openapi.json"
    else:
        logger.error("a request failed", exc_info=error)
        status_code, problem_name = HTTPStatus.INTERNAL_SERVER_ERROR.value, _INTERNAL_PROBLEM_NAME
        detail = "internal error; see the service log"
    problem = schemas.Problem(
        type=PROBLEM_TYPE_PREFIX + problem_name, title=HTTPStatus(status_code).phrase, status=status_code, detail=detail
    )
    headers = headers or _HEADERS_BY_STATUS_CODE.get(status_code)
    return Response(problem.model_dump_json(), status_code, headers, PROBLEM_MEDIA_TYPE)


def list_problem_types() -> list[str]:
    """Return every `type` that `build_error_response` can send, sorted."""
    error_classes = [TldpError]
    for error_class in error_classes:
        error_classes += error_class.__subclasses__()
    names = {error_class.problem_name for error_class in error_classes}
    return sorted(
        PROBLEM_TYPE_PREFIX + name for name in (*names, *_ROUTING_PROBLEM_NAMES.values(), _INTERNAL_PROBLEM_NAME)
    )


def convert_validation_error(error: ValidationError, body_model: type[BaseModel]) -> TldpError:
    """Return a `TldpError` that names the invalid fields of a `body_model`, without their values."""
    if error.error_count() > _MAX_INSPECTED_ERRORS:
        return TldpError(f"{error.error_count():,} fields are unknown or invalid; see /openapi.json")
    return _convert_field_errors(error.errors(include_url=False, include_input=False), body_model)


def convert_request_validation_error(error: RequestValidationError, route: APIRoute) -> TldpError:
    """Return a `TldpError` that names the invalid parameters and body fields of a request to `route`."""
    # FastAPI prefixes each location with "body", "query" or "path".
    field_errors = [field_error | {"loc": field_error["loc"][1:]} for field_error in error.errors()]
    return _convert_field_errors(field_errors, route.body_field and route.body_field.field_info.annotation)


def _convert_field_errors(field_errors: Sequence[Mapping[str, Any]], body_type: Any) -> TldpError:
    return TldpError("; ".join(_format_field_error(each, body_type) for each in field_errors[:_MAX_REPORTED_ERRORS]))


def _format_field_error(field_error: Mapping[str, Any], body_type: Any) -> str:
    location, error_type = field_error["loc"], field_error["type"]
    segments = (f"[{key}]" if isinstance(key, int) else f".{key[:MAX_ECHOED_LENGTH]}" for key in location)
    field_path = "".join(segments).lstrip(".") or "the body"
    if error_type == "extra_forbidden":
        suggestion = format_suggestion(location[-1], _list_field_names(body_type, location[:-1]))
        return f"{field_path} is not a field; {suggestion}"
    if error_type in _MESSAGES_BY_ERROR_TYPE:
        return f"{field_path} {_MESSAGES_BY_ERROR_TYPE[error_type].format_map(field_error.get('ctx', {}))}"
    return f"{field_path}: {field_error['msg'].removeprefix('Value error, ')}"


def _list_field_names(body_type: Any, location: Sequence[str | int]) -> list[str]:
    """Return the field names of the model at `location`, a path of field names and list indexes in `body_type`."""
    for key in location:
        body_type = get_args(body_type)[0] if isinstance(key, int) else body_type.model_fields[key].annotation
    return list(body_type.model_fields)
