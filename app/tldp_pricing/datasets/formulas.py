"""Keeps text in a CSV file from being evaluated by a spreadsheet. `read_table` removes the escapes."""

import polars as pl

_FORMULA_START_PATTERN = r'(^|[;\t\r\n])([ "]*[=+\-@])'
"""A spreadsheet whose list separator is not a comma starts a new cell at these delimiters, even in a quoted field."""


def escape_formulas(table: pl.LazyFrame) -> pl.LazyFrame:
    """Insert an apostrophe wherever a spreadsheet could evaluate part of a string or column name as a formula."""

    def escape_text(text: pl.Expr) -> pl.Expr:
        return text.str.replace_all(_FORMULA_START_PATTERN, "${1}'${2}").str.replace(r"^[\t\r]", "'$0")

    names = pl.Series(table.collect_schema().names())
    escaped_names = pl.select(escape_text(pl.lit(names))).to_series()
    return table.with_columns(escape_text(pl.col(pl.String))).rename(dict(zip(names, escaped_names, strict=True)))
