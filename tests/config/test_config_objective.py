from pathlib import Path

import pytest

from tldp_pricing.config import Covariate
from tldp_pricing.config.loader import parse_config
from tldp_pricing.datasets.inference import resolve_covariate
from tldp_pricing.errors import TldpError

MONOTONIC_KEY = 'covariates.rival = { min = 0, max = 50, monotonic = "decreasing" }\n'


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("objective = { min_sale_rate = 20 }", "min_sale_rate must be a fraction below 1"),
        ("objective = { revenue_weight = 30 }", "revenue_weight must be a fraction of revenue"),
        ("objective = { sales_value = 1 }", "unknown key 'sales_value'"),
        ('outcome = "revenue"\nsilence = "void"\nobjective = { sale_value = 1 }', "objective does not apply"),
        ('policy = "tldp"\nobjective = { sale_value = 1 }', "objective needs the demand model"),
        ('policy = "abe"\nexplore = false', "explore = false needs the demand model"),
        (MONOTONIC_KEY + 'policy = "exucb"', "covariates.rival.monotonic needs the demand model"),
        (MONOTONIC_KEY + 'price_limits = [{ relative_to = "rival", max = 1.1 }]', "price_limits increase with"),
        ('covariates.tier = { type = "category", monotonic = "increasing" }', "list them in levels"),
        (MONOTONIC_KEY + 'labels = ["rival"]', "'rival' is also a covariate"),
        ('labels = ["sex", "sex"]', "listed twice"),
    ],
)
def test_invalid_setting_is_rejected(keys, message):
    with pytest.raises(TldpError, match=message):
        parse_config("[markets.shop]\nprice = { min = 10, max = 40 }\n" + keys, Path("tldp.toml"))


def test_inferred_covariate_keeps_its_own_direction():
    known = Covariate(min=0, max=9, monotonic="decreasing")
    assert resolve_covariate(Covariate(monotonic="increasing"), [], known).monotonic == "increasing"
    assert resolve_covariate(Covariate(), [], Covariate(type="boolean", monotonic="decreasing")).monotonic is None
    with pytest.raises(TldpError, match="list them in levels"):
        resolve_covariate(Covariate(monotonic="increasing"), [], Covariate(levels=("b", "a")))
