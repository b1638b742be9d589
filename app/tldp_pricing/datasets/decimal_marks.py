"""Resolves whether the separator in an ambiguous number, such as 1.234 or 1,234, marks decimals or thousands."""

from collections.abc import Callable

import polars as pl

from tldp_pricing.datasets.parsers import CURRENCY_PATTERN, UNIT_PREFIX_PATTERN, UNIT_SUFFIX_PATTERN
from tldp_pricing.errors import TldpError

_NUMBER_START = rf"^\s*[-+−(]?(?:{UNIT_PREFIX_PATTERN})?[-−]?"
_NUMBER_END = rf"(?:{UNIT_SUFFIX_PATTERN})?\)?\s*$"
_NUMBER_PATTERN = rf"{_NUMBER_START}[\d.,'’\s]+(?:[eE][-+]?\d+)?{_NUMBER_END}"
_AMOUNT_PATTERN = rf"{_NUMBER_START}[\d.,'’\s]+(?:%|{CURRENCY_PATTERN})?\)?$"
"""Matches a number without a unit of measurement. A label such as "1,5 l" is typed by a person, in any locale."""
_PLAIN_NUMBER_PATTERN = r"^-?[0-9.,]+$"
_SAMPLE_SIZE = 2_000
_MIN_EVIDENCE_FRACTION = 0.02
"""Fewer values than this fraction of a column's values with a separator may be typing errors."""


class AmbiguousNumberError(TldpError):
    """A numeric column has a value whose separator could mark decimals or thousands.

    Attributes:
        row_index: The index of the first such value.
        description: The message without the line number and the config key.
    """

    def __init__(self, column: pl.Series, row_index: int, line_number: int) -> None:
        self.row_index = row_index
        self.description = (
            f"{column[row_index]!r} in column {column.name!r} is ambiguous, because its separator could mark decimals "
            "or thousands"
        )
        super().__init__(f'line {line_number}: {self.description}; set the decimal mark with decimal = "." or ","')


def _match_numbers(column: pl.Series, digits_pattern: str) -> pl.Series:
    """Return a mask of the strings that consist of `digits_pattern` and an optional sign and unit."""
    # Compiling the pattern of all units takes longer than reading a small file.
    if column.str.contains(_PLAIN_NUMBER_PATTERN).all():
        return column.str.contains(f"(?-u)^-?(?:{digits_pattern})$".replace("’", ""))
    return column.str.contains(f"{_NUMBER_START}(?:{digits_pattern}){_NUMBER_END}")


def _build_ambiguous_pattern(separators: str) -> str:
    return rf"[1-9]\d{{0,2}}[{separators}]\d{{3}}"


def find_ambiguous_rows(column: pl.Series, separators: str = ".,") -> pl.Series:
    """Return the indices of the strings whose only separator is one of `separators` and precedes three digits."""
    return _match_numbers(column, _build_ambiguous_pattern(separators)).arg_true()


def is_numeric_text(column: pl.Series) -> bool:
    """Return True if most strings of `column` that contain a digit are numbers."""
    return bool(2 * column.str.contains(_NUMBER_PATTERN).sum() > column.str.contains(r"\d").sum())


def sample_values(column: pl.Series) -> pl.Series:
    """Return evenly spaced values of `column`, enough to detect its number format."""
    return column.gather_every(len(column) // _SAMPLE_SIZE + 1)


def _select_separated_values(column: pl.Series) -> pl.Series:
    return column.filter(column.str.contains("[.,]"))


def has_separator(column: pl.Series) -> bool:
    """Return True if a string of `column` contains a point or a comma."""
    return any(len(_select_separated_values(values)) for values in (column.head(_SAMPLE_SIZE), column))


def detect_decimal_marks(column: pl.Series) -> set[str]:
    """Return the decimal marks that the unambiguous strings of `column` imply."""
    unambiguous = _select_separated_values(sample_values(column))
    if len(unambiguous) < _SAMPLE_SIZE // 4:
        unambiguous = sample_values(_select_separated_values(column))
    min_count = max(_MIN_EVIDENCE_FRACTION * len(unambiguous), 1)
    unambiguous = unambiguous.filter(~_match_numbers(unambiguous, _build_ambiguous_pattern(".,")))
    marks = set()
    for mark, separator in (".,", ",."):
        with_decimals = rf"[\d{separator}'’\s]*[{mark}]\d+(?:[eE][-+]?\d+)?"
        with_groups = rf"[1-9]\d{{0,2}}(?:[{separator}]\d{{3}}){{2,}}"
        if _match_numbers(unambiguous, f"{with_decimals}|{with_groups}").sum() >= min_count:
            marks.add(mark)
    return marks


def detect_table_marks(columns: list[pl.Series]) -> set[str]:
    """Return the decimal marks of those string `columns` that consist mostly of amounts."""
    samples = [sample_values(column.drop_nulls()) for column in columns]
    amounts = [sample for sample in samples if 2 * sample.str.contains(_AMOUNT_PATTERN).sum() > len(sample)]
    return {mark for sample in amounts for mark in detect_decimal_marks(sample)}


def infer_decimal_mark(
    column: pl.Series, get_table_marks: Callable[[], set[str]], *, prefers_point: bool
) -> str | None:
    """Return the decimal mark of a `column` whose own values imply none, or None if it cannot be inferred.

    `get_table_marks` returns the marks of the table's columns. `prefers_point` is True for the formats in which
    programs write decimal points regardless of the locale.
    """
    table_marks = get_table_marks()
    dotted = column.gather(find_ambiguous_rows(column, "."))
    # A number with a unit was formatted for a locale, which the unformatted numbers of other columns do not reveal.
    has_currency = dotted.str.contains(CURRENCY_PATTERN).any()
    if table_marks == {","}:
        return None if prefers_point and len(dotted) and not has_currency else ","
    if has_currency:
        return None
    if table_marks == {"."}:
        return "."
    if table_marks or not prefers_point or len(find_ambiguous_rows(column, ",")):
        return None
    # Decimals rarely all end in 0, as in 12.990, or occur next to integers of three digits, as in 950 and 1.250.
    resembles_thousands = dotted.str.contains(r"0\D*$").all() or column.str.contains(r"^[1-9]\d\d$").any()
    return None if resembles_thousands else "."
