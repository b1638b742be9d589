"""The `tldp feedback` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tldp_pricing.cli import options, price_list_options


def run_command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The sales, with item_id and units or revenue.")],
    *,
    market: price_list_options.MarketOption,
    batch_id: price_list_options.BatchIdOption,
    url: price_list_options.UrlOption = price_list_options.DEFAULT_URL,
    missing: Annotated[
        Literal["zero", "void"] | None,
        typer.Option(help="Report the items that the file omits as 0 sold, or void their quotes."),
    ] = None,
    amend: Annotated[bool, typer.Option("--amend", help="Replace sales that were already reported.")] = False,
    key: price_list_options.KeyOption = None,
    price_scale: price_list_options.PriceScaleOption = None,
    date_order: options.DateOrderOption = None,
    sheet: options.SheetOption = None,
    decimal: options.DecimalOption = None,
    encoding: options.EncodingOption = None,
) -> None:
    """Report the sales of a price list that `tldp quote` printed.

    For example: tldp feedback sales.csv --market shop --batch-id week-9
    """
    from tldp_pricing.price_lists.batch import open_batch
    from tldp_pricing.price_lists.item_file import FileOptions
    from tldp_pricing.price_lists.sales_report import report_sales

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
        report_sales(batch, file_options, missing, amend=amend)
