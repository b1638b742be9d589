import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone

from tldp_pricing import DemandModel
from tldp_pricing.demand_model import DataWarning, InvalidInputError, ModelFileError, NotFittedError, model_file


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    offers = pd.DataFrame({"price": rng.uniform(10, 40, 3000).round(2), "tier": rng.choice(["a", "b"], 3000)})
    return offers.assign(sold=offers.price < 20 + 8 * (offers.tier == "b") + rng.logistic(0, 4, 3000))


@pytest.fixture(scope="module")
def model(frame):
    return DemandModel(sold="sold").fit(frame)


def test_client_import_loads_no_numeric_library():
    code = "import sys, tldp_pricing.client; print({'numpy', 'numba', 'polars'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_manual_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/library.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)), {})
    assert (tmp_path / "demand.svg").read_text().startswith("<svg")


@pytest.mark.parametrize(
    ("name", "columns"), [("loans", {"price": "offer4", "sold": "tookup"}), ("juice", {"units": "cartons"})]
)
def test_real_file_has_negative_elasticity(data_directory, name, columns):
    offers = pd.read_csv(data_directory / f"{name}.csv")
    assert DemandModel(**columns).fit(offers).predict_elasticity(offers).mean() < 0


def test_optimal_prices_match_true_optimum_and_respect_constraints(model):
    requests = pl.DataFrame({"tier": ["a", "b"], "cost": [8, 35]})
    assert model.optimize_price(requests, cost=8) == pytest.approx([18.3, 24.0], abs=1)
    assert model.optimize_price(requests, cost="cost")[1] >= 35
    assert model.optimize_price(requests, cost=[8, 8], max_price=15.7, step=0.5).tolist() == [15.5, 15.5]
    with pytest.raises(InvalidInputError, match="row 1: no price is allowed with cost=50"):
        model.optimize_price(requests, cost=[8, 50])


def test_frame_types_give_identical_predictions(frame, model):
    lazy_frame = pl.DataFrame(frame.to_dict("list")).lazy()
    for variant in lazy_frame, frame.astype(object), frame.convert_dtypes(), frame.astype({"tier": "category"}):
        assert (clone(model).fit(variant).predict(variant) == model.predict(frame)).all()
    unnamed = frame.set_axis([0, 1, 2], axis=1)
    assert (DemandModel(price=0, sold=2).fit(unnamed).predict(unnamed) == model.predict(frame)).all()
    assert model.predict(frame.head(0)).shape == model.optimize_price(frame.head(0)).shape == (0,)


@pytest.mark.parametrize(("column", "value"), [("price", None), ("price", "abc"), ("price", -1), ("sold", 2)])
def test_invalid_value_error_names_column_and_row(frame, column, value):
    invalid = frame.astype(object).set_axis(frame.index + 100)
    invalid.loc[103, column] = value
    with pytest.raises(InvalidInputError, match=rf"row 3 \(index label 103\): {column}"):
        DemandModel(sold="sold").fit(invalid)


def test_unusable_data_is_reported(frame, model):
    with pytest.raises(NotFittedError):
        clone(model).predict(frame)
    with pytest.raises(InvalidInputError, match="is a sale"):
        clone(model).fit(frame[frame.sold])
    with pytest.raises(InvalidInputError, match="no column 'tier'"):
        model.predict(frame[["price"]])
    with pytest.warns(DataWarning, match="row 5: price is far outside"):
        clone(model).fit(frame.assign(price=frame.price.mask(frame.index == 5, 9999)))


def test_source_may_lack_covariate(frame):
    model = DemandModel(sold="sold", covariates=["tier"]).fit(frame[:300], sources=[frame[300:].drop(columns="tier")])
    low_tier, high_tier = model.predict(pd.DataFrame({"price": 24, "tier": ["a", "b"]}))
    assert high_tier > low_tier + 0.2


def test_zero_weight_excludes_rows(frame):
    is_valid = frame.index < 1500
    model = DemandModel(sold="sold").fit(frame.assign(sold=frame.sold & is_valid), sample_weight=is_valid)
    assert model.predict(frame).mean() == pytest.approx(frame.sold.mean(), abs=0.03)


@pytest.mark.parametrize(("factor", "outcome_type"), [(1, "purchase"), (2, "units"), (0.37, "revenue")])
def test_revenue_determines_outcome_type(frame, factor, outcome_type):
    offers = frame.assign(paid=factor * frame.price * frame.sold).drop(columns="sold")
    model = DemandModel(revenue="paid").fit(offers)
    assert model.outcome_type_ == outcome_type
    assert 14 < model.optimize_price(offers).mean() < 24


