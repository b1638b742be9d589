"""Detection and tracking of renamed markets and covariates, and recognition of earlier configs."""

import pytest

from tests.rollout.helpers import apply_config_text, open_store, read_stored_market, write_history
from tldp_pricing.errors import TldpError
from tldp_pricing.rollout.rollback_detection import list_newer_configs
from tldp_pricing.store import markets
from tldp_pricing.store.markets import ConfigRow

DEFAULTS = 'defaults = { policy = "tldp", price = { min = 10, max = 30 } }\n[markets]\n'
RANGE = "min = 0, max = 10"


@pytest.fixture
def store(tmp_path):
    return open_store(tmp_path)


def apply_markets(store, *lines):
    apply_config_text(store, DEFAULTS + "\n".join(lines))
    with store.begin_read() as connection:
        return {row.name: row.id for row in markets.read_all_markets(connection)}


def apply_covariates(store, covariates, other_keys=""):
    apply_markets(store, f"shop = {{ {other_keys} covariates = {{ {covariates} }} }}")
    return read_stored_market(store, "shop")[1].create_encoder()


def test_market_keeps_its_id_through_renames_and_rollbacks(store):
    assert apply_markets(store, "a = {}") == {"a": 1}
    for name, keys in [("b", 'renamed_from = "a"'), ("b", 'renamed_from = "a", cost = 1'), ("b", ""), ("a", "")]:
        assert apply_markets(store, f"{name} = {{ {keys} }}") == {name: 1}
    assert apply_markets(store, 'c = { renamed_from = "b" }') == {"c": 1}
    assert read_stored_market(store, "c")[1].name_history == ("a", "b", "c")
    assert apply_markets(store, "c = {}", "a = {}") == {"c": 1, "a": 2}


@pytest.mark.parametrize("keys", ["", "price = { min = 10, max = 35 }", "cost = 3"])
def test_implicit_market_rename_is_rejected_and_two_steps_are_accepted(store, keys):
    apply_markets(store, "a = {}")
    with pytest.raises(TldpError, match=r'renamed_from = "a".*first apply a config that has both'):
        apply_markets(store, f"b = {{ {keys} }}")
    apply_markets(store, "a = {}", f"b = {{ {keys} }}")
    assert apply_markets(store, f"b = {{ {keys} }}") == {"a": 1, "b": 2}
    apply_markets(store, "a = {}")
    with pytest.raises(TldpError, match="tldp delete-market b"):
        apply_markets(store, 'b = { renamed_from = "a" }')


def test_dissimilar_market_replaces_removed_one(store):
    apply_markets(store, "a = {}")
    assert apply_markets(store, "b = { price = { min = 100, max = 300 } }") == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    "lines",
    [
        ["a = {}", 'b = { renamed_from = "a" }'],
        ['b = { renamed_from = "a" }', 'c = { renamed_from = "a" }'],
        ['a = { covariates = { x = {}, y = { renamed_from = "x" } } }'],
    ],
)
def test_ambiguous_former_name_is_rejected(store, lines):
    with pytest.raises(TldpError, match=r"renamed_from: .* exactly one entry"):
        apply_markets(store, *lines)


def test_covariate_accepts_all_its_names_through_renames_and_rollbacks(store):
    apply_covariates(store, f"a = {{ {RANGE} }}")
    for name, keys in [("b", 'renamed_from = "a"'), ("b", ""), ("a", ""), ("b", 'renamed_from = "a"')]:
        encoder = apply_covariates(store, f"{name} = {{ {keys} }}")
        for sent_name in "ab":
            row, warnings = encoder.encode_request({sent_name: 5})
            assert (row, len(warnings)) == ([0.5], sent_name != name)
            assert encoder.encode_stored({sent_name: 5}) == [0.5]
    assert encoder.encode_request({"b": 2, "a": 5})[0] == [0.2]
    with pytest.raises(TldpError, match="stored quotes use this name for the covariate 'b'"):
        apply_covariates(store, f"b = {{}}, a = {{ {RANGE} }}")


@pytest.mark.parametrize(
    ("removed_keys", "added_keys", "is_rename"),
    [
        (RANGE, RANGE, True),
        (RANGE, "", True),
        (RANGE, "min = 0, max = 15", True),
        (RANGE, "min = 18, max = 99", False),
        (RANGE, 'type = "boolean"', False),
        ('type = "boolean"', 'type = "boolean"', True),
        ('levels = ["x", "y"]', 'levels = ["X", "y", "z"]', True),
        ('levels = ["x", "y"]', 'levels = ["v", "w"]', False),
    ],
)
def test_implicit_covariate_rename_is_rejected(store, removed_keys, added_keys, is_rename):
    apply_covariates(store, f"a = {{ {removed_keys} }}")
    if is_rename:
        with pytest.raises(TldpError, match='renamed_from = "a"'):
            apply_covariates(store, f"b = {{ {added_keys} }}")
        apply_covariates(store, "")
    apply_covariates(store, f"b = {{ {added_keys or RANGE} }}")
    assert read_stored_market(store, "shop")[1].covariate_histories == {"a": ("a",)}


def test_removed_covariate_is_ignored_and_unknown_one_is_rejected(store):
    apply_covariates(store, f"a = {{ {RANGE} }}")
    apply_covariates(store, "")
    encoder = apply_covariates(store, "", "cost = 1,")
    assert encoder.encode_request({"a": 1}) == (
        [],
        ["covariates.a is no longer in the market's config, so it is ignored"],
    )
    with pytest.raises(TldpError, match="'b' is not a covariate"):
        encoder.encode_request({"b": 1})


def test_renamed_covariate_reads_its_former_column(tmp_path, store):
    write_history(tmp_path, 50)
    source_key = 'sources = [{ path = "past.csv", price = "price", sold = "sold" }],'
    apply_covariates(store, "visits = {}", source_key)
    expected_sources = read_stored_market(store, "shop")[2]
    for keys in ('renamed_from = "visits"', ""):
        apply_covariates(store, f"sessions = {{ {keys} }}", source_key)
        state, _, sources = read_stored_market(store, "shop")
        assert (sources, state.alarms.records) == (expected_sources, [])


@pytest.mark.parametrize(
    ("fingerprint", "expected_count"),
    [("new:2", 0), ("new:1", 1), ("new:3", 0), ("old:1", 2), ("old:2", 2), ("other:1", 0)],
)
def test_replaced_settings_are_recognized_with_any_file_content(fingerprint, expected_count):
    configs = [ConfigRow(each, 0, 0) for each in ("new:2", "new:1", "old:1")]
    assert list_newer_configs(configs, fingerprint) == configs[:expected_count]
