import numpy as np
import polars as pl
import pytest

from tldp_core.observations import Observations
from tldp_pricing.config import FileSource, parse_config
from tldp_pricing.monitoring.holdout import HoldoutExperiment
from tldp_pricing.monitoring.sample_size import estimate_sample_size
from tldp_pricing.onboarding.check_output import build_json_document, build_report
from tldp_pricing.onboarding.config_check import check_config
from tldp_pricing.onboarding.config_draft import build_config_draft
from tldp_pricing.onboarding.config_template import render_config
from tldp_pricing.onboarding.price_variation import estimate_price_variation

CONFIG = """
[markets.new]
price = { min = 1, max = 100 }
covariates.score = {}
sources = [{ market = "shop" }]

[markets.shop]
outcome = "purchase"
price = { min = 1, max = 100 }
covariates = { score = {}, plan = {}, region = {} }
sources = [{ path = "history.csv", price = "price", sold = "sold" }]
"""
LOGGING_POLICIES = {
    "random": lambda columns, rng: rng.uniform(15, 25, len(columns["score"])),
    "constant": lambda columns, rng: np.full(len(columns["score"]), 20.0),
    "by score": lambda columns, rng: 15 + 10 * columns["score"] ** 2,
    "by table": lambda columns, rng: 15.0 + 5 * ((columns["plan"] == "a") ^ (columns["region"] == "x")),
    "confounded": lambda columns, rng: columns["valuation"] * 0.5 + 10,
}


def check_simulated_history(directory, logging_policy, row_count, config=CONFIG):
    rng = np.random.default_rng(0)
    columns = {
        "score": rng.random(row_count),
        "plan": rng.choice(["a", "b"], row_count),
        "region": rng.choice(["x", "y"], row_count),
        "valuation": rng.uniform(0, 40, row_count),
    }
    columns["price"] = LOGGING_POLICIES[logging_policy](columns, rng)
    pl.DataFrame(columns | {"sold": columns["price"] < columns["valuation"]}).write_csv(directory / "history.csv")
    return check_config(parse_config(config, directory / "tldp.toml"))


@pytest.mark.parametrize(
    ("logging_policy", "row_count", "expected_verdict"),
    [
        ("random", 5000, "enough"),
        ("random", 60, "weak"),
        ("random", 10, "too few rows"),
        ("constant", 5000, "too little"),
        ("by score", 5000, "too little"),
        ("by table", 5000, "too little"),
        ("confounded", 5000, "wrong way"),
    ],
)
def test_variation_verdict_matches_logging_policy(tmp_path, logging_policy, row_count, expected_verdict):
    checks = check_simulated_history(tmp_path, logging_policy, row_count)
    assert [check.verdict for check in checks] == ["no history", expected_verdict]
    report = build_report(tmp_path, checks).render_html()
    is_ready = expected_verdict in ("enough", "weak")
    assert expected_verdict in report
    assert ("Ready to serve" in report) == is_ready
    assert [market["is_ready"] for market in build_json_document(checks)["markets"]] == [True, is_ready]


def test_confidence_interval_contains_true_elasticity(tmp_path):
    # The purchase probability is 1 - price / 40, whose elasticity at the mean price of 20 is -1.
    variation = check_simulated_history(tmp_path, "random", 20_000)[1].variation
    assert abs(variation.elasticity + 1) < variation.margin_of_error < 0.15
    assert variation.residual_cv == pytest.approx(10 / 12**0.5 / 20, rel=0.02)


@pytest.mark.parametrize("elasticity", [-2.2, 0.6])
def test_interval_has_nominal_coverage_on_wide_confounded_price_range(elasticity):
    rng, row_count, covered_count = np.random.default_rng(0), 1000, 0
    for _ in range(100):
        season = rng.random(row_count)
        prices = rng.uniform(1, 8, row_count) * np.exp(season)
        units = rng.poisson(30 * np.exp(2 * season) * prices**elasticity * rng.gamma(3, 1 / 3, row_count))
        history = Observations(season[:, None], prices, 0 * prices, units.astype(float), np.zeros(row_count, bool))
        variation = estimate_price_variation(history, [0])
        covered_count += abs(variation.elasticity - elasticity) < variation.margin_of_error
    assert 89 <= covered_count <= 99


