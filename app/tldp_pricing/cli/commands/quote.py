"""The `tldp quote` command."""

import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from tldp_pricing.cli import options, price_list_options


def run_command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The items to price, with a column item_id.")],
    *,
    market: price_list_options.MarketOption,
    batch_id: price_list_options.BatchIdOption,
    url: price_list_options.UrlOption = price_list_options.DEFAULT_URL,
    effective_at: Annotated[
        datetime | None,
        typer.Option(
            metavar="TIME",
            parser=datetime.fromisoformat,
            help="When the prices apply, such as 2027-03-01. Default: the column effective_at, or now.",
        ),
    ] = None,
    key: price_list_options.KeyOption = None,
    price_scale: price_list_options.PriceScaleOption = None,
    date_order: options.DateOrderOption = None,
    sheet: options.SheetOption = None,
    decimal: options.DecimalOption = None,
    encoding: options.EncodingOption = None,
) -> None:
    """Price the items in a file, and print the price list as CSV.

    For example: tldp quote items.csv --market shop --batch-id week-9 > prices.csv
    """
    from tldp_pricing.price_lists.batch import open_batch
    from tldp_pricing.price_lists.item_file import FileOptions
    from tldp_pricing.price_lists.quoting import write_price_list

    file_options = FileOptions(
        path=file,
        key_columns=key or (),
        price_scale=price_scale,
        sheet=sheet,
        decimal=decimal,
        encoding=encoding,
        date_order=date_order,
    )
    with open_batch(url, market, batch_id) as batch:
        write_price_list(batch, file_options, effective_at, sys.stdout.buffer)
