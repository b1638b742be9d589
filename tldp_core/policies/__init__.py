"""The policy registry. A policy's module is imported on first use, because some import large libraries."""

from pkgutil import resolve_name

from tldp_core.policies.base import Policy

POLICIES = {
    "guided": "tldp_core.policies.objective_policy:ObjectivePolicy",
    "tldp": "tldp_core.policies.paper.tldp:TldpPolicy",
    "abe": "tldp_core.policies.paper.abe:AbePolicy",
    "exucb": "tldp_core.policies.paper.exucb:ExUcbPolicy",
}


def get_policy_class(name: str) -> type[Policy]:
    """Return the class registered as `name`. Raises KeyError if `name` is not in `POLICIES`."""
    policy_class: type[Policy] = resolve_name(POLICIES[name])
    return policy_class
