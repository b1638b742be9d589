"""The `tldp export` command."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from tldp_pricing.cli.database import DEFAULT_CONFIG_PATH, ConfigOption, StoreOption, resolve_database_url
from tldp_pricing.cli.output_files import ForceOption, check_output_path, exit_on_termination
from tldp_pricing.cli.times import parse_time


def run_command(
    file: Annotated[Path, typer.Argument(help="The output file: .csv or .parquet.")],
    market: Annotated[str | None, typer.Option(help="Required if the store has more than one market.")] = None,
    database: StoreOption = None,
    config: ConfigOption = DEFAULT_CONFIG_PATH,
    force: ForceOption = False,
    since: Annotated[
        datetime | None,
        typer.Option(
            parser=parse_time, metavar="TIME", help="Only quotes created at or after this ISO 8601 date or time (UTC)."
        ),
    ] = None,
    until: Annotated[
        datetime | None,
        typer.Option(
            parser=parse_time,
            metavar="TIME",
            help="Only quotes created before this past time. Use it as the next export's --since.",
        ),
    ] = None,
) -> None:
    """Write a market's quotes to a file. The service may be running, and the store is not modified."""
    from tldp_pricing.reporting.export import export_quotes

    check_output_path(file, force=force)
    with exit_on_termination():
        summary = export_quotes(
            resolve_database_url(database, config), market, file, overwrite=force, since=since, until=until
        )
    print(f"Wrote {summary.quotes:,} quotes to {file}.")
    if summary.open_count and (since or until):
        print(f"Open quotes, with no outcome yet: {summary.open_count:,}. Export this period again once they close.")
    print(f"To use the {summary.learned:,} training rows as a source, set: where = {{ learned = true }}")
