import json
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest

from tests.harness import run_cli
from tldp_core.observations import Source
from tldp_core.policies.base import PaperConstants
from tldp_pricing.errors import TldpError
from tldp_pricing.evaluation.experiments.figures import RunSettings, simulate_regrets
from tldp_pricing.evaluation.experiments.jobs import JobRunner
from tldp_pricing.evaluation.experiments.offer_logs import load_auto_loan_log, load_offer_log
from tldp_pricing.evaluation.experiments.scenarios import SCENARIOS, sample_source_observations
from tldp_pricing.evaluation.experiments.simulation import (
    create_normalized_config,
    gather_rewards,
    run_simulation,
    run_tabular_simulation,
)
from tldp_pricing.evaluation.experiments.statistics import compute_verdict
from tldp_pricing.evaluation.experiments.table_one import reproduce_table_one


@pytest.mark.parametrize("policy_name", ["tldp", "abe", "exucb"])
def test_compiled_loop_matches_policy_interface(policy_name):
    rng, scenario = np.random.default_rng(0), SCENARIOS["2.1"]
    config = create_normalized_config(51, (0, 0), 3, PaperConstants(1500, gamma=1, kappa=1, reward_max=1))
    sources = [Source("history", sample_source_observations(scenario, rng, 3000, gamma=1, kappa=1))]
    covariates = rng.random((1500, 2))
    mean_rewards = scenario.compute_mean_reward(covariates[:, None], np.linspace(0, 1, 51))
    reward_table = mean_rewards + scenario.sample_noise(rng, 1500)[:, None]

    def get_rewards(rows, price_indices):
        return gather_rewards(reward_table[rows], price_indices)

    expected_indices = run_simulation(policy_name, config, sources, covariates, get_rewards, batch_size=1)
    actual_indices = run_tabular_simulation(policy_name, config, sources, covariates, reward_table)
    assert actual_indices.tolist() == expected_indices.tolist()


@pytest.mark.parametrize(
    ("scenario_name", "expected_regrets"),
    [("1.1", [185, 428]), ("1.2", [165, 425]), ("2.1", [578, 1035]), ("2.2", [657, 711])],
)
def test_regret_matches_independent_implementation(scenario_name, expected_regrets):
    runs = [RunSettings("tldp", n_q=10_000, n_p=20_000), RunSettings("tldp", n_q=10_000)]
    regrets = [simulate_regrets(scenario_name, seed, runs) for seed in range(4)]
    assert np.mean(regrets, axis=0) == pytest.approx(expected_regrets, rel=0.2)


def test_scenario_2_reward_is_maximal_at_published_centers():
    centers = np.array([[1, 1, 1], [3, 1, 1], [1, 3, 3], [3, 3, 1]]) / 4
    for price_offset, expected_reward in [(0, 1), (1 / 12, 1), (1 / 8, 0.625), (1 / 6, 0.25), (0.24, 0.25)]:
        mean_rewards = SCENARIOS["2.1"].compute_mean_reward(centers[:, :2], centers[:, 2] + price_offset)
        assert mean_rewards == pytest.approx([expected_reward] * 4)


def test_verdict_depends_on_sign_of_every_confidence_interval():
    positive, negative, inconclusive = [5, 6, 7], [-5, -6, -7], [-1, 1, 3]
    cases = ([positive, positive], [positive, inconclusive], [inconclusive, negative])
    assert [compute_verdict(np.array(contrasts)) for contrasts in cases] == ["held", "unclear", "did not hold"]


def test_reproduce_command_writes_figure_as_json_html_and_svg(tmp_path):
    flags = ("--rounds", 100, "--seeds", 2, "--jobs", 1, "--json", "--report", "report.html", "--svg", "figures")
    process = run_cli(tmp_path, "reproduce", "--figure", 3, "--guided", *flags)
    assert process.returncode == 0, process.stderr
    (figure,) = json.loads(process.stdout)["figures"]
    panels = figure["panels"]
    assert figure["scenario"] == "2.1"
    assert list(panels) == ["n_q", "n_p", "gamma", "kappa", "c_i", "c_r"]
    assert panels["n_p"]["x"] == [0, 100, 200, 300, 400]
    assert panels["n_p"]["regret"]["TLDP"][0] == panels["n_q"]["regret"]["Target-only TLDP"][0]
    assert np.shape(panels["n_p"]["regret"]["guided"]) == (5, 2)
    assert (tmp_path / "report.html").read_text().count("<figure") == 6
    assert len(ElementTree.parse(tmp_path / "figures" / "figure-3.svg").findall("{*}g")) == 6


