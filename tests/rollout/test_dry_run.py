"""The dry run, and the config versions that applying the same config records."""

import json
import shutil
from contextlib import closing

import pytest

from tests.harness import TEST_CLOCK_FLAGS, Server, run_cli
from tests.rollout.helpers import RELEASE_DIRECTORY, apply_config_text, open_store, write_history
from tldp_pricing.config import parse_config
from tldp_pricing.markets.definitions import MarketDefinition
from tldp_pricing.rollout import config_versions
from tldp_pricing.rollout.config_versions import list_versions
from tldp_pricing.rollout.differences import MAX_VALUE_LENGTH, compare_settings
from tldp_pricing.rollout.dry_run import simulate_rollout
from tldp_pricing.rollout.schemas import MarketDifference
from tldp_pricing.store.database import Store

SHOP_CONFIG = """
[markets.shop]
policy = "abe"
currency = "EUR"
price = { min = 10, max = 40, step = 1 }
hold = "2d"
baseline_price = 20
holdout = 0.2
covariates.visits = { min = 0, max = 10 }
sources = [{ path = "past.csv", price = "price", sold = "sold" }]
"""
OTHER_CONFIG = '[markets.other]\npolicy = "abe"\nprice = { min = 100, max = 200 }\n'


@pytest.fixture
def store(tmp_path):
    write_history(tmp_path, 100)
    with closing(open_store(tmp_path)) as store:
        apply_config_text(store, SHOP_CONFIG + OTHER_CONFIG)
        yield store


@pytest.fixture(scope="module")
def server(tmp_path_factory, module_database_url):
    """A server that has held a price for three customers since yesterday, and for two since today."""
    directory = tmp_path_factory.mktemp("dry_run")
    write_history(directory, 100)
    config = SHOP_CONFIG.replace("holdout = 0.2", "")
    with Server(directory, config, "--database", module_database_url, *TEST_CLOCK_FLAGS) as server:
        for customer_ids in ("abc", "de"):
            server.advance_clock(days=1)
            for customer_id in customer_ids:
                server.request_quote("shop", customer_id=customer_id, covariates={"visits": 1})
        yield server


def simulate_text(store, text, directory):
    return simulate_rollout(store, parse_config(text, directory / "tldp.toml"))


def simulate_and_apply(store, text):
    """Apply `text`, assert that the recorded version equals the dry run, and return the dry run's markets."""
    impacts = simulate_text(store, text, store.path.parent).markets
    apply_config_text(store, text)
    recorded = {market.name: market for market in list_versions(store, 1).versions[0].markets}
    assert recorded == {impact.name: MarketDifference(**dict(impact)) for impact in impacts}
    return impacts


@pytest.mark.parametrize(
    ("old", "new", "expected_setting", "is_model_rebuilt", "experiment"),
    [
        ("max = 40", "max = 50", ("price.max", 40, 50), True, None),
        ("holdout = 0.2", "holdout = 0.5", ("holdout", 0.2, 0.5), False, "restarted"),
        ("holdout = 0.2", "", ("holdout", 0.2, 0), False, "suspended"),
        ('hold = "2d"', 'hold = "2d"\nwindow = "1h"', ("window", 1800, 3600), False, None),
        ('sold = "sold"', 'sold = "sold", own = true', ("sources.past.own", False, True), True, None),
    ],
)
def test_dry_run_predicts_recorded_version(store, old, new, expected_setting, is_model_rebuilt, experiment):
    (impact,) = simulate_and_apply(store, SHOP_CONFIG.replace(old, new) + OTHER_CONFIG)
    assert [(setting.key, setting.before, setting.after) for setting in impact.settings] == [expected_setting]
    assert (impact.action, impact.is_model_rebuilt, impact.experiment) == ("changed", is_model_rebuilt, experiment)


def test_removal_restoration_and_rename_are_reported(store):
    assert [(each.name, each.action) for each in simulate_and_apply(store, SHOP_CONFIG)] == [("other", "removed")]
    (restored,) = simulate_and_apply(store, SHOP_CONFIG + OTHER_CONFIG)
    assert (restored.action, restored.is_model_rebuilt) == ("restored", False)
    renamed_config = SHOP_CONFIG.replace("[markets.shop]", '[markets.web]\nrenamed_from = "shop"')
    (renamed,) = simulate_and_apply(store, renamed_config + OTHER_CONFIG)
    assert (renamed.name, renamed.previous_name, renamed.action) == ("web", "shop", "renamed")
    assert not renamed.is_model_rebuilt


def test_changed_and_invalid_source_files_are_reported(store, tmp_path):
    write_history(tmp_path, 120)
    (impact,) = simulate_and_apply(store, SHOP_CONFIG + OTHER_CONFIG)
    assert [(source.name, source.rows_before, source.rows_after) for source in impact.sources] == [("past", 100, 120)]
    (tmp_path / "past.csv").unlink()
    (impact,) = simulate_text(store, SHOP_CONFIG + OTHER_CONFIG, tmp_path).markets
    assert "source_invalid" in impact.warnings[0]


def test_unchanged_config_records_no_version(store, tmp_path):
    dry_run = simulate_text(store, SHOP_CONFIG + OTHER_CONFIG, tmp_path)
    assert (dry_run.markets, dry_run.unchanged_markets) == ([], ["shop", "other"])
    apply_config_text(store, SHOP_CONFIG + OTHER_CONFIG)
    (version,) = list_versions(store, 10).versions
    assert [market.action for market in version.markets] == ["added", "added"]
    assert str(tmp_path) not in version.model_dump_json()


