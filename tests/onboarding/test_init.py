import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from tests.harness import BASE_ENV, Server, run_cli
from tldp_pricing.config import Covariate, CovariateEncoder, FileSource, Prices, parse_config
from tldp_pricing.datasets import ColumnRoles, FileCache, ParsedTable, RowSelection, load_market, read_observations
from tldp_pricing.errors import TldpError
from tldp_pricing.onboarding.config_check import check_config
from tldp_pricing.onboarding.config_draft import build_config_draft
from tldp_pricing.onboarding.config_template import render_config
from tldp_pricing.onboarding.covariate_selection import assess_columns, get_selected_covariates
from tldp_pricing.onboarding.price_inference import infer_price_range

ROW_COUNT = 2000


def generate_offers(**extra_columns):
    rng = np.random.default_rng(0)
    visits, price = rng.integers(0, 30, ROW_COUNT), rng.integers(20, 81, ROW_COUNT) / 2
    sold = price < visits + rng.uniform(0, 30, ROW_COUNT)
    return pl.DataFrame({"visits": visits, "price": price, "sold": sold} | extra_columns)


def generate_config(tmp_path, table, market_column=None, **columns):
    table.write_csv(tmp_path / "past.csv")
    source = FileSource(path=tmp_path / "past.csv", price="price", **(columns or {"sold": "sold"}))
    text = render_config(build_config_draft(source, market_column))
    return text, parse_config(text, Path("elsewhere/tldp.toml"))


def parse_example_request(text):
    return json.loads(shlex.split(next(line for line in text.splitlines() if "curl" in line))[-1])


def test_init_excludes_identifiers_dates_leakage_and_protected_traits(tmp_path):
    rng, sold, price = (
        np.random.default_rng(1),
        generate_offers()["sold"].to_numpy(),
        generate_offers()["price"].to_numpy(),
    )
    valid_columns = {
        "plan": rng.choice(["basic", "pro"], ROW_COUNT),
        "member": rng.choice(["yes", "no"], ROW_COUNT),
        "store": rng.integers(1, 9, ROW_COUNT),
        "income": pl.Series(rng.lognormal(9, 1, ROW_COUNT).round()).scatter([5], None),
        "account_age": rng.integers(0, 9, ROW_COUNT),
        "rival": price + rng.normal(0, 2, ROW_COUNT),
    }
    excluded_columns = {
        "customerId": (rng.integers(0, 99, ROW_COUNT), "an identifier"),
        "row": (np.arange(ROW_COUNT), "an identifier"),
        "token": ([f"t{i}" for i in range(ROW_COUNT)], "an identifier"),
        "country": (["ZA"] * ROW_COUNT, "constant"),
        "updated": (rng.choice(["2026-01-31", "2026-02-01"], ROW_COUNT), "a date"),
        "week": (rng.integers(40, 160, ROW_COUNT), "a date"),
        "paid": (sold * price, "leaks the outcome"),
        "status": (np.where(sold, rng.choice(["sent", "packed"], ROW_COUNT), "gone"), "leaks the outcome"),
        "clicked": (sold | (rng.random(ROW_COUNT) < 0.5), "leaks the outcome"),
        "refunded": (sold & (rng.random(ROW_COUNT) < 0.1), "leaks the outcome"),
        "with_tax": (price * 1.15, "is derived from the price"),
        "Age": (rng.integers(18, 80, ROW_COUNT), "looks like a protected trait"),
        "g": (rng.choice(["Male", "Female"], ROW_COUNT), "looks like a protected trait"),
    }
    text, config = generate_config(
        tmp_path, generate_offers(**valid_columns, **{name: values for name, (values, _) in excluded_columns.items()})
    )
    market = config.markets["past"]
    assert list(market.covariates) == ["visits", *valid_columns]
    assert [covariate.kind for covariate in market.covariates.values()][:5] == [
        "number",
        "category",
        "boolean",
        "category",
        "number",
    ]
    assert [name for name, covariate in market.covariates.items() if covariate.optional] == ["income"]
    assert market.price == Prices(min=10, max=40, step=0.5)
    for name, (_, reason) in excluded_columns.items():
        assert f'# Excluded "{name}": {reason}' in text


