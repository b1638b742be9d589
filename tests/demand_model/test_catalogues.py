import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy.optimize import minimize

from tldp_pricing import DemandModel
from tldp_pricing.demand_model import InvalidInputError, items

ITEM_COUNT = 40
PLAN_LIST_PRICES = np.array([10.0, 14.0, 20.0])
PLAN_UTILITIES = np.array([2.0, 2.6, 3.4])


@pytest.fixture(scope="module")
def sales():
    rng = np.random.default_rng(1)
    item, day = (grid.ravel() for grid in np.meshgrid(range(ITEM_COUNT), range(35)))
    dates = pd.Timestamp("2025-01-01") + pd.to_timedelta(day, "D")
    list_price, is_weekend = 5.0 + 3 * item, dates.day_of_week >= 5
    price = (list_price * rng.uniform(0.7, 1.3, len(item)) * (1 + 0.2 * is_weekend)).round(2)
    base_demand = 20 * np.exp(rng.normal(0, 0.5, ITEM_COUNT))[item]
    units = rng.poisson(base_demand * (1 + is_weekend) * (price / list_price) ** -2)
    columns = {"sku": [f"A{index:03}" for index in item], "date": dates, "list_price": list_price}
    return pd.DataFrame({**columns, "price": price, "units": units}), base_demand[:ITEM_COUNT]


@pytest.fixture(scope="module")
def frame(sales):
    return sales[0]


@pytest.fixture(scope="module")
def model(frame):
    return DemandModel(units="units").fit(frame)


def test_detected_item_and_weekday_effects_are_separated_from_price(frame, model):
    assert model.columns_ == {"item_id": "sku", "list_price": "list_price", "timestamp": "date"}
    assert (model.calendar_effects_, model.covariates_) == (["weekday"], [])
    assert model.predict_elasticity(frame).mean() == pytest.approx(-2, abs=0.2)
    multiples = model.optimize_price(frame, cost=frame.list_price / 2) / frame.list_price
    assert multiples.median() == pytest.approx(1, abs=0.1)
    low, high = model.predict_interval(frame, kind="outcome")
    assert ((low <= frame.units) & (frame.units <= high)).mean() > 0.88


def test_detection_is_disabled_by_false_or_by_named_covariates(frame):
    assert DemandModel(units="units", item_id=False).fit(frame[:200]).columns_ == {"timestamp": "date"}
    assert DemandModel(units="units", covariates=[]).fit(frame[:200]).columns_ == {}


def test_list_price_is_required_only_for_unknown_item(frame, model):
    requests = frame.head(2).assign(sku=["A000", "new"])
    assert model.optimize_price(requests, cost=requests.list_price / 2) == pytest.approx([5, 8], rel=0.15)
    assert_array_equal(model.predict(frame.drop(columns="list_price")), model.predict(frame))
    with pytest.raises(InvalidInputError, match=r"row 1: the item is not in the training data.*'list_price'"):
        model.predict(requests.assign(list_price=None))
    without_column = DemandModel(units="units").fit(frame.drop(columns="list_price"))
    assert without_column.estimate_items(requests).list_price.tolist() == [frame.price[::ITEM_COUNT].median(), 8]


def test_default_list_price_is_latest_in_any_row_order(frame):
    repriced = frame.assign(list_price=frame.list_price + (frame.date == frame.date.max()))[::-1]
    estimates = DemandModel(units="units").fit(repriced).estimate_items(frame[["sku", "date"]])
    assert_array_equal(estimates.list_price, frame.list_price[:ITEM_COUNT] + 1)


def test_item_estimates_match_true_demand(sales, model):
    frame, base_demand = sales
    estimates = model.estimate_items(pd.concat([frame.head(ITEM_COUNT), frame.head(1).assign(sku="new")]))
    known, unknown = estimates[:ITEM_COUNT], estimates.iloc[-1]
    assert estimates.training_row_count.tolist() == [35] * ITEM_COUNT + [0]
    assert known.demand.to_numpy() == pytest.approx(base_demand, rel=0.2)
    assert known.elasticity.to_numpy() == pytest.approx(-2, abs=0.5)
    assert unknown.demand_high - unknown.demand_low > 3 * (known.demand_high - known.demand_low).mean()


def test_catalogue_explanation_sums_to_price(frame, model):
    prices, mean_price, contributions = model.explain_price(frame, cost=frame.list_price / 2)
    assert (mean_price + contributions.sum(axis=1)).to_numpy() == pytest.approx(prices)
    assert contributions.abs().mean().idxmax() == "list_price"


