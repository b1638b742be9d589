"""Plots the demand curve of one row, or the mean curve of many."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from tldp_core.offers import Offers
from tldp_core.random import sample_row_indices
from tldp_pricing.charts import Chart, Series, plot_lines
from tldp_pricing.demand_model.errors import InvalidInputError
from tldp_pricing.demand_model.fitted_state import FittedState

_MAX_ROWS = 500
_PRICE_COUNT = 60
_PLOT_HEIGHT = 280
_Y_LABELS = {"purchase": "Purchase probability", "units": "Expected units", "revenue": "Expected revenue"}


@dataclass(frozen=True)
class DemandChart(Chart):
    """A chart that a notebook displays inline."""

    def _repr_svg_(self) -> str:
        return self.to_svg()

    def write_svg(self, path: str | PathLike[str], width: int = 640) -> None:
        """Write a standalone SVG document that is `width` pixels wide to `path`."""
        super().write_svg(Path(path), width)


def plot_mean_curve(state: FittedState, offers: Offers) -> DemandChart:
    """Plot the mean of the curves and of the credible intervals of `offers`, over the observed price range."""
    metadata, row_count = state.metadata, len(offers.covariates)
    if not row_count:
        raise InvalidInputError("frame has no rows; pass at least one row to plot")
    prices, x_label = np.linspace(*metadata.price_range, _PRICE_COUNT), metadata.roles.price
    sample = offers.select_rows(sample_row_indices(row_count, _MAX_ROWS))
    units = np.ones(len(sample.covariates)) if sample.list_price is None else sample.list_price
    mean, low, high = np.array(state.estimator.predict_interval(sample, np.outer(units, prices))).mean(axis=1)
    if np.ptp(units):
        x_label += " / list price"
    else:
        prices = prices * units[0]
    subject = "Demand curve" if row_count == 1 else f"Mean demand curve of {row_count:,} rows"
    chart = plot_lines(
        [Series("", prices, mean, low, high)],
        title=f"{subject}, with a 90% credible interval",
        x_label=x_label,
        y_label=_Y_LABELS[metadata.outcome_type],
        include_zero=True,
        height=_PLOT_HEIGHT,
    )
    return DemandChart(**vars(chart))
