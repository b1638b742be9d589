"""The client's exception hierarchy."""


class ClientError(Exception):
    """The base class of `Unavailable` and `Refused`."""


class Unavailable(ClientError):
    """The request did not succeed before the timeout. It may have taken effect, and is safe to retry.

    `retry_after` is the delay from the `Retry-After` header, in seconds, or 0.
    """

    def __init__(self, detail: str, retry_after: float = 0.0) -> None:
        super().__init__(detail)
        self.retry_after = retry_after


class PermanentRedirectError(Unavailable):
    """A proxy responded with 301 or 308, so an immediate retry would fail too."""


class ProxyBodyLimitError(Unavailable):
    """A proxy responded with 413, so only a smaller request can succeed."""


class Refused(ClientError):
    """The request was rejected, and a retry would fail too.

    `status` is the HTTP status code and `detail` describes the cause. `problem_name` is the last segment of the
    problem `type`, such as "market-paused".
    """

    def __init__(self, status: int, detail: str, problem_name: str = "invalid-request") -> None:
        super().__init__(status, detail)
        self.status, self.detail, self.problem_name = status, detail, problem_name

    def __str__(self) -> str:
        return f"{self.detail} (HTTP {self.status})"


def is_body_too_large(error: ClientError) -> bool:
    """Return whether the service or a proxy rejected the request because of its size."""
    return isinstance(error, ProxyBodyLimitError) or (isinstance(error, Refused) and error.status == 413)
