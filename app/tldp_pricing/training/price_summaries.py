"""The summary that each trained model stores, from which the prices of its quotes are explained."""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic import TypeAdapter

from tldp_core.explanation.summary import PriceSummary, summarize_policy
from tldp_core.observations import Observations, Source
from tldp_core.policies.base import Policy
from tldp_pricing.config import Market

_SUMMARY_ADAPTER = TypeAdapter(PriceSummary)


class ModelVersion(NamedTuple):
    """The numbers in a quote's `model_version`; see `LoadedPolicy.version`."""

    definition_version: int
    snapshot_version: int


def parse_model_version(model_version: str) -> ModelVersion:
    """Return the versions of the definition and the snapshot in `model_version`."""
    definition_version, snapshot_version, *_ = model_version.rpartition("-")[2].split(".")
    return ModelVersion(int(definition_version), int(snapshot_version))


def create_summary(policy: Policy, market: Market, observations: Observations, sources: Sequence[Source]) -> str:
    """Return the serialized summary of `policy`, over the customers of its latest `observations` or `sources`."""
    summary = summarize_policy(policy, market.to_policy_config(), observations, sources)
    return _SUMMARY_ADAPTER.dump_json(summary).decode()


def parse_summary(body: str) -> PriceSummary:
    """Invert the serialization of `create_summary`."""
    return _SUMMARY_ADAPTER.validate_json(body)
