"""Planning and application of a config against a SQLite store."""

import shutil

from tests.rollout.helpers import RELEASE_DIRECTORY, apply_config, open_store, read_stored_market
from tldp_pricing.config import load_config, parse_config
from tldp_pricing.rollout.config_plan import build_plan


def test_upgrade_from_first_release_preserves_state_definitions_and_source_digests(tmp_path):
    directory = shutil.copytree(RELEASE_DIRECTORY, tmp_path / "release")
    store, config = open_store(directory), load_config(directory / "tldp.toml")
    before = {name: read_stored_market(store, name) for name in config.markets}
    apply_config(store, config)
    for name, (expected_state, expected_market, expected_sources) in before.items():
        state, market, sources = read_stored_market(store, name)
        expected_state.definition_version += 1
        expected_state.snapshot_version += 1
        expected_state.experiment.outcomes_start_ordinal = expected_state.watermark
        # The retraining sets these.
        expected_state.open_training = state.open_training
        expected_state.detectors.calendar = state.detectors.calendar
        if name == "silent":  # Its source market is copied again, so the statistics of its sources can change.
            expected_state.feedback_monitor.source_sale_rate = state.feedback_monitor.source_sale_rate
            expected_state.feedback_monitor.source_margin = state.feedback_monitor.source_margin
        else:
            assert sources == expected_sources
        assert state == expected_state
        assert market.model_dump(exclude={"sources"}) == expected_market.model_dump(exclude={"sources"})
    assert not any(build_plan(store, config).changes.values())


def test_upgrade_from_first_release_preserves_covariate_ranges_after_source_changes(tmp_path):
    directory = shutil.copytree(RELEASE_DIRECTORY, tmp_path / "release")
    store = open_store(directory)
    _, expected_market, _ = read_stored_market(store, "shop")
    rows = "".join(f"{100 + index},{10 + index % 30},{index % 2}\n" for index in range(60))
    (directory / "past.csv").write_text(f"visits,price,sold\n{rows}")
    apply_config(store, load_config(directory / "tldp.toml"))
    assert read_stored_market(store, "shop")[1].covariates == expected_market.covariates


def test_covariate_ranges_propagate_along_source_chain_and_cycles_are_accepted(tmp_path):
    config_text = """
        defaults = { price = { min = 10, max = 30 }, policy = "tldp" }
        [markets]
        third = { covariates.visits = {}, sources = [{ market = "second" }] }
        second = { covariates.visits = {}, sources = [{ market = "first" }] }
        first = { covariates.visits = { min = 2, max = 9 } }
        left = { sources = [{ market = "right" }] }
        right = { sources = [{ market = "left" }] }
    """
    store = open_store(tmp_path)
    apply_config(store, parse_config(config_text, tmp_path / "tldp.toml"))
    assert read_stored_market(store, "third")[1].covariates["visits"].bounds == (2, 9)
    assert read_stored_market(store, "left")[2][0].origin.market == "right"
