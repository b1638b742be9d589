"""The simulator of businesses. No test looks at the service's loss, because the businesses are a test set."""

import json
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from tldp_pricing.cli.commands import simulate
from tldp_pricing.errors import TldpError
from tldp_pricing.evaluation.businesses import curves
from tldp_pricing.evaluation.businesses.definition import Business, Inventory, Scenario
from tldp_pricing.evaluation.businesses.optimum import Optimum
from tldp_pricing.evaluation.businesses.outcomes import compute_outcome_probabilities, compute_outcomes
from tldp_pricing.evaluation.businesses.registry import BUSINESSES
from tldp_pricing.evaluation.businesses.sampling import create_product_visits
from tldp_pricing.evaluation.businesses.simulation import create_list_pricer, simulate_business


def create_linear_business(visit_count, units=None):
    """Valuations are uniform on [0, 1], the list price is 0.8, and there is one visit per day."""
    visits = create_product_visits(
        np.arange(float(visit_count)), np.zeros((visit_count, 1)), 0.8, np.zeros(visit_count)
    )
    inventory = units and Inventory(np.array([units]), np.array([float(visit_count)]))
    scenario = Scenario(visits, np.tile([[1], [1.25]], visit_count), np.empty(0), inventory)
    return Business("", lambda *_: scenario, curves.compute_linear_demand, (0.25, 1.25), 1, 3), scenario


def test_profits_without_inventory_match_closed_form():
    business, _ = create_linear_business(10)
    assert simulate_business(business, create_list_pricer, 0) == pytest.approx((10 * 0.8 * 0.2, 10 * 0.25))


def test_optimum_with_one_unit_matches_recursion():
    expected = 0.0
    for _ in range(5):
        expected = ((1 + expected) / 2) ** 2
    assert Optimum(*create_linear_business(5, units=1)).profit == pytest.approx(expected, rel=1e-3)


def test_profit_with_inventory_is_unbiased():
    business, _ = create_linear_business(5, units=1)
    profits = [simulate_business(business, create_list_pricer, seed).profit for seed in range(200)]
    assert np.mean(profits) == pytest.approx(0.8 * (1 - 0.8**5), abs=0.01)


def test_sampled_units_match_their_probabilities():
    business = BUSINESSES["ski-shop"]
    units = compute_outcomes(business, np.full(2_000, 6.0), (np.arange(2_000) + 0.5) / 2_000).astype(int)
    (probabilities,) = compute_outcome_probabilities(business, np.array([6.0]))
    assert np.bincount(units, minlength=len(probabilities)) / 2_000 == pytest.approx(probabilities, abs=1e-3)


def test_feedback_arrives_after_its_delay_and_within_window():
    business, _ = create_linear_business(30)
    business = replace(business, sample_delays=lambda rng, price, is_sale: np.where(is_sale, 9.0, 1.5))
    delays_by_outcome = {0: set(), 1: set()}

    class RecordingPricer:
        def advance_clock(self, day):
            self.day = day

        def quote_prices(self, rows, visits):
            return visits.list_price

        def record_outcomes(self, rows, prices, units):
            for row, outcome in zip(rows, units, strict=True):
                delays_by_outcome[outcome].add(self.day - row)

    simulate_business(business, lambda _: nullcontext(RecordingPricer()), 0)
    assert delays_by_outcome == {0: {1}, 1: {2}}


@pytest.mark.parametrize("name", BUSINESSES)
def test_demand_is_valid_and_decreasing(name):
    business = BUSINESSES[name]
    scenario = business.create_scenario(np.random.default_rng(0), 0.05)
    visits, rows = scenario.visits, np.arange(len(scenario.visits))
    demand = business.compute_demand(
        scenario, rows, visits.list_price[:, None] * np.linspace(*business.relative_bounds)
    )
    assert (np.diff(demand) <= 0).all()
    assert 0 <= demand.min() < demand.max() <= (1 if business.outcome == "purchase" else np.inf)
    assert 0 <= visits.covariates.min() < visits.covariates.max() <= 1
    assert np.array_equal(visits.day < 0, rows < scenario.history_count)


def run_simulate_command(*arguments):
    app = typer.Typer()
    app.command()(simulate.run_command)
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_command_runs_service_with_inventory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run_simulate_command("ski-shop", "--size=0.01", "--seeds=2", "--jobs=1", "--json", "--report=report.html")
    (business,) = json.loads(result.stdout)["businesses"]
    assert 0 < business["service_loss"] < 1
    assert 0 < business["list_price_loss"] < 1
    assert "List price" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("market", "flag"), [("businesses", "--rounds"), ("tours", "--policy"), ("grocery", "--size")])
def test_option_of_other_simulation_is_rejected(market, flag):
    with pytest.raises(TldpError, match=f"{flag} does not apply to '{market}'"):
        run_simulate_command(market, flag, "2" if flag == "--size" else "100")