def test_covariate_selection_accepts_in_memory_frame():
    frame = generate_offers(customer_id=np.arange(ROW_COUNT)).with_columns(paid=pl.col("price") * pl.col("sold"))
    table = ParsedTable.from_frame(frame)
    selection = RowSelection(table)
    observations = read_observations(selection, ColumnRoles(price="price", measure="sold", outcome="sold"), "purchase")
    assessments = assess_columns(table, ("price", "sold"), selection.kept_indices, observations)
    assert [assessment.name for assessment in assessments] == ["visits", "customer_id", "paid"]
    assert get_selected_covariates(assessments) == {"visits": Covariate(min=0, max=29)}


def test_market_column_creates_target_and_pooled_sources(tmp_path):
    table = generate_offers(shop=np.random.default_rng(1).choice(["a/b", "a-b"], ROW_COUNT))
    small_markets = pl.DataFrame(
        [[1, 20.0, False, "unsold"], [1, 11.0, True, "won"], [1, 20.0, False, None]], table.schema, orient="row"
    )
    text, config = generate_config(tmp_path, pl.concat([table, small_markets]), "SHOP")
    row_counts = {check.name: [source.row_count for source in check.sources] for check in check_config(config)}
    assert row_counts.keys() == {"a-b", "a-b-2", "won", "unsold"}
    assert (row_counts["unsold"], row_counts["won"], sum(row_counts["a-b"])) == (
        [1, ROW_COUNT + 2],
        [ROW_COUNT + 2],
        ROW_COUNT + 3,
    )
    assert [source.own for source in config.markets["unsold"].sources] == [True, False]
    assert "every row is a sale" in text


def test_price_tiers_have_separate_ranges_and_pools(tmp_path):
    scales = {"pen": 1, "pencil": 1, "desk": 50}
    table = pl.concat(
        generate_offers(item=[item] * ROW_COUNT).with_columns(pl.col("price") * scale) for item, scale in scales.items()
    )
    _, config = generate_config(tmp_path, table, "item")
    assert [market.price.bounds for market in config.markets.values()] == [(500, 2000), (10, 40), (10, 40)]
    assert [[source.row_count for source in check.sources] for check in check_config(config)] == [
        [ROW_COUNT],
        [ROW_COUNT] * 2,
        [ROW_COUNT] * 2,
    ]


def test_special_characters_are_escaped_in_toml_and_shell_example(tmp_path):
    special_strings = ['"]\n[markets.evil]', "it's $(x) `y` \\", "<b>é</b>\x7f", "=1+1"]
    rng = np.random.default_rng(1)
    text, config = generate_config(
        tmp_path,
        generate_offers(
            **{"a.b'\n\"c": rng.choice(special_strings, ROW_COUNT), "shop": rng.choice(special_strings, ROW_COUNT)}
        ),
        "shop",
    )
    assert len(config.markets) == 4
    assert all(source.skipped_row_count == 0 for check in check_config(config) for source in check.sources)
    request = parse_example_request(text)
    covariates = config.markets[request["market"]].covariates
    assert sorted(covariates["a.b' \"c"].levels) == sorted(special_strings)
    assert CovariateEncoder(covariates).encode_request(request["covariates"])[1] == []


@pytest.mark.parametrize(
    ("revenue", "outcome"),
    [(pl.col("price"), "purchase"), (pl.col("price") * pl.col("visits"), "units"), (pl.col("visits") - 3.3, "revenue")],
)
def test_outcome_type_is_inferred_from_revenue_column(tmp_path, revenue, outcome):
    _, config = generate_config(tmp_path, generate_offers().with_columns(paid=revenue * pl.col("sold")), revenue="paid")
    assert (config.markets["past"].outcome, list(config.markets["past"].covariates)) == (outcome, ["visits"])


