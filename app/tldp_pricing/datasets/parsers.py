"""Parses a column as numbers, sale flags or categories, accepting locale-specific and spreadsheet formats."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from tldp_core.arrays import BoolArray, FloatArray, IntArray
from tldp_pricing.config.text import BOOLEAN_CODES, format_level, normalize_text
from tldp_pricing.datasets.frames import encode_distinct

_CURRENCY_CODES = (
    "AED|ARS|AUD|BGN|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|ISK|JPY|KES|KRW|MXN|MYR|NGN|NOK|"
    "NZD|PEN|PHP|PKR|PLN|RMB|RON|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
_CURRENCY_ABBREVIATIONS = (
    r"[Kk]r|S?Fr|Rs|Rp|RM|KSh|S/|zł|Kč|Ft|TL|lei|din|лв|руб|р|грн|đ|円|元|圓|원|บาท|ریال|ر\.س|د\.إ"
)
CURRENCY_PATTERN = rf"\s?(?:[A-Z]{{0,3}}\p{{Sc}}[A-Z]{{0,3}}|{_CURRENCY_CODES}|(?:{_CURRENCY_ABBREVIATIONS})\.?)\s?"
"""Matches a currency, which may adjoin the digits. Other letters need a space, because "4G" and "B12" are labels."""
UNIT_PREFIX_PATTERN = rf"{CURRENCY_PATTERN}|(?:[A-Z]{{3}}|R)\s"
UNIT_SUFFIX_PATTERN = rf"(?:[.,][-–])?(?:{CURRENCY_PATTERN})|[.,][-–]|\s?%|\s\p{{L}}[\p{{L}}./]{{0,11}}"
_FORMATTED_NUMBER_PATTERN = (
    rf"^(?<sign>[-+(])?(?<prefix>{UNIT_PREFIX_PATTERN})?(?<inner_sign>-)?"
    rf"(?<digits>[\d.,][\d.,'’ ]*?(?:[eE][-+]?\d+)?)(?<suffix>{UNIT_SUFFIX_PATTERN})?\)?$"
)
_EXPONENT_PATTERN = r"(?:[eE][-+]?\d+)?"
_DECIMAL_POINT_PATTERN = (
    rf"^(?:\d*|[1-9]\d{{0,2}}(?:(?:,\d{{2,3}})*,\d{{3}}|(?:['’ ]\d{{3}})+))(?:\.\d*)?{_EXPONENT_PATTERN}$"
)
_DECIMAL_COMMA_PATTERN = rf"^(?:\d*|[1-9]\d{{0,2}}(?:[.'’ ]\d{{3}})+)(?:,\d*)?{_EXPONENT_PATTERN}$"
_FLOAT32_DIGITS = 7
_FLOAT32_TOLERANCE = 1e-8
"""The relative error of a 32-bit float that was written with nine or more digits."""
_FLOAT32_SAMPLE_SIZE = 2_000
MISSING_VALUE_PATTERN = r"(?i)^\s*(?:|n/a|nan|null|\\N|#n/?[av]|#[a-z/0]+[!?])\s*$"
_MISSING_NUMBER_PATTERN = rf"{MISSING_VALUE_PATTERN}|^(?:na|none|[-–—.?])$"
"""The additional markers apply to numeric columns only: as a level, "NA" may mean North America."""
_SOLD_CODES = (
    BOOLEAN_CODES
    | dict.fromkeys(("sold", "sale", "won", "accepted", "bought", "purchased", "converted"), 1.0)
    | dict.fromkeys(("unsold", "not sold", "no sale", "no_sale", "lost", "declined", "rejected", "refused"), 0.0)
)


class CategoricalColumn(NamedTuple):
    """A dictionary-encoded column. Values with the same `normalize_text` result are one level.

    Attributes:
        codes: Each row's index into `levels`; -1 for a missing value.
        levels: The most frequent spelling of each level.
        normalized_levels: The `normalize_text` result of each level.
    """

    codes: IntArray
    levels: list[str]
    normalized_levels: list[str]

    def select_rows(self, row_indices: IntArray) -> Self:
        """Return the rows at `row_indices`, with the same levels."""
        return self._replace(codes=self.codes[row_indices])

    def map_levels(self, values: Mapping[str, float]) -> FloatArray:
        """Return each row's entry in `values`, which is keyed by normalized level; NaN if it has none."""
        return np.array([*(values.get(level, np.nan) for level in self.normalized_levels), np.nan])[self.codes]

    def count_levels(self) -> IntArray:
        """Return the row count of each level."""
        return np.bincount(self.codes + 1, minlength=len(self.levels) + 1)[1:]


