"""User-facing errors. The message names the cause and the fix; the class determines the status and problem type."""

from collections.abc import Iterable
from difflib import get_close_matches

PROBLEM_TYPE_PREFIX = "urn:tldp-pricing:problem:"
"""Starts the `type` of every problem document, which distinguishes the service's errors from a gateway's."""
MAX_ECHOED_LENGTH = 200
"""User-supplied names are truncated to this many characters before they are matched or echoed in a message."""
_MAX_LISTED_NAMES = 20


class TldpError(Exception):
    """Invalid input in a request, a config or a file. Base class of all user-facing errors."""

    status_code = 422
    problem_name = "invalid-request"
    """The last segment of the problem `type`. It is part of the public interface."""


class NoAllowedPriceError(TldpError):
    """The request's bounds, its cost and the market's price rules exclude every price."""

    problem_name = "no-allowed-price"


class UnauthorizedError(TldpError):
    status_code = 401
    problem_name = "unauthorized"


class ForbiddenError(TldpError):
    status_code = 403
    problem_name = "forbidden"


class NotFoundError(TldpError):
    status_code = 404
    problem_name = "not-found"


class MarketNotFoundError(NotFoundError):
    problem_name = "market-not-found"


class QuoteNotFoundError(NotFoundError):
    problem_name = "quote-not-found"


class QuoteErasedError(NotFoundError):
    """The quote's customer was erased, so the requested data no longer exists."""

    problem_name = "quote-erased"


class ClockDisabledError(NotFoundError):
    problem_name = "test-clock-disabled"


class AlarmNotFoundError(NotFoundError):
    problem_name = "alarm-not-found"


class ConflictError(TldpError):
    status_code = 409
    problem_name = "conflict"


class QuoteIdReusedError(ConflictError):
    """The `quote_id` belongs to a different request."""

    problem_name = "quote-id-reused"


class FeedbackConflictError(ConflictError):
    """The quote already has different feedback, and `amend` is false."""

    problem_name = "feedback-conflict"


class QuoteVoidedError(ConflictError):
    """The quote was voided, so it accepts no feedback."""

    problem_name = "quote-voided"


class MarketPausedError(ConflictError):
    """The market is paused and has no baseline price."""

    problem_name = "market-paused"


class LinkLimitError(ConflictError):
    """A link would give one customer too many ids."""

    problem_name = "link-limit-exceeded"


class PastTimeError(ConflictError):
    """The requested time is before that of the test clock."""

    problem_name = "time-in-past"


class PayloadTooLargeError(TldpError):
    status_code = 413
    problem_name = "payload-too-large"


class HeadersTooLargeError(TldpError):
    status_code = 431
    problem_name = "headers-too-large"


class RequestTimeoutError(TldpError):
    """The request did not arrive completely in time. It can be retried unchanged."""

    status_code = 408
    problem_name = "request-timeout"


class UnavailableError(TldpError):
    """A transient failure. The request is valid and can be retried unchanged."""

    status_code = 503
    problem_name = "unavailable"


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return the hint for an unknown `name`: the closest match in `known_names`, or else a truncated list of them."""
    candidates = list(known_names)
    if matches := get_close_matches(name[:MAX_ECHOED_LENGTH], candidates, n=1):
        return f"did you mean {matches[0]!r}?"
    if not candidates:
        return "there are none"
    suffix = ", ..." if len(candidates) > _MAX_LISTED_NAMES else ""
    return "known: " + ", ".join(candidates[:_MAX_LISTED_NAMES]) + suffix
