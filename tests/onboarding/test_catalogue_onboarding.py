"""`tldp init` and `tldp check` on histories with items and dates."""

from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from tests.onboarding.test_init import generate_config, parse_example_request
from tldp_pricing.config import FileSource
from tldp_pricing.errors import TldpError
from tldp_pricing.onboarding.check_output import build_json_document, build_report
from tldp_pricing.onboarding.config_check import check_config
from tldp_pricing.onboarding.config_draft import build_config_draft
from tldp_pricing.onboarding.price_inference import infer_price_range, infer_relative_range


def generate_sales(item_count=12, day_count=150, shock_scale=0.0, seed=0):
    """The elasticity is -2. Expensive items and weekends have both higher prices and higher demand."""
    rng = np.random.default_rng(seed)
    days, items = np.divmod(np.arange(item_count * day_count), item_count)
    list_prices, is_weekend = 10.0 + 9 * items, days % 7 >= 5
    ratios = 1 + 0.1 * is_weekend + rng.uniform(-0.1, 0.1, day_count)[days] + rng.uniform(-0.02, 0.02, len(days))
    shocks = np.exp(rng.normal(0, shock_scale, day_count))[days]
    return pl.DataFrame(
        {
            "when": [date(2024, 1, 1) + timedelta(int(day)) for day in days],
            "sku": [f"{item:03}" for item in items],
            "price": (list_prices * ratios).round(2),
            "qty": rng.poisson(list_prices * (1 + is_weekend) * ratios**-2 * shocks),
        }
    )


def test_init_detects_roles_and_check_estimates_within_item_and_season(tmp_path):
    sales = generate_sales().with_columns(
        product_name="Tea " + pl.col("sku"), signup_date=pl.col("when").shuffle(1), exported=date(2025, 1, 1)
    )
    text, config = generate_config(tmp_path, sales.select(reversed(sales.columns)), units="qty")
    (market,) = config.markets.values()
    assert (market.sources[0].timestamp, market.sources[0].item_id, market.covariates) == ("when", ("sku",), {})
    assert market.price.relative_bounds == pytest.approx((0.85, 1.18), abs=0.03)
    assert 'Detected item_id = "sku"' in text
    assert '# holdout_unit = "item"' in text
    assert parse_example_request(text)["item_id"] == "000"
    checks = check_config(config)
    (result,) = build_json_document(checks)["markets"]
    assert result["variation"]["elasticity"] == pytest.approx(-2, abs=0.15)
    assert result["sources"][0]["items"] == {"count": 12, "median_rows": 150, "single_price_count": 0}
    assert result["sources"][0]["time"]["last_date"] == "2024-05-29"
    assert {"Items", "Dates"} <= {getattr(part, "title", "") for part in build_report(Path("tldp.toml"), checks).parts}


def test_item_is_detected_from_prices_and_discount_is_excluded(tmp_path):
    sales = generate_sales().with_columns(regular_price=10 + 9 * pl.col("sku").cast(int), ware="w" + pl.col("sku"))
    sales = sales.drop("sku").with_columns(discount=1 - pl.col("price") / pl.col("regular_price"))
    (market,) = generate_config(tmp_path, sales, units="qty")[1].markets.values()
    assert (market.sources[0].item_id, market.sources[0].list_price) == (("ware",), "regular_price")
    assert market.covariates == {}


def test_detection_can_be_disabled_and_ambiguous_dates_are_an_error(tmp_path):
    sales = generate_sales(day_count=12).with_columns(pl.col("when").dt.strftime("%d/%m/%Y"))
    sales.write_csv(tmp_path / "sales.csv")
    source = FileSource(path=tmp_path / "sales.csv", price="price", units="qty")
    with pytest.raises(TldpError, match="in column 'when' is ambiguous"):
        build_config_draft(source, None)
    assert build_config_draft(source, None, ["timestamp", "item_id"]).detected_columns == {}
    assert list(build_config_draft(source.model_copy(update={"date_order": "dmy"}), "sku").detected_columns) == [
        "timestamp"
    ]


def test_margin_of_error_reflects_shocks_that_items_share(tmp_path):
    sales = generate_sales(item_count=40, shock_scale=0.2)
    (check,) = check_config(generate_config(tmp_path, sales, units="qty")[1])
    # 150 independent shocks give 1.96 * 0.2 / (0.058 * sqrt(150)) = 0.55. Independent rows would give about 0.1.
    assert check.variation.margin_of_error == pytest.approx(0.6, abs=0.25)


@pytest.mark.parametrize("miskeyed_prices", [[15.75, 15.75], [10.79], [1.08, 1320], [12.07]])
def test_miskeyed_prices_change_neither_range_nor_step(miskeyed_prices):
    prices = np.repeat([10.8, 11.3, 11.8, 12.3, 12.8, 13.3], 100)
    assert infer_price_range(np.r_[prices, miskeyed_prices]) == infer_price_range(prices)


@pytest.mark.parametrize(
    ("prices", "list_price", "expected"),
    [
        ([17.99, 19.99, 22.99], 19.99, (0.89, 1.16, 1, 0.99)),
        ([1.79, 1.99, 2.09], 1.99, (0.89, 1.06, 0.1, 0.09)),
        ([800, 950, 1000], 1000, (0.8, 1, 50, None)),
        ([20.0], 20, (0.9, 1.1, 1, None)),
    ],
)
def test_relative_range_has_the_step_and_ending_of_the_prices(prices, list_price, expected):
    prices = np.r_[np.repeat(prices, 300), 100 * list_price, 0.013]
    result = infer_relative_range(prices, np.full(len(prices), float(list_price)))
    assert (result.min, result.max, result.step, result.ending) == expected
