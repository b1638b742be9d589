"""Parses strings as dates, times of day and UTC offsets. Every result is in seconds, and null if it is invalid."""

from functools import cache

import polars as pl
from babel.dates import get_month_names

SECONDS_PER_DAY = 86_400

_PERIOD_END = r"(?:\.?\s?m(?-u:\b)\.?|(?-u:\b))"
"""The rest of "am" or "p.m.". The word boundary keeps the first letter of a zone such as PST from matching."""
_TIMESTAMP_PATTERN = (
    r"^(?<date>.*?)(?:(?:t|_|,?\s+(?:at\s|um\s|-\s)?)"
    r"(?<hour>\d\d?)(?:[:h](?<minute>\d\d)(?::(?<second>\d\d(?:[.,]\d+)?))?"
    rf"\s*(?:(?<period>[ap]){_PERIOD_END}|uhr)?|\s?(?<bare_period>[ap]){_PERIOD_END})"
    r"\s*(?<zone>[a-z]{1,4})?\s?(?<offset>[-+]\d\d?(?::?\d\d)?)?(?:\s?\[.*\]|\s\(.*\)|\s[a-z]{3,4})?)?$"
)
_REWRITES = {
    r"^(\d{8})[t _]?(\d\d)(\d\d)(\d\d)?(z|[-+]\d{4})?$": "${1} ${2}:${3}:0${4}${5}",
    r":0(\d\d)(z|[-+]\d{4})?$": ":${1}${2}",
    r":0(z|[-+]\d{4})?$": "${1}",
    r"(\d{4}) (\d\d?)\.(\d\d)\.(\d\d)$": "${1} ${2}:${3}:${4}",
    r"([-./]\d{4}) (\d\d?)\.(\d\d)$": "${1} ${2}:${3}",
    r"^(\w+ \w+ \d\d?) (\d\d:\d\d:\d\d)((?: \S+)?) (\d{4})$": "${1} ${4} ${2}${3}",
}
"""Convert compact, dotted and `ctime` times to the form of `_TIMESTAMP_PATTERN`."""
_ZONE_HOURS = {
    **dict.fromkeys(("z", "utc", "gmt", "wet"), 0),
    "west": 1,
    "bst": 1,
    "cet": 1,
    "mez": 1,
    "cest": 2,
    "mesz": 2,
    "eet": 2,
    "eest": 3,
    "jst": 9,
    "aest": 10,
    "aedt": 11,
    "edt": -4,
    "est": -5,
    "cdt": -5,
    "cst": -6,
    "mdt": -6,
    "mst": -7,
    "pdt": -7,
    "pst": -8,
}
_WEEKDAY_PATTERN = r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?|\p{L}+\.?,)\s+"
_MONTH_LOCALES = ("en", "de", "de_AT", "fr", "es", "it", "pt", "nl", "sv", "da", "pl", "tr", "ru")
_UNAMBIGUOUS_FORMATS = (
    (r"^\d{4}-m?\d\d?-\d\d?$", "", "%Y-%m-%d"),
    (r"^\d{8}$", "", "%Y%m%d"),
    (r"^\d\d?-m\d\d?-\d{4}$", "", "%d-%m-%Y"),
    (r"^\d\d?-m\d\d?-\d\d$", "", "%d-%m-%y"),
    (r"^m\d\d?-\d\d?-\d{4}$", "", "%m-%d-%Y"),
    (r"^m\d\d?-\d\d?-\d\d$", "", "%m-%d-%y"),
    (r"^\d{4}-m?\d\d?$", "-1", "%Y-%m-%d"),
    (r"^m?\d\d?-\d{4}$", "-1", "%m-%Y-%d"),
    (r"^\d{4}-w\d\d?$", "-1", "%G-w%V-%u"),
)
"""The pattern of a normalized date, the suffix that completes a month or a week, and its format."""
_ORDER_FORMATS = {"dmy": "%d-%m-%{}", "mdy": "%m-%d-%{}", "ymd": "%{}-%m-%d"}


