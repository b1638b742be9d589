"""The options and the output handling that `tldp simulate`, `reproduce`, `replay` and `forecast` share."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tldp_pricing.cli.output_files import exit_on_termination
from tldp_pricing.errors import TldpError, format_suggestion

if TYPE_CHECKING:
    from tldp_pricing.config import Market
    from tldp_pricing.evaluation.report import Report


def _validate_report_path(path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in (".html", ".htm"):
        raise TldpError(f"--report must be a path that ends in .html, got {path}")
    return path


WorkerCountOption = Annotated[
    int | None, typer.Option("--jobs", min=1, max=256, help="Number of worker processes. Default: one per core.")
]
CacheDirectoryOption = Annotated[
    Path | None, typer.Option("--keep", metavar="DIR", help="Cache finished runs in this directory, and reuse them.")
]
MarketOption = Annotated[
    str | None, typer.Option("--market", metavar="NAME", help="The market. Required if the config has several.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
ReportPathOption = Annotated[
    Path | None,
    typer.Option(
        "--report", metavar="FILE.html", callback=_validate_report_path, help="Also write an HTML report with charts."
    ),
]


def load_selected_market(config_path: Path, market_name: str | None) -> tuple[str, "Market"]:
    """Return the name and the config of the market `market_name` or, if that is None, of the only market."""
    from tldp_pricing.config import load_config

    markets = load_config(config_path).markets
    if market_name is None and len(markets) > 1:
        raise TldpError(f"{config_path} has {len(markets)} markets; select one with --market")
    market_name = market_name or next(iter(markets))
    if market_name not in markets:
        raise TldpError(f"{config_path} has no market {market_name!r}; {format_suggestion(market_name, markets)}")
    return market_name, markets[market_name]


def emit_report(
    report: "Report", json_document: dict[str, Any], *, as_json: bool, report_path: Path | None, force: bool
) -> None:
    """Print `json_document` if `as_json`, otherwise `report`. Also write `report` as HTML to `report_path`, if set."""
    if as_json:
        print(json.dumps(json_document, indent=2))
    else:
        report.print_to_terminal()
    if report_path:
        with exit_on_termination():
            report.write_html(report_path, overwrite=force)
        typer.echo(f"Wrote {report_path}", err=True)
