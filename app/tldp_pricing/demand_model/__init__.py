"""The service's demand model as a scikit-learn-style estimator over data frames; see docs/library.md."""

from tldp_pricing.demand_model.errors import DataWarning, InvalidInputError, ModelFileError, NotFittedError
from tldp_pricing.demand_model.explanations import PriceAudit, PriceExplanation
from tldp_pricing.demand_model.intervals import Interval
from tldp_pricing.demand_model.model import DemandModel
from tldp_pricing.demand_model.plotting import DemandChart

__all__ = [
    "DataWarning",
    "DemandChart",
    "DemandModel",
    "Interval",
    "InvalidInputError",
    "ModelFileError",
    "NotFittedError",
    "PriceAudit",
    "PriceExplanation",
]
