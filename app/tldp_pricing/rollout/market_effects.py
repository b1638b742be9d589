"""The effect of a plan on one market. A dry run predicts it and a commit records it, with the same function."""

from tldp_pricing.markets.state import MarketState
from tldp_pricing.rollout.config_plan import MarketChange
from tldp_pricing.rollout.schemas import ExperimentAction, MarketAction, MarketDifference


def describe_effect(
    stored_name: str, state: MarketState, name: str | None, change: MarketChange | None
) -> MarketDifference | None:
    """Return the effect of `change` on the market `stored_name`, or None if there is none.

    `state` precedes the change. `name` is the market's name in the config, or None if the config omits it.
    """
    if name is None:
        return MarketDifference(name=stored_name, action="removed") if state.is_active else None
    # A different version means that another replica has already applied the change.
    if change is None or change.base_version != state.definition_version:
        return None if state.is_active else MarketDifference(name=name, action="restored")
    action: MarketAction = "changed" if name == stored_name else "renamed"
    if not state.definition_version:
        action = "added"
    elif not state.is_active:
        action = "restored"
    return MarketDifference(
        name=name,
        action=action,
        previous_name=None if name == stored_name else stored_name,
        is_model_rebuilt=change.requires_training,
        experiment=_get_experiment_action(change, state),
        starts_phase=change.starts_phase,
        settings=change.setting_differences,
        sources=change.source_differences,
    )


def _get_experiment_action(change: MarketChange, state: MarketState) -> ExperimentAction | None:
    if state.definition_version and not change.starts_phase:
        return None
    if state.experiment.holdout_fraction:
        return "restarted" if change.holdout_fraction else "suspended"
    return "started" if change.holdout_fraction else None
