"""The ground truth and the scoring of the incident and false alarm benchmarks."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import false_alarms
from benchmarks.incidents.catalog import MARKETS
from benchmarks.incidents.demand import MarketSpec, Visit, compute_demand, compute_optimal_prices
from benchmarks.incidents.runs import Detection, find_first_alarm
from benchmarks.incidents.simulation import Incident, Simulation, StepResult


def create_step(*alarm_kinds, verdict=None, true_lift=0.0):
    return StepResult(10, 1.0, 1.0, true_lift, verdict, frozenset(alarm_kinds))


@pytest.mark.parametrize("outcome", ["purchase", "revenue"])
@pytest.mark.parametrize("valuation", [5.0, 21.0, 60.0])
def test_optimal_price_matches_grid_search(outcome, valuation):
    spec = MarketSpec(outcome=outcome)
    prices = np.linspace(*spec.price_range, 3001)
    profits = (prices - spec.cost) * compute_demand([Visit(None, {}, valuation, 0.5)], prices)
    assert compute_optimal_prices(spec, valuation) == pytest.approx(prices[profits.argmax()], abs=0.01)


@pytest.mark.parametrize(
    ("verdict", "true_lift", "is_wrong"),
    [("gain", 0.1, False), ("gain", 0, True), ("loss", 0.1, True), ("loss", -0.1, False), ("invalid", 0.1, False)],
)
def test_verdict_is_compared_with_sign_of_true_lift(verdict, true_lift, is_wrong):
    assert create_step(verdict=verdict, true_lift=true_lift).has_wrong_verdict == is_wrong


def test_alarm_of_reference_run_is_not_a_detection():
    steps = [create_step("negative_lift"), create_step("negative_lift", "silence")]
    assert find_first_alarm(steps, [frozenset({"negative_lift"})] * 2, 6) == Detection("silence", 12, 20)


def test_each_episode_is_counted_once():
    steps = [create_step("silence"), create_step("silence"), create_step(verdict="invalid"), create_step("silence")]
    assert false_alarms.find_episodes(steps, 1) == [("silence", 1), ("invalid", 3), ("silence", 4)]


def test_false_alarm_benchmark_has_200_market_months():
    assert sum(market.month_count for market in false_alarms.sample_markets(0)) >= 200


def test_true_lift_is_zero_if_checkout_ignores_quotes(tmp_path):
    simulation = Simulation(replace(MARKETS["complete"], history_row_count=0))
    with closing(simulation.start_service(tmp_path)) as service:
        steps = [simulation.run_step(service, Incident(charged_price=25.0)) for _ in range(2)]
        counts = service.read_status("shop").counts
    assert counts.settled == sum(step.quote_count for step in steps) > 0
    assert steps[-1].true_lift == 0
    assert 0 < steps[-1].profit < steps[-1].optimal_profit
