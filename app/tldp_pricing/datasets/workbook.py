"""Reads one sheet of an xlsx file."""

import io
import re
import zipfile
import zlib
from functools import cache
from pathlib import Path
from typing import Literal

import fastexcel
import polars as pl

from tldp_pricing.datasets.file_limits import build_size_error, validate_shape
from tldp_pricing.datasets.frames import EMPTY_FILE_MESSAGE, RawTable, add_line_numbers
from tldp_pricing.errors import TldpError, format_suggestion

MAX_UNCOMPRESSED_BYTES = 2**31
MAX_SHEET_CELLS = 60_000_000

_MAX_TWO_LETTER_COLUMN = 702
_MAX_GAPS = {"column": 100, "row": 10_000}
"""A cell is isolated if more than this many empty columns or rows precede it."""
_MAX_ISOLATED_CELLS = 100
_MAX_REPORTED_CELLS = 5
_CELL_START = r"<(?:\w+:)?c\s[^>]*?\br=.{reference}[\x22'](?:[^>]*[^/>])?>"
"""Matches the start tag of a cell that has content. A cell with only a format is an empty-element tag."""
_READ_ERRORS = (
    *(fastexcel.FastExcelError, pl.exceptions.PanicException, zipfile.BadZipFile, zlib.error),
    *(EOFError, RuntimeError, ValueError),  # zipfile raises these for truncated, encrypted and malformed entries.
)


def read_workbook(path: Path, sheet_name: str | None) -> RawTable:
    """Return the sheet `sheet_name`, or the largest visible sheet, of the xlsx file at `path`.

    Raises TldpError if the file is corrupt or too large, or if the sheet is unknown or ambiguous.
    """
    try:
        content, isolated_cells = _remove_isolated_cells(path.read_bytes())
        workbook = fastexcel.read_excel(content)
        if sheet_name is not None and sheet_name not in workbook.sheet_names:
            raise TldpError(f"there is no sheet {sheet_name!r}; {format_suggestion(sheet_name, workbook.sheet_names)}")

        def load_sheet(name: str, dtype: Literal["string", "float", "boolean"]) -> fastexcel.ExcelSheet:
            return workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes=dtype)

        sheet_names = [sheet_name] if sheet_name else workbook.sheet_names
        sheet = _select_data_sheet([load_sheet(name, "string") for name in sheet_names])
        validate_shape(sheet.height, sheet.width)
        # fastexcel formats a date cell with a midnight time that the spreadsheet does not display.
        frame = add_line_numbers(pl.DataFrame(sheet).select(pl.all().str.strip_suffix(" 00:00:00")))
    except TldpError:
        raise
    except _READ_ERRORS as error:
        cause = str(error).partition("\n")[0]
        raise TldpError(f"not a readable xlsx file ({cause}); save it again") from None
    selected_name = sheet.name

    @cache
    def read_numeric_cells() -> pl.DataFrame:
        # fastexcel does not expose cell types. It converts text to a float, but never to a boolean.
        numbers, flags = (pl.DataFrame(load_sheet(selected_name, dtype)) for dtype in ("float", "boolean"))
        return pl.DataFrame([column.set(flags[column.name].is_null(), None) for column in numbers])

    references = ", ".join(isolated_cells[:_MAX_REPORTED_CELLS])
    warnings = (f"{len(isolated_cells)} cells far outside the table are ignored ({references})",) if references else ()
    return RawTable(frame, read_numeric_cells=read_numeric_cells, warnings=warnings)


def _remove_isolated_cells(content: bytes) -> tuple[bytes, list[str]]:
    """Return the xlsx `content` without isolated cells, and their references. Raises TldpError if it is too large.

    This precedes parsing, because fastexcel allocates every cell up to the last filled row and column.
    """
    replacements, references = {}, []
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
            raise build_size_error(f"{MAX_UNCOMPRESSED_BYTES >> 30} GB uncompressed")
        for name in archive.namelist():
            if "sheet" in name.lower() and (isolated := _find_isolated_cells(xml := archive.read(name))):
                cell_pattern = _CELL_START.format(reference=f"(?:{'|'.join(isolated)})") + r"(?s:.*?)</(?:\w+:)?c>"
                replacements[name] = re.sub(cell_pattern.encode(), b"", xml)
                references += isolated
        if not replacements:
            return content, []
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as copy:
            for name in dict.fromkeys(archive.namelist()):
                copy.writestr(name, replacements.get(name) or archive.read(name))
    return buffer.getvalue(), references


def _find_isolated_cells(xml: bytes) -> list[str]:
    """Return the references of a large sheet's isolated cells. Raises TldpError if it is too large without them."""
    last_reference = re.match(rb' r="[A-Z]*(\d+)', xml[xml.rfind(b' r="', 0, xml.rfind(b"sheetData>")) :])
    has_few_rows = last_reference and int(last_reference[1]) * _MAX_TWO_LETTER_COLUMN <= MAX_SHEET_CELLS
    if has_few_rows and not re.search(rb' r="[A-Z]{3}', xml):
        return []
    pattern = _CELL_START.format(reference=r"(?<letters>[A-Z]{1,3})(?<row>[0-9]{1,9})")
    tags = pl.Series([xml.decode(errors="replace")]).str.extract_all(pattern).explode().drop_nulls()
    cells = tags.str.extract_groups(pattern).struct.unnest().drop_nulls().cast({"row": pl.Int64})
    if cells.is_empty():
        return []
    column_numbers = {letters: _parse_column_letters(letters) for letters in cells["letters"].unique()}
    cells = cells.with_columns(column=pl.col("letters").replace_strict(column_numbers))
    is_isolated = pl.any_horizontal(
        pl.col(axis) >= pl.col(axis).unique().sort().filter(pl.col(axis).unique().sort().diff() > max_gap).min()
        for axis, max_gap in _MAX_GAPS.items()
    ).fill_null(False)
    isolated = cells.filter(is_isolated)
    if isolated.height > _MAX_ISOLATED_CELLS:
        isolated = isolated.clear()
    retained = cells.filter(~is_isolated) if isolated.height else cells
    row_count, column_count = retained.select(pl.max("row", "column")).row(0)
    if row_count * column_count > MAX_SHEET_CELLS:
        raise build_size_error(f"{MAX_SHEET_CELLS:,} cells in a sheet ({row_count:,} rows, {column_count:,} columns)")
    return [f"{letters}{row}" for letters, row in isolated.select("letters", "row").iter_rows()]


def _parse_column_letters(letters: str) -> int:
    """Return the 1-based number of the spreadsheet column `letters`; for example, 27 for AA."""
    return sum((ord(letter) - ord("A") + 1) * 26**exponent for exponent, letter in enumerate(letters[::-1]))


def _select_data_sheet(sheets: list[fastexcel.ExcelSheet]) -> fastexcel.ExcelSheet:
    """Return the largest visible sheet. Smaller sheets are assumed to contain notes or summaries."""
    if not sheets:
        raise TldpError(EMPTY_FILE_MESSAGE)
    largest, *others = sorted(sheets, key=lambda sheet: (sheet.visible != "visible", -sheet.width * sheet.height))
    for other in others:
        if other.visible == "visible" and other.width == largest.width > 1 and other.height > 1:
            raise TldpError(
                f"the sheets {largest.name!r} and {other.name!r} have the same number of columns; "
                'select one with sheet = "NAME"'
            )
    return largest
