"""Converts files and data frames to `Observations`.

`read_table` reads a file into a frame, and `ParsedTable` parses a frame's columns. `read_observations`,
`resolve_covariate` and `encode_covariates` need only a `ParsedTable`; `load_market` applies them to a market's sources.
"""

from tldp_pricing.datasets.encoding import ColumnRoles, encode_covariates, read_observations
from tldp_pricing.datasets.file_cache import FileCache
from tldp_pricing.datasets.frames import LINE_COLUMN, find_column, get_column_names
from tldp_pricing.datasets.inference import ColumnSample, resolve_covariate
from tldp_pricing.datasets.parsed_table import ParsedTable
from tldp_pricing.datasets.parsers import CategoricalColumn, parse_categories, parse_numbers, parse_sold_flags
from tldp_pricing.datasets.row_selection import RowSelection, SkippedRows
from tldp_pricing.datasets.source_loader import LoadedSource, load_market
from tldp_pricing.datasets.table_reader import read_table

__all__ = [
    "LINE_COLUMN",
    "CategoricalColumn",
    "ColumnRoles",
    "ColumnSample",
    "FileCache",
    "LoadedSource",
    "ParsedTable",
    "RowSelection",
    "SkippedRows",
    "encode_covariates",
    "find_column",
    "get_column_names",
    "load_market",
    "parse_categories",
    "parse_numbers",
    "parse_sold_flags",
    "read_observations",
    "read_table",
    "resolve_covariate",
]
