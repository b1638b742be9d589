"""Formats the results of `tldp check` as JSON or as a report."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tldp_pricing.evaluation.report import Note, Report, ReportPart, Table
from tldp_pricing.monitoring.sample_size import ASSUMED_HOLDOUT_FRACTION
from tldp_pricing.onboarding.config_check import REPORTED_LIFTS, MarketCheck
from tldp_pricing.onboarding.price_variation import PriceVariation
from tldp_pricing.onboarding.source_summary import SourceSummary

_MAX_LISTED_MARKETS = 3


def build_json_document(checks: Sequence[MarketCheck]) -> dict[str, Any]:
    """Return `checks` as the output of `--json`. Its keys are public, so they are independent of attribute names."""
    return {"markets": [_serialize_market(check) for check in checks]}


def _serialize_market(check: MarketCheck) -> dict[str, Any]:
    return {
        "name": check.name,
        "sources": [_serialize_source(source) for source in check.sources],
        "price_variation": check.verdict,
        "variation": _serialize_variation(check.variation) if check.variation else None,
        "is_pooled": check.is_pooled,
        "is_ready": check.is_ready,
        "holdout": check.holdout_fraction,
        "customers": check.sample_sizes,
        "warnings": check.warnings,
    }


def _serialize_source(source: SourceSummary) -> dict[str, Any]:
    items, time = source.items, source.time
    return {
        "name": source.name,
        "rows": source.row_count,
        "skipped": source.skipped_row_count,
        "skips": [skip.to_json() for skip in source.skips],
        "sold": source.sale_rate,
        "lowest_price": source.min_price,
        "highest_price": source.max_price,
        "items": items
        and {
            "count": items.item_count,
            "median_rows": items.median_row_count,
            "single_price_count": items.single_price_count,
        },
        "time": time
        and {
            "first_date": time.first_date.isoformat(),
            "last_date": time.last_date.isoformat(),
            "day_count": time.day_count,
            "undated_rows": time.undated_row_count,
        },
    }


def _serialize_variation(variation: PriceVariation) -> dict[str, float | None]:
    return {
        "free": variation.residual_cv,
        "unexplained": variation.unexplained_fraction,
        "elasticity": variation.elasticity,
        "margin": variation.margin_of_error,
    }


def build_report(config_path: Path, checks: Sequence[MarketCheck]) -> Report:
    """Return `checks` as tables and warnings, with `config_path` in the title."""
    tables = (
        _build_source_table(checks),
        _build_item_table(checks),
        _build_time_table(checks),
        _build_variation_table(checks),
        _build_sample_size_table(checks),
    )
    summary = _build_summary_note(checks)
    parts: list[ReportPart] = [*(table for table in tables if table.rows), *_build_warning_notes(checks), summary]
    return Report(f"Check of {config_path}", parts)


def _build_summary_note(checks: Sequence[MarketCheck]) -> Note:
    if names := [check.name for check in checks if not check.is_ready]:
        return Note(
            f"The config is valid, but the history of {_format_names(names)} does not support pricing. Resolve the "
            "warnings above before going live.",
            "warning",
        )
    return Note(f"Ready to serve {len(checks):,} market{'s' if len(checks) > 1 else ''}.", "good")


def _build_source_table(checks: Sequence[MarketCheck]) -> Table:
    rows = [
        [
            check.name,
            source.name,
            f"{source.row_count:,}",
            f"{source.skipped_row_count:,}",
            f"{source.sale_rate:.1%}",
            f"{source.min_price:g} to {source.max_price:g}",
        ]
        for check in checks
        for source in check.sources
    ]
    return Table("History files", ["Market", "Source", "Rows", "Skipped", "Sold", "Prices"], rows)


def _build_item_table(checks: Sequence[MarketCheck]) -> Table:
    rows = [
        [check.name, source.name, *(f"{count:,}" for count in source.items)]
        for check in checks
        for source in check.sources
        if source.items
    ]
    note = "An item with few rows or a single price gets its price sensitivity from similar items."
    return Table("Items", ["Market", "Source", "Items", "Median rows", "With a single price"], rows, note)


def _build_time_table(checks: Sequence[MarketCheck]) -> Table:
    rows = [
        [
            check.name,
            source.name,
            f"{time.first_date} to {time.last_date}",
            f"{time.day_count:,}",
            f"{time.undated_row_count:,}",
        ]
        for check in checks
        for source in check.sources
        if (time := source.time)
    ]
    return Table("Dates", ["Market", "Source", "Period", "Days with rows", "Undated rows"], rows)


def _build_variation_table(checks: Sequence[MarketCheck]) -> Table:
    rows = []
    for check in checks:
        variation_text = effect_text = "-"
        if check.variation:
            residual_cv, _, elasticity, margin_of_error = check.variation
            variation_text = f"{residual_cv:.1%}"
            if elasticity is not None and margin_of_error is not None and check.verdict != "too little":
                effect_text = f"{elasticity:+.2f}% ± {margin_of_error:.2f}"
        rows_text = "all sources" if check.is_pooled else "own" if check.sources else "-"
        rows.append([check.name, check.verdict, rows_text, variation_text, effect_text])
    return Table(
        "Price variation in the history",
        ["Market", "Verdict", "Rows", "Variation", "Outcome at +1% price"],
        rows,
        "Variation is the standard deviation of the price among offers with the same item and similar covariates and "
        "times, as a percentage of the mean price. The change in outcome has a 95% confidence interval, and is only an "
        "association unless prices were randomised.",
    )


def _build_sample_size_table(checks: Sequence[MarketCheck]) -> Table:
    rows = [
        [
            check.name,
            f"{100 * check.holdout_fraction:g}%" + (" (assumed)" if check.is_holdout_assumed else ""),
            *(f"{check.sample_sizes[lift]:,}" if check.sample_sizes else "-" for lift in REPORTED_LIFTS),
        ]
        for check in checks
    ]
    note = (
        "Each count is the total number of customers, including the holdout, needed to detect that increase in profit "
        "with 80% probability. It assumes that each customer receives one quote."
    )
    if any(check.is_holdout_assumed for check in checks):
        note += f" A market with holdout = 0 measures no lift; its counts assume holdout = {ASSUMED_HOLDOUT_FRACTION}."
    if not all(check.sample_sizes for check in checks):
        note += " A dash means that the history has too few sales, or no profit, for an estimate."
    columns = ["Market", "Holdout", *(f"{lift:.0%} lift" for lift in REPORTED_LIFTS)]
    return Table("Customers needed to measure a lift", columns, rows, note)


def _build_warning_notes(checks: Sequence[MarketCheck]) -> list[Note]:
    markets_by_warning = defaultdict(list)
    for check in checks:
        for warning in check.warnings:
            markets_by_warning[warning].append(check.name)
    return [Note(f"{_format_names(names)}: {warning}", "warning") for warning, names in markets_by_warning.items()]


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_MARKETS
    return ", ".join(names[:_MAX_LISTED_MARKETS]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
