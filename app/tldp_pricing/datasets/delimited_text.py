"""Reads a CSV or TSV file."""

import json
import re
from collections import Counter

import numpy as np
import polars as pl

from tldp_pricing.config.text import FORMULA_ESCAPE_PATTERN
from tldp_pricing.datasets.file_limits import validate_shape
from tldp_pricing.datasets.frames import (
    DETECTION_ROW_COUNT,
    EMPTY_FILE_MESSAGE,
    LINE_COLUMN,
    RawTable,
    add_line_numbers,
)
from tldp_pricing.errors import TldpError

_DETECTION_BYTES = 2**20
_SEPARATORS = "\t;,|"
_ABSENT_SEPARATOR = "\x1f"
_QUOTED_FIELD = '"[^"]*+(?:""[^"]*+)*+"'
_MAX_INSPECTED_RECORDS = 10_000
"""Stray quotation marks are sought in this many multi-line records, starting with the longest."""


def read_delimited_text(content: bytes, encoding: str | None, *, allows_single_column: bool = False) -> RawTable:
    """Return the cells of the CSV or TSV `content`, detecting its separator. `encoding` defaults to Unicode.

    Raises TldpError if the file is empty, too large, not text in that encoding or incorrectly quoted.
    """
    if encoding or not content.isascii() or b"\0" in content:
        content = _transcode_to_utf8(content, encoding)
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    separator, rows_by_field_count = _detect_separator(
        content[:_DETECTION_BYTES].decode(errors="ignore"), allows_single_column=allows_single_column
    )
    max_field_count = max(rows_by_field_count)
    line_count = content.count(b"\n") + 1
    validate_shape(line_count, max_field_count)
    if b'"' in content:
        content = _escape_literal_quotes(content, separator)
    try:
        frame = pl.read_csv(
            content,
            has_header=False,
            separator=separator,
            # The additional column is non-null in rows that have too many fields.
            schema={str(index): pl.String for index in range(max_field_count + 1)},
            truncate_ragged_lines=True,
            missing_columns="insert",
            extra_columns="ignore",
        )
    except pl.exceptions.PolarsError as error:
        cause = str(error).partition("\n")[0]
        raise TldpError(f"not a readable CSV file ({cause}); export it again") from None
    if b"'" in content:
        frame = frame.select(pl.all().str.replace_all(FORMULA_ESCAPE_PATTERN, "${1}${2}"))
    frame = add_line_numbers(frame)
    if frame.height + content.endswith(b"\n") < line_count:
        newline_counts = pl.sum_horizontal(pl.exclude(LINE_COLUMN).str.count_matches("\n", literal=True))
        frame = frame.with_columns(pl.col(LINE_COLUMN) + newline_counts.cum_sum() - newline_counts)
        records = frame.select(LINE_COLUMN, count=newline_counts).filter(pl.col("count") > 0)
        _reject_merged_rows(content, separator, records.top_k(_MAX_INSPECTED_RECORDS, by="count").sort(LINE_COLUMN))
    return RawTable(
        frame, separator, rows_by_field_count.most_common(1)[0][0], is_trimmed=_is_trimmed(content, separator)
    )


def _is_trimmed(content: bytes, separator: str) -> bool:
    """Return True if `content` is unquoted ASCII in which no field starts or ends with whitespace."""
    if not content.isascii() or b'"' in content or b"'" in content:
        return False
    codes = np.frombuffer(content, np.uint8)
    for character in b" \t\v\f".replace(separator.encode(), b""):
        if character in content:
            indices = np.flatnonzero(codes == character)
            if indices[0] == 0 or indices[-1] == len(codes) - 1:
                return False
            if np.isin([codes[indices - 1], codes[indices + 1]], [ord(separator), ord("\n")]).any():
                return False
    return True


