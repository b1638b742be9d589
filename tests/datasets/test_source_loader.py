from math import nan

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tldp_pricing.config import Covariate, CovariateEncoder, Market
from tldp_pricing.datasets import FileCache, SkippedRows, load_market
from tldp_pricing.errors import TldpError

HISTORY_CSV = """shop,plan,visits,member,price,paid,sold,cost
north,Basic,0,yes,10,20,1,4
north,pro,10,no,20,0,0,5
south,basic,5,,30,30,1,6
2,Basic,20,yes,40,0,0,7
"""


@pytest.fixture
def source_loader(tmp_path):
    def load_source(text=HISTORY_CSV, known=None, source=None, **market_settings):
        (tmp_path / "history.csv").write_text(text, encoding="utf-8")
        source = {"path": tmp_path / "history.csv", "price": "price", "sold": "sold"} | (source or {})
        market = Market(**{"price": {"min": 10, "max": 40}, "silence": "void", "sources": [source]} | market_settings)
        resolved_market, (loaded_source,) = load_market("shop", market, FileCache(), known or {})
        return resolved_market.covariates, loaded_source

    return load_source


def test_file_encoding_matches_request_encoding(source_loader):
    declarations = {
        "plan": {},
        "visits": {"max": 10},
        "member": {"optional": True},
        "new": {"levels": ["a"], "optional": True},
    }
    covariates, loaded_source = source_loader(covariates=declarations, cost=3)
    assert covariates["plan"].levels == ("Basic", "pro")
    assert (covariates["visits"].bounds, covariates["member"].kind) == ((0, 10), "boolean")
    assert_array_equal(
        loaded_source.observations.covariates, [[0, 0, 1, nan], [1, 1, 0, nan], [0, 0.5, nan, nan], [0, 1, 1, nan]]
    )
    assert_array_equal(
        loaded_source.observations.covariates[2],
        CovariateEncoder(covariates).encode_request({"plan": "basic", "visits": 5})[0],
    )
    _, *other_columns = loaded_source.observations.get_columns().values()
    assert_array_equal(other_columns, [[10, 20, 30, 40], [3] * 4, [1, 0, 1, 0], [False] * 4])


@pytest.mark.parametrize(
    ("outcome", "expected_outcomes"), [("purchase", [1, 0, 1, 0]), ("units", [2, 0, 1, 0]), ("revenue", [2, 0, 3, 0])]
)
def test_price_scale_converts_price_cost_and_revenue(source_loader, outcome, expected_outcomes):
    source = {"sold": None, "revenue": "paid", "price_scale": 0.1, "cost": None if outcome == "revenue" else "cost"}
    _, loaded_source = source_loader(source=source, outcome=outcome, price={"min": 1, "max": 4})
    assert_allclose(
        [loaded_source.observations.price, loaded_source.observations.outcome], [[1, 2, 3, 4], expected_outcomes]
    )
    assert_allclose(loaded_source.observations.cost, 0 if outcome == "revenue" else [0.4, 0.5, 0.6, 0.7])


@pytest.mark.parametrize(
    ("source", "expected_lines"),
    [
        ({"where": {"SHOP": " North"}}, [2, 3]),
        ({"where": {"shop": ["south", 2]}}, [4, 5]),
        ({"where": {"member": True}}, [2, 5]),
        ({"where_not": {"member": ""}}, [2, 3, 5]),
        ({"where": {"plan": "basic"}, "where_not": {"shop": "south"}}, [2, 5]),
    ],
)
def test_where_selects_rows(source_loader, source, expected_lines):
    assert source_loader(source=source)[1].line_numbers.tolist() == expected_lines


def test_max_rows_samples_rows_in_file_order(source_loader):
    line_numbers = source_loader(HISTORY_CSV + HISTORY_CSV.split("\n", 1)[1] * 99, source={"max_rows": 50})[
        1
    ].line_numbers
    assert len(line_numbers) == 50
    assert line_numbers[-1] > 300
    assert (np.diff(line_numbers) > 0).all()


def test_skipped_rows_report_reason_and_line_numbers(source_loader):
    invalid_rows = ["a,b,1,no,99,0,0,1", "a,b,,no,20,0,0,1", "a,b,1,no,20,0,maybe,1", "Cape, West,b,1,no,20,0,0,1"]
    _, loaded_source = source_loader(
        HISTORY_CSV + "\n".join(invalid_rows), covariates={"seen": {}}, source={"columns": {"seen": "visits"}}
    )
    assert loaded_source.skips == [
        SkippedRows("more fields than the header", 1, (9,)),
        SkippedRows("price is outside the market's range of 10 to 40", 1, (6,)),
        SkippedRows("sold is not 1/0, yes/no or true/false", 1, (8,)),
        SkippedRows("visits is blank", 1, (7,)),
    ]
    assert (loaded_source.skipped_row_count, loaded_source.line_numbers.tolist()) == (4, [2, 3, 4, 5])


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"price": {"min": 1, "max": 15}}, "outside the market's range.*price_scale"),
        ({"source": {"where": {"sold": 1}}}, "every row is a sale"),
        ({"source": {"sold": "plan"}}, "most of its 4 rows.*'Basic'"),
        ({"source": {"price": "prize"}}, "did you mean 'price'"),
        ({"source": {"where": {"shop": "nort"}}}, "did you mean 'north'"),
        ({"source": {"where": {"shop": "south", "plan": "pro"}}}, "exclude every row"),
        ({"covariates": {"visit": {}}}, "did you mean 'visits'.*optional"),
        ({"covariates": {"plan": {"levels": ["b", "p"]}}}, "'Basic'"),
        ({"covariates": {"age": {"optional": True}}}, "'age'.*set min and max"),
        ({"covariates": {"visits": {"min": 50}}}, "set both"),
    ],
)
def test_unusable_source_raises_error_with_cause(source_loader, settings, expected_message):
    with pytest.raises(TldpError, match=f"market 'shop'.*{expected_message}"):
        source_loader(**settings)


