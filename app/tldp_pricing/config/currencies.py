"""ISO 4217 currency codes, with their minor units and display formats from Babel, and the tax rate field type."""

from typing import Annotated

from babel import numbers
from pydantic import AfterValidator, Field

from tldp_pricing.config.fields import Number, format_value

DISPLAY_LOCALE = "en"


def is_currency_code(code: str) -> bool:
    """Return True if `code` is a current or historical ISO 4217 code, in upper case."""
    return numbers.is_currency(code)


def get_decimal_count(currency: str) -> int:
    """Return the number of decimals in an amount of `currency`: 2 for EUR, 0 for JPY and 3 for KWD."""
    return numbers.get_currency_precision(currency)


def get_minor_unit(currency: str) -> float:
    """Return the smallest amount of `currency`: 0.01 for EUR and 1 for JPY."""
    return float(f"1e-{get_decimal_count(currency)}")


def add_currency_symbol(number_text: str, currency: str) -> str:
    """Prefix the unsigned `number_text` with the symbol of `currency`, as in "€12.50" and "PLN 12.50"."""
    symbol = numbers.get_currency_symbol(currency, DISPLAY_LOCALE)
    return f"{symbol}\N{NO-BREAK SPACE}{number_text}" if symbol[-1].isalpha() else symbol + number_text


def parse_currency_code(code: str) -> str:
    """Return `code` in upper case. Raises ValueError if it is not an ISO 4217 code."""
    if not is_currency_code(code.upper()):
        raise ValueError(f'must be an ISO 4217 currency code, such as "EUR" or "PLN", got {format_value(code)}')
    return code.upper()


def _validate_tax_rate(tax_rate: float) -> float:
    if not 0 <= tax_rate < 1:
        raise ValueError(f"must be a fraction of at least 0 and below 1, such as 0.23 for 23%, got {tax_rate:g}")
    return tax_rate


CurrencyCode = Annotated[str, Field(strict=True), AfterValidator(parse_currency_code)]
TaxRate = Annotated[Number, AfterValidator(_validate_tax_rate)]
