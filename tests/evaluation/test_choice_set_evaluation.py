"""Replay and forecast of choice sets, on the simulated plans of benchmarks/choice_sets.py."""

import numpy as np
import polars as pl
import pytest

from benchmarks.choice_sets import CONFIG, LIST_PRICES, compute_best_profits, compute_profits, write_history
from benchmarks.replay_choice_sets import fit_simulated_log, run_trial
from tests.harness import Server
from tldp_pricing.config import parse_config
from tldp_pricing.datasets import FileCache
from tldp_pricing.errors import TldpError
from tldp_pricing.evaluation import forecast, replay
from tldp_pricing.evaluation.choice_sets import ChoiceSets
from tldp_pricing.evaluation.replay.estimators import ProfitEstimator
from tldp_pricing.evaluation.replay.outcome_model import ALL_ROWS


@pytest.fixture
def history(tmp_path):
    write_history(np.random.default_rng(1), "logit", tmp_path / "history.csv")
    return pl.read_csv(tmp_path / "history.csv")


def load_replay_inputs(directory, log, config_text=CONFIG, where=()):
    log.write_csv(directory / "log.csv")
    market, file_cache = parse_config(config_text, directory / "tldp.toml").markets["plans"], FileCache()
    log_source = replay.build_log_source(directory / "log.csv", market, file_cache, {}, where)
    return replay.read_inputs("plans", market, log_source, file_cache)


def test_choices_are_exclusive_and_match_probabilities_and_variances():
    sets = ChoiceSets(np.tile([1, 3], 20_000))
    probabilities = sets.compute_probabilities(np.tile([0.3, 0.5, 0.5, 0.75], 20_000))
    assert probabilities[:4] == pytest.approx([0.3, 1 / 6, 1 / 6, 0.5])
    choices, margins = sets.sample_choices(probabilities, np.random.default_rng(1)), np.tile([1.0, 2, 3, 4], 20_000)
    assert sets.sum_by_set(choices).max() == 1
    assert choices.reshape(-1, 4).mean(axis=0) == pytest.approx(probabilities[:4], abs=0.01)
    observed_variances = sets.sum_by_set(margins * choices).reshape(-1, 2).var(axis=0)
    assert observed_variances == pytest.approx(sets.compute_variances(margins, probabilities)[:2], rel=0.03)


def test_replay_prices_sets_jointly_and_estimates_true_profit(tmp_path, history):
    history.head(4800).write_csv(tmp_path / "history.csv")
    log = history.head(2400)
    run = replay.run_replay(load_replay_inputs(tmp_path, log), is_randomized=True)
    result, teams = run.result, log["team"].to_numpy()[::3]
    assert (result.offer_count, result.sources[0].row_count, result.warnings) == (800, 2400, [])
    true_profits = {
        name: compute_profits("logit", teams, multiples.reshape(-1, 3) * LIST_PRICES).sum()
        for name, multiples in run.chart_data.prices.items()
    }
    assert true_profits["service"] > 0.95 * compute_best_profits("logit")[teams].sum()
    for name, true_profit in true_profits.items():
        for estimate in getattr(result, name).estimates.values():
            assert estimate.profit.low < true_profit < estimate.profit.high
        assert getattr(result, name).model_based.profit.estimate == pytest.approx(true_profit, rel=0.15)
    assert "priced jointly" in replay.build_report(run).render_html()


def test_sandbox_quotes_same_prices_for_sets_and_single_offers(tmp_path, history):
    history.filter(pl.col("page") >= 3500).write_csv(tmp_path / "history.csv")
    log = history.head(150).with_columns(
        page=pl.when(pl.col("page") % 5 > 0).then("page"), price=pl.col("price") + 0.001
    )
    config_text = CONFIG.replace("seed = 1", "seed = 1\nsandbox = true")
    inputs = load_replay_inputs(tmp_path, log, config_text)
    with Server(tmp_path, config_text) as server:
        remote_prices = replay.run_replay(inputs, url=server.url, seed=1).chart_data.prices["service"]
        assert server.get_counts("plans")["learned"] == 150
    assert replay.run_replay(inputs, seed=1).chart_data.prices["service"] == pytest.approx(remote_prices)