def test_load_rejects_damaged_foreign_and_later_files(model, tmp_path, monkeypatch):
    path = tmp_path / "model.npz"
    model.save(path)
    content = path.read_bytes()
    for damaged in b"", content[:-50], content[:999] + bytes([content[999] ^ 1]) + content[1000:]:
        path.write_bytes(damaged)
        with pytest.raises(ModelFileError, match="damaged"):
            DemandModel.load(path)
    np.savez(path, values=[1])
    with pytest.raises(ModelFileError, match="not a saved DemandModel"):
        DemandModel.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "FORMAT_VERSION", 99)
        model.save(path)
    with pytest.raises(ModelFileError, match="version is 99"):
        DemandModel.load(path)


def test_credible_interval_narrows_with_row_count(frame, model):
    low, high = model.predict_interval(frame)
    wide_low, wide_high = clone(model).fit(frame, sample_weight=np.full(len(frame), 1 / 16)).predict_interval(frame)
    assert (high - low).mean() < 0.4 * (wide_high - wide_low).mean()


def test_empty_target_without_columns_uses_source_covariates(frame):
    for empty_frame in pd.DataFrame(), pl.DataFrame(), frame.head(0):
        assert DemandModel(sold="sold").fit(empty_frame, sources=[frame]).covariates_ == ["tier"]


def test_model_without_covariates_prices_any_frame(frame):
    model = DemandModel(sold="sold", covariates=[]).fit(frame)
    assert model.optimize_price(frame, cost=8).shape == (len(frame),)
    assert model.plot_demand_curve({})._repr_svg_().startswith("<svg")


def test_explanation_sums_to_price_and_is_independent_of_other_rows(frame, model):
    requests = frame.head(50).set_axis(range(100, 150))
    prices, mean_price, contributions = model.explain_price(requests, cost=8)
    assert (prices == model.optimize_price(requests, cost=8)).all()
    assert list(contributions.index) == list(requests.index)
    assert (mean_price + contributions.sum(axis=1)).to_numpy() == pytest.approx(prices)
    assert mean_price == pytest.approx(model.optimize_price(frame, cost=8).mean(), abs=0.2)
    assert contributions.tier.to_numpy() == pytest.approx(np.where(requests.tier == "b", 2.85, -2.85), abs=0.6)
    single = model.explain_price({"tier": "b"}, cost=8, max_price=20).contributions
    assert single["tier"][0] == contributions.tier.max()
    assert single["rules"][0] == pytest.approx(20 - prices.max(), abs=0.05)


def test_audit_attributes_gap_to_correlated_covariate(frame, model):
    is_north = (frame.tier == "b") ^ (frame.index % 4 == 0)
    labelled = frame.assign(region=pd.Series(np.where(is_north, "north", "south")).mask(frame.index < 5))
    audit, prices = model.audit_prices(labelled, "region", cost=8), model.optimize_price(frame, cost=8)
    assert (audit.highest_group, audit.lowest_group) == ("north", "south")
    assert audit.groups.row_count.tolist() == [is_north[5:].sum(), (~is_north[5:]).sum(), 5]
    assert audit.gap == pytest.approx(prices[5:][is_north[5:]].mean() - prices[5:][~is_north[5:]].mean())
    assert sum(audit.contributions.values()) == pytest.approx(audit.gap)
    assert next(iter(audit.contributions.items())) == ("tier", pytest.approx(audit.gap, rel=0.02))
    assert len(model.audit_prices(frame, "price", cost=8).groups) == 5


def test_reported_profit_replaces_margin(frame, model, tmp_path):
    offers = frame.assign(cost=8, profit=frame.sold * (frame.price - 8 - 6))
    DemandModel(sold="sold", cost="cost", profit="profit").fit(offers).save(tmp_path / "model")
    prices = DemandModel.load(tmp_path / "model").optimize_price(offers)
    assert prices == pytest.approx(model.optimize_price(frame, cost=14), abs=0.2)
    with pytest.raises(InvalidInputError, match="cost would count twice"):
        DemandModel(sold="sold", profit="profit").fit(offers).optimize_price(offers, cost=8)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"sold": "sold", "timezone": "Berlin"}, "timezone must be an IANA"),
        ({"sold": "sold", "date_order": "dm"}, "date_order must be"),
        ({"units": "sold", "set_id": "tier"}, "set_id needs the outcome type 'purchase'"),
        ({"sold": "sold", "set_id": "tier"}, "more than one row with the same tier is a sale"),
        ({"sold": "sold", "list_price": "price"}, "passed twice"),
    ],
)
def test_invalid_parameters_are_rejected(frame, parameters, message):
    with pytest.raises(InvalidInputError, match=message):
        DemandModel(**parameters).fit(frame)
