"""The size limits of a history file."""

from pathlib import Path

from tldp_pricing.errors import TldpError

MAX_FILE_BYTES = 2**30
MAX_CELLS = 200_000_000
MAX_COLUMNS = 5_000
MAX_FILE_COUNT = 10_000
MAX_TABLE_BYTES = 2 * 2**30
"""The largest in-memory size of the values of a set of files, or of a query result."""


def build_size_error(limit: str) -> TldpError:
    """Return the error for a file that exceeds `limit`, such as "1 GB"."""
    return TldpError(f"the file exceeds the limit of {limit}; remove old rows and unused columns")


def validate_file(path: Path) -> None:
    """Raise TldpError unless `path` is a regular file of at most `MAX_FILE_BYTES`."""
    if not path.is_file():
        raise TldpError("no such file; check the path" if not path.exists() else "not a file; check the path")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise build_size_error(f"{MAX_FILE_BYTES >> 30} GB")


def validate_total_size(cell_count: int, byte_count: int) -> None:
    """Raise TldpError if a set of files or a query result exceeds `MAX_CELLS` or `MAX_TABLE_BYTES`."""
    if cell_count > MAX_CELLS or byte_count > MAX_TABLE_BYTES:
        raise TldpError(
            f"the source exceeds the limit of {MAX_CELLS:,} cells or {MAX_TABLE_BYTES >> 30} GB of values; "
            "select fewer rows or columns"
        )


def validate_shape(row_count: int, column_count: int) -> None:
    """Raise TldpError if a table has more than `MAX_COLUMNS` columns or `MAX_CELLS` cells."""
    if column_count > MAX_COLUMNS or row_count * column_count > MAX_CELLS:
        raise build_size_error(f"{MAX_COLUMNS:,} columns or {MAX_CELLS:,} cells")
