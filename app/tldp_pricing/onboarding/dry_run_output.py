"""Formats the dry run of `tldp check --database` as a report."""

from pydantic import JsonValue
from pydantic_core import to_json

from tldp_pricing.evaluation.report import Note, Report, ReportPart, Table
from tldp_pricing.rollout.schemas import DryRun, MarketImpact


def build_dry_run_report(dry_run: DryRun) -> Report:
    """Return the changes, the warnings and the verdict of `dry_run`."""
    title = "Dry run against the store"
    if not dry_run.is_accepted:
        return Report(title, [Note(f"The config would be refused: {dry_run.error}", "warning")])
    if not dry_run.markets:
        return Report(title, [Note("Applying the config would change nothing.", "good")])
    market_rows = [
        [
            market.name,
            market.action + (f" (was {market.previous_name})" if market.previous_name else ""),
            "trained" if market.action == "added" else "rebuilt" if market.is_model_rebuilt else "kept",
            ", ".join(filter(None, [market.experiment, "new phase" if market.starts_phase else None])) or "-",
            f"{market.released_hold_count:,}",
        ]
        for market in dry_run.markets
    ]
    parts: list[ReportPart] = [
        Table("Markets", ["Market", "Action", "Model", "Experiment", "Released holds"], market_rows)
    ]
    if difference_rows := [row for market in dry_run.markets for row in _build_difference_rows(market)]:
        parts.append(Table("Differences", ["Market", "Key", "Before", "After"], difference_rows))
    parts += [Note(f"{market.name}: {text}", "warning") for market in dry_run.markets for text in market.warnings]
    summary = f"Markets that would change: {len(dry_run.markets):,}; unchanged: {len(dry_run.unchanged_markets):,}."
    return Report(title, [*parts, Note(f"{summary} The store was not modified.")])


def _build_difference_rows(market: MarketImpact) -> list[list[str]]:
    differences: list[tuple[str, JsonValue, JsonValue]] = [
        (setting.key, setting.before, setting.after) for setting in market.settings
    ]
    differences += [(f"rows of {source.name}", source.rows_before, source.rows_after) for source in market.sources]
    return [[market.name, key, _format_value(before), _format_value(after)] for key, before, after in differences]


def _format_value(value: JsonValue) -> str:
    return "-" if value is None else to_json(value).decode()
