import numpy as np
import polars as pl
import pytest

from tldp_core.observations import Observations
from tldp_pricing.config import parse_config
from tldp_pricing.datasets import ParsedTable
from tldp_pricing.onboarding.config_check import check_config
from tldp_pricing.onboarding.covariate_selection import assess_columns

pytestmark = pytest.mark.parametrize("row_count", [400, 3000])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_exclusions(prices, outcomes, *, kept, excluded, reason):
    """Assert that exactly the columns in `excluded` are excluded, each with `reason` in its explanation."""
    row_count = len(prices)
    observations = Observations(
        np.empty((row_count, 0)), prices * 1.0, np.zeros(row_count), outcomes * 1.0, np.zeros(row_count, bool)
    )
    table = ParsedTable.from_frame(pl.DataFrame(kept | excluded))
    assessments = assess_columns(table, (), np.arange(row_count), observations)
    reasons = {each.name: each.exclusion_reason for each in assessments if each.exclusion_reason}
    assert reasons.keys() == excluded.keys(), reasons
    assert all(reason in text for text in reasons.values()), reasons


def sample_sales(rng, prices):
    return rng.random(len(prices)) < 0.7 - 0.4 * prices / prices.max()


@pytest.mark.parametrize("shape", ["sum", "sum with errors", "difference", "product", "revenue", "incomplete"])
def test_outcome_components_are_excluded(rng, row_count, shape):
    prices, footfall = rng.integers(5, 15, row_count), rng.integers(20, 200, row_count)
    web, phone, kiosk = (rng.poisson(footfall * rng.exponential(scale, row_count) / prices) for scale in (30, 20, 1))
    total = web + phone + kiosk
    outcomes, components = {
        "sum": (total, {"web": web, "by phone": phone, "kiosk": kiosk}),
        "sum with errors": (
            np.where(rng.random(row_count) < 0.02, total * 10, total),
            {"web": web, "by phone": phone, "kiosk": kiosk},
        ),
        "difference": (web + kiosk, {"gross": total, "returned": phone}),
        "product": ((web + 1) * (kiosk + 1), {"baskets": web + 1, "basket size": kiosk + 1}),
        "revenue": (total, {"cash": (web + kiosk) * prices, "card": phone * prices}),
        "incomplete": (total, {"web": web}),
    }[shape]
    kept = {"footfall": footfall, "shelves": rng.integers(1, 6, row_count), "rain": rng.random(row_count)}
    assert_exclusions(prices, outcomes, kept=kept, excluded=components, reason="leaks the outcome")


def test_strong_predictors_and_requested_quantity_are_kept(rng, row_count):
    prices, size = rng.integers(5, 15, row_count), rng.integers(1, 60, row_count)
    units = rng.poisson(size / prices * rng.uniform(25, 55, row_count))
    kept = {"size": size, "forecast": size * rng.uniform(3, 5, row_count)}
    assert_exclusions(prices, units, kept=kept, excluded={}, reason="")
    assert_exclusions(prices, size * sample_sales(rng, prices), kept={"requested": size}, excluded={}, reason="")


@pytest.mark.parametrize("shape", ["dummies", "named dummy", "arm", "band"])
def test_price_encodings_are_excluded(rng, row_count, shape):
    arms = rng.integers(0, 5, row_count)
    prices = np.array([19.5, 24.0, 12.0, 35.0, 29.0])[arms]
    encodings = {
        "dummies": {"red": arms == 0, "green": (arms == 1) * 1, "blue": np.where(arms == 4, "yes", "no")},
        "named dummy": {"offer_19_50": arms == 0},
        "arm": {"treatment": np.array(list("vwxyz"))[arms], "cell": arms},
        "band": {"price band": np.where(prices > 20, "high", "low"), "is_cheap": prices < 25},
    }[shape]
    kept = {"member": rng.random(row_count) < 0.2, "email test": rng.choice(["a", "b"], row_count)}
    assert_exclusions(prices, sample_sales(rng, prices), kept=kept, excluded=encodings, reason="derived from the price")