def _transcode_to_utf8(content: bytes, encoding: str | None) -> bytes:
    try:
        # `json.detect_encoding` returns the Unicode encoding of a byte-order mark, and UTF-8 by default.
        text = content.decode(encoding or json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise TldpError(
            f"line {line_number} is not valid {encoding or error.encoding} (byte 0x{error.object[error.start]:02x}); "
            'save the file as CSV UTF-8, or set its encoding, such as encoding = "cp1252" for Western European Windows'
        ) from None
    except (LookupError, ValueError):
        raise TldpError(f'encoding {encoding!r} is not a text encoding; use a name such as "cp1252"') from None
    return text.removeprefix("\ufeff").encode(errors="replace").replace(b"\0", b"")


def _detect_separator(sample: str, *, allows_single_column: bool) -> tuple[str, Counter[int]]:
    """Return the separator that gives the most rows of equal length, and its row count for each field count.

    `csv.Sniffer` is not used because it fails on files that start with title rows.
    """
    quoted_field = f"(?<![^{_SEPARATORS}\n]) *+{_QUOTED_FIELD}(?= *+(?:[{_SEPARATORS}\n]|$))"
    unquoted = re.sub(quoted_field, "", sample) if '"' in sample else sample
    lines = unquoted.split("\n", DETECTION_ROW_COUNT)[:DETECTION_ROW_COUNT]
    histograms = {
        separator: Counter(line.count(separator) + 1 for line in lines if separator in line)
        for separator in _SEPARATORS
    }
    best_separator = max(histograms, key=lambda separator: max(histograms[separator].values(), default=0))
    if allows_single_column and 2 * histograms[best_separator].total() < sum(bool(line.strip()) for line in lines):
        return _ABSENT_SEPARATOR, Counter([1])
    if not histograms[best_separator]:
        raise TldpError(
            "no table found; separate the columns with commas, semicolons or tabs"
            if sample.strip()
            else EMPTY_FILE_MESSAGE
        )
    return best_separator, histograms[best_separator]


def _escape_literal_quotes(content: bytes, separator: str) -> bytes:
    """Return `content` with RFC 4180 quoting. polars would otherwise merge the rows between two stray marks.

    A quotation mark inside an unquoted field, as in `27" screen`, is literal. So is one that starts a TSV field
    without enclosing it. In other files that raises TldpError, because the end of the field is unknown.
    """
    valid_field = f'(?:"(?:[^"]|"")*"|[^"{separator}\n]*)'
    if pl.Series([content]).cast(pl.String).str.contains(f"^(?:{valid_field}[{separator}\n])*{valid_field}$").item():
        return content

    def escape_field(match: re.Match[bytes]) -> bytes:
        if match["quoted"]:
            return match["quoted"]
        if match[0].lstrip().startswith(b'"') and separator != "\t":
            raise _build_quoting_error(content.count(b"\n", 0, match.start()) + 1)
        return b'"' + match[0].replace(b'"', b'""') + b'"'

    other = f"[^{separator}\n]"
    pattern = f'(?<!{other})(?: *+(?P<quoted>{_QUOTED_FIELD}) *+(?!{other})|[^"{separator}\n]*+"{other}*+)'
    return re.sub(pattern.encode(), escape_field, content)


def _reject_merged_rows(content: bytes, separator: str, records: pl.DataFrame) -> None:
    """Raise TldpError if a multi-line record consists of rows that two stray quotation marks enclose.

    `records` has the first line number and the newline count of each record. A line is a row if it has as many fields
    as the record's first line, and a number in a field in which that line has one.
    """
    lines = content.split(b"\n")

    def find_numeric_fields(line: bytes) -> list[bool]:
        return [bool(re.fullmatch(rb"-?[\d.,]+", field.strip())) for field in line.split(separator.encode())]

    for line_number, newline_count in records.iter_rows():
        inspected_lines = lines[line_number - 1 : line_number + min(newline_count, DETECTION_ROW_COUNT)]
        first, *others = map(find_numeric_fields, inspected_lines)
        row_count = sum(len(other) == len(first) and (True, True) in zip(first, other, strict=True) for other in others)
        if 2 * row_count > len(others):
            raise _build_quoting_error(line_number)


def _build_quoting_error(line_number: int) -> TldpError:
    return TldpError(
        f'line {line_number} has an unescaped quotation mark; quote the field and double the mark: "5"" screen"'
    )
