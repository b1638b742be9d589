"""The output formats of Table 1, a report and JSON, with tests of the claims of section 5.2 of the paper."""

from typing import Any

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_pricing import charts
from tldp_pricing.evaluation.experiments.figures import ABE, EXUCB, TARGET_ONLY_TLDP
from tldp_pricing.evaluation.experiments.statistics import (
    VERDICT_NOTE,
    ClaimResult,
    build_interval_series,
    evaluate_claims,
    fit_slopes,
)
from tldp_pricing.evaluation.experiments.table_one import SOURCE_FRACTIONS, TableOneResult
from tldp_pricing.evaluation.report import Note, Report, ReportPart, Table

_SOURCE_COLOR_COUNT = 7


def build_table_one_report(result: TableOneResult) -> Report:
    """Return the regret table, the charts and the table of claims of `result`."""
    row_counts = "; ".join(f"{name} {row_count:,}" for name, row_count in result.row_counts.items())
    parts: list[ReportPart] = [
        Note(f"Rows: {row_counts}. Skipped for a missing market, price or outcome: {result.skipped_row_count:,}."),
        Note(
            "Outcomes are simulated by a random forest fitted to the target's rows, and its optimal prices are "
            "partly noise. These figures compare methods on that forest; to estimate a market's profit, use "
            "tldp replay.",
            "warning",
        ),
        _build_regret_table(result),
        *_plot_regret(result),
        Table(
            "The claims of section 5.2, on this log", ["Claim", "Verdict"], _evaluate_table_claims(result), VERDICT_NOTE
        ),
    ]
    return Report(f"Pricing {result.target_name} from other markets", parts, "The protocol of the paper's Table 1")


def serialize_table_one(result: TableOneResult) -> dict[str, Any]:
    """Return the `--json` document for `result`."""
    return {
        "target": result.target_name,
        "rows": result.row_counts,
        "skipped": result.skipped_row_count,
        "shares": SOURCE_FRACTIONS,
        "regret_without_source": {method: regret.tolist() for method, regret in result.baseline_regret.items()},
        "regret_by_source": {name: regret.tolist() for name, regret in result.transfer_regret.items()},
        "claims": [claim_result._asdict() for claim_result in _evaluate_table_claims(result)],
    }


def _evaluate_table_claims(result: TableOneResult) -> list[ClaimResult]:
    target_only, abe, exucb = (result.baseline_regret[method] for method in (TARGET_ONLY_TLDP, ABE, EXUCB))
    target_only_deviation, abe_deviation, exucb_deviation = (
        np.abs(regret - regret.mean()) for regret in (target_only, abe, exucb)
    )
    transfer_regret = np.array(list(result.transfer_regret.values()))
    return evaluate_claims(
        {
            "With no source, TLDP loses more than ABE and ExUCB": [target_only - abe, target_only - exucb],
            "ExUCB loses least of those three": [abe - exucb, target_only - exucb],
            "ExUCB varies most of them": [exucb_deviation - abe_deviation, exucb_deviation - target_only_deviation],
            "ABE varies least": [exucb_deviation - abe_deviation, target_only_deviation - abe_deviation],
            "Every source lowers TLDP's regret": target_only - transfer_regret,
            "More of a source lowers it further": [-fit_slopes(regret) for regret in transfer_regret],
        }
    )


def _format_mean_and_std(samples: FloatArray) -> str:
    return f"{samples.mean():.2f} ({samples.std(ddof=1):.2f})"


def _build_regret_table(result: TableOneResult) -> Table:
    source_count, seed_count = len(result.transfer_regret), len(result.baseline_regret[TARGET_ONLY_TLDP])
    rows = [[name, *[_format_mean_and_std(regret)] * source_count] for name, regret in result.baseline_regret.items()]
    for i, fraction in enumerate(SOURCE_FRACTIONS):
        cells = (_format_mean_and_std(regret[i]) for regret in result.transfer_regret.values())
        rows.append([f"TLDP, {fraction:.0%} of the source", *cells])
    note = f"Mean (standard deviation) of {seed_count} runs. Lower is better."
    return Table("Regret", ["Method", *result.transfer_regret], rows, note)


def _plot_regret(result: TableOneResult) -> list[charts.Chart]:
    fractions, target_only = np.array([0, *SOURCE_FRACTIONS]), result.baseline_regret[TARGET_ONLY_TLDP]
    series = [
        build_interval_series(name, fractions, np.vstack([target_only, regret]), i % _SOURCE_COLOR_COUNT)
        for i, (name, regret) in enumerate(result.transfer_regret.items())
    ]
    means = {method: regret.mean() for method, regret in result.baseline_regret.items()}
    means |= {f"TLDP with {name}": regret[-1].mean() for name, regret in result.transfer_regret.items()}
    return [
        charts.plot_lines(series, title="TLDP's regret", x_label="fraction of the source", x_scale="percent"),
        charts.plot_bars(list(means), list(means.values()), title="Mean regret"),
    ]
