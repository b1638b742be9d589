"""Normalization of category levels, boolean literals and column names, shared by requests and datasets."""

import re
import unicodedata
from typing import Annotated

from pydantic import BeforeValidator

# These include the localized literals that spreadsheets write for TRUE and FALSE.
TRUE_LITERALS = (
    "1",
    "true",
    "t",
    "yes",
    "y",
    "wahr",
    "ja",
    "vrai",
    "oui",
    "verdadero",
    "verdadeiro",
    "vero",
    "waar",
    "sí",
    "sim",
)
FALSE_LITERALS = ("0", "false", "f", "no", "n", "falsch", "nein", "faux", "non", "falso", "onwaar", "nee", "não")
BOOLEAN_CODES = dict.fromkeys(TRUE_LITERALS, 1.0) | dict.fromkeys(FALSE_LITERALS, 0.0)
FORMULA_ESCAPE_PATTERN = r"""(^|[;\t\r\n])'+([ "]*[=+\-@\t\r])"""
"""Matches the apostrophe that a CSV export prepends to text that a spreadsheet would evaluate as a formula."""

_FORMULA_ESCAPE = re.compile(FORMULA_ESCAPE_PATTERN)
_INTEGRAL_DECIMAL = re.compile(r"^(-?\d+)\.(?!000$)0+$")
"""Three zeros are excluded, because 10.000 may be ten thousand or an identifier."""


def format_level(value: object) -> str:
    """Return the scalar `value` as a level string; 2, 2.0 and "2" all give "2". Raises ValueError on a list or dict."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | dict):
        raise ValueError(f"must be a string, a number or a boolean, got a {type(value).__name__}")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def normalize_text(text: str) -> str:
    """Return a comparison key for `text` that ignores case, whitespace, Unicode form, formula escapes and ".0"."""
    normalized = " ".join(unicodedata.normalize("NFKC", _FORMULA_ESCAPE.sub(r"\1\2", text)).casefold().split())
    return _INTEGRAL_DECIMAL.sub(r"\1", normalized)


Level = Annotated[str, BeforeValidator(format_level)]