@pytest.mark.parametrize("shift", [(-30, 0), (0, -15)])
def test_negative_prices_or_outcomes_use_elasticity_at_means(shift):
    prices = np.random.default_rng(0).uniform(10, 40, 500) + shift[0]
    outcomes = 50 - prices + shift[1]
    history = Observations(np.empty((500, 0)), prices, 0 * prices, outcomes, np.zeros(500, bool))
    assert estimate_price_variation(history, []).elasticity == pytest.approx(-np.abs(prices).mean() / outcomes.mean())


def test_elasticity_is_estimated_within_markets(tmp_path):
    # The more expensive routes sell more, so a regression across routes has a positive slope.
    rng, frames = np.random.default_rng(0), []
    routes = {"east": (40, 20, -1, 900), "north": (46, 60, -2, 900), "west": (52, 200, -3, 900), "x": (44, 9, -2, 8)}
    for route, (fare, demand, elasticity, row_count) in routes.items():
        ratios = rng.choice([0.9, 1, 1.1], row_count)
        frames.append(
            pl.DataFrame({"route": route, "fare": fare * ratios, "seats": rng.poisson(demand * ratios**elasticity)})
        )
    pl.concat(frames).write_csv(tmp_path / "fares.csv")
    draft = build_config_draft(FileSource(path=tmp_path / "fares.csv", price="fare", units="seats"), "route")
    checks = check_config(parse_config(render_config(draft), tmp_path / "tldp.toml"))
    assert [check.is_pooled for check in checks] == [False, False, False, True]
    assert [check.variation.elasticity for check in checks] == pytest.approx([-1, -2, -3, -2.65], abs=0.25)


def test_zero_cost_missing_baseline_and_leakage_produce_warnings(tmp_path):
    config = CONFIG.replace("region = {}", "valuation = {}").replace('outcome = "purchase"', "holdout = 0.2")
    warnings = " ".join(check_simulated_history(tmp_path, "constant", 1000, config)[1].warnings)
    for expected_warning in ("sell at a loss", "baseline_price", "'valuation' leaks the outcome"):
        assert expected_warning in warnings


@pytest.mark.parametrize(("holdout", "is_assumed"), [(0, True), (0.1, False)])
def test_report_labels_holdout_as_assumed_only_when_zero(tmp_path, holdout, is_assumed):
    checks = check_simulated_history(tmp_path, "random", 1000, f"{CONFIG}[defaults]\nholdout = {holdout}\n")
    assert ("10% (assumed)" in build_report(tmp_path, checks).render_html()) == is_assumed
    assert build_json_document(checks)["markets"][1]["holdout"] == 0.1


def test_covariates_resolve_through_chain_of_source_markets(tmp_path):
    dependent = '[markets.newest]\nprice = { min = 1, max = 9 }\ncovariates.score = {}\nsources = [{ market = "new" }]'
    checks = check_simulated_history(tmp_path, "random", 100, dependent + CONFIG)
    assert [check.name for check in checks] == ["newest", "new", "shop"]


def test_estimated_sample_size_gives_80_percent_power():
    rng, purchase_rate, lift, holdout_fraction = np.random.default_rng(0), 0.3, 0.2, 0.25
    profit_cv = ((1 - purchase_rate) / purchase_rate) ** 0.5
    customer_count = estimate_sample_size(lift, holdout_fraction, profit_cv, purchase_rate)
    detection_count = 0
    for _ in range(100):
        experiment = HoldoutExperiment(holdout_fraction)
        arms = ((experiment.holdout, holdout_fraction, 1), (experiment.treatment, 1 - holdout_fraction, 1 + lift))
        for arm, arm_fraction, profit in arms:
            for is_sale in (rng.random(int(customer_count * arm_fraction)) < purchase_rate).tolist():
                arm.add_customer(profit * is_sale, 1)
        detection_count += experiment.estimate_lift().verdict == "gain"
    assert 70 <= detection_count <= 92
