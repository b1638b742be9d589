"""The output formats of Figures 1 to 4: a report, JSON and SVG files."""

from pathlib import Path
from typing import Any

from tldp_pricing import charts
from tldp_pricing.evaluation.experiments.figure_claims import evaluate_figure_claims
from tldp_pricing.evaluation.experiments.figures import (
    BASELINE_POLICIES,
    GUIDED,
    MAX_GUIDED_SEEDS,
    SCENARIO_BY_FIGURE,
    TLDP,
    WEIGHTED_EXUCB,
    Figure,
    FigurePanel,
)
from tldp_pricing.evaluation.experiments.statistics import VERDICT_NOTE, build_interval_series, compute_margin_of_error
from tldp_pricing.evaluation.report import Heading, Note, Report, ReportPart, Table
from tldp_pricing.files import write_atomically

_CITATION = "Wang, Jiang, Zhao and Yu, Transfer Learning for Nonparametric Contextual Dynamic Pricing, ICML 2025"
_COLOR_INDICES = {method: i for i, method in enumerate([TLDP, *BASELINE_POLICIES, GUIDED])}
_PANEL_WIDTH, _PANEL_HEIGHT = 480, 320
"""In SVG user units."""


def build_figure_report(figures: dict[int, Figure]) -> Report:
    """Return the table of claims, followed by the charts and tables of each of `figures`."""
    results_by_figure = [evaluate_figure_claims(number, figure) for number, figure in figures.items()]
    claim_rows = [
        [results[0].claim, *(result.verdict for result in results)] for results in zip(*results_by_figure, strict=True)
    ]
    regret = next(iter(figures.values()))["n_p"].regret
    guided_note = f" (at most {MAX_GUIDED_SEEDS} for guided)" if GUIDED in regret else ""
    columns = ["Claim", *(f"Figure {number}" for number in figures)]
    parts: list[ReportPart] = [
        Note(
            f"Cumulative regret: the mean of {regret[TLDP].shape[1]} seeds{guided_note}, with its 95% interval. Lower "
            "is better. ExUCB follows the paper's implementation, and weighted ExUCB follows its original definition. "
            "The paper does not state the parameter values of panel D."
        ),
        Table("The claims of section 5.1", columns, claim_rows, VERDICT_NOTE),
    ]
    for number, figure in figures.items():
        panels = figure.values()
        parts += [Heading(_format_figure_title(number)), *map(_plot_panel, panels), *map(_build_panel_table, panels)]
    return Report("Reproduction of the paper's simulations", parts, _CITATION)


def serialize_figures(figures: dict[int, Figure]) -> dict[str, Any]:
    """Return the `--json` document for `figures`."""
    return {
        "figures": [
            {
                "figure": number,
                "scenario": SCENARIO_BY_FIGURE[number],
                "panels": {
                    parameter: {
                        "x": panel.x_values.tolist(),
                        "regret": {method: regret.tolist() for method, regret in panel.regret.items()},
                    }
                    for parameter, panel in figure.items()
                },
                "claims": [result._asdict() for result in evaluate_figure_claims(number, figure)],
            }
            for number, figure in figures.items()
        ]
    }


def get_svg_path(output_directory: Path, figure_number: int) -> Path:
    """Return the path to which `write_svg_files` writes the figure."""
    return output_directory / f"figure-{figure_number}.svg"


def write_svg_files(figures: dict[int, Figure], output_directory: Path, *, overwrite: bool = False) -> None:
    """Write each figure to `output_directory` as figure-N.svg, with its six panels in two columns."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for number, figure in figures.items():
        panel_elements = "".join(
            f'<g transform="translate({i % 2 * _PANEL_WIDTH} {i // 2 * _PANEL_HEIGHT})">'
            f"{_plot_panel(panel).to_svg(_PANEL_WIDTH)}</g>"
            for i, panel in enumerate(figure.values())
        )
        document = (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * _PANEL_WIDTH} {3 * _PANEL_HEIGHT}">'
            f"<title>{_format_figure_title(number)}</title>"
            f'<rect width="100%" height="100%" fill="white"/>{panel_elements}</svg>\n'
        )
        path = get_svg_path(output_directory, number)
        with write_atomically(path, overwrite=overwrite, is_private=False) as temporary_path:
            temporary_path.write_text(document, encoding="utf-8")


def _format_figure_title(figure_number: int) -> str:
    scenario, configuration = SCENARIO_BY_FIGURE[figure_number].split(".")
    return f"Figure {figure_number}: Scenario {scenario}, configuration {configuration}"


def _format_panel_title(panel: FigurePanel) -> str:
    return f"({panel.letter}) Regret by {panel.x_label}"


def _plot_panel(panel: FigurePanel) -> charts.Chart:
    series = [
        build_interval_series(method, panel.x_values, regret, _COLOR_INDICES[method], dashed=method == WEIGHTED_EXUCB)
        for method, regret in panel.regret.items()
    ]
    return charts.plot_lines(series, title=_format_panel_title(panel), x_label=panel.x_label, include_zero=True)


def _build_panel_table(panel: FigurePanel) -> Table:
    rows = [
        [method, *(f"{samples.mean():,.0f} ±{compute_margin_of_error(samples):.0f}" for samples in regret)]
        for method, regret in panel.regret.items()
    ]
    return Table(_format_panel_title(panel), ["Method", *(f"{value:,g}" for value in panel.x_values)], rows)
