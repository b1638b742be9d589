"""Validation of `outcome_horizon` and `retention`."""

import re

import pytest

from tldp_pricing.config import load_config
from tldp_pricing.errors import TldpError


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('retention = "30m"', "retention (30m) must be longer than window (30m)"),
        ('retention = "1d"\nhold = "36h"', "retention (1d) must be longer than hold (36h)"),
        ('retention = "90d"\noutcome_horizon = "90d"', "must be longer than outcome_horizon (90d)"),
        ('outcome_horizon = "90s"', "outcome_horizon (90s) must be at least window (30m)"),
        ('outcome_horizon = "90d"\npolicy = "abe"', "outcome_horizon needs the demand model"),
        ("retention = 400", "is not a duration"),
    ],
)
def test_inconsistent_durations_are_rejected(tmp_path, settings, message):
    path = tmp_path / "tldp.toml"
    path.write_text(f"[markets.shop]\nprice = {{ min = 10, max = 40 }}\n{settings}")
    with pytest.raises(TldpError, match=re.escape(message)):
        load_config(path)
