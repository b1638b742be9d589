"""`tldp replay`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tldp_pricing.cli import experiments, options
from tldp_pricing.cli.output_files import ForceOption, check_output_path, exit_on_termination
from tldp_pricing.errors import TldpError

_DEFAULT_CONFIG_PATH = Path("tldp.toml")


def run_command(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="Past offers, oldest first: CSV, TSV, Parquet or xlsx.")],
    *,
    config: Annotated[
        Path, typer.Option(metavar="FILE", help="The config file that defines the market.")
    ] = _DEFAULT_CONFIG_PATH,
    market_name: experiments.MarketOption = None,
    price: options.PriceOption = None,
    sold: options.SoldOption = None,
    units: options.UnitsOption = None,
    revenue: options.RevenueOption = None,
    cost: options.CostOption = None,
    item_id: Annotated[
        list[str] | None, typer.Option(metavar="COL", help="The item column. Repeat for an id of several columns.")
    ] = None,
    list_price: Annotated[str | None, typer.Option(metavar="COL", help="The list price column.")] = None,
    timestamp: Annotated[str | None, typer.Option(metavar="COL", help="The column with each offer's time.")] = None,
    set_id: Annotated[str | None, typer.Option(metavar="COL", help="Equal in rows that were shown together.")] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="COL=VALUE", help="Replay only matching rows. Repeat for more values.")
    ] = None,
    randomised: Annotated[
        bool, typer.Option("--randomised", "--randomized", help="Declare that the logged prices were randomised.")
    ] = False,
    price_scale: Annotated[float | None, typer.Option(help="Multiplies the log's prices, revenues and costs.")] = None,
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="The log's sheet in a workbook.")] = None,
    decimal: Annotated[str | None, typer.Option(metavar="MARK", help="The log's decimal mark, if ambiguous.")] = None,
    encoding: options.EncodingOption = None,
    row_type: options.RowTypeOption = None,
    url: Annotated[str | None, typer.Option(help="Use the sandbox market of the service at this URL.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="The random seed of the replay.")] = 0,
    as_json: experiments.JsonOption = False,
    report: experiments.ReportPathOption = None,
    force: ForceOption = False,
) -> None:
    """Estimate what the service would have earned on a log of past offers.

    The market's policy prices each logged offer. Column names default to those of the market's first source.
    """
    import gc

    gc.disable()  # The imports create no garbage, but would trigger many collections.
    from rich.console import Console
    from rich.progress import Progress

    from tldp_pricing.datasets import FileCache
    from tldp_pricing.evaluation.replay import build_log_source, build_report, read_inputs, run_replay

    gc.freeze()
    gc.enable()
    check_output_path(report, force=force)
    market_name, market = experiments.load_selected_market(config, market_name)
    if decimal not in (None, ".", ","):
        raise TldpError(f'--decimal must be "." or ",", got {decimal!r}')
    overrides: dict[str, object] = {"price": price, "cost": cost, "price_scale": price_scale, "sheet": sheet}
    overrides |= {"decimal": decimal, "encoding": encoding, "row_type": row_type}
    overrides |= {"item_id": item_id or None, "list_price": list_price, "timestamp": timestamp, "set_id": set_id}
    overrides |= options.get_outcome_column(sold, units, revenue)
    file_cache, error_console = FileCache(), Console(stderr=True)
    log_source = build_log_source(log, market, file_cache, overrides, where or ())
    with (
        exit_on_termination(),
        Progress(console=error_console, transient=True, disable=not error_console.is_terminal) as progress_bar,
    ):
        on_progress = partial(progress_bar.advance, progress_bar.add_task("Replaying", total=1))
        inputs = read_inputs(market_name, market, log_source, file_cache)
        run = run_replay(inputs, is_randomized=randomised, url=url, seed=seed, on_progress=on_progress)
    experiments.emit_report(build_report(run), run.result.to_json(), as_json=as_json, report_path=report, force=force)