@pytest.mark.parametrize(("costs", "expected_cost"), [([4.5], 4.5), ([4, 8], "request"), ([50], "request")])
def test_cost_is_inferred_as_constant_or_per_request(tmp_path, costs, expected_cost):
    text, config = generate_config(
        tmp_path, generate_offers(cost=np.resize(costs, ROW_COUNT)), sold="sold", cost="cost"
    )
    assert config.markets["past"].cost == expected_cost
    assert "NO COST" not in text


@pytest.mark.parametrize(
    ("prices", "expected"),
    [
        ([4.99, 6.99, 9.99] * 50 + [0.01, 999], (4.99, 9.99, 1)),
        ([3.25, 4.5, 7.75], (3.25, 7.75, 0.25)),
        ([1.2345, 2.0, 7.7777], (1.23, 7.78, 0.01)),
        ([0.0011, 0.0023, 0.004], (0.0011, 0.004, 0.0001)),
        ([250_000, 300_000, 1_150_000], (250_000, 1_150_000, 50_000)),
        ([20, 20], (18, 22, 1)),
        ([19.9, 19.9], (17.91, 21.89, 0.01)),
        ([498, 499, 501], (498, 501, 1)),
        ([300, 310], (300, 310, 1)),
        ([7.49, 7.5, 7.51], (7.49, 7.51, 0.01)),
        ([123_456_781, 123_456_831], (123_456_781, 123_456_831, 10)),
    ],
)
def test_price_range_and_step_are_inferred_from_prices(prices, expected):
    price_range = infer_price_range(np.array(prices, float))
    assert (price_range.min, price_range.max, price_range.step) == expected


@pytest.mark.parametrize("digit_count", [8, 9, 17])
def test_float32_storage_does_not_change_price_range(digit_count):
    rng = np.random.default_rng(0)
    for _ in range(200):
        cents = rng.integers(1, 10 ** rng.integers(2, 7)) + rng.choice([1, 5, 10, 100]) * rng.integers(0, 12, 50)
        stored_prices = np.array([float(f"{price:.{digit_count}g}") for price in np.float32(cents / 100).tolist()])
        assert infer_price_range(stored_prices) == infer_price_range(cents / 100)


@pytest.mark.parametrize(("scales", "cost"), [([1], 30), ([1, 1.1], 30), ([1, 100], 1), ([1, 100], 35)])
def test_suggested_settings_are_valid_when_uncommented(tmp_path, scales, cost):
    table = pl.concat(
        generate_offers(shop=[f"shop {scale}"] * ROW_COUNT, cost=[cost] * ROW_COUNT).with_columns(
            pl.col("price") * scale
        )
        for scale in scales
    )
    text, _ = generate_config(tmp_path, table, "shop", sold="sold", cost="cost")
    text, line_count = re.subn(r"^# (?=(baseline_price|holdout|stop_loss) = )", "", text, flags=re.M)
    assert line_count >= 3
    for market in parse_config(text, tmp_path / "tldp.toml").markets.values():
        assert max(cost, market.price.min) <= market.baseline_price <= market.price.max


def test_sales_only_history_is_rejected(tmp_path):
    with pytest.raises(TldpError, match="every row is a sale"):
        generate_config(tmp_path, generate_offers().filter("sold"))


def test_generated_config_serves_and_export_loads_as_source(tmp_path):
    levels = ["=a", "-5 to 0", "@b"]
    table = generate_offers(**{"+tag": np.resize(levels, ROW_COUNT), "shop": ["big"] * ROW_COUNT})
    text, config = generate_config(
        tmp_path, pl.concat([table, table.filter(~pl.col("sold")).head(3).with_columns(shop=pl.lit("no sale"))]), "shop"
    )
    with Server(tmp_path, text) as server:
        assert server.post_json("/quote", **parse_example_request(text))["warnings"] == []
        quotes = [server.request_quote("no sale", covariates={"visits": 3, "+tag": level}) for level in levels]
        server.send_feedback(quotes, lambda quote: 20 * (quote is quotes[0]))
    assert run_cli(tmp_path, "export", "out.csv", "--market", "no sale").returncode == 0
    market_with_export = config.markets["big"].model_copy(
        update={"sources": [FileSource(path=tmp_path / "out.csv", price="price", sold="sold")]}
    )
    market, (exported_source,) = load_market("big", market_with_export, FileCache(), {})
    assert [
        market.covariates["+tag"].levels[int(code)] for code in exported_source.observations.covariates[:, 1]
    ] == levels
    assert exported_source.observations.outcome.tolist() == [1, 0, 0]


