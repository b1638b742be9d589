"""Formatting of values for the templates. None is formatted as a dash."""

import re
from collections.abc import Sequence
from datetime import date, datetime
from zoneinfo import ZoneInfo

from markupsafe import Markup, escape

from tldp_pricing.config import Covariate
from tldp_pricing.config.currencies import add_currency_symbol, get_decimal_count
from tldp_pricing.schemas import Lift

_MISSING_VALUE = "–"
_DEFAULT_DECIMAL_COUNT = 2
_NEGLIGIBLE_FRACTION = 0.002
_INTERVAL_PATTERN = re.compile(r"[\[(](-inf|[-+.e\d]+), (inf|[-+.e\d]+)\)")


def format_count(count: int, noun: str = "") -> str:
    """Format `count` with thousands separators, followed by the singular or plural of `noun`."""
    return f"{count:,} {noun}{'s' * (count != 1)}" if noun else f"{count:,}"


def format_units(units: float) -> str:
    """Format the quantity `units` with up to two decimals."""
    return f"{units:,.2f}".rstrip("0").rstrip(".").replace("-", "−")


def format_group(value: str | None, group_by: str) -> str:
    """Format the `value` of a report's group: a period as a date, and a numeric interval in words."""
    if value is None:
        return "Not given"
    if group_by == "month":
        return f"{date.fromisoformat(value + '-01'):%B %Y}"
    if group_by in ("day", "week"):
        return f"{date.fromisoformat(value):%a %d %b %Y}"
    if group_by == "item_id" or not (match := _INTERVAL_PATTERN.fullmatch(value)):
        return value
    lower, upper = match.groups()
    return (
        f"Under {upper}" if lower == "-inf" else f"{lower} or more" if upper == "inf" else f"{lower} to under {upper}"
    )


def format_amount(amount: float | None, sign: str = "", currency: str | None = None) -> str:
    """Format `amount` of `currency` with a precision that depends on its magnitude.

    `sign="+"` also prefixes positive values.
    """
    if amount is None:
        return _MISSING_VALUE
    magnitude = abs(amount)
    decimal_count = get_decimal_count(currency) if currency else _DEFAULT_DECIMAL_COUNT
    if 0 < magnitude < 10 ** (1 - decimal_count) or magnitude >= 1e15:
        number_text = f"{magnitude:.3g}".replace("-", "−")
    else:
        number_text = f"{magnitude:,.{decimal_count if magnitude < 1000 else 0}f}"
    return ("−" if amount < 0 else sign) + (add_currency_symbol(number_text, currency) if currency else number_text)


def format_price(price: float | None, currency: str | None = None) -> str:
    """Format `price` without rounding, and with at least the decimals of `currency`, or two if it is None."""
    if price is None:
        return _MISSING_VALUE
    decimal_count = get_decimal_count(currency) if currency else _DEFAULT_DECIMAL_COUNT
    magnitude = abs(price)
    number_text = f"{magnitude:,.{decimal_count}f}" if round(price, decimal_count) == price else f"{magnitude:,}"
    return ("−" if price < 0 else "") + (add_currency_symbol(number_text, currency) if currency else number_text)


def format_percent(fraction: float | None, decimals: int = 1, sign: str = "") -> str:
    """Format `fraction` as a percentage with `decimals` decimals. `sign="+"` also prefixes positive values."""
    return _MISSING_VALUE if fraction is None else f"{fraction:{sign},.{decimals}%}".replace("-", "−")


def compute_ratio(numerator: float, denominator: int) -> float | None:
    """Return `numerator / denominator`, or None if `denominator` is 0."""
    return numerator / denominator if denominator else None


def format_money(amount: float | None, sign: str = "", currency: str | None = None) -> str:
    """Format `amount` to the minor unit of `currency`, so that the rows of a table add up."""
    decimal_count = get_decimal_count(currency) if currency else _DEFAULT_DECIMAL_COUNT
    if amount is None or 0 < abs(amount) < 10**-decimal_count / 2:
        return format_amount(amount, sign, currency)
    return ("−" if amount < 0 else sign) + format_price(round(abs(amount), decimal_count), currency)


def is_visible_amount(amount: float, scale: float, currency: str | None) -> bool:
    """Return False if `amount` rounds to 0 in `currency` and is also negligible relative to the amount `scale`."""
    decimal_count = get_decimal_count(currency) if currency else _DEFAULT_DECIMAL_COUNT
    return abs(amount) > min(10.0**-decimal_count / 2, _NEGLIGIBLE_FRACTION * abs(scale))


def format_time(time: datetime, timezone: str, *, has_clock_time: bool = True) -> str:
    """Format `time` in `timezone`, such as "1 Mar 2027, 14:05"."""
    local_time = time.astimezone(ZoneInfo(timezone))
    return f"{local_time.day} {local_time:%b %Y}" + f", {local_time:%H:%M}" * has_clock_time


def format_timezone(timezone: str) -> str:
    """Format the IANA name `timezone`, such as "New York time" for "America/New_York"."""
    return timezone if timezone.startswith(("UTC", "Etc/")) else f"{timezone.rpartition('/')[2].replace('_', ' ')} time"


def format_unit(label: str, currency: str | None) -> str:
    """Return the axis `label`, followed by `currency` if it is set."""
    return f"{label}, in {currency}" if currency else label


def format_code_spans(text: str) -> Markup:
    """Escape `text`, and convert its spans in backticks to code elements."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def format_relative_lift(lift: Lift, currency: str | None = None) -> str:
    """Format `lift` as a percentage of the holdout's profit, or as an amount if that profit is not positive."""
    holdout_profit = lift.holdout_profit_per_customer
    if lift.difference is not None and holdout_profit is not None and holdout_profit > 0:
        return format_percent(lift.difference / holdout_profit, sign="+")
    return format_amount(lift.difference, "+", currency)


def get_level_names(covariate: Covariate) -> Sequence[str]:
    """Return the level names of `covariate`, indexed by code. A numeric covariate has none."""
    return ("false", "true") if covariate.kind == "boolean" else covariate.levels or ()
