"""The statistics that compare the target market with each source, as one array with a row per source."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.demand.ensemble import PriorKind
from tldp_core.demand.estimator import DemandEstimator
from tldp_core.demand.model import reset_to_prior
from tldp_core.demand.source_difference import estimate_source_difference
from tldp_core.demand.training_data import create_training_data
from tldp_core.demand.types import SourceDifference
from tldp_core.observations import Observations, Source
from tldp_core.policies.base import PolicyConfig, SourceReport
from tldp_core.policies.transfer import estimate_transfer_statistics
from tldp_core.price_grid import create_ladder_grid

_TRANSFER_COLUMNS, _DIFFERENCE_COLUMNS, _COLUMN_COUNT = slice(0, 3), slice(3, 6), 6
"""The overlap, kappa and gamma, followed by the `SourceDifference`. An unknown value is NaN."""
_RELATIVE_GRID_SIZE = 64
"""The number of multiples of the list price that stand for a catalogue's grid in the estimate of kappa."""


def create_statistics(config: PolicyConfig, sources: Sequence[Source]) -> FloatArray:
    """Return the statistics of `sources` for a target market that has no observations."""
    statistics = np.full((len(sources), _COLUMN_COUNT), np.nan)
    for row, source in zip(statistics, sources, strict=True):
        row[_TRANSFER_COLUMNS] = _estimate_transfer_row(config, source, np.empty((0, len(config.level_counts))))
    return statistics


def update_statistics(
    statistics: FloatArray,
    config: PolicyConfig,
    estimator: DemandEstimator,
    sources: Sequence[Source],
    observations: Observations,
) -> FloatArray:
    """Return `statistics` estimated again from the target's `estimator` and its latest `observations`."""
    statistics, data = statistics.copy(), create_training_data(estimator.spec, observations)
    for member in estimator.members:
        if member.prior_kind == PriorKind.RELATED and 0 <= member.source_index < len(sources):
            row, source = statistics[member.source_index], sources[member.source_index]
            row[_TRANSFER_COLUMNS] = _estimate_transfer_row(config, source, observations.covariates)
            source_model = reset_to_prior(member.model)
            row[_DIFFERENCE_COLUMNS] = estimate_source_difference(estimator.best_model, source_model, data)
    return statistics


def build_source_reports(statistics: FloatArray, estimator: DemandEstimator) -> list[SourceReport]:
    """Return one report per row of `statistics`, with the trust that `estimator` gives the source."""
    reports = []
    for index, row in enumerate(statistics.tolist()):
        overlap, kappa, gamma = (None if np.isnan(value) else value for value in row[_TRANSFER_COLUMNS])
        difference = SourceDifference(*row[_DIFFERENCE_COLUMNS])
        trust = estimator.compute_source_trust(index)
        reports.append(SourceReport(overlap, kappa, gamma, trust, None if np.isnan(difference[0]) else difference))
    return reports


def _estimate_transfer_row(config: PolicyConfig, source: Source, target_covariates: FloatArray) -> list[float]:
    observations = source.observations
    if config.relative_bounds and observations.list_price is not None:
        multiples = np.linspace(*config.relative_bounds, _RELATIVE_GRID_SIZE).tolist()
        config = replace(config, price_grid=create_ladder_grid(multiples))
        observations = replace(observations, price=np.nan_to_num(observations.price / observations.list_price))
    report = estimate_transfer_statistics(config, observations, target_covariates)
    return [np.nan if value is None else value for value in (report.overlap, report.kappa, report.gamma)]
