"""The components of demand estimation."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import nbinom

from tests.core.fixtures import create_observations
from tldp_core.demand import ensemble, residual_cells, response_curves
from tldp_core.demand.estimator import DemandEstimator
from tldp_core.demand.features import FAMILY_COLUMN, INTERCEPT, SELECTED
from tldp_core.demand.likelihoods import LIKELIHOODS
from tldp_core.demand.model import create_initial_model
from tldp_core.demand.outliers import compute_outlier_bounds
from tldp_core.demand.response_curves import LEVEL, SHIFT, ResponseCurve
from tldp_core.demand.shape_functions import SHARED_TERM_COUNT
from tldp_core.demand.solver import Solver
from tldp_core.demand.training import train_model
from tldp_core.demand.training_data import DemandSpec, create_training_data
from tldp_core.observations import Observations, Source, concatenate_observations
from tldp_core.offers import Offers


def sample_training_data(row_count, seed=0, demand=lambda x, price: 0.5, covariate_count=3):
    rng = np.random.default_rng(seed)
    covariates, price = rng.random((row_count, covariate_count)), rng.uniform(0.1, 1, row_count)
    outcome = (rng.random(row_count) < demand(covariates, price)).astype(float)
    observations = Observations(covariates, price, np.zeros(row_count), outcome, np.ones(row_count, bool))
    return create_training_data(DemandSpec("purchase", (0,) * covariate_count, 0.1, 1.0), observations)


def train_logistic_model(data):
    return train_model(create_initial_model(ResponseCurve.LOGISTIC, data), data)


@pytest.mark.parametrize("exposure", [1.0, 0.4])
@pytest.mark.parametrize("curve", ResponseCurve)
def test_jacobian_matches_finite_difference(curve, exposure):
    data, rng = replace(sample_training_data(50), exposure=np.full(50, exposure)), np.random.default_rng(1)
    solver = Solver(create_initial_model(curve, data), data)
    solver.add_offsets(rng.normal(0, 0.3, 50))
    coefficients = solver.model.coefficients + rng.normal(0, 0.05, len(solver.terms))
    step = rng.normal(0, 1e-4, len(solver.terms))
    solver.set_coefficients(coefficients)
    solver.linearize_model()
    expected_change, initial_mean = step @ solver.jacobian / solver.standardize_residuals(), solver.mean
    solver.set_coefficients(coefficients + step)
    np.testing.assert_allclose(solver.mean - initial_mean, expected_change, rtol=0.05, atol=2e-5)


@pytest.mark.parametrize("curve", [curve for curve in ResponseCurve if not curve.is_revenue])
@pytest.mark.parametrize("seed", range(5))
def test_demand_decreases_in_price_for_any_coefficients(curve, seed):
    rng = np.random.default_rng(seed)
    shape_table, _ = response_curves.tabulate_shape_functions(curve, rng.normal(0, 2, SHARED_TERM_COUNT))
    predictors = np.tile(rng.normal(0, 2, response_curves.PREDICTOR_COUNT), (200, 1))
    mean, _ = response_curves.compute_means(int(curve), shape_table, predictors, np.linspace(-6, 6, 200), np.zeros(200))
    assert np.all(np.diff(mean) <= 1e-12)


def test_quasi_likelihood_equals_negative_binomial_for_integers():
    outcome, means = np.arange(6.0), (np.full(6, 2.0), np.full(6, 3.5))
    actual = [LIKELIHOODS["units"].compute_log_likelihood(np.array([1.0, 0.25]), mean, outcome) for mean in means]
    expected = [nbinom.logpmf(outcome, 4, 4 / (4 + mean)) for mean in means]
    np.testing.assert_allclose(actual[0] - actual[1], expected[0] - expected[1], atol=1e-5)


def test_outlier_bounds_exclude_extreme_value_and_include_rare_sale():
    assert compute_outlier_bounds(np.array([10.0, 12, 11, 9, 1e7]))[1] < 15
    assert compute_outlier_bounds(np.array([0.0] * 999 + [40]))[1] >= 40


def test_term_selection_recovers_segment_thresholds():
    def is_in_segment(covariates):
        return (covariates[:, 0] > 0.3) & (covariates[:, 2] < 0.6)

    data = sample_training_data(
        6_000, demand=lambda x, price: 0.8 * expit((0.3 + 0.4 * is_in_segment(x) - price) / 0.05)
    )
    solver = train_logistic_model(data).solver
    is_segment_term = (solver.terms[:, FAMILY_COLUMN] == SELECTED) & (solver.term_predictors == SHIFT)
    shift = solver.model.coefficients[is_segment_term] @ solver.design[is_segment_term]
    assert np.mean((shift > shift.mean()) == is_in_segment(data.covariates)) > 0.99


def test_term_selection_adds_nothing_for_irrelevant_covariates():
    data = sample_training_data(4_000, demand=lambda x, price: expit(2 - 5 * price), covariate_count=10)
    assert SELECTED not in train_logistic_model(data).to_model().terms[:, FAMILY_COLUMN]


def test_sales_drop_at_one_price_widens_level_and_valuation_priors_equally():
    source = sample_training_data(20_000, demand=lambda x, price: 0.8 * expit((0.6 - price) / 0.1))
    target = replace(sample_training_data(3_000, seed=1, demand=lambda x, price: 0.25), price=np.full(3_000, 0.45))
    transfer_model = train_logistic_model(source).to_transfer_model()
    model = train_model(transfer_model, target).to_model()
    intercepts = np.flatnonzero(transfer_model.terms[:, FAMILY_COLUMN] == INTERCEPT)
    variance_ratios = model.prior_variances[intercepts] / transfer_model.prior_variances[intercepts]
    assert variance_ratios[LEVEL] == pytest.approx(variance_ratios[SHIFT], rel=0.01)
    assert variance_ratios[LEVEL] > 2


def test_member_weights_follow_posterior_and_omit_negligible_members():
    model = create_initial_model(ResponseCurve.LOGISTIC, sample_training_data(200))
    members = [ensemble.EnsembleMember(model, 0, ensemble.PriorKind.RELATED, 0, gap) for gap in (0, np.log(3), 5)]
    np.testing.assert_allclose(ensemble.compute_member_weights(members), [3 / 4, 1 / 4, 0])


def test_cell_correction_does_not_overshoot_tenfold_residual():
    data = sample_training_data(4_000)
    is_affected = data.covariates[:, 0] > 0.5
    cells, _ = residual_cells.fit_cell_tree(LIKELIHOODS["units"], data, 90.0 * is_affected, np.full(4_000, 10.0))
    factors = np.exp(residual_cells.add_cell_offsets(np.zeros(4_000), cells, data))
    assert np.median(factors[is_affected]) == pytest.approx(10, rel=0.05)


def compute_true_demand(price):
    return 0.8 * expit((20 - price) / 4)


def sample_outcomes(rng, outcome_type, mean):
    return rng.random(len(mean)) < mean if outcome_type == "purchase" else rng.poisson(mean)


def predict_at_prices(outcome_type, observations, prices):
    estimator = DemandEstimator.fit(DemandSpec(outcome_type, (0,), 10.0, 30.0), observations)
    return estimator.predict_demand(Offers(np.array([[0.5]])), prices[None])[0]


@pytest.mark.parametrize("outcome_type", ["purchase", "units"])
def test_rows_with_small_weight_have_little_influence(outcome_type):
    rng, prices = np.random.default_rng(0), np.array([12.0, 20.0])
    price = rng.uniform(10, 30, 4_000)
    valid = create_observations(
        rng.random((4_000, 1)), price, sample_outcomes(rng, outcome_type, compute_true_demand(price))
    )
    no_sales = replace(valid, outcome=np.zeros(4_000), weight=np.full(4_000, 1e-3))
    predicted = predict_at_prices(outcome_type, concatenate_observations([valid, no_sales]), prices)
    np.testing.assert_allclose(predicted, compute_true_demand(prices), rtol=0.1)


@pytest.mark.parametrize("outcome_type", ["purchase", "units"])
def test_exposure_corrects_partially_observed_outcomes(outcome_type):
    rng, prices = np.random.default_rng(0), np.array([12.0, 20.0])
    price, exposure = rng.uniform(10, 30, 8_000), rng.uniform(0.1, 1, 8_000)
    outcome = sample_outcomes(rng, outcome_type, exposure * compute_true_demand(price))
    observations = replace(create_observations(rng.random((8_000, 1)), price, outcome), exposure=exposure)
    np.testing.assert_allclose(
        predict_at_prices(outcome_type, observations, prices), compute_true_demand(prices), rtol=0.1
    )


def test_static_fit_adapts_source_to_target():
    rng = np.random.default_rng(0)

    def sample_market(row_count, price_factor):
        price = rng.uniform(10, 30, row_count)
        outcome = sample_outcomes(rng, "purchase", compute_true_demand(price / price_factor))
        return create_observations(rng.random((row_count, 1)), price, outcome)

    sources, prices = [Source("source", sample_market(5_000, 1.0))], np.array([12.0, 16.0, 20.0])
    estimator = DemandEstimator.fit(DemandSpec("purchase", (0,), 10.0, 30.0), sample_market(1_500, 0.8), sources)
    predicted = estimator.predict_demand(Offers(np.array([[0.5]])), prices[None])[0]
    np.testing.assert_allclose(predicted, compute_true_demand(prices / 0.8), atol=0.05)


def test_observations_keep_their_stored_keys_and_reject_unknown_ones():
    observations = create_observations(np.zeros((2, 1)), [1, 2], [0, 1])
    arrays = observations.to_arrays()
    assert list(arrays) == ["x", "price", "cost", "y", "chosen"]
    assert Observations.from_arrays(arrays).outcome.tolist() == [0, 1]
    with pytest.raises(ValueError, match="item_index"):
        Observations.from_arrays({**arrays, "item_index": np.zeros(2)})
