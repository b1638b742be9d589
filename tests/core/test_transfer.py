import numpy as np
import pytest

from tests.core.fixtures import create_observations, sample_covariates
from tldp_core.policies.base import PolicyConfig, SourceReport
from tldp_core.policies.transfer import MIN_TRANSFER_ROWS, estimate_transfer_statistics
from tldp_core.price_grid import create_ladder_grid, create_step_grid
from tldp_pricing.evaluation.experiments.scenarios import SCENARIOS, sample_source_observations

UNIT_GRID = create_step_grid(0, 0.001, 1001)


def create_config(level_counts, grid=UNIT_GRID):
    return PolicyConfig("revenue", grid, level_counts)


@pytest.mark.parametrize("scenario_name", SCENARIOS)
@pytest.mark.parametrize(("gamma", "kappa"), [(0, 1), (0.5, 0.2), (1, 0.6), (2.5, 0.8)])
def test_estimates_recover_gamma_and_kappa_of_simulated_source(scenario_name, gamma, kappa):
    rng, scenario = np.random.default_rng(0), SCENARIOS[scenario_name]
    config, reports = create_config((0,) * scenario.covariate_count), []
    for _ in range(3):
        source = sample_source_observations(scenario, rng, 20_000, gamma=gamma, kappa=kappa)
        reports.append(estimate_transfer_statistics(config, source, rng.random((3000, scenario.covariate_count))))
    assert np.mean([report.gamma for report in reports]) == pytest.approx(gamma, abs=0.35, rel=0.2)
    assert np.mean([report.kappa for report in reports]) == pytest.approx(kappa, abs=0.07)


@pytest.mark.parametrize("level_counts", [(), (0,), (0, 5), (0,) * 48 + (3, 300)])
def test_identical_covariate_distributions_have_high_overlap(level_counts):
    rng = np.random.default_rng(0)
    source_covariates = sample_covariates(rng, level_counts, 5000, missing_fraction=0.1)
    source = create_observations(source_covariates, *rng.random((2, 5000)))
    target_covariates = sample_covariates(rng, level_counts, 2000, missing_fraction=0.1)
    assert estimate_transfer_statistics(create_config(level_counts), source, target_covariates).overlap > 0.9


def test_overlap_equals_fraction_of_target_levels_in_source():
    rng = np.random.default_rng(0)
    source = create_observations(sample_covariates(rng, (2,), 5000), *rng.random((2, 5000)))
    report = estimate_transfer_statistics(create_config((4,)), source, sample_covariates(rng, (4,), 2000))
    assert report.overlap == pytest.approx(0.5, abs=0.06)
    assert report.gamma > 2


def test_kappa_is_zero_when_a_covariate_determines_price():
    covariates = np.random.default_rng(0).random((5000, 3))
    source = create_observations(covariates, covariates[:, 1], covariates[:, 0])
    assert estimate_transfer_statistics(create_config((0, 0, 0)), source, covariates[:0]) == SourceReport(kappa=0)


def test_kappa_of_uniform_ladder_prices_ignores_out_of_range_rows():
    prices = np.random.default_rng(0).choice([1, 5, 6, 20, 50, 60], 9000)
    source = create_observations(np.empty((9000, 0)), prices, prices)
    config = create_config((), create_ladder_grid([5, 6, 20]))
    assert estimate_transfer_statistics(config, source, source.covariates).kappa > 0.9


def test_source_below_min_rows_returns_empty_report():
    covariates = np.random.default_rng(0).random((MIN_TRANSFER_ROWS - 1, 1))
    source = create_observations(covariates, covariates[:, 0], covariates[:, 0])
    assert estimate_transfer_statistics(create_config((0,)), source, covariates) == SourceReport()
