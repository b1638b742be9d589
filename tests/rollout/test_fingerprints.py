"""Config fingerprints."""

import pytest

from tldp_pricing.config import Market, parse_config
from tldp_pricing.datasets import FileCache
from tldp_pricing.rollout.fingerprints import compute_market_fingerprints

PRICE_KEY = "price = { min = 10, max = 30 }\n"
SOURCES_KEY = 'sources = [{ path = "past.csv", price = "price", sold = "sold" }]'


def compute_fingerprints(directory, market_keys=""):
    config = parse_config(f"[markets.shop]\n{PRICE_KEY}{market_keys}", directory / "tldp.toml")
    return compute_market_fingerprints(config.markets["shop"], FileCache())


def test_new_optional_key_does_not_change_fingerprints():
    class ExtendedMarket(Market):
        new_key: float = 0.5

    keys = {"price": {"min": 10, "max": 30}, "cost": 5}
    expected = compute_market_fingerprints(Market.model_validate(keys), FileCache())
    assert compute_market_fingerprints(ExtendedMarket.model_validate(keys), FileCache()) == expected


def test_explicit_defaults_do_not_change_fingerprints(tmp_path):
    default_keys = 'cost = 0\nwindow = "30m"\npolicy = "guided"\nsources = []'
    assert compute_fingerprints(tmp_path, default_keys) == compute_fingerprints(tmp_path)


@pytest.mark.parametrize(
    ("market_keys", "requires_retraining"),
    [
        ('window = "1h"', False),
        ('hold = "1d"', False),
        ("cost = 5", True),
        ("seed = 0", True),
        ("covariates = { visits = {} }", True),
        ('policy = "tldp"', True),
    ],
)
def test_model_fingerprint_changes_only_with_model_keys(tmp_path, market_keys, requires_retraining):
    before, after = compute_fingerprints(tmp_path), compute_fingerprints(tmp_path, market_keys)
    assert after.definition != before.definition
    assert (after.model != before.model) == requires_retraining


def test_source_file_is_fingerprinted_by_content(tmp_path):
    fingerprints = []
    for name, row in [("original", "10,1"), ("copy", "10,1"), ("modified", "10,0")]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "past.csv").write_text(f"price,sold\n{row}\n")
        fingerprints.append(compute_fingerprints(tmp_path / name, SOURCES_KEY))
    original, copy, modified = fingerprints
    assert copy == original
    assert modified.model != original.model