def test_unmatched_filter_clamping_and_unknown_levels_produce_warnings(source_loader):
    covariates = {"visits": {"min": 0, "max": 5}, "plan": {"levels": ["basic"]}}
    assert source_loader(covariates=covariates, source={"where_not": {"shop": "suoth"}})[1].warnings == [
        "where_not: no row has 'suoth' in column 'shop'; did you mean 'south'?",
        "in 50% of rows, visits is clamped to its range, 0 to 5",
        "in 25% of rows, plan has an unknown level and is treated as missing",
    ]


@pytest.mark.parametrize(("values", "expected"), [("basic", [1, 0, 1, 1]), (["pro", "gold"], [0, 1, 0, 0])])
def test_sold_values_select_sales(source_loader, values, expected):
    assert source_loader(source={"sold": {"plan": values}})[1].observations.outcome.tolist() == expected


def test_sold_value_without_match_is_rejected(source_loader):
    with pytest.raises(TldpError, match="sold: no row has 'basci' in column 'plan'; did you mean 'Basic'"):
        source_loader(source={"sold": {"plan": "basci"}})


def load_quantities(source_loader, quantities, measure="units", **keys):
    text = "price,units,revenue\n" + "".join(f"20,{quantity},{20 * quantity}\n" for quantity in quantities)
    return source_loader(text, source={"sold": None, measure: measure} | keys, outcome="units")[1].observations


@pytest.mark.parametrize("measure", ["units", "revenue"])
@pytest.mark.parametrize("quantities", [[1] * 30, [1, 2, 2, 3, 4] * 20, [*range(1, 11)] * 5, [1, 2] * 100 + [0, 80]])
def test_order_list_requires_row_type(source_loader, measure, quantities):
    with pytest.raises(TldpError, match=r'list of orders.*row_type = "period"'):
        load_quantities(source_loader, quantities, measure)
    assert load_quantities(source_loader, quantities, measure, row_type="period").outcome.tolist() == quantities


@pytest.mark.parametrize("mean", [0.2, 1, 3, 6, 10, 100])
def test_period_totals_need_no_row_type(source_loader, mean):
    assert len(load_quantities(source_loader, np.random.default_rng(0).poisson(mean, 300))) == 300


def test_oversized_source_is_rejected_with_row_limit(source_loader, monkeypatch):
    monkeypatch.setattr("tldp_pricing.datasets.source_loader.MAX_SOURCE_BYTES", 100)
    assert len(source_loader()[1].observations) == 4
    with pytest.raises(TldpError, match="set its max_rows below 3,"):
        source_loader(covariates={"visits": {}})


def test_source_without_sales_loads(source_loader):
    assert source_loader(source={"where": {"sold": 0}})[1].observations.outcome.tolist() == [0, 0]


def test_covariate_precedence_is_config_then_known_then_data(source_loader):
    known = {"visits": Covariate(min=-5, max=5), "plan": Covariate(levels=["pro"]), "cost": Covariate(min=0, max=1)}
    declarations = {"visits": {"max": 7}, "plan": {"optional": True}, "cost": {"type": "category"}}
    covariates, _ = source_loader(covariates=declarations, known=known)
    assert covariates == {
        "visits": Covariate(min=-5, max=7),
        "plan": Covariate(levels=["pro"], optional=True),
        "cost": Covariate(levels=["4", "5", "6", "7"]),
    }


@pytest.mark.parametrize(
    ("values", "expected_bounds"),
    [
        ([*range(1, 200), 10**9], (0, 200)),
        ([0] * 199 + [1], (0, 1)),
        ([7] * 20, (0, 14)),
        ([-0.031, 0.012], (-0.031, 0.012)),
    ],
)
def test_inferred_bounds_are_rounded_and_exclude_outliers(source_loader, values, expected_bounds):
    text = "v,price,sold\n" + "".join(f"{value},20,0\n" for value in values)
    assert source_loader(text, covariates={"v": {}})[0]["v"].bounds == expected_bounds


def test_file_cache_reads_each_file_once_per_instance(tmp_path):
    path, file_cache = tmp_path / "history.csv", FileCache()
    path.write_text(HISTORY_CSV)
    digest, prices = file_cache.compute_digest(path), file_cache.load_table(path).parse_numbers("price")
    path.write_text(HISTORY_CSV + HISTORY_CSV)
    assert file_cache.load_table(path).parse_numbers("price") is prices
    assert file_cache.compute_digest(path) == digest != FileCache().compute_digest(path)


def test_loan_dataset_loads_without_skipped_rows(source_loader, data_directory):
    _, loaded_source = source_loader(
        source={
            "path": data_directory / "loans.csv",
            "price": "offer4",
            "sold": "tookup",
            "where": {"province": "Gauteng"},
        },
        price={"min": 3.25, "max": 14.75},
        covariates={"dormancy": {}, "risk": {}, "grossincome": {"optional": True}},
    )
    assert (
        len(loaded_source.line_numbers),
        loaded_source.skipped_row_count,
        loaded_source.observations.outcome.sum(),
    ) == (19_199, 0, 1268)
