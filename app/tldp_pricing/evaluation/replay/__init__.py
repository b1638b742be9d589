"""Off-policy evaluation: the profit that the service would have earned on a log of past offers."""

from tldp_pricing.evaluation.replay.inputs import ReplayInputs, build_log_source, read_inputs
from tldp_pricing.evaluation.replay.report import build_report
from tldp_pricing.evaluation.replay.results import ReplayResult
from tldp_pricing.evaluation.replay.runner import ReplayRun, run_replay

__all__ = ["ReplayInputs", "ReplayResult", "ReplayRun", "build_log_source", "build_report", "read_inputs", "run_replay"]
