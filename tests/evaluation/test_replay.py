"""End-to-end replays, in process and against a sandbox server."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import sync_playwright

from benchmarks.replay_coverage import SCENARIOS, Scenario
from tests.evaluation.catalogue_log import CATALOGUE_CONFIG, compute_profits, write_catalogue_log
from tests.harness import Server, run_cli
from tldp_core.observations import Observations
from tldp_pricing.config import FileSource, Market, parse_config
from tldp_pricing.datasets import FileCache
from tldp_pricing.errors import TldpError
from tldp_pricing.evaluation.replay import (
    ReplayInputs,
    ReplayRun,
    build_log_source,
    build_report,
    read_inputs,
    run_replay,
)
from tldp_pricing.evaluation.replay.outcome_model import fit_outcome_model
from tldp_pricing.evaluation.replay.results import evaluate_prices

MARKET_KEYS = """
price = { min = 10, max = 30, step = 0.5 }
covariates = { a = {}, b = { optional = true }, kind = {}, member = {} }
"""
SHOP_CONFIG = f"[markets.shop]\ncost = 5\n{MARKET_KEYS}"
SOURCES_KEY = """sources = [{ name = "<img src=x>", path = "log.csv", price = "price", sold = "y" }]\n"""
LOGISTIC = SCENARIOS["logistic"]

pytestmark = pytest.mark.usefixtures("forked_children")


def write_log(directory, scenario, row_count):
    log = scenario.generate_log(row_count, 1)
    columns = {
        "a": log.covariates[:, 0],
        "b": np.where(log.covariates[:, 2] < 0.05, np.nan, log.covariates[:, 1]),
        "kind": np.where(log.covariates[:, 2] < 0.5, "new", "old"),
        "member": log.covariates[:, 2] % 0.1 < 0.05,
        "parity": np.arange(row_count) % 2,
    }
    pl.DataFrame(columns | {"price": log.price, "y": log.outcome}, nan_to_null=True).write_csv(directory / "log.csv")
    return log


def load_inputs(directory, config_text, measure="sold"):
    market, file_cache = parse_config(config_text, directory / "tldp.toml").markets["shop"], FileCache()
    log_source = build_log_source(directory / "log.csv", market, file_cache, {"price": "price", measure: "y"})
    return read_inputs("shop", market, log_source, file_cache)


def create_logistic_scenario(logging_policy):
    return Scenario("purchase", LOGISTIC.demand_function, logging_policy)


@pytest.fixture(scope="module")
def cli_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("replay")
    log = write_log(directory, LOGISTIC, 4000)
    (directory / "tldp.toml").write_text(SHOP_CONFIG + 'mode = "shadow"\nbaseline_price = 30\n' + SOURCES_KEY)
    arguments = "replay log.csv --market shop --where parity=1 --randomised --json --report report.html"
    env = {"TLDP_DATABASE_URL": "sqlite:///users.db", "TLDP_API_KEY": "k" * 20}
    process = run_cli(directory, *arguments.split(), env=env)
    assert process.returncode == 0, process.stderr
    return directory, log.select_rows(slice(1, None, 2)), json.loads(process.stdout)


def test_cli_detects_gain_without_opening_configured_database(cli_run):
    directory, log, result = cli_run
    assert (result["rounds"], result["verdict"]) == (2000, "gain")
    assert result["logged_profit"] == pytest.approx(log.compute_rewards("purchase").sum())
    assert result["profit"] > result["without_sources"]["model"]["profit"]["low"] > result["logged_profit"] / 2
    assert [(source["rows"], source["also_in_log"]) for source in result["sources"]] == [(2000, 2000)]
    assert sorted(path.name for path in directory.iterdir()) == ["log.csv", "report.html", "tldp.toml"]


def test_report_states_premises_and_compares_with_baseline_price(cli_run):
    directory, log, result = cli_run
    baseline_profit = result["baseline"]["model"]["profit"]
    true_profit = LOGISTIC.compute_expected_profit(log.covariates, np.full(len(log), 30.0))
    assert baseline_profit["low"] < true_profit < baseline_profit["high"]
    assert result["compared_with"] == "baseline"
    assert f"is {result['profit'] / baseline_profit['estimate'] - 1:+,.1%} (" in result["summary"]
    html = (directory / "report.html").read_text()
    single_price_profit = result["best_single_price"]["model"]["profit"]["estimate"]
    assert f">{result['profit'] / single_price_profit - 1:+,.1%} (" in html
    for premise in ("only if the logged prices were randomised", "parity = 1", "<td>Unit cost</td><td>5.00"):
        assert premise in html


def test_verdict_is_relative_to_baseline_price(tmp_path):
    write_log(tmp_path, LOGISTIC, 4000)
    results = []
    for baseline_key in ("", "baseline_price = 17"):
        inputs = load_inputs(tmp_path, SHOP_CONFIG + baseline_key)
        model = fit_outcome_model("purchase", inputs.log, inputs.market.to_policy_config().level_counts, 0)
        results.append(evaluate_prices(inputs, model, [np.full(4000, 17.0)], is_randomized=True, seed=0)[0])
    assert [result.verdict for result in results] == ["gain", "no clear difference"]


def test_html_report_renders_in_narrow_viewport_without_network_requests(cli_run, chromium):
    directory, _, _ = cli_run
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 360, "height": 700})
        events = []
        page.on("console", events.append)
        page.on("request", lambda request: request.url.startswith("file:") or events.append(request))
        page.goto((directory / "report.html").as_uri())
        assert page.get_by_role("cell", name="<img src=x>").count() == 1
        assert page.locator("figure svg[role=img]").count() == 4
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert events == []


@pytest.mark.parametrize(
    ("scenario_name", "extra_keys", "measure", "expected_verdicts"),
    [
        ("units", 'cost = 5\nsilence = "void"\noutcome = "units"', "units", {"gain", "no clear difference"}),
        ("revenue", 'silence = "void"\noutcome = "revenue"', "revenue", {"gain"}),
        ("no gain: constant profit", "cost = 5", "sold", {"no clear difference"}),
    ],
)
def test_estimates_match_true_profit_of_quoted_prices(tmp_path, scenario_name, extra_keys, measure, expected_verdicts):
    scenario = SCENARIOS[scenario_name]
    log = write_log(tmp_path, scenario, 1500)
    run = run_replay(load_inputs(tmp_path, f"[markets.shop]\n{extra_keys}\n{MARKET_KEYS}", measure), is_randomized=True)
    true_profit = scenario.compute_expected_profit(log.covariates, run.chart_data.prices["service"])
    # A 95% interval fails on one log in twenty, so its width is doubled. test_replay_estimators.py checks the coverage.
    for profit in (run.result.service.model_based.profit, run.result.service.doubly_robust.profit):
        assert 2 * profit.low - profit.estimate < true_profit < 2 * profit.high - profit.estimate
    assert run.result.verdict in expected_verdicts
    assert run.result.without_sources is None


def test_remote_replay_requires_sandbox_market(tmp_path):
    write_log(tmp_path, LOGISTIC, 300)
    config_text = SHOP_CONFIG + SOURCES_KEY + 'policy = "tldp"\n'
    inputs = load_inputs(tmp_path, config_text)
    with Server(tmp_path, config_text) as server:
        with pytest.raises(TldpError, match="sandbox = true"):
            run_replay(inputs, url=server.url)
        assert server.get_counts("shop")["quotes"] == 0
        server.reload_config(config_text + "sandbox = true\n")
        result = run_replay(inputs, url=server.url, is_randomized=True).result
        assert server.get_counts("shop")["learned"] == 300
    assert result.verdict == "cannot tell"
    assert "300 of the log's rows are in the sandbox's sources" in result.warnings[0]


def test_in_process_replay_quotes_same_prices_as_service(tmp_path):
    write_log(tmp_path, LOGISTIC, 200)
    config_text = SHOP_CONFIG.replace(
        "a = {}, b = { optional = true }, kind = {}, member = {}", "a = { min = 0, max = 1 }"
    )
    config_text += "sandbox = true\nseed = 0\nmin_margin = 0.6\n"
    inputs = load_inputs(tmp_path, config_text)
    with Server(tmp_path, config_text) as server:
        remote_prices = run_replay(inputs, url=server.url).chart_data.prices["service"]
    assert run_replay(inputs).chart_data.prices["service"].tolist() == remote_prices.tolist()


@pytest.mark.parametrize(
    ("scenario", "row_count", "price", "is_randomized", "expected_warning"),
    [
        (LOGISTIC, 2000, 17, False, "--randomised"),
        (LOGISTIC, 20, 17, True, "too small"),
        (create_logistic_scenario(lambda x, _: np.full(len(x), 15.0)), 2000, 15, True, "nearly the same price"),
        (create_logistic_scenario(lambda x, _: 12 + 10 * x[:, 0]), 2000, 17, True, "nearly the same price"),
        (create_logistic_scenario(lambda x, rng: rng.uniform(10, 14, len(x))), 2000, 19, True, "100% of the service's"),
        (create_logistic_scenario(lambda x, _: np.repeat([12.0, 20], 1000)), 2000, 17, True, "changed too seldom"),
        (Scenario("purchase", lambda _, price: price / 40), 2000, 25, True, "Demand rises with price"),
    ],
)
def test_inconclusive_log_produces_warning(tmp_path, scenario, row_count, price, is_randomized, expected_warning):
    write_log(tmp_path, scenario, row_count)
    inputs = load_inputs(tmp_path, SHOP_CONFIG)
    model = fit_outcome_model("purchase", inputs.log, inputs.market.to_policy_config().level_counts, 0)
    prices = np.full(row_count, float(price))
    run = ReplayRun(inputs, *evaluate_prices(inputs, model, [prices], is_randomized=is_randomized, seed=0))
    assert run.result.verdict == "cannot tell"
    assert any(expected_warning in warning for warning in run.result.warnings)
    assert "cannot tell" in build_report(run).render_html()


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_degenerate_logs_produce_finite_estimates(seed):
    rng = np.random.default_rng(seed)
    outcome_type = ("purchase", "units", "revenue")[seed % 3]
    row_count, scale = rng.choice([20, 60, 400]), rng.choice([1e-3, 1e7])
    columns = [
        np.full(row_count, np.nan),
        np.full(row_count, 0.3),
        rng.random(row_count) ** 20,
        1.0 * (np.arange(row_count) == 3),
    ]
    covariates = np.column_stack(columns)[:, : rng.integers(5)]
    price_sets = [[7.0], [7.0] * 30 + [2.0], [1.0, 9.0], np.linspace(1, 9, 50)]
    logged_prices = rng.choice(price_sets[rng.integers(4)], row_count)
    outcome_sets = [np.zeros(row_count), np.ones(row_count), 1.0 * (logged_prices < 5), rng.pareto(0.5, row_count)]
    outcomes = outcome_sets[rng.integers(4)]
    outcomes[0] = 1
    if outcome_type == "purchase":
        outcomes = np.r_[outcomes[:-1] >= 1, 0.0]
    costs = np.full(row_count, 0 if outcome_type == "revenue" else rng.choice([0, 8]) * scale)
    log = Observations(covariates, logged_prices * scale, costs, outcomes, np.zeros(row_count, bool))
    ladder = (float(0.5 * scale), float(8.5 * scale), float(1000 * scale))
    market = Market.model_validate({"price": {"ladder": ladder}, "outcome": outcome_type, "silence": "void"})
    inputs = ReplayInputs("m", market, FileSource(name="log", path=Path("log.csv"), price="p", sold="y"), log, [], [])
    model = fit_outcome_model(outcome_type, log, (0,) * covariates.shape[1], 0)
    prices = rng.choice(ladder, row_count)
    assert np.isfinite(model.sample_outcomes(slice(None), prices, rng)).all()
    run = ReplayRun(inputs, *evaluate_prices(inputs, model, [prices], is_randomized=True, seed=0))
    json.dumps(run.result.to_json(), allow_nan=False)
    assert run.result.verdict == "cannot tell"
    assert "nan" not in build_report(run).render_html()


def test_price_limits_use_unclamped_covariates(tmp_path):
    write_log(tmp_path, LOGISTIC, 100)
    pl.read_csv(tmp_path / "log.csv").with_columns(rival=pl.lit(24.0)).write_csv(tmp_path / "log.csv")
    config_text = """[markets.shop]
        policy = "tldp"
        price = { min = 10, max = 30 }
        baseline_price = 15
        covariates = { rival = { min = 10, max = 20 } }
        price_limits = [{ relative_to = "rival", min = 1, max = 1 }]"""
    result = run_replay(load_inputs(tmp_path, config_text)).result
    assert (result.service.mean_price, result.baseline.mean_price) == (24, 24)


def test_catalogue_replay_matches_true_profit_and_compares_with_list_prices(tmp_path):
    log = write_catalogue_log(tmp_path, item_count=12, day_count=42)
    run = run_replay(load_inputs(tmp_path, CATALOGUE_CONFIG, "units"), is_randomized=True)
    result, list_prices = run.result, log["list"].to_numpy()
    assert result.elasticity.estimate == pytest.approx(-3, abs=0.5)
    assert result.baseline.mean_price == pytest.approx(list_prices.mean())
    for name in ("service", "baseline"):
        true_profit = compute_profits(log, run.chart_data.prices[name] * list_prices).sum()
        assert getattr(result, name).model_based.profit.estimate == pytest.approx(true_profit, rel=0.08)
    assert "multiples of the list price" in build_report(run).render_html()


def test_replay_excludes_tax_and_respects_min_margin(tmp_path):
    log = write_log(tmp_path, LOGISTIC, 300)
    run = run_replay(load_inputs(tmp_path, SHOP_CONFIG + 'tax_rate = 0.25\nmin_margin = 0.79\npolicy = "tldp"\n'))
    assert run.result.logged_profit == pytest.approx((log.price / 1.25 - 5) @ log.outcome)
    assert run.result.service.mean_price == 30  # The price floor is 5 * 1.25 / 0.21 = 29.76.