def parse_timestamp_parts(text: pl.Series) -> pl.DataFrame:
    """Return the parts of each string in `text`.

    The columns are `time`, since midnight; `offset`, which is null without a zone; and `dmy`, `mdy` and `ymd`, which
    are the date under each order of day, month and year. `has_order` is False if the order has no effect.
    """
    normalized = text.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"\s+", " ").str.strip_chars(" '")
    for pattern, replacement in _REWRITES.items():
        normalized = normalized.str.replace(pattern, replacement)
    parts = normalized.str.extract_groups(_TIMESTAMP_PATTERN).struct.unnest()
    dates = _parse_dates(parts["date"].unique())
    return parts.select("date", time=_build_time(), offset=_build_offset()).join(
        dates, on="date", how="left", maintain_order="left"
    )


def _build_time() -> pl.Expr:
    hour, minute, second = (
        pl.col(name).str.replace(",", ".").cast(pl.Float64, strict=False).fill_null(0)
        for name in ("hour", "minute", "second")
    )
    period = pl.coalesce("period", "bare_period")
    hour = pl.when(period.is_null() | (hour > 12)).then(hour).otherwise(hour % 12 + 12 * (period == "p"))
    time = 3600 * hour + 60 * minute + second
    has_valid_zone = pl.col("zone").is_in(list(_ZONE_HOURS)).fill_null(True)
    return pl.when((time <= SECONDS_PER_DAY) & (minute < 60) & (second < 61) & has_valid_zone).then(time)


def _build_offset() -> pl.Expr:
    fields = pl.col("offset").str.extract_groups(r"^([-+])(\d\d??):?(\d\d)?$").struct
    hours, minutes = (fields[index].cast(pl.Float64, strict=False) for index in (1, 2))
    offset = (3600 * hours + 60 * minutes.fill_null(0)) * pl.when(fields[0] == "-").then(-1).otherwise(1)
    return offset.fill_null(3600 * pl.col("zone").replace_strict(_ZONE_HOURS, default=None, return_dtype=pl.Float64))


@cache
def _load_month_numbers() -> dict[str, int]:
    numbers = {"sept": 9, "mrz": 3}
    for locale in _MONTH_LOCALES:
        for names in (get_month_names("wide", locale=locale), get_month_names("abbreviated", locale=locale)):
            numbers = {name.lower().rstrip("."): number for number, name in names.items()} | numbers
    return numbers


def _normalize_dates(dates: pl.Series) -> pl.Series:
    """Return `dates` with hyphens as separators, and with a month name as "m" and its number."""
    text = dates.str.replace(_WEEKDAY_PATTERN, "").str.replace(r"(\d)(?:st|nd|rd|th|er)\b", "${1}")
    text = text.str.replace_all(r"\b(?:of|de)\b|[年月日년월일]", " ").str.replace_all(r"(\d)(\p{L})", "${1} ${2}")
    text = text.str.replace(r"(\p{L}{3})(\d)", "${1} ${2}").str.replace_all(r"[-–/.,\s]+", "-").str.strip_chars("-")
    names = text.str.extract(r"(\p{L}{3,})")
    if names.count():
        months = "m" + names.replace_strict(_load_month_numbers(), default=0).cast(pl.String)
        return pl.select(pl.lit(text).str.replace(r"\p{L}{3,}", pl.lit(months.fill_null("")))).to_series()
    return text


def _parse_dates(dates: pl.Series) -> pl.DataFrame:
    def parse_format(pattern: str, suffix: str, date_format: str) -> pl.Expr:
        # Without the pattern, %Y would accept a two-digit year as a year of the first century.
        text = pl.when(pl.col("text").str.contains(pattern)).then(pl.col("text").str.replace("m", "") + suffix)
        return text.str.to_date(date_format, strict=False).to_physical().cast(pl.Float64) * SECONDS_PER_DAY

    unambiguous = pl.coalesce(parse_format(*each) for each in _UNAMBIGUOUS_FORMATS)
    readings = {
        order: pl.coalesce(
            unambiguous,
            parse_format(r"^\d\d?-\d\d?-\d\d?$", "", template.format("y")),
            None if order == "ymd" else parse_format(r"^\d\d?-\d\d?-\d{4}$", "", template.format("Y")),
        )
        for order, template in _ORDER_FORMATS.items()
    }
    frame = pl.DataFrame({"date": dates, "text": _normalize_dates(dates)})
    return frame.select("date", has_order=unambiguous.is_null(), **readings)