def test_version_history_is_bounded_and_paginated(store, monkeypatch):
    monkeypatch.setattr(config_versions, "MAX_VERSIONS", 3)
    monkeypatch.setattr(config_versions, "MAX_SETTINGS_PER_MARKET", 1)
    for seconds in range(1, 4):
        apply_config_text(store, f"{SHOP_CONFIG}{OTHER_CONFIG}window = '{seconds}m'\ncost = {seconds}")
    first_page = list_versions(store, 2)
    last_page = list_versions(store, 2, first_page.next)
    assert [version.version for version in first_page.versions + last_page.versions] == [4, 3, 2]
    assert (last_page.next, first_page.versions[0].markets[0].omitted_setting_count) == (None, 1)
    monkeypatch.setattr(config_versions, "MAX_VERSION_BYTES", 200)
    apply_config_text(store, SHOP_CONFIG.replace("max = 40", "max = 50"))
    (version,) = list_versions(store, 1).versions
    assert ([market.action for market in version.markets], version.omitted_market_count) == (["removed"], 1)


def test_source_query_is_hidden():
    source = {"name": "offers", "price": "price", "sold": "sold", "database_url_env": "WAREHOUSE_URL"}
    before, after = (
        MarketDefinition.model_validate({"price": {"min": 1, "max": 2}, "sources": [source | {"query": query}]})
        for query in ("select 'old password'", "select 'new password'")
    )
    (setting,) = compare_settings(before, after)
    assert (setting.key, setting.before, setting.after) == ("sources.offers.query", "(hidden)", "(hidden)")


def test_long_value_is_truncated(store):
    levels = json.dumps([f"level-{index}" for index in range(100)])
    (impact,) = simulate_and_apply(store, f"{SHOP_CONFIG}{OTHER_CONFIG}covariates.plan.levels = {levels}")
    values = {setting.key: setting.after for setting in impact.settings}
    assert len(values["covariates.plan.levels"]) == MAX_VALUE_LENGTH


@pytest.mark.parametrize(
    ("old", "new", "expected_count"),
    [
        ('hold = "2d"', 'hold = "3d"', 0),
        ('hold = "2d"', 'hold = "1h"', 3),
        ('hold = "2d"', "", 5),
        ("max = 40", "max = 50", 0),
        ("min = 10, max = 40", "min = 10.5, max = 40.5", 5),
        ("max = 40, step = 1 }", "max = 50, step = 1 }\ncost = 18\nmin_margin = 0.6", 5),
        ('hold = "2d"', 'hold = "2d"\nmode = "shadow"', 5),
    ],
)
def test_released_holds_are_counted(server, module_database_url, old, new, expected_count):
    with closing(Store(module_database_url, is_read_only=True)) as store:
        (impact,) = simulate_text(store, SHOP_CONFIG.replace(old, new), server.directory).markets
    assert (impact.released_hold_count, impact.open_quote_count) == (expected_count, 2)


@pytest.mark.parametrize(
    ("old", "new", "expected_error"), [("markets.shop", "markets.web", "renamed_from"), ("EUR", "PLN", "are in EUR")]
)
def test_refused_edit_is_reported(server, module_database_url, old, new, expected_error):
    with closing(Store(module_database_url, is_read_only=True)) as store:
        dry_run = simulate_text(store, SHOP_CONFIG.replace(old, new), server.directory)
    assert not dry_run.is_accepted
    assert expected_error in dry_run.error


def test_versions_endpoint_returns_applied_config(server):
    (version,) = server.get_json("/config/versions")["versions"]
    assert (version["version"], version["applied_at"]) == (1, TEST_CLOCK_FLAGS[1])
    assert {"key": "price.max", "before": None, "after": 40} in version["markets"][0]["settings"]
    assert server.http.get("/config/versions", params={"before": 2**70}).status_code == 422


def test_check_command_prints_dry_run_and_leaves_store_unchanged(store, tmp_path):
    store.close()
    content = store.path.read_bytes()
    (tmp_path / "tldp.toml").write_text(SHOP_CONFIG.replace("0.2", "0.5"))
    result = run_cli(tmp_path, "check", "--database", store.url)
    output = " ".join(result.stdout.split())
    assert result.returncode == 0, result.stderr
    assert "shop holdout 0.2 0.5" in output
    assert "other removed" in output
    assert "a new phase starts with an empty lift" in output
    assert store.path.read_bytes() == content


def test_check_command_reports_refusal_for_earlier_release_without_migrating(tmp_path):
    shutil.copytree(RELEASE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    content = (tmp_path / "tldp.db").read_bytes()
    name = next(iter(parse_config((tmp_path / "tldp.toml").read_text(), tmp_path / "tldp.toml").markets))
    (tmp_path / "tldp.toml").write_text(OTHER_CONFIG.replace("other", name) + 'outcome = "revenue"\nsilence = "void"')
    (tmp_path / "temp").mkdir()
    result = run_cli(tmp_path, "check", "--json", "--database", "sqlite:///tldp.db", env={"TMPDIR": f"{tmp_path}/temp"})
    dry_run = json.loads(result.stdout)["dry_run"]
    assert (result.returncode, dry_run["is_accepted"]) == (1, False)
    assert f"markets.{name}.outcome" in dry_run["error"]
    assert (tmp_path / "tldp.db").read_bytes() == content
    assert not list((tmp_path / "temp").iterdir())
