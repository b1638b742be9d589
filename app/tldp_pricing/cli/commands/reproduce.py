"""`tldp reproduce`."""

from pathlib import Path
from typing import Annotated

import typer

from tldp_pricing.cli import options
from tldp_pricing.cli.experiments import (
    CacheDirectoryOption,
    JsonOption,
    ReportPathOption,
    WorkerCountOption,
    emit_report,
)
from tldp_pricing.cli.output_files import ForceOption, check_output_path
from tldp_pricing.errors import TldpError

_DEFAULT_BASE_HORIZON = 10_000
_DEFAULT_FIGURE_SEED_COUNT = 10
_DEFAULT_TABLE_SEED_COUNT = 100


def run_command(
    log: Annotated[Path | None, typer.Argument(metavar="[LOG]", help="Run Table 1 on this file instead.")] = None,
    *,
    figure_numbers: Annotated[
        list[int] | None, typer.Option("--figure", min=1, max=4, help="Figure to reproduce; repeatable. Default: all.")
    ] = None,
    base_horizon: Annotated[
        int | None,
        typer.Option("--rounds", min=100, max=100_000, help="Shortest horizon. Default: 10000, as in the paper."),
    ] = None,
    include_guided: Annotated[bool, typer.Option("--guided", help="Add the guided policy to panel B. Slower.")] = False,
    svg_directory: Annotated[
        Path | None, typer.Option("--svg", metavar="DIR", help="Also write each figure as an SVG file.")
    ] = None,
    market_column: Annotated[str | None, typer.Option(metavar="COL", help="Market column of LOG.")] = None,
    price_column: options.PriceOption = None,
    sold_column: options.SoldOption = None,
    units_column: options.UnitsOption = None,
    revenue_column: options.RevenueOption = None,
    covariate_columns: Annotated[
        list[str] | None, typer.Option("--covariate", metavar="COL", help="Covariate column; repeatable.")
    ] = None,
    target_name: Annotated[
        str | None, typer.Option("--target", metavar="NAME", help="Target market. Default: the smallest.")
    ] = None,
    source_names: Annotated[
        list[str] | None,
        typer.Option("--source", metavar="NAME", help="Source market; repeatable. Default: the four largest."),
    ] = None,
    seed_count: Annotated[
        int | None,
        typer.Option("--seeds", min=2, max=1000, help="Number of runs. Default: 10 for the figures, 100 for Table 1."),
    ] = None,
    worker_count: WorkerCountOption = None,
    cache_directory: CacheDirectoryOption = None,
    as_json: JsonOption = False,
    report_path: ReportPathOption = None,
    force: ForceOption = False,
) -> None:
    """Reproduce the paper's experiments: Figures 1 to 4 or, given a LOG, the protocol of Table 1.

    LOG is your copy of the paper's auto-loan file, or any log of offers with --market-column, --price and one of
    --sold, --units and --revenue. An interrupted command resumes from its finished runs.
    """
    from tldp_pricing.evaluation.experiments.jobs import JobRunner

    check_output_path(report_path, force=force)
    runner = JobRunner(worker_count, cache_directory)
    outcome_column = options.get_outcome_column(sold_column, units_column, revenue_column)
    has_column_options = bool(market_column or price_column or outcome_column or covariate_columns)
    if log is None:
        from tldp_pricing.evaluation.experiments.figure_report import (
            build_figure_report,
            get_svg_path,
            serialize_figures,
            write_svg_files,
        )
        from tldp_pricing.evaluation.experiments.figures import SCENARIO_BY_FIGURE, reproduce_figures

        if has_column_options or target_name or source_names:
            raise TldpError("the column options, --target and --source require the LOG argument")
        figure_numbers = sorted(set(figure_numbers or SCENARIO_BY_FIGURE))
        if svg_directory:
            for number in figure_numbers:
                check_output_path(get_svg_path(svg_directory, number), force=force)
        figures = reproduce_figures(
            figure_numbers,
            runner,
            base_horizon=base_horizon or _DEFAULT_BASE_HORIZON,
            seed_count=seed_count or _DEFAULT_FIGURE_SEED_COUNT,
            include_guided=include_guided,
        )
        emit_report(
            build_figure_report(figures),
            serialize_figures(figures),
            as_json=as_json,
            report_path=report_path,
            force=force,
        )
        if svg_directory:
            write_svg_files(figures, svg_directory, overwrite=force)
        return

    from tldp_pricing.evaluation.experiments import offer_logs
    from tldp_pricing.evaluation.experiments.table_one import reproduce_table_one
    from tldp_pricing.evaluation.experiments.table_one_report import build_table_one_report, serialize_table_one

    if figure_numbers or base_horizon or include_guided or svg_directory:
        raise TldpError("--figure, --rounds, --guided and --svg apply only to the figures; omit them, or omit LOG")
    if market_column and price_column and outcome_column:
        offer_log = offer_logs.load_offer_log(
            log,
            market_column=market_column,
            price_column=price_column,
            outcome_column=outcome_column,
            covariate_columns=covariate_columns or (),
        )
    elif has_column_options:
        raise TldpError("a custom LOG requires --market-column, --price, and one of --sold, --units and --revenue")
    else:
        offer_log, target_name = offer_logs.load_auto_loan_log(log), target_name or offer_logs.AUTO_LOAN_TARGET
        source_names = source_names or [
            name
            for name in offer_logs.AUTO_LOAN_SOURCES
            if offer_log.find_market_index(name) != offer_log.find_market_index(target_name)
        ]
    result = reproduce_table_one(
        offer_log,
        runner,
        target_name=target_name,
        source_names=source_names or (),
        seed_count=seed_count or _DEFAULT_TABLE_SEED_COUNT,
    )
    emit_report(
        build_table_one_report(result),
        serialize_table_one(result),
        as_json=as_json,
        report_path=report_path,
        force=force,
    )
