"""`tldp forecast`."""

import tempfile
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from tldp_pricing.cli import experiments
from tldp_pricing.cli.database import DEFAULT_CONFIG_PATH, StoreOption, resolve_database_url
from tldp_pricing.cli.output_files import ForceOption, check_output_path, exit_on_termination
from tldp_pricing.errors import TldpError


def run_command(
    config: Annotated[
        Path, typer.Argument(metavar="[CONFIG]", help="The config file that defines the market.")
    ] = DEFAULT_CONFIG_PATH,
    *,
    market_name: experiments.MarketOption = None,
    customer_count: Annotated[
        int, typer.Option("--customers", min=1, max=10**12, help="The number of price requests to forecast.")
    ],
    start_time: Annotated[
        datetime | None,
        typer.Option("--start", formats=["%Y-%m-%d"], metavar="DATE", help="The first day of the launch."),
    ] = None,
    day_count: Annotated[
        int | None, typer.Option("--days", min=1, max=3660, help="The number of days in which those requests arrive.")
    ] = None,
    database: StoreOption = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="The random seed of the scenarios.")] = 0,
    as_json: experiments.JsonOption = False,
    report: experiments.ReportPathOption = None,
    force: ForceOption = False,
) -> None:
    """Forecast the profit of a launch from the market's sources alone.

    The store is read only if a source is another market, and is not modified.
    """
    from tldp_pricing.evaluation.forecast import LaunchPeriod, build_report, read_inputs, run_forecast
    from tldp_pricing.store.read_only import open_read_only_store

    check_output_path(report, force=force)
    if (start_time is None) != (day_count is None):
        raise TldpError("--start and --days define the launch period together; pass both or neither")
    period = LaunchPeriod(start_time.date(), day_count) if start_time and day_count else None
    market_name, market = experiments.load_selected_market(config, market_name)
    with exit_on_termination(), ExitStack() as stack:
        store = None
        if market.source_markets:
            temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tldp-")))
            store = stack.enter_context(
                open_read_only_store(resolve_database_url(database, config), temporary_directory)
            )
        inputs = read_inputs(market_name, market, store)
    run = run_forecast(inputs, customer_count, period, seed)
    experiments.emit_report(build_report(run), run.forecast.to_json(), as_json=as_json, report_path=report, force=force)
