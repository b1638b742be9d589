"""Classification of error responses. Only a problem document that the service wrote is a final rejection."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus

from pydantic import ValidationError

from tldp_pricing import schemas
from tldp_pricing.client.connection_pool import HttpResponse
from tldp_pricing.client.exceptions import (
    ClientError,
    PermanentRedirectError,
    ProxyBodyLimitError,
    Refused,
    Unavailable,
)
from tldp_pricing.errors import MAX_ECHOED_LENGTH, PROBLEM_TYPE_PREFIX

_MAX_RETRY_AFTER_SECONDS = 300.0
_RETRYABLE_CLIENT_ERROR_CODES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_PERMANENT_REDIRECT_CODES = (HTTPStatus.MOVED_PERMANENTLY, HTTPStatus.PERMANENT_REDIRECT)

# Release 0.1.0 sets every `type` to "about:blank", as many gateways do, so only `detail` identifies its problems.
_RELEASE_0_1_DETAIL_PATTERNS = {
    (401, "unauthorized"): r"Authorization: send `Bearer KEY`",
    (403, "forbidden"): r"Authorization: .* TLDP_ADMIN_KEY|Host: without keys|Origin: a web page",
    (404, "market-not-found"): r"market: there is no market ",
    (404, "quote-not-found"): r"quote_id: there is no quote ",
    (404, "route-not-found"): r"Not Found; the routes are in /openapi\.json",
    (405, "method-not-allowed"): r"Method Not Allowed; the routes are in /openapi\.json",
    (409, "quote-id-reused"): r"(quotes\[\d+\]: )?quote_id .* was used for another request",
    (409, "quote-voided"): r"quote_id: quote .* was voided",
    (409, "feedback-conflict"): r"revenue: quote .* set amend = true",
    (409, "market-paused"): r"(quotes\[\d+\]: )?market .* is paused and has no baseline price",
    (413, "payload-too-large"): r"the body .*; send less at a time",
    (422, "invalid-request"): (
        r"((quotes|feedback|quote_ids)\[\d+\]"
        r"|(the body|market|covariates|quote_id|customer_id|(min|max|baseline)_price|cost|revenue|units|profit)"
        r"([.:]| is required| must be| may )"
        r"|none of this market's prices)"
    ),
}


def convert_error_response(response: HttpResponse, service_label: str) -> ClientError:
    """Return `Refused` if `response` is a final rejection by the service, and `Unavailable` otherwise."""
    status_code, detail, problem_name = response.status_code, "", None
    with suppress(ValidationError):
        problem = schemas.Problem.model_validate_json(response.content)
        detail, problem_name = problem.detail, _find_problem_name(problem, status_code)
    if problem_name:
        if 400 <= status_code < 500 and status_code not in _RETRYABLE_CLIENT_ERROR_CODES:
            return Refused(status_code, detail, problem_name)
        return Unavailable(f"HTTP {status_code} from {service_label}: {detail}", _parse_retry_after(response))
    message = f"HTTP {status_code} from {service_label} or a proxy in front of it"
    if status_code in _PERMANENT_REDIRECT_CODES:
        # The redirect is not followed, because that would send the API key to a URL that the caller did not choose.
        location = response.headers.get("Location", "")[:MAX_ECHOED_LENGTH]
        return PermanentRedirectError(f"{message}: redirected to {location!r}; set url to the service's final URL")
    if status_code == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
        return ProxyBodyLimitError(f"{message}: the request body exceeds the proxy's size limit")
    return Unavailable(f"{message}: {detail[:MAX_ECHOED_LENGTH]}" if detail else message, _parse_retry_after(response))


def _find_problem_name(problem: schemas.Problem, status_code: int) -> str | None:
    """Return the name of the cause of `problem`, or None if the service did not send it with `status_code`."""
    if problem.status != status_code:
        return None
    if problem.type.startswith(PROBLEM_TYPE_PREFIX):
        return problem.type.removeprefix(PROBLEM_TYPE_PREFIX)
    if problem.type == "about:blank":
        for (expected_status_code, name), pattern in _RELEASE_0_1_DETAIL_PATTERNS.items():
            if status_code == expected_status_code and re.match(pattern, problem.detail):
                return name
    return None


def _parse_retry_after(response: HttpResponse) -> float:
    """Return the delay in seconds from the `Retry-After` header, which contains either seconds or an HTTP date."""
    value, seconds = response.headers.get("Retry-After", ""), 0.0
    with suppress(ValueError, TypeError, OverflowError):
        seconds = int(value) if value.isdigit() else (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds()
    return min(max(seconds, 0.0), _MAX_RETRY_AFTER_SECONDS)
