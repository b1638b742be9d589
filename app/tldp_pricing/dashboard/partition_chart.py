"""A policy's partition, projected onto the price and one covariate."""

from dataclasses import replace

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_pricing import charts
from tldp_pricing.charts import format_number
from tldp_pricing.dashboard.formatting import format_unit
from tldp_pricing.training.loaded_policy import LoadedPolicy

MAX_CELLS = 400
"""Only this many cells are plotted: those with the most observations."""


def plot_partition(model: LoadedPolicy, covariate_name: str) -> charts.Chart | None:
    """Plot the cells of `model` over the price and `covariate_name`; None unless it is numeric and has data."""
    market = model.market
    with model.lock:
        cells = model.policy.get_partition_cells()
    covariate = market.covariates[covariate_name]
    if covariate.kind != "number" or market.price.relative_to or np.count_nonzero(cells.observation_count) <= 1:
        return None
    indices = np.argsort(-cells.observation_count, kind="stable")[:MAX_CELLS]
    centers, observation_counts, values = cells.center[indices], cells.observation_count[indices], cells.value[indices]
    radii = np.broadcast_to(cells.radius[indices].reshape(len(indices), -1), centers.shape)
    bottom, top = _compute_edges(centers[:, -1], radii[:, -1], market.price.get_price(0), market.price.highest_price)
    axis = list(market.covariates).index(covariate_name)
    left, right = _compute_edges(centers[:, axis], radii[:, axis], *covariate.bounds)
    tooltips = [
        f"Price {format_number(lower)} to {format_number(upper)}: {count:,.0f} offers"
        for lower, upper, count in np.column_stack([bottom, top, observation_counts]).tolist()
    ]
    chart = charts.plot_rectangles(
        left,
        right,
        bottom,
        top,
        np.where(observation_counts > 0, values, np.nan),
        tooltips=tooltips,
        title="Regions that the model learns separately",
        x_label=covariate_name,
        y_label=format_unit("Price", market.currency),
        height=196,
    )
    return replace(chart, legend=(("Earned less", "chart-intensity-1"), ("Earned more", "chart-intensity-9")))


def _compute_edges(centers: FloatArray, radii: FloatArray, lower: float, upper: float) -> tuple[FloatArray, FloatArray]:
    """Return both edges of each cell, rescaled from [0, 1] to [`lower`, `upper`]. A NaN center spans the axis."""
    starts, ends = np.nan_to_num(centers - radii, nan=0.0), np.nan_to_num(centers + radii, nan=1.0)
    return lower + (upper - lower) * starts.clip(0, 1), lower + (upper - lower) * ends.clip(0, 1)
