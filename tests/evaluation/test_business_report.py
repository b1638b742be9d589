import numpy as np

from tldp_pricing.evaluation.businesses.comparison import BusinessComparison, build_business_report
from tldp_pricing.evaluation.businesses.registry import BUSINESSES


def test_report_starts_with_conclusion_that_counts_gains():
    service_loss, list_price_loss = np.array([[0.1, 0.1], [0.4, 0.4]]), np.full((2, 2), 0.25)
    conclusion = build_business_report(BusinessComparison(list(BUSINESSES)[:2], service_loss, list_price_loss)).parts[0]
    assert conclusion.text.endswith("in 1 of 2 simulated businesses. Its gain was -20.0% to +20.0%.")
    assert conclusion.tone == "warning"
