"""Parsing of time options."""

from datetime import UTC, datetime

import typer


def parse_time(text: str) -> datetime:
    """Return the ISO 8601 date or time `text` as an aware datetime. A value without an offset is UTC."""
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter(f"expected an ISO 8601 time such as 2027-03-01T00:00:00Z, got {text!r}") from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)