def parse_numbers(column: pl.Series, decimal: str = ".") -> FloatArray:
    """Return `column` as floats, with NaN for a missing, invalid or non-finite value.

    The accepted formats include 1234.5, 1,234.5, 1.234,5, $12 and 12 kg. `decimal` is the decimal mark of the strings
    that are valid with either mark, such as 1,234.
    """
    if column.dtype in (pl.Float32, pl.Float16):
        # Casting through a string converts the Float32 9.99 to the Float64 9.99, not to 9.98999977.
        values = column.cast(pl.String).cast(pl.Float64)
    elif column.dtype.is_numeric() or column.dtype == pl.Boolean:
        values = column.cast(pl.Float64)
    else:
        values = _parse_strings(column.cast(pl.String), decimal)
    array = values.to_numpy()
    return _remove_float32_error(
        array if (is_finite := np.isfinite(array)).all() else np.where(is_finite, array, np.nan)
    )


def _remove_float32_error(values: FloatArray) -> FloatArray:
    """Return short decimals if `values` are their 32-bit approximations, such as 0.89 for 0.8899999856948853."""
    # The sample rejects almost every column without a pass over all of its values.
    for candidates in (values[:: len(values) // _FLOAT32_SAMPLE_SIZE + 1], values):
        is_long = (np.abs(candidates - np.trunc(candidates)) > 0) & ~_is_short(candidates)
        long_values = candidates[is_long]
        approximations = long_values.astype(np.float32)
        if not len(long_values) or not np.allclose(approximations, long_values, rtol=_FLOAT32_TOLERANCE, atol=0):
            return values
    shortest = pl.Series(approximations).cast(pl.String).cast(pl.Float64).to_numpy()
    # A value whose shortest form is long, such as 1234567.25, may be exact, and is kept.
    values = values.copy()
    values[is_long] = np.where(_is_short(shortest), shortest, long_values)
    return values


def _is_short(values: FloatArray) -> BoolArray:
    return np.asarray(pl.Series(values).round_sig_figs(_FLOAT32_DIGITS).to_numpy() == values)


def _parse_strings(column: pl.Series, decimal: str) -> pl.Series:
    plain = column
    if decimal == ",":
        if column.str.contains(".", literal=True).any():
            plain = column.set(column.str.contains(".", literal=True).fill_null(False), None)
        plain = plain.str.replace(",", ".", literal=True)
    values = plain.cast(pl.Float64, strict=False)
    if values.null_count() > column.null_count() and column.str.contains(r"\d").any():
        text_counts = column.filter(values.is_null()).drop_nulls().alias("text").value_counts()
        parsed = _parse_formatted_numbers(text_counts, column.count(), decimal)
        values = values.fill_null(
            column.replace_strict(text_counts["text"], parsed, default=None, return_dtype=pl.Float64)
        )
    return values


def _parse_formatted_numbers(text_counts: pl.DataFrame, non_null_count: int, decimal: str) -> pl.Series:
    text = pl.col("text").str.normalize("NFKC").str.strip_chars().str.replace("−", "-", literal=True)
    parts = text_counts.select(text.str.extract_groups(_FORMATTED_NUMBER_PATTERN).struct.unnest(), "count")
    # The suffix ",-" marks a whole amount, and is not part of the unit.
    unit = pl.concat_str("prefix", pl.col("suffix").str.replace("^[.,][-–]", ""), ignore_nulls=True)
    parts = parts.with_columns(unit=unit.str.replace_all(r"\s", ""))
    digits = pl.col("digits")
    with_point = pl.when(digits.str.contains(_DECIMAL_POINT_PATTERN)).then(digits.str.replace_all("[,'’ ]", ""))
    with_comma = pl.when(digits.str.contains(_DECIMAL_COMMA_PATTERN)).then(
        digits.str.replace_all("[.'’ ]", "").str.replace(",", ".")
    )
    readings = (with_point, with_comma) if decimal == "." else (with_comma, with_point)
    magnitude = pl.coalesce(readings).cast(pl.Float64, strict=False)
    is_negative = pl.col("sign").is_in(["-", "("]) | pl.col("inner_sign").is_not_null()
    signed_value = pl.when(is_negative).then(-magnitude).otherwise(magnitude)
    has_valid_unit = pl.col("unit").is_in(["", _find_column_unit(parts, non_null_count)])
    return parts.select(pl.when(has_valid_unit).then(signed_value)).to_series()


def _find_column_unit(parts: pl.DataFrame, non_null_count: int) -> str:
    """Return the most frequent unit that is a currency symbol or occurs in most rows, or "" if there is none.

    Other units are invalid: two currencies are not comparable, and "5 k" in a column without units does not mean 5.
    """
    unit_counts = parts.filter(pl.col("unit") != "").group_by("unit").agg(pl.col("count").sum())
    candidates = unit_counts.filter((2 * pl.col("count") > non_null_count) | pl.col("unit").str.contains(r"\p{Sc}"))
    return str(candidates.sort("count", "unit")["unit"][-1]) if candidates.height else ""


def find_missing(column: pl.Series) -> BoolArray:
    """Return a mask of the values of `column` that are null, NaN or a missing-number marker such as "N/A"."""
    if column.dtype.is_numeric():
        return column.cast(pl.Float64).is_nan().fill_null(True).to_numpy()
    return column.cast(pl.String).str.contains(_MISSING_NUMBER_PATTERN).fill_null(True).to_numpy()


def parse_categories(column: pl.Series) -> CategoricalColumn:
    """Return `column` dictionary-encoded, with the levels in descending order of their most frequent spelling."""
    text = column.cast(pl.String)
    if isinstance(column.dtype, pl.Decimal) and column.dtype.scale:
        # The trailing zeros of 1.50 belong to the type, and a request sends the value as 1.5.
        text = text.str.strip_chars_end("0").str.strip_suffix(".")
    spellings, spelling_codes = encode_distinct(text)
    row_counts = np.bincount(spelling_codes + 1, minlength=len(spellings) + 1)[1:]
    order = np.argsort(-row_counts, kind="stable")
    order = order[~spellings.str.contains(MISSING_VALUE_PATTERN).to_numpy()[order]]
    level_indices: dict[str, int] = {}
    levels: list[str] = []
    level_codes = np.full(len(spellings) + 1, -1)
    for index, spelling in zip(order.tolist(), spellings.gather(order), strict=True):
        normalized = normalize_text(spelling)
        if normalized and normalized not in level_indices:
            level_indices[normalized] = len(levels)
            levels.append(normalized if normalized.lstrip("-").isdigit() else format_level(spelling))
        level_codes[index] = level_indices.get(normalized, -1)
    return CategoricalColumn(level_codes[spelling_codes], levels, list(level_indices))


def parse_sold_flags(column: pl.Series) -> FloatArray:
    """Return 1 for a sale and 0 for no sale, from literals such as 1/0, yes/no and won/lost; NaN for other values."""
    if column.dtype == pl.Boolean or column.dtype.is_integer():
        numbers = column.cast(pl.Float64).to_numpy()
        return np.where((numbers == 0) | (numbers == 1), numbers, np.nan)
    flags = parse_categories(column).map_levels(_SOLD_CODES)
    if not np.isnan(flags).any():
        return flags
    # A flag has no thousands separator, so a comma is a decimal mark.
    numbers = parse_numbers(column.cast(pl.String).str.replace(",", ".", literal=True))
    return np.where((numbers == 0) | (numbers == 1), numbers, flags)
