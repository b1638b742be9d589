"""Lets a renamed covariate read the source column that still has its former name."""

from collections.abc import Mapping

from tldp_pricing.config import FileSource
from tldp_pricing.datasets.parsed_table import ParsedTable


def map_renamed_columns(source: FileSource, table: ParsedTable, aliases: Mapping[str, str]) -> FileSource:
    """Return `source` with a `columns` entry for each covariate that `table` has only under a former name.

    `aliases` maps former covariate names to current ones.
    """
    columns = {name: alias for alias, name in aliases.items() if not table.has_column(name) and table.has_column(alias)}
    return source.model_copy(update={"columns": columns | source.columns})
