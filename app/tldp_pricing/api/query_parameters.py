"""Validation of query parameters, so that a misspelled or misread filter never returns unfiltered results."""

import re
from datetime import datetime
from typing import Annotated

from fastapi import Request
from pydantic import BeforeValidator

from tldp_pricing.errors import MAX_ECHOED_LENGTH, TldpError, format_suggestion

_NUMBER_PATTERN = re.compile(r"[+-]?[\d.]+")
_BASIC_DATE_PATTERN = re.compile(r"\d{8}")
_UNIX_TIME_PATTERN = re.compile(r"0|(\d{10}|\d{13})(\.\d*)?")
"""Seconds or milliseconds since 2001."""


def _parse_numeric_time(value: object) -> object:
    """Read `20270107` as an ISO 8601 date. pydantic would read any number as a Unix time."""
    if not isinstance(value, str) or not _NUMBER_PATTERN.fullmatch(value) or _UNIX_TIME_PATTERN.fullmatch(value):
        return value
    if _BASIC_DATE_PATTERN.fullmatch(value):
        return datetime.fromisoformat(value)
    raise ValueError("expected an ISO 8601 date or time, such as 2027-01-07 or 2027-01-07T12:00:00Z")


TimeParameter = Annotated[datetime | None, BeforeValidator(_parse_numeric_time)]


async def reject_unknown_parameters(request: Request) -> None:
    """Raise `TldpError` if a GET route that has query parameters receives an unknown or a repeated one."""
    if request.method != "GET" or not request.scope["query_string"]:
        return
    known_names = [field.alias for field in request.scope["route"].dependant.query_params]
    for name in request.query_params if known_names else ():
        if name not in known_names:
            suggestion = format_suggestion(name, known_names)
            raise TldpError(f"{name[:MAX_ECHOED_LENGTH]!r} is not a query parameter of this route; {suggestion}")
        if len(request.query_params.getlist(name)) > 1:
            raise TldpError(f"the query parameter {name} is repeated; send one request per value")