def test_source_options_are_written_to_config(tmp_path):
    offers = generate_offers(город=np.resize(["Омск", "Тверь"], ROW_COUNT))
    statuses = np.where(offers["sold"], np.resize(["paid", "shipped", "paid"], ROW_COUNT), "abandoned")
    table = offers.drop("sold").with_columns(status=statuses)
    (tmp_path / "past.csv").write_text(table.write_csv(), encoding="cp1251")
    options = "--price price --sold status=paid --sold status=shipped --encoding cp1251 --row-type period"
    result = run_cli(tmp_path, "init", "past.csv", *options.split())
    config = parse_config(result.stdout, tmp_path / "tldp.toml")
    (source,) = config.markets["past"].sources
    assert (source.sold, source.encoding, source.row_type) == ({"status": ("paid", "shipped")}, "cp1251", "period")
    assert config.markets["past"].covariates["город"].levels == ("Омск", "Тверь")
    assert check_config(config)[0].sources[0].sale_rate == pytest.approx(offers["sold"].mean())


@pytest.mark.parametrize("signal_name", ["SIGABRT", "SIGKILL"])
def test_termination_for_lack_of_memory_is_reported(signal_name):
    script = f"""if True:
        import resource, signal
        from tldp_pricing.cli.supervision import continue_in_child_process
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        continue_in_child_process()
        signal.raise_signal(signal.{signal_name})
    """
    result = subprocess.run([sys.executable, "-c", script], env=BASE_ENV, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"TldpError: the command was terminated by {signal_name}" in result.stderr


def test_check_command_accepts_init_output_and_reports_missing_file(tmp_path):
    generate_offers().write_excel(tmp_path / "past.xlsx")
    init_result = run_cli(tmp_path, "init", "past.xlsx", "--price", "price", "--sold", "sold")
    for expected_warning in ("MAY SELL AT A LOSS", "SET THE WINDOW"):
        assert expected_warning in init_result.stdout
        assert expected_warning in init_result.stderr
    (tmp_path / "tldp.toml").write_text(init_result.stdout)
    assert "Ready to serve 1 market" in run_cli(tmp_path, "check").stdout
    assert json.loads(run_cli(tmp_path, "check", "--json").stdout)["markets"][0]["price_variation"] == "enough"
    (tmp_path / "past.xlsx").unlink()
    check_result = run_cli(tmp_path, "check")
    assert (check_result.returncode, check_result.stderr.count("\n")) == (1, 1)
    assert "past.xlsx: no such file" in check_result.stderr


@pytest.mark.parametrize(
    ("file", "columns", "market_column", "market_count", "excluded_columns"),
    [
        ("loans.csv", {"price": "offer4", "sold": "tookup"}, "province", 6, {"applied", "grossinterest"}),
        ("juice.csv", {"price": "price", "units": "cartons", "cost": "cost"}, "store", 83, {"week", "over_60"}),
    ],
)
def test_real_dataset_config_is_independent_of_csv_dialect(
    tmp_path, data_directory, file, columns, market_column, market_count, excluded_columns
):
    reference_draft = build_config_draft(FileSource(path=data_directory / file, **columns), market_column)
    assert {
        assessment.name for assessment in reference_draft.assessments if assessment.exclusion_reason
    } == excluded_columns
    assert [len(market.sources) for market in reference_draft.markets] == [2] * market_count
    localized_csv = "Export;;\r\n\r\n" + (data_directory / file).read_text().replace(",", ";").replace(
        ".", ","
    ).replace("\n", "\r\n")
    (tmp_path / file).write_text(localized_csv, encoding="utf-8-sig", newline="")
    localized_config = render_config(build_config_draft(FileSource(path=tmp_path / file, **columns), market_column))
    assert localized_config.replace(tmp_path.as_posix(), data_directory.as_posix()) == render_config(reference_draft)
