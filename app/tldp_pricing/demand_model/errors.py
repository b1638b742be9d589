"""The exceptions and the warning of `DemandModel`."""

from collections.abc import Iterator
from contextlib import contextmanager

from tldp_pricing.errors import TldpError


class InvalidInputError(ValueError):
    """An invalid parameter, column or value."""


class NotFittedError(ValueError, AttributeError):
    """The model was used before `fit`. As in scikit-learn, `hasattr` is False for a fitted attribute."""


class ModelFileError(ValueError):
    """A file is damaged, is not a saved model, or has a later format version."""


class DataWarning(UserWarning):
    """The training data is usable, but has an anomaly that affects the fit."""


@contextmanager
def convert_errors(prefix: str) -> Iterator[None]:
    """Re-raise a TldpError as an InvalidInputError whose message starts with `prefix`."""
    try:
        yield
    except TldpError as error:
        raise InvalidInputError(f"{prefix}: {error}") from None
