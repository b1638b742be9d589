"""The training of a config's models."""

from tests.rollout.helpers import open_store, write_history
from tldp_pricing.config import parse_config
from tldp_pricing.rollout import parallel_training
from tldp_pricing.rollout.config_plan import build_plan

CONFIG = """
[defaults]
price = { min = 10, max = 30 }
sources = [{ path = "past.csv", price = "price", sold = "sold" }]

[markets.first]
[markets.second]

[markets.costly]
cost = 5

[markets.other_rows]
sources = [{ path = "other/past.csv", price = "price", sold = "sold" }]
"""


def train_markets(directory):
    (directory / "other").mkdir(exist_ok=True)
    write_history(directory, 60)
    write_history(directory / "other", 90)
    return build_plan(open_store(directory), parse_config(CONFIG, directory / "tldp.toml")).training_results


def test_only_new_markets_with_equal_definitions_and_sources_share_a_result(tmp_path):
    results = train_markets(tmp_path)
    assert results["first"] is results["second"]
    assert len({id(result) for result in results.values()}) == 3


def test_child_processes_train_the_same_models_as_threads(tmp_path, monkeypatch):
    expected = train_markets(tmp_path)
    monkeypatch.setattr(parallel_training, "_MIN_PROCESS_TASKS", 1)
    monkeypatch.setattr(parallel_training, "_CORE_COUNT", 2)
    assert train_markets(tmp_path) == expected
