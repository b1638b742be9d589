import json
from pathlib import Path

import numpy as np
import pytest

from tests.harness import run_cli
from tldp_pricing.errors import TldpError
from tldp_pricing.evaluation.experiments.comparison import (
    BEST_FIXED_PRICE,
    ORACLE,
    RANDOM_PRICES,
    SimulationSettings,
    compare_policies,
)
from tldp_pricing.evaluation.experiments.jobs import JobRunner
from tldp_pricing.evaluation.experiments.markets import BUILT_IN_MARKETS

EXAMPLE_MARKET_PATH = Path(__file__).parents[2] / "examples" / "demand.py"
LINEAR_MARKET = "PRICES = (1, 9, 1)\ndef demand(x, price):\n    return 1 - price / 10\n"


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def simulate_market(market_name, policy_names=("tldp",), cache_directory=None):
    """Return the JSON summary of each strategy, by name."""
    settings = SimulationSettings(market_name, round_count=200, history_row_count=300, batch_size=10)
    comparison = compare_policies(settings, policy_names, 2, JobRunner(1, cache_directory))
    return {summary["name"]: summary for summary in comparison.to_json()["sellers"]}


def test_simulate_command_compares_all_policies_on_example_market(tmp_path):
    flags = ("--rounds", 500, "--history", 2000, "--seeds", 2, "--jobs", 2, "--json", "--report", "report.html")
    process = run_cli(tmp_path, "simulate", EXAMPLE_MARKET_PATH, *flags)
    assert process.returncode == 0, process.stderr
    relative_regret = {summary["name"]: summary["share_lost"] for summary in json.loads(process.stdout)["sellers"]}
    assert {"guided with history", "guided", "tldp with history", "tldp", "abe", "exucb"} < set(relative_regret)
    assert 0 == relative_regret[ORACLE] < relative_regret["guided with history"] < relative_regret[RANDOM_PRICES]
    html, best_policy = (
        (tmp_path / "report.html").read_text(),
        next(name for name in relative_regret if "best" not in name),
    )
    for expected_text in ("Cumulative regret", "are simulated", f"Of the policies, {best_policy} earned the most"):
        assert expected_text in html
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


def test_reference_profits_match_closed_form_for_linear_demand():
    Path("linear.py").write_text(LINEAR_MARKET)
    summaries = simulate_market("linear.py")
    assert summaries[ORACLE]["profit"] == summaries[BEST_FIXED_PRICE]["profit"] == pytest.approx(200 * 2.5)
    assert summaries[RANDOM_PRICES]["profit"] == pytest.approx(200 * 16.5 / 9)
    assert summaries["tldp"]["profit"] + summaries["tldp"]["regret"] == pytest.approx(500)


@pytest.mark.parametrize("market_name", BUILT_IN_MARKETS)
def test_built_in_market_is_deterministic(market_name):
    summaries = simulate_market(market_name)
    assert summaries == simulate_market(market_name)
    assert summaries["tldp with history"]["regret"] > 0


def test_editing_market_file_invalidates_cached_runs():
    Path("linear.py").write_text(LINEAR_MARKET)
    original_profit = simulate_market("linear.py", cache_directory=Path("cache"))[ORACLE]["profit"]
    Path("linear.py").write_text(LINEAR_MARKET.replace("/ 10", "/ 12"))
    assert simulate_market("linear.py", cache_directory=Path("cache"))[ORACLE]["profit"] > original_profit


@pytest.mark.parametrize(
    ("market_code", "expected_message"),
    [
        ("PRICES = (1, 9, 1)", "demand: Field required"),
        (LINEAR_MARKET + "PRICES = (9, 1, 1)", "PRICES must satisfy COST <= minimum < maximum"),
        (LINEAR_MARKET + "PRICES = (0, 9, 1)", "above 0"),
        (LINEAR_MARKET + "OUTCOME = 'sales'", "OUTCOME: Input should be 'purchase'"),
        (LINEAR_MARKET + "OUTCOME = 'revenue'\nCOST = 1", "COST must be 0 when OUTCOME is 'revenue', got 1"),
        (LINEAR_MARKET + "def broken(:", "SyntaxError.*line 4"),
        (LINEAR_MARKET.replace("1 - ", "x[:, 0] - "), "line 3: IndexError"),
        (LINEAR_MARKET.replace("1 - ", "2 - "), "demand must return finite values from 0 to 1, got 1.9"),
        (LINEAR_MARKET.replace("1 - price / 10", "0.5"), r"shape \(200,\), got \(\)"),
        (LINEAR_MARKET + "COVARIATES = 1\ncustomers = lambda rng, n: rng.normal(size=(n, 1))", "customers must return"),
    ],
)
def test_invalid_market_file_error_names_file_and_cause(market_code, expected_message):
    Path("custom.py").write_text(market_code)
    with pytest.raises(TldpError, match=f"custom.py.*{expected_message}"):
        simulate_market("custom.py")


def test_unknown_market_or_policy_error_suggests_closest_name():
    with pytest.raises(TldpError, match="did you mean 'grocery'"):
        simulate_market("grocer")
    with pytest.raises(TldpError, match="did you mean 'exucb'"):
        simulate_market("grocery", ["exubc"])


def compute_square_root(value):
    """Append `value` to calls.log. Raise KeyboardInterrupt for 4 while the file `interrupt` exists."""
    with Path("calls.log").open("a") as call_log:
        call_log.write(str(value))
    if value == 4 and Path("interrupt").exists():
        raise KeyboardInterrupt
    return np.sqrt(value)


def test_interrupted_jobs_resume_from_cache_and_delete_it_on_success():
    job_arguments = [(0,), (1,), (4,), (9,)]
    Path("interrupt").touch()
    with pytest.raises(KeyboardInterrupt):
        JobRunner(1).run_jobs(compute_square_root, job_arguments)
    Path("interrupt").unlink()
    assert JobRunner(1).run_jobs(compute_square_root, job_arguments) == [0, 1, 2, 3]
    assert Path("calls.log").read_text() == "01449"
    assert [path.name for path in Path().iterdir()] == ["calls.log"]
