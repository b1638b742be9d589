"""A source file that becomes invalid does not replace its stored rows until the operator accepts it."""

import shutil
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.rollout.helpers import (
    RELEASE_DIRECTORY,
    apply_config,
    apply_config_text,
    open_store,
    read_stored_market,
    write_history,
)
from tldp_pricing.config import load_config
from tldp_pricing.errors import TldpError
from tldp_pricing.quotes.acknowledgement import acknowledge_alarm
from tldp_pricing.rollout.config_plan import build_acceptance_plan, build_plan
from tldp_pricing.store.writer import Writer
from tldp_pricing.training.sources import load_sources

CONFIG = """
[markets.shop]
policy = "tldp"
price = { min = 10, max = 30 }
sources = [{ path = "past.csv", price = "price", sold = "sold" }]
covariates.visits = { min = 0, max = 10 }
covariates.plan = { levels = ["a", "b"] }
"""
FILE_FAULTS = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "header_only": lambda path: write_history(path.parent, 0),
    "other_columns": lambda path: path.write_text("x,y\n1,2\n"),
    "truncated": lambda path: write_history(path.parent, 29),
}


@pytest.fixture
def store(tmp_path):
    write_history(tmp_path, 200)
    store = open_store(tmp_path)
    apply_config_text(store, CONFIG)
    return store


def read_source_status(store):
    """Return the row count of the source of `shop`, and the subjects of its alarms."""
    state, _, (metadata,) = read_stored_market(store, "shop")
    return metadata.row_count, [record.subject for record in state.alarms.records if record.kind == "source_invalid"]


def read_observations(store):
    with store.begin_read() as connection:
        return load_sources(connection, read_stored_market(store, "shop")[2])[0].observations


@pytest.mark.parametrize("fault", FILE_FAULTS)
def test_stored_rows_are_used_until_file_is_repaired(tmp_path, store, fault):
    FILE_FAULTS[fault](tmp_path / "past.csv")
    config = apply_config_text(store, CONFIG + 'window = "1h"')
    assert read_source_status(store) == (200, ["past"])
    assert read_stored_market(store, "shop")[1].window == 3600
    assert build_plan(store, config).changes == {"shop": None}
    write_history(tmp_path, 200)
    apply_config(store, config)
    assert read_source_status(store) == (200, [])


@pytest.mark.parametrize(("fault", "expected_row_count"), [("truncated", 29), ("missing", 0)])
def test_acknowledgement_accepts_file_permanently(tmp_path, store, fault, expected_row_count):
    FILE_FAULTS[fault](tmp_path / "past.csv")
    config = apply_config_text(store, CONFIG)
    with closing(Writer(store)) as writer:
        writer.run_transaction(partial(acknowledge_alarm, market_id=1, kind="source_invalid"))
    apply_config(store, config, build_acceptance_plan)
    assert read_source_status(store) == (expected_row_count, [])
    apply_config(store, config)
    assert read_source_status(store) == (expected_row_count, [])
    write_history(tmp_path, 100)
    apply_config(store, config)
    assert read_source_status(store) == (100, [])


def test_removal_of_few_rows_takes_effect(tmp_path, store):
    write_history(tmp_path, 197)
    apply_config_text(store, CONFIG)
    assert read_source_status(store) == (197, [])


@pytest.mark.parametrize(("setting", "expected_row_count"), [("max_rows = 20", 20), ("where = { visits = 3 }", 18)])
def test_edit_of_source_settings_takes_effect(store, setting, expected_row_count):
    apply_config_text(store, CONFIG.replace('sold = "sold"', f'sold = "sold", {setting}'))
    assert read_source_status(store) == (expected_row_count, [])


@pytest.mark.parametrize(
    ("config_text", "expected_message"),
    [
        (CONFIG + "covariates.age = { min = 0, max = 99 }", "no column for the covariate 'age'"),
        (CONFIG.replace("min = 10, max = 30", "min = 28, max = 30"), "outside the market's range"),
        (CONFIG.replace('sold = "sold"', 'sold = "bought"'), "bought"),
        (CONFIG.replace("past.csv", "absent.csv"), r"absent\.csv"),
    ],
)
def test_config_error_is_rejected_instead_of_raising_source_invalid(store, config_text, expected_message):
    with pytest.raises(TldpError, match=expected_message):
        apply_config_text(store, config_text)


def test_removing_invalid_source_clears_alarm(tmp_path, store):
    (tmp_path / "past.csv").unlink()
    apply_config_text(store, CONFIG)
    apply_config_text(store, CONFIG.replace("sources =", "# sources ="))
    state, _, sources = read_stored_market(store, "shop")
    assert (state.alarms.records, sources) == ([], [])


def test_converted_rows_equal_rows_loaded_from_file(tmp_path, store):
    config_text = (
        CONFIG.partition("covariates")[0].replace("max = 30", "max = 25")
        + """cost = 4
        covariates.age = { min = 0, max = 99, optional = true }
        covariates.tier = { levels = ["c", "B"], renamed_from = "plan", optional = true }
        covariates.visits = { min = 2, max = 20 }"""
    )
    (tmp_path / "past.csv").unlink()
    apply_config_text(store, config_text)
    converted = read_observations(store)
    write_history(tmp_path, 200)
    apply_config_text(store, config_text)
    assert read_source_status(store) == (160, [])
    assert np.nansum(converted.covariates[:, 1]) == 80
    for name, expected in read_observations(store).to_arrays().items():
        assert_allclose(converted.to_arrays()[name], expected, atol=1e-12)


@pytest.mark.parametrize("fault", ["missing", "other_columns"])
def test_upgrade_from_first_release_uses_stored_rows(tmp_path, fault):
    directory = shutil.copytree(RELEASE_DIRECTORY, tmp_path / "release")
    store = open_store(directory)
    expected_sources = read_stored_market(store, "shop")[2]
    FILE_FAULTS[fault](directory / "past.csv")
    apply_config(store, load_config(directory / "tldp.toml"))
    assert read_source_status(store) == (100, ["past"])
    assert read_stored_market(store, "shop")[2] == expected_sources