def test_doubly_robust_interval_covers_true_profit_when_logit_is_misspecified():
    flags = np.array([run_trial("mixed", seed % 2, 1000, seed) for seed in range(4)])
    assert flags[:, [3, 4]].all()


def test_raising_one_price_moves_demand_to_rivals():
    _, model = fit_simulated_log("logit", 1500, 0)
    before, after = (model.predict_demand(ALL_ROWS, np.tile([first, 1, 1], 1500)) for first in (1.0, 1.5))
    assert np.sign((after - before).reshape(-1, 3).sum(axis=0)).tolist() == [-1, 1, 1]


@pytest.mark.parametrize("has_common_multiple", [False, True])
def test_doubly_robust_estimate_corrects_wrong_price_slope(has_common_multiple):
    teams, model = fit_simulated_log("logit", 12_000, 0, has_common_multiple=has_common_multiple)
    model.regression.fold_coefficients[1] *= 0.5
    multiples, estimator = np.full(len(model.log), 1.4), ProfitEstimator(model)
    true_profit = compute_profits("logit", teams, 1.4 * LIST_PRICES).sum()
    model_error, robust_error = (
        estimate(multiples, 0).row_values.sum() / true_profit - 1
        for estimate in (estimator.estimate_model_based, estimator.estimate_doubly_robust)
    )
    assert abs(robust_error) < 0.5 * model_error


def test_log_with_one_multiple_per_page_does_not_support_unequal_multiples():
    logging_policy = fit_simulated_log("logit", 500, 0, has_common_multiple=True)[1].logging_policy
    assert not logging_policy.is_outside_support(np.full(1500, 1.2)).any()
    assert logging_policy.is_outside_support(np.tile([1.4, 1.0, 1.0], 500)).all()


def test_row_without_allowed_price_skips_its_whole_set(tmp_path, history):
    log = history.head(300).with_columns(cost=pl.when(pl.int_range(pl.len()) == 4).then(500).otherwise("cost"))
    inputs = load_replay_inputs(tmp_path, log)
    assert (len(inputs.log), ChoiceSets.from_rows(inputs.log).sizes.min()) == (297, 3)


@pytest.mark.parametrize(
    ("transform_log", "where", "expected_message"),
    [
        (lambda log: log, ["plan=solo"], "only some rows of the choice set"),
        (lambda log: log.filter(pl.col("sold").any().over("page")), [], "every choice set has a sale"),
        (lambda log: log.with_columns(pl.col("page") // 10, sold=False), [], "choice set of 30 rows"),
    ],
)
def test_unusable_sets_raise_error_with_cause(tmp_path, history, transform_log, where, expected_message):
    with pytest.raises(TldpError, match=expected_message):
        load_replay_inputs(tmp_path, transform_log(history.head(300)), where=where)


def test_forecast_counts_each_set_as_one_customer(tmp_path, history):
    market = parse_config(CONFIG, tmp_path / "tldp.toml").markets["plans"]
    result = forecast.run_forecast(forecast.read_inputs("plans", market), 400).forecast
    teams = history["team"].to_numpy()
    baseline_profit = 400 * compute_profits("logit", teams, LIST_PRICES).mean()
    best_profit = 400 * compute_best_profits("logit")[teams].mean()
    assert result.baseline_profit.mean == pytest.approx(baseline_profit, rel=0.08)
    assert result.profit.mean + result.exploration_cost == pytest.approx(best_profit, rel=0.08)
    assert result.extra_profit.low < best_profit - baseline_profit < result.extra_profit.high + result.exploration_cost
    assert 0 < result.exploration_cost < 0.03 * best_profit
    assert result.mean_baseline_price == pytest.approx(LIST_PRICES.mean())
