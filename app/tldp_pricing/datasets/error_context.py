"""Adds the file, market or source being read to an error message."""

from collections.abc import Iterator
from contextlib import contextmanager

from tldp_pricing.errors import TldpError


@contextmanager
def prefix_errors(prefix: object) -> Iterator[None]:
    """Re-raise a TldpError or OSError as a TldpError whose message starts with `prefix`."""
    try:
        yield
    except TldpError as error:
        raise TldpError(f"{prefix}: {error}") from None
    except OSError as error:
        raise TldpError(f"{prefix}: {error.strerror or error}") from None