def test_auto_loan_log_uses_present_value_date_order_and_census_divisions(tmp_path):
    (tmp_path / "auto.csv").write_text(
        "State,Primary_FICO,Competition_rate,Amount_Approved,onemonth,Term,mp,apply,Apply_Date\n"
        "AL,700,5.5,1000,1.8,2,600,1,1/2/2003\n"
        "PR,650,5.5,1000,1.8,1,1100,1,2/1/2003\n"
        "TN,600,4.5,1000,1.2,1,1300,0,12/30/2002\n"
        "KY,650,4.5,1000,1.2,1,1100,1,3/1/2003\n"
    )
    offer_log = load_auto_loan_log(tmp_path / "auto.csv")
    expected_prices = np.array([1300 / 1.0012, 600 / 1.0012 + 600 / 1.0012**2, 1100 / 1.0012, 1100 / 1.0012]) - 1000
    assert offer_log.price == pytest.approx(expected_prices)
    observations = offer_log.normalize_market(offer_log.find_market_index("east south central"))
    normalized_price = (expected_prices[1] - expected_prices[3]) / (expected_prices[0] - expected_prices[3])
    assert observations.covariates[:, 0].tolist() == [0, 1, 0.5]
    assert observations.price == pytest.approx([1, normalized_price, 0])
    assert observations.outcome == pytest.approx([0, normalized_price, 0])


@pytest.fixture
def log_path(tmp_path):
    """A log of four markets in which every customer buys below 16. Dell has fewer rows than the minimum."""
    rng, towns = np.random.default_rng(0), np.repeat(["Ash", "Birch", "Cedar", "Dell"], [300, 2000, 3000, 20])
    prices = rng.uniform(10, 20, len(towns)).round(2)
    tiers = rng.choice(["new", "old"], len(towns))
    pl.DataFrame({"town": towns, "tier": tiers, "price": prices, "sold": prices < 16}).write_csv(tmp_path / "towns.csv")
    return tmp_path / "towns.csv"


def test_source_with_identical_demand_reduces_table_one_regret(tmp_path, log_path):
    column_flags = ("--market-column", "town", "--price", "price", "--sold", "sold", "--covariate", "tier")
    run_flags = ("--seeds", 4, "--jobs", 1, "--json", "--report", "report.html")
    process = run_cli(tmp_path, "reproduce", log_path, *column_flags, *run_flags)
    assert process.returncode == 0, process.stderr
    document = json.loads(process.stdout)
    assert document["rows"] == {"Ash": 300, "Birch": 2000, "Cedar": 3000}
    target_only_regret = np.mean(document["regret_without_source"]["Target-only TLDP"])
    assert np.mean(document["regret_by_source"]["Cedar"][-1]) < 0.8 * target_only_regret
    assert "Pricing Ash" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("market_column", "target_name", "source_names", "expected_message"),
    [
        ("town", "Asj", [], "did you mean 'Ash'"),
        ("town", "ash", ["Ash"], "both the target and a source"),
        ("town", "Dell", [], "Dell has 20 valid rows"),
        ("price", None, [], "needs two markets"),
        ("towm", None, [], "towns.csv: there is no column 'towm'"),
    ],
)
def test_invalid_market_selection_raises_error(log_path, market_column, target_name, source_names, expected_message):
    def run_table_one():
        offer_log = load_offer_log(
            log_path,
            market_column=market_column,
            price_column="price",
            outcome_column={"sold": "sold"},
            covariate_columns=[],
        )
        reproduce_table_one(offer_log, JobRunner(1), target_name=target_name, source_names=source_names, seed_count=2)

    with pytest.raises(TldpError, match=expected_message):
        run_table_one()


def test_auto_loan_loader_rejects_other_logs_and_names_required_flags(log_path):
    with pytest.raises(TldpError, match="pass --market-column"):
        load_auto_loan_log(log_path)
