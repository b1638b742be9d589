"""The forecast of a launch: the profit that a market will earn, estimated from its sources alone."""

from tldp_pricing.evaluation.forecast.inputs import ForecastInputs, LaunchPeriod, read_inputs
from tldp_pricing.evaluation.forecast.report import build_report
from tldp_pricing.evaluation.forecast.results import Forecast, ForecastRun, run_forecast

__all__ = ["Forecast", "ForecastInputs", "ForecastRun", "LaunchPeriod", "build_report", "read_inputs", "run_forecast"]
