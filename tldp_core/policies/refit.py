"""The state of the default policy's refits, and the choice of the rows on which each ensemble member is trained."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import BoolArray, FloatArray, IntArray
from tldp_core.demand import ensemble, item_training
from tldp_core.demand.ensemble import EnsembleMember, PriorKind
from tldp_core.demand.model import FittedModel
from tldp_core.demand.training_data import TrainingData
from tldp_core.pricing.price_support import PriceSupport


@dataclass(frozen=True)
class RefitSettings:
    """The refit schedule. Intervals are in observations.

    Attributes:
        growth_fraction: A refit is due when the observations since the last change point have grown by this fraction.
        min_interval: The lower bound on that interval, and the rows that any fit needs.
        max_interval: The upper bound on that interval.
        cusum_threshold: The log likelihood ratio that brings a refit forward. It doubles after each false alarm.
        min_replay_interval: The lower bound on the interval between the refits that a retraining replays.
        replay_growth_divisor: That interval is the observations since the last change point divided by this.
        replay_warmup_rows: Beyond this many observations, the interval is their excess, if that is longer.
        comparison_rows: The number of latest observations on which the target is compared with its sources.
        max_source_rows: A larger source is sampled down to this size, unless it has items.
        item_growth_fraction: In a catalogue, the item effects alone are updated when the observations have grown by
            this fraction.
        items_per_observation: That update also waits for one new observation per this many items, because it stores
            every item again.
    """

    growth_fraction: float = 0.2
    min_interval: int = 20
    max_interval: int = 20_000
    cusum_threshold: float = 7.0
    min_replay_interval: int = 100
    replay_growth_divisor: int = 3
    replay_warmup_rows: int = 4_000
    comparison_rows: int = 2_000
    max_source_rows: int = 100_000
    item_growth_fraction: float = 0.01
    items_per_observation: int = 50


SETTINGS = RefitSettings()


class RefitState(NamedTuple):
    """What refits maintain besides the estimator. Each count is the number of observations at an event.

    Attributes:
        support: The optimizer's trust region.
        source_statistics: See the module of that name.
        cusum_threshold: The current threshold.
        refit_count: At the last refit.
        change_point_count: At the last change point.
        comparison_count: At the last update of `source_statistics`.
        baseline_fit_count: At the last fit of the baseline member.
        fitted_row_count: At the last refit, including its open observations.
        item_fit_count: At the last update of the item effects, without open observations.
    """

    support: PriceSupport
    source_statistics: FloatArray
    cusum_threshold: float
    refit_count: int = 0
    change_point_count: int = 0
    comparison_count: int = 0
    baseline_fit_count: int = 0
    fitted_row_count: int = 0
    item_fit_count: int = 0


def train_members(
    members: list[EnsembleMember], state: RefitState, data: TrainingData, is_policy_price: BoolArray
) -> tuple[list[EnsembleMember], RefitState]:
    """Train `members` on `data`, which ends at the `fitted_row_count` of `state`. Rows from `refit_count` are open."""
    total_count = state.fitted_row_count
    ordinals = np.arange(total_count - len(data), total_count)
    policy_rows, baseline_rows = (
        np.flatnonzero((ordinals >= state.change_point_count) & mask) for mask in (is_policy_price, ~is_policy_price)
    )
    if len(policy_rows) < SETTINGS.min_interval <= len(baseline_rows):
        # Shadow mode has only baseline rows. Resetting the count makes a later refit give them their own member.
        policy_rows, baseline_rows, state = baseline_rows, policy_rows[:0], state._replace(baseline_fit_count=0)
    new_baseline_count = np.count_nonzero(ordinals[baseline_rows] >= state.baseline_fit_count)
    if new_baseline_count >= max(
        SETTINGS.min_interval, min(len(baseline_rows), ensemble.SETTINGS.max_training_rows) / 3
    ):
        sample, sampled_rows = _select_sample(data, baseline_rows)
        members = ensemble.replace_baseline_member(members, sample, total_count)
        members = _inherit_unsampled_items(members, PriorKind.BASELINE, data, baseline_rows, sampled_rows)
        state = state._replace(baseline_fit_count=total_count)
    if not len(policy_rows):
        return members, state
    sample, sampled_rows = _select_sample(data, policy_rows)
    members, change_point = ensemble.train_with_change_points(members, sample, total_count)
    if change_point:
        is_before = policy_rows < sampled_rows[change_point]
        members = _inherit_unsampled_items(members, PriorKind.PRE_CHANGE, data, policy_rows[is_before], sampled_rows)
        policy_rows = policy_rows[~is_before]
        state = state._replace(change_point_count=int(ordinals[policy_rows[0]]))
    is_open = ordinals[policy_rows] >= state.refit_count
    if data.has_items and (len(policy_rows) > len(sampled_rows) - change_point or is_open.any()):
        closed_data, open_data = data.select_rows(policy_rows[~is_open]), data.select_rows(policy_rows[is_open])

        def refit_items(model: FittedModel) -> FittedModel:
            return item_training.set_open_rows(item_training.refit_items(model, closed_data), open_data)

        members = ensemble.map_weighted_models(members, refit_items)
    return members, state


def _select_sample(data: TrainingData, rows: IntArray) -> tuple[TrainingData, IntArray]:
    """Return the part of `rows` to which the shared coefficients are fitted, and its indices in `data`.

    It is the latest rows or, with items, all rows of some items. An item's earlier rows explain its later prices, and
    without them a popular item's high price would look like demand that ignores the price.
    """
    max_rows = ensemble.SETTINGS.max_training_rows
    rows = rows if data.has_items else rows[-2 * max_rows :]
    sample, kept = data.select_rows(rows).thin_no_sales(max_rows)
    if len(sample) <= max_rows:
        return sample, rows[kept]
    selected = sample.find_sample(max_rows) if data.has_items else slice(-max_rows, None)
    return sample.select_rows(selected), rows[kept[selected]]


def _inherit_unsampled_items(
    members: list[EnsembleMember], prior_kind: PriorKind, data: TrainingData, rows: IntArray, sampled_rows: IntArray
) -> list[EnsembleMember]:
    """Add those of `rows` whose items are not in `sampled_rows` to the prior of the member of `prior_kind`."""
    if not len(rows := rows[~np.isin(data.item_key[rows], data.item_key[sampled_rows])]):
        return members
    return [
        member._replace(model=item_training.inherit_rows(member.model, data.select_rows(rows)))
        if member.prior_kind == prior_kind
        else member
        for member in members
    ]
