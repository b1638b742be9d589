"""`tldp simulate`."""

from typing import Annotated

import typer

from tldp_pricing.cli.experiments import (
    CacheDirectoryOption,
    JsonOption,
    ReportPathOption,
    WorkerCountOption,
    emit_report,
)
from tldp_pricing.cli.output_files import ForceOption, check_output_path
from tldp_pricing.errors import TldpError

_MARKET_HELP = (
    "subscription, richer-past, grocery, paper-1.1, paper-1.2, paper-2.1, paper-2.2, or a FILE.py. Or a business: "
    "insurance, software, car-rental, delivery, course, spare-parts, garden-centre, tours, ski-shop, "
    "or businesses for all of them."
)
_ALL_BUSINESSES = "businesses"
_MARKET_OPTIONS = {
    "policy_names": "--policy",
    "round_count": "--rounds",
    "history_row_count": "--history",
    "batch_size": "--batch",
}


def run_command(
    context: typer.Context,
    market: Annotated[str, typer.Argument(metavar="MARKET", help=_MARKET_HELP)] = "subscription",
    *,
    policy_names: Annotated[
        list[str] | None, typer.Option("--policy", metavar="NAME", help="Policy to run; repeatable. Default: all.")
    ] = None,
    round_count: Annotated[
        int, typer.Option("--rounds", min=10, max=1_000_000, help="Number of customers per run.")
    ] = 10_000,
    history_row_count: Annotated[
        int, typer.Option("--history", min=0, max=5_000_000, help="Number of history rows from a related market.")
    ] = 20_000,
    batch_size: Annotated[int, typer.Option("--batch", min=1, help="Number of quotes between policy updates.")] = 10,
    size: Annotated[
        float, typer.Option("--size", min=0.01, max=3, help="Multiplier of a business's traffic or number of items.")
    ] = 1.0,
    seed_count: Annotated[int, typer.Option("--seeds", min=2, max=1000, help="Number of runs per policy.")] = 3,
    worker_count: WorkerCountOption = None,
    cache_directory: CacheDirectoryOption = None,
    as_json: JsonOption = False,
    report_path: ReportPathOption = None,
    force: ForceOption = False,
) -> None:
    """Compare policies on a simulated market, with and without history.

    A custom market is a Python file that defines a function demand(x, price) and PRICES = (minimum, maximum, step).
    It may also set COVARIATES, COST and OUTCOME.

    A business has late sales, a calendar, items or inventory. It runs through the whole service on a test clock, and
    is compared with its list price.
    """
    from tldp_pricing.evaluation.businesses.registry import BUSINESSES
    from tldp_pricing.evaluation.experiments.comparison import (
        SimulationSettings,
        build_comparison_report,
        compare_policies,
    )
    from tldp_pricing.evaluation.experiments.jobs import JobRunner

    check_output_path(report_path, force=force)
    runner = JobRunner(worker_count, cache_directory)
    if market == _ALL_BUSINESSES or market in BUSINESSES:
        from tldp_pricing.evaluation.businesses.comparison import build_business_report, compare_businesses

        _reject_options(context, _MARKET_OPTIONS, market)
        losses = compare_businesses([market] if market in BUSINESSES else list(BUSINESSES), seed_count, size, runner)
        report, document = build_business_report(losses), losses.to_json()
    else:
        _reject_options(context, {"size": "--size"}, market)
        settings = SimulationSettings(market, round_count, history_row_count, batch_size)
        comparison = compare_policies(settings, policy_names or (), seed_count, runner)
        report, document = build_comparison_report(comparison), comparison.to_json()
    emit_report(report, document, as_json=as_json, report_path=report_path, force=force)


def _reject_options(context: typer.Context, flags_by_parameter: dict[str, str], market: str) -> None:
    for parameter, flag in flags_by_parameter.items():
        if (source := context.get_parameter_source(parameter)) and source.name != "DEFAULT":
            raise TldpError(f"{flag} does not apply to {market!r}; see tldp simulate --help")
