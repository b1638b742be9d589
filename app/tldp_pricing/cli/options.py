"""Shared options that select the price, outcome and cost columns of a history file."""

from typing import Annotated, Any, Literal

import typer

from tldp_pricing.errors import TldpError

PriceOption = Annotated[str | None, typer.Option("--price", metavar="COL", help="The price offered.")]
SoldOption = Annotated[
    list[str] | None,
    typer.Option(
        "--sold",
        metavar="COL",
        help="Whether the offer was accepted: 1/0, yes/no. COL=VALUE names a value that means a sale; repeat for more.",
    ),
]
UnitsOption = Annotated[str | None, typer.Option("--units", metavar="COL", help="The quantity sold at that price.")]
RevenueOption = Annotated[str | None, typer.Option("--revenue", metavar="COL", help="The revenue from the offer.")]
CostOption = Annotated[str | None, typer.Option("--cost", metavar="COL", help="The unit cost.")]
DateOrderOption = Annotated[
    Literal["dmy", "mdy", "ymd"] | None,
    typer.Option("--date-order", help="The order of day, month and year, for ambiguous dates such as 01/02/2024."),
]
SheetOption = Annotated[str | None, typer.Option("--sheet", metavar="NAME", help="The workbook sheet to read.")]
DecimalOption = Annotated[
    Literal[".", ","] | None, typer.Option("--decimal", help="The decimal mark, for ambiguous numbers such as 1.234.")
]
EncodingOption = Annotated[
    str | None, typer.Option("--encoding", metavar="NAME", help="The text encoding, such as cp1252. Default: UTF-8.")
]
RowTypeOption = Annotated[
    Literal["period"] | None, typer.Option("--row-type", help="Declare that each row totals a period, not an order.")
]


def get_outcome_column(sold: str | list[str] | None, units: str | None, revenue: str | None) -> dict[str, Any]:
    """Return the outcome option as a source config entry, such as `{"sold": "tookup"}`, or `{}` if none is set.

    A list in `sold` has the values of `SoldOption`. Raises `TldpError` if they name different columns, or if more
    than one of `sold`, `units` and `revenue` is set.
    """
    sold_entry = _parse_sold_arguments(sold) if isinstance(sold, list) and sold else sold
    entries = {"sold": sold_entry, "units": units, "revenue": revenue}
    columns = {key: column for key, column in entries.items() if column}
    if len(columns) > 1:
        flags = " and ".join(f"--{key}" for key in columns)
        raise TldpError(f"specify only one of --sold, --units and --revenue; got {flags}")
    return columns


def _parse_sold_arguments(arguments: list[str]) -> str | dict[str, list[str]]:
    clauses = [argument.partition("=") for argument in arguments]
    if len({(column, separator) for column, separator, _ in clauses}) > 1:
        raise TldpError(f"a repeated --sold must have the form COL=VALUE with the same COL, got {arguments}")
    column, separator, _ = clauses[0]
    return {column: [value for _, _, value in clauses]} if separator else column