def test_columns_on_which_price_was_based_are_kept(rng, row_count):
    rooms, is_staff = rng.integers(0, 3, row_count), rng.random(row_count) < 0.1
    list_prices = np.array([50, 80, 130])[rooms]
    prices = np.where(is_staff, 30, list_prices - rng.choice([0, 0, 5, 10], row_count))
    kept = {
        "room": np.array(["single", "double", "suite"])[rooms],
        "staff": is_staff,
        "list price": list_prices,
        "tariff": list_prices + 0,
        "last price": np.where(rng.random(row_count) < 0.7, prices, rng.permutation(prices)),
        "rival": prices + rng.choice([-2, 0, 0, 2], row_count),
    }
    assert_exclusions(prices, sample_sales(rng, prices), kept=kept, excluded={}, reason="")


def test_later_prices_are_excluded(rng, row_count):
    prices, is_revised = rng.integers(100, 200, row_count), rng.random(row_count) < 0.5
    changes = rng.integers(1, 40, row_count)
    excluded = {
        "endpreis": prices - is_revised * changes,
        "contract": prices + is_revised * (changes - 20),
        "billed fee": prices + changes,
    }
    kept = {"budget": rng.integers(100, 200, row_count), "actual weight": rng.random(row_count)}
    assert_exclusions(prices, sample_sales(rng, prices), kept=kept, excluded=excluded, reason="a later revision")


def test_group_counters_are_excluded(rng, row_count):
    prices = rng.integers(100, 200, row_count)
    excluded = {"household": 700 + (rng.random(row_count) < 0.4).cumsum(), "panel": rng.permutation(row_count) // 3}
    kept = {"distance": rng.integers(1, 150, row_count), "days ahead": np.sort(rng.integers(1, 120, row_count))}
    assert_exclusions(prices, sample_sales(rng, prices), kept=kept, excluded=excluded, reason="an identifier")


def test_functions_of_protected_traits_are_excluded(rng, row_count):
    prices, ages = rng.integers(100, 200, row_count), rng.integers(18, 80, row_count)
    genders, postcodes = rng.choice(["f", "m"], row_count), rng.integers(10, 30, row_count)
    excluded = {
        "age": ages,
        "x1": np.log(ages),
        "x2": (ages - 45) ** 2,
        "cohort": np.array(["young", "middle", "old"])[ages // 30],
        "concession": ages >= 67,
        "gender": genders,
        "title": np.where(genders == "f", "Ms", "Mr"),
        "postcode": postcodes,
    }
    kept = {"income": ages * rng.uniform(500, 1500, row_count), "region": np.where(postcodes < 20, "east", "west")}
    assert_exclusions(prices, sample_sales(rng, prices), kept=kept, excluded=excluded, reason="a protected trait")


def test_check_warns_about_declared_leaking_covariates(tmp_path, rng, row_count):
    prices = rng.integers(20, 50, row_count)
    adults, children = rng.poisson(900 / prices), rng.poisson(600 / prices)
    columns = {"adults": adults, "children": children, "settled": prices - rng.choice([0, 9], row_count)}
    table = pl.DataFrame(columns | {"rain": rng.random(row_count), "fee": prices, "tickets": adults + children})
    table.write_csv(tmp_path / "zoo.csv")
    config = """
        [markets.zoo]
        outcome = "units"
        silence = "void"
        cost = 1
        price = { min = 20, max = 50 }
        covariates = { adults = {}, children = {}, settled = {}, rain = {} }
        sources = [{ path = "zoo.csv", price = "fee", units = "tickets" }]
    """
    (check,) = check_config(parse_config(config, tmp_path / "tldp.toml"))
    assert {warning.split("'")[1] for warning in check.warnings if warning.startswith("covariate")} == columns.keys()
