"""`tldp simulate` for businesses: the service's loss against the optimum, beside that of the list price."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_pricing import charts
from tldp_pricing.evaluation.businesses.registry import BUSINESSES
from tldp_pricing.evaluation.businesses.service_pricer import create_service_pricer
from tldp_pricing.evaluation.businesses.simulation import create_list_pricer, simulate_business
from tldp_pricing.evaluation.experiments.jobs import JobRunner
from tldp_pricing.evaluation.experiments.statistics import compute_margin_of_error
from tldp_pricing.evaluation.report import Note, Report, Table


@dataclass(frozen=True)
class BusinessComparison:
    """The fractions of the optimal profit that were lost, each with the shape (businesses, seeds)."""

    names: Sequence[str]
    service_loss: FloatArray
    list_price_loss: FloatArray

    def to_json(self) -> dict[str, Any]:
        """Return the document that `--json` prints."""
        businesses = [
            {
                "name": name,
                "service_loss": float(service_loss.mean()),
                "service_loss_margin": float(compute_margin_of_error(service_loss)),
                "list_price_loss": float(list_price_loss.mean()),
                "gain_over_list_price": float((1 - service_loss.mean()) / (1 - list_price_loss.mean()) - 1),
            }
            for name, service_loss, list_price_loss in zip(
                self.names, self.service_loss, self.list_price_loss, strict=True
            )
        ]
        return {"seeds": self.service_loss.shape[1], "businesses": businesses}


def compare_businesses(names: Sequence[str], seed_count: int, size: float, runner: JobRunner) -> BusinessComparison:
    """Run each of the businesses `names` with the seeds from 0 to `seed_count - 1`; see `simulate_business`."""
    losses = runner.run_jobs(_measure_losses, [(name, seed, size) for name in names for seed in range(seed_count)])
    return BusinessComparison(names, *np.array(losses).T.reshape(2, len(names), seed_count))


def build_business_report(comparison: BusinessComparison) -> Report:
    """Return the table and the chart of `comparison`."""
    document = comparison.to_json()
    rows = [
        [
            each["name"],
            f"{each['service_loss']:.1%} ±{each['service_loss_margin']:.1%}",
            f"{each['list_price_loss']:.1%}",
            f"{each['gain_over_list_price']:+.1%}",
            BUSINESSES[each["name"]].summary,
        ]
        for each in document["businesses"]
    ]
    columns = ["Business", "Service's loss", "List price's loss", "Gain", "Difficulty"]
    caption = (
        f"Means of {document['seeds']} seeds, with a 95% interval. A loss is a fraction of the profit of the optimum, "
        "which knows the demand and all future visits. The gain is the service's profit over the list price's."
    )
    gains = 100 * np.array([each["gain_over_list_price"] for each in document["businesses"]])
    gain_range = f"{gains.min():+.1f}%" + f" to {gains.max():+.1f}%" * (len(gains) > 1)
    conclusion = (
        f"On average over the seeds, the service earned more than the list price in {np.count_nonzero(gains > 0)} of "
        f"{len(gains)} simulated {'businesses' if len(gains) > 1 else 'business'}. Its gain was {gain_range}."
    )
    parts = (
        Note(conclusion, "good" if gains.min() > 0 else "warning"),
        Note("The businesses are simulated. The figures do not predict a real market's profit.", "warning"),
        Table("Expected profit", columns, rows, caption),
        charts.plot_bars(list(comparison.names), gains, title="Profit gain over the list price, in percent"),
    )
    return Report("The service in simulated businesses", parts)


def _measure_losses(name: str, seed: int, size: float) -> list[float]:
    factories = create_service_pricer, create_list_pricer
    results = [simulate_business(BUSINESSES[name], create_pricer, seed, size) for create_pricer in factories]
    return [1 - result.profit / result.optimal_profit for result in results]
