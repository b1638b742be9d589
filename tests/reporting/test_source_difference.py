import pytest

from tldp_core.demand.types import SourceDifference
from tldp_pricing.reporting.source_difference import describe_source_difference


@pytest.mark.parametrize(
    ("difference", "expected_clause"),
    [
        (SourceDifference(0.7, 1.0, 0.0), "pay about 30% less"),
        (SourceDifference(1.02, 0.95, 0.1), "behave much the same"),
        (SourceDifference(1.1, 0.9, 0.2), "pay about 10% more"),
        (SourceDifference(1.2, 3.0, 0.0), "pay about 20% more and buy about 3.0 times as much"),
        (SourceDifference(1.0, 1.0, 0.5), "differ in who buys at what price"),
        (SourceDifference(1.0, 0.52, 0.3), "differ in who buys at what price"),
    ],
)
def test_description_includes_only_factors_above_tolerance(difference, expected_clause):
    assert describe_source_difference(difference) == f"buyers here {expected_clause}"
