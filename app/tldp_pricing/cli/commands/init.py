"""The `tldp init` command."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tldp_pricing.cli import options
from tldp_pricing.cli.supervision import continue_in_child_process
from tldp_pricing.errors import TldpError


def run_command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Historical offers: a file, a glob or a directory.")],
    *,
    price: options.PriceOption = None,
    sold: options.SoldOption = None,
    units: options.UnitsOption = None,
    revenue: options.RevenueOption = None,
    cost: options.CostOption = None,
    market_column: Annotated[
        str | None, typer.Option(metavar="COL", help="Create one market for each value of this column.")
    ] = None,
    timestamp: Annotated[
        str | None, typer.Option(metavar="COL", help="When the offer was made. Default: detected; empty for none.")
    ] = None,
    item_id: Annotated[
        list[str] | None,
        typer.Option(metavar="COL", help="The item; repeat to combine columns. Default: detected; empty for none."),
    ] = None,
    list_price: Annotated[
        str | None,
        typer.Option(metavar="COL", help="The regular price. Default: detected, or the item's median price."),
    ] = None,
    set_id: Annotated[str | None, typer.Option(metavar="COL", help="Equal in rows that were shown together.")] = None,
    date_order: options.DateOrderOption = None,
    sheet: options.SheetOption = None,
    decimal: options.DecimalOption = None,
    encoding: options.EncodingOption = None,
    row_type: options.RowTypeOption = None,
) -> None:
    """Generate a commented config from a history file, and print it.

    For example: tldp init offers.csv --price price --sold bought --cost cost > tldp.toml
    """
    outcome_column = options.get_outcome_column(sold, units, revenue)
    if not price or not outcome_column:
        raise TldpError("--price COL is required, with one of --sold COL, --units COL and --revenue COL")
    continue_in_child_process()

    from tldp_pricing.config import FileSource
    from tldp_pricing.config.fields import CONTROL_CHARACTERS
    from tldp_pricing.onboarding.config_draft import build_config_draft
    from tldp_pricing.onboarding.config_template import list_detections, list_warnings, render_config

    # The path is absolute because the directory in which the config will be saved is unknown.
    path = file.absolute()
    if CONTROL_CHARACTERS.search(str(path)):
        raise TldpError(f"{str(path)!r}: the path contains a control character; rename the file")
    settings: dict[str, Any] = {"name": "history", "path": path, "price": price, "cost": cost, "row_type": row_type}
    settings |= {"sheet": sheet, "decimal": decimal, "encoding": encoding}
    roles = {"timestamp": timestamp, "item_id": item_id and list(filter(None, item_id)), "list_price": list_price}
    settings |= {"set_id": set_id, "date_order": date_order} | {key: value for key, value in roles.items() if value}
    undetected_keys = [key for key, value in roles.items() if value is not None]
    draft = build_config_draft(FileSource.model_validate(settings | outcome_column), market_column, undetected_keys)
    # TOML must be UTF-8, regardless of the terminal's encoding.
    sys.stdout.buffer.write(render_config(draft).encode(errors="surrogateescape"))
    sys.stdout.flush()
    for message in list_detections(draft):
        typer.echo(f"tldp: {message}", err=True)
    for warning in list_warnings(draft):
        typer.secho(f"tldp: {warning}", err=True, fg="yellow")
