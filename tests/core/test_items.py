"""The demand model's item effects, calendar, choice sets and censoring, on data with known demand."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.ablations import patch_settings
from tldp_core.demand import context, ensemble
from tldp_core.demand.estimator import DemandEstimator
from tldp_core.demand.outliers import clip_outcomes, find_isolated_prices
from tldp_core.demand.training_data import DemandSpec, create_training_data
from tldp_core.observations import Observations, Source, concatenate_observations
from tldp_core.offers import Offers, compute_key
from tldp_core.policies.base import PolicyConfig
from tldp_core.policies.guided import GuidedPolicy
from tldp_core.price_grid import create_step_grid
from tldp_core.pricing.decision import PricingBatch
from tldp_core.pricing.objective import create_profit_objective
from tldp_core.random import create_random_keys

DAY_SECONDS, MONDAY = 86_400, 1_767_571_200
ITEM_COUNT = 120
ITEM_KEYS = np.array([compute_key(f"item-{index}") for index in range(ITEM_COUNT)])
_rng = np.random.default_rng(0)
LIST_PRICES, VOLUMES = _rng.lognormal(3, 1, ITEM_COUNT), _rng.lognormal(4, 1.2, ITEM_COUNT)
ELASTICITIES = 2.5 * _rng.lognormal(0, 0.25, ITEM_COUNT)
CONFIG = PolicyConfig("units", create_step_grid(0, 0.01, 10**9), (), relative_bounds=(0.5, 2.0), explores=False)
SPEC = DemandSpec("units", (), 0.5, 2.0, is_relative=True)
OFFERS = Offers(np.empty((ITEM_COUNT, 0)), ITEM_KEYS, LIST_PRICES)


def create_rows(price, outcome, **columns):
    row_count = len(price)
    return Observations(np.empty((row_count, 0)), price, 0 * price, outcome * 1.0, np.ones(row_count, bool), **columns)


def sample_weeks(week_count, seed=1, multiples=(0.7, 1.3), volumes=VOLUMES):
    rng, items = np.random.default_rng(seed), np.tile(np.arange(ITEM_COUNT), week_count)
    multiple = rng.uniform(*multiples, len(items))
    units = rng.poisson(volumes[items] * multiple ** -ELASTICITIES[items])
    return create_rows(multiple * LIST_PRICES[items], units, item_key=ITEM_KEYS[items], list_price=LIST_PRICES[items])


def estimate_elasticities(estimator, offers, price):
    low, high = estimator.predict_demand(offers, np.outer(price, [0.95, 1 / 0.95])).T
    return np.log(high / low) / (2 * np.log(0.95))


def compute_volume_error(policy, volumes=VOLUMES):
    return np.abs(np.log(policy.predict_demand(OFFERS, LIST_PRICES[:, None])[:, 0] / volumes)).mean()


def train_policy(policy, *parts):
    policy.add_observations(parts[-1])
    policy.refit([], concatenate_observations(parts))
    return policy


def test_item_key_is_stable():
    assert compute_key("sku-1") == 8302970441274774758


@pytest.mark.parametrize("max_rows", [50_000, 600])
def test_each_item_gets_its_own_volume_and_elasticity(max_rows):
    with patch_settings(ensemble, max_training_rows=max_rows):
        estimator = DemandEstimator.fit(SPEC, sample_weeks(20))
    errors = estimate_elasticities(estimator, OFFERS, LIST_PRICES) - ELASTICITIES
    assert compute_volume_error(estimator) < 0.08
    assert abs(errors.mean()) < 0.1
    assert errors.std() < 0.5 * ELASTICITIES.std()


def test_unknown_item_is_predicted_like_the_others_with_a_wider_interval():
    estimator = DemandEstimator.fit(SPEC, sample_weeks(10))
    offers = Offers(np.empty((2, 0)), np.array([ITEM_KEYS[0], compute_key("new")]), LIST_PRICES[[0, 0]])
    mean, _, high = np.array(estimator.predict_interval(offers, offers.list_price[:, None]))[..., 0]
    assert estimate_elasticities(estimator, offers, offers.list_price)[1] == pytest.approx(2.5, abs=0.3)
    assert high[1] / mean[1] > 2
    assert high[0] / mean[0] < 1.3


def test_price_stays_near_the_items_own_prices():
    policy = GuidedPolicy.from_sources(CONFIG, [Source("history", sample_weeks(10, multiples=(0.9, 1.0)), True)])
    min_index, max_index = (np.rint(100 * multiple * LIST_PRICES).astype(np.int64) for multiple in (0.5, 2.0))
    objective, keys = create_profit_objective(1.1 * LIST_PRICES), create_random_keys(0, 0, ITEM_COUNT)
    batch = PricingBatch(OFFERS.covariates, objective, min_index, max_index, keys, ITEM_KEYS, LIST_PRICES)
    assert policy.select_prices(batch).price_index / 100 == pytest.approx(1.25 * LIST_PRICES, abs=0.011)


def test_item_update_learns_a_new_item_between_refits_and_forgets_open_rows():
    history, new_rows = sample_weeks(10), sample_weeks(30, seed=2)
    history = history.select_rows(history.item_key != ITEM_KEYS[VOLUMES.argmax()])
    new_rows = new_rows.select_rows(new_rows.item_key == ITEM_KEYS[VOLUMES.argmax()])
    policy, offers = (
        train_policy(GuidedPolicy.from_sources(CONFIG, []), history),
        OFFERS.select_rows([VOLUMES.argmax()]),
    )

    def predict_volume():
        return policy.predict_demand(offers, offers.list_price[:, None])[0, 0]

    prior_volume = predict_volume()
    policy.refit([], history, new_rows)
    assert predict_volume() == pytest.approx(VOLUMES.max(), rel=0.1)
    policy.refit([], history)
    assert predict_volume() == prior_volume < 0.2 * VOLUMES.max()


def test_items_outside_the_sample_keep_their_effects_across_a_change_point():
    with patch_settings(ensemble, max_training_rows=800):
        before, after = sample_weeks(20), sample_weeks(2, seed=2, volumes=VOLUMES / 2)
        after = after.select_rows(np.isin(after.item_key, np.sort(ITEM_KEYS)[:60]))
        policy = train_policy(train_policy(GuidedPolicy.from_sources(CONFIG, []), before), before, after)
    assert compute_volume_error(policy, VOLUMES / 2) < 0.15


def test_prices_that_followed_the_calendar_give_the_true_elasticity():
    rng, days = np.random.default_rng(3), np.arange(730.0)
    calendar = 0.4 * (days % 7 >= 5) + 0.3 * np.cos(2 * np.pi * days / 365) + 0.3 * days / 730
    price = 20 * np.exp(0.6 * calendar + rng.normal(0, 0.04, 730))
    units = rng.poisson(200 * np.exp(2 * calendar) * (price / 20) ** -2)
    rows = create_rows(price, units, local_time=MONDAY + DAY_SECONDS * days)
    estimator = DemandEstimator.fit(DemandSpec("units", (), 10.0, 50.0), rows)
    assert np.polyfit(np.log(price), np.log(units), 1)[0] > 0
    assert estimate_elasticities(estimator, rows.offers, price).mean() == pytest.approx(2, abs=0.25)
    later_times = MONDAY + DAY_SECONDS * (729 + 7 * 1461 * np.arange(2.0))
    now, later = estimator.predict_demand(Offers(np.empty((2, 0)), local_time=later_times), np.full((2, 1), 30.0))
    assert later == pytest.approx(now, rel=0.05)


@pytest.mark.parametrize(
    ("day_count", "step_days", "expected"),
    [
        (2, 1 / 24, []),
        (20, 1 / 24, [0, 1, context.WEEKDAY, context.WEEKEND]),
        (200, 7, [context.TIME]),
        (400, 7, [*range(context.SEASON, context.TIME + 1)]),
    ],
)
def test_only_observed_cycles_are_estimable(day_count, step_days, expected):
    times = MONDAY + DAY_SECONDS * np.arange(0.0, day_count, step_days)
    covariates = context.append_context(Offers(np.empty((len(times), 0)), local_time=times))
    assert np.flatnonzero(context.find_estimable_columns(covariates)).tolist() == expected


def test_price_variation_between_days_of_a_history_is_weak_evidence():
    rng, days = np.random.default_rng(8), np.repeat(np.arange(40), 50)
    daily_price = rng.uniform(8, 16, 40)[days]

    def compute_information(price):
        rows = create_rows(price, rng.poisson(20 * (price / 10) ** -2), local_time=MONDAY + DAY_SECONDS * (days + 0.5))
        return DemandEstimator.fit(DemandSpec("units", (), 8.0, 16.0), rows).best_model.price_information

    assert compute_information(daily_price) < 0.1 * compute_information(rng.permutation(daily_price))


def test_choice_set_rows_estimate_the_logit_weights():
    rng, price = np.random.default_rng(4), np.random.default_rng(5).uniform(5, 15, (4_000, 2))
    weights = np.exp((10 - price) / 3)
    choice = (rng.random((4_000, 1)) > (weights / (1 + weights.sum(1, keepdims=True))).cumsum(1)).sum(1)
    rows = create_rows(price.ravel(), (choice[:, None] == [0, 1]).ravel(), set_key=np.repeat(np.arange(1, 4_001), 2))
    estimator, prices = DemandEstimator.fit(DemandSpec("purchase", (), 5.0, 15.0), rows), np.array([8.0, 10, 13])
    (probability,) = estimator.predict_demand(Offers(np.empty((1, 0))), prices[None])
    assert probability / (1 - probability) == pytest.approx(np.exp((10 - prices) / 3), rel=0.12)


def test_sold_out_rows_do_not_understate_demand():
    rng = np.random.default_rng(6)
    price, stock = rng.uniform(8, 16, 2_000), rng.integers(15, 60, 2_000)
    demand = rng.poisson(30 * (price / 10) ** -2 * rng.gamma(8, 1 / 8, 2_000))
    rows = create_rows(price, np.minimum(demand, stock), is_censored=demand >= stock)
    spec, offers, prices = DemandSpec("units", (), 8.0, 16.0), Offers(np.empty((1, 0))), np.array([[10.0]])
    assert DemandEstimator.fit(spec, replace(rows, is_censored=None)).predict_demand(offers, prices) < 27
    assert DemandEstimator.fit(spec, rows).predict_demand(offers, prices) == pytest.approx(30, rel=0.07)


def test_outlier_bound_spares_the_best_seller_and_clips_a_mistyped_quantity():
    item_key, outcome = np.repeat(np.arange(1, 1_001), 4), np.tile([4.0, 5, 6, 5], 1_000)
    outcome[:4], outcome[4] = [900, 1_100, 1_000, 950], 4_000
    assert clip_outcomes(outcome, item_key)[:5].tolist() == [900, 1_100, 1_000, 950, 30]


def test_two_distant_prices_are_isolated_unless_the_policy_chose_them():
    price = np.append(np.linspace(10, 13, 600), [16, 16])
    assert np.flatnonzero(find_isolated_prices(price, price > 0)).tolist() == [600, 601]
    assert not find_isolated_prices(price, price < 16).any()


def test_thinning_keeps_every_sale_and_the_sale_rate():
    rows = create_rows(np.ones(20_000), np.random.default_rng(7).random(20_000) < 0.03)
    data, _ = create_training_data(DemandSpec("purchase", (), 0.5, 2.0), rows).thin_no_sales(10_000)
    assert len(data) <= 10_000
    assert data.outcome.sum() == rows.outcome.sum()
    assert np.average(data.outcome, weights=data.weight) == pytest.approx(rows.outcome.mean(), rel=0.01)
