"""A cache for one config load, so that a file or query that many markets use is read and parsed once."""

import hashlib
import json
from pathlib import Path

import polars as pl

from tldp_pricing.config import FileSource
from tldp_pricing.datasets.error_context import prefix_errors
from tldp_pricing.datasets.file_limits import validate_file
from tldp_pricing.datasets.file_sets import is_file_set, list_member_files
from tldp_pricing.datasets.parsed_table import ParsedTable
from tldp_pricing.datasets.table_reader import read_table
from tldp_pricing.errors import TldpError

_DIGEST_BATCH_ROWS = 100_000


class FileCache:
    """Caches digests and tables. Entries are never invalidated, so each load needs a new instance."""

    def __init__(self) -> None:
        self._digests: dict[Path | ParsedTable, str] = {}
        self._tables: dict[tuple[Path, str | None, str | None, str | None], ParsedTable] = {}
        self._query_results: dict[tuple[str, str, str | None], ParsedTable | str] = {}

    def compute_digest(self, path: Path) -> str:
        """Return the hexadecimal SHA-256 of the file at `path`, or of the names and contents of a set of files.

        Raises TldpError if a file is unreadable or too large.
        """
        if path not in self._digests:
            with prefix_errors(path):
                if is_file_set(path):
                    entries = [(member.name, self.compute_digest(member.path)) for member in list_member_files(path)]
                    self._digests[path] = hashlib.sha256(json.dumps(entries).encode()).hexdigest()
                else:
                    validate_file(path)
                    with path.open("rb") as file:
                        self._digests[path] = hashlib.file_digest(file, "sha256").hexdigest()
        return self._digests[path]

    def compute_source_digest(self, source: FileSource) -> str:
        """Return the digest of the files or the query result of `source`. Raises TldpError if they are unreadable."""
        if source.query is None:
            return self.compute_digest(source.path)
        table = self.load_source_table(source)
        if table not in self._digests:
            # The rows are sorted because a query without ORDER BY can return the same rows in another order.
            frame = table.frame.select(pl.nth(range(2, table.frame.width)))
            digest = hashlib.sha256()
            for batch in frame.sort(pl.all()).iter_slices(_DIGEST_BATCH_ROWS) if frame.width else ():
                digest.update(batch.write_csv().encode())
            self._digests[table] = digest.hexdigest()
        return self._digests[table]

    def load_table(
        self, path: Path, sheet: str | None = None, decimal: str | None = None, encoding: str | None = None
    ) -> ParsedTable:
        """Return the table at `path`. The parameters and errors are those of `read_table`."""
        key = (path.absolute(), sheet, decimal, encoding)
        if key not in self._tables:
            self._tables[key] = read_table(path, sheet, decimal, encoding)
        return self._tables[key]

    def load_source_table(self, source: FileSource) -> ParsedTable:
        """Return the table that `source` reads, before its row filters."""
        if source.query is None or source.database_url_env is None:
            return self.load_table(source.path, source.sheet, source.decimal, source.encoding)
        # The import is deferred because SQLAlchemy would slow the start of every command that reads only files.
        from tldp_pricing.datasets.sql_query import read_query

        key = (source.query, source.database_url_env, source.decimal)
        if key not in self._query_results:
            try:
                self._query_results[key] = read_query(*key)
            except TldpError as error:
                # A failure is cached too, so that one load waits for a timeout only once.
                self._query_results[key] = str(error)
        if isinstance(result := self._query_results[key], str):
            raise TldpError(result)
        return result