def test_item_limit_is_enforced(frame, monkeypatch):
    monkeypatch.setattr(items, "MAX_ITEMS", 39)
    with pytest.raises(InvalidInputError, match="40 distinct values; the limit is 39"):
        DemandModel(units="units").fit(frame)


def test_zoned_timestamps_are_converted_to_timezone(frame, model):
    zoned = frame.assign(date=frame.date.dt.tz_localize("Asia/Tokyo").dt.tz_convert("America/Lima"))
    tokyo_model = DemandModel(units="units", timezone="Asia/Tokyo").fit(zoned)
    for variant in frame, zoned, zoned.astype({"date": str}):
        assert_array_equal(tokyo_model.predict(variant), model.predict(frame))


def test_composite_item_and_date_order_survive_save_and_load(frame, tmp_path):
    offers = frame.assign(store=frame.index // 700, date=frame.date.dt.strftime("%d/%m/%Y"), tags=[[1]] * len(frame))
    model = DemandModel(units="units", item_id=["store", "sku"]).fit(offers)
    assert list(model.excluded_columns_) == ["tags"]
    model.save(tmp_path / "model")
    loaded, ambiguous = DemandModel.load(tmp_path / "model"), offers[offers.date == "01/02/2025"]
    assert loaded.get_params() == model.get_params()
    assert_array_equal(loaded.predict(ambiguous), model.predict(ambiguous.assign(date="2025-02-01")))
    assert_array_equal(*(each.explain_price(offers, 3).contributions for each in (loaded, model)))
    empty = offers.head(0)
    assert len(loaded.predict(empty)) == len(loaded.optimize_price(empty)) == len(loaded.estimate_items(empty)) == 0
    with pytest.raises(InvalidInputError, match="row 0: date is not a date"):
        loaded.predict(offers.assign(date="soon"))
    with pytest.raises(InvalidInputError, match=r"ambiguous.*date_order"):
        DemandModel(units="units", timestamp="date").fit(ambiguous)


def compute_choice_probabilities(prices):
    weights = np.exp(PLAN_UTILITIES - 0.2 * prices)
    return weights / (1 + weights.sum(axis=-1, keepdims=True))


@pytest.fixture(scope="module")
def plan_model():
    rng = np.random.default_rng(0)
    prices = (PLAN_LIST_PRICES * rng.uniform(0.5, 1.7, (3000, 3))).round(2)
    choices = (compute_choice_probabilities(prices).cumsum(axis=1) < rng.random((3000, 1))).sum(axis=1)
    page, plan = np.indices(prices.shape).reshape(2, -1)
    offers = pl.DataFrame({"page": page, "plan": plan, "price": prices.ravel(), "sold": choices[page] == plan})
    return DemandModel(sold="sold", item_id="plan", set_id="page").fit(offers)


def test_set_prediction_is_choice_probability(plan_model):
    page = pl.DataFrame({"page": "a", "plan": range(3), "price": PLAN_LIST_PRICES})
    expected = compute_choice_probabilities(PLAN_LIST_PRICES)
    assert plan_model.predict(page) == pytest.approx(expected, abs=0.03)
    assert plan_model.predict_elasticity(page) == pytest.approx(-0.2 * PLAN_LIST_PRICES * (1 - expected), rel=0.25)
    low, high = plan_model.predict_interval(page)
    assert ((low < plan_model.predict(page)) & (plan_model.predict(page) < high)).all()
    assert (plan_model.predict(page.with_columns(page=None)) > expected + 0.1).all()


def test_sets_are_priced_jointly_and_in_order(plan_model):
    costs = np.array([2.0, 4.0, 6.0])

    def compute_profit(prices):
        return (prices - costs) @ compute_choice_probabilities(prices)

    pages = pl.DataFrame({"page": ["a", "b", "a", None, "a", "b"], "plan": [0, 0, 1, 1, 2, 1]})
    row_costs, first_page = costs[pages["plan"]], [0, 2, 4]
    prices = plan_model.optimize_price(pages, row_costs)
    assert compute_profit(prices[first_page]) > -0.98 * minimize(lambda each: -compute_profit(each), costs + 8).fun
    assert prices[3] < prices[5] < prices[2]
    ordered = plan_model.optimize_price(pages, row_costs, min_price_ratio=1.5)[first_page]
    assert (ordered[1:] >= 1.5 * ordered[:-1] - 1e-9).all()
    assert (plan_model.explain_price(pages, row_costs).contributions["choice_set"].gather(first_page) > 0).all()
    with pytest.raises(InvalidInputError, match="no allowed price is at least min_price_ratio=9"):
        plan_model.optimize_price(pages, min_price_ratio=9)
