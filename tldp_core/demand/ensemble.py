"""The ensemble of demand models: two that transfer from each source, and one per response curve that does not.

Each member is weighted by its evidence on the target market's observations since the last change point.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.demand import training
from tldp_core.demand.change_detection import find_change_point
from tldp_core.demand.item_training import refit_items
from tldp_core.demand.model import FittedModel, create_initial_model, create_transfer_model, reset_to_prior
from tldp_core.demand.price_variation import compute_historical_information
from tldp_core.demand.priors import UNCHANGED_DISTANCE
from tldp_core.demand.response_curves import RESPONSE_CURVES, ResponseCurve
from tldp_core.demand.training import TrainingResult, compute_log_evidences, train_best_model, train_model
from tldp_core.demand.training_data import DemandSpec, TrainingData, create_training_data
from tldp_core.observations import Source, concatenate_observations, create_empty_observations

NO_SOURCE, POOLED_SOURCES = -1, -2
"""The values of `EnsembleMember.source_index` that are not the index of a source."""


class PriorKind(IntEnum):
    """Where a member's prior comes from."""

    RELATED = 0
    """A source, if any, from which the target may differ."""
    UNCHANGED = 1
    """A source that the target is assumed to equal."""
    PRE_CHANGE = 2
    """The target's observations before the last change point."""
    BASELINE = 3
    """The target's observations at prices that the policy did not set."""


@dataclass(frozen=True)
class EnsembleSettings:
    """Log priors and gaps are in nats, relative to the unchanged model of a related market's history.

    Attributes:
        max_training_rows: The limit on the rows of one fit.
        source_row_budget: The rows that are shared between the fits of all sources.
        min_source_rows: The lower bound on each source's part of that budget.
        max_dominant_fraction: The sources are also pooled unless one has this fraction of all rows.
        target_history_log_prior: Added for a source that is the target's own history.
        related_log_prior: Added for a member that lets the target differ from its source.
        no_source_log_prior: The log prior of a member without a source, if there are sources.
        pre_change_log_prior: The log prior of the `PRE_CHANGE` member.
        baseline_log_prior: The log prior of the `BASELINE` member.
        min_relative_weight: A member with less weight, relative to the best, prices no quote.
        stale_fraction: A member that is far behind is retrained once this fraction of the rows is new to it.
        max_change_points: The limit on the change points that one refit accepts.
    """

    max_training_rows: int = 50_000
    source_row_budget: int = 120_000
    min_source_rows: int = 3_000
    max_dominant_fraction: float = 0.9
    target_history_log_prior: float = 2.0
    related_log_prior: float = -1.0
    no_source_log_prior: float = -4.5
    pre_change_log_prior: float = 2.0
    baseline_log_prior: float = 1.0
    min_relative_weight: float = 0.02
    stale_fraction: float = 0.45
    max_change_points: int = 4


SETTINGS = EnsembleSettings()


class EnsembleMember(NamedTuple):
    """A model and its standing in the ensemble.

    Attributes:
        model: The model.
        source_index: The source that its prior derives from, `NO_SOURCE` or `POOLED_SOURCES`.
        prior_kind: How its prior was made.
        log_prior: Its log prior weight.
        log_posterior_gap: The best member's log posterior weight minus its own, when it was last trained.
        trained_at_count: The target's number of observations at that time.
    """

    model: FittedModel
    source_index: int
    prior_kind: PriorKind
    log_prior: float
    log_posterior_gap: float = 0.0
    trained_at_count: int = 0


def train_on_sample(
    curves: Sequence[ResponseCurve], data: TrainingData, max_rows: int
) -> tuple[FittedModel, FloatArray]:
    """Return the best model of `max_rows` rows of `data`, with item effects from all rows, and its covariance."""
    solver = train_best_model(curves, data.thin_no_sales(max_rows)[0].sample_rows(max_rows)).solver
    model = solver.get_fitted_model()._replace(price_information=compute_historical_information(solver))
    return refit_items(model, data) if len(data) > max_rows else model, solver.compute_posterior_covariance()


def create_ensemble(spec: DemandSpec, sources: Sequence[Source], *, has_owner_prices: bool) -> list[EnsembleMember]:
    """Fit each of `sources`, and return the ensemble of a target market that has no observations.

    `has_owner_prices` means that the first prices derive from a history, a list price or a baseline price. Otherwise
    they say nothing about valuations, and a prior that is anchored to them would confirm the policy's own errors.
    """
    curves = RESPONSE_CURVES[spec.outcome_type]
    histories = [
        (index, source.observations, SETTINGS.target_history_log_prior * source.is_target_history)
        for index, source in enumerate(sources)
        if len(source.observations)
    ]
    rows_per_source = max(SETTINGS.source_row_budget // (len(histories) + 1), SETTINGS.min_source_rows)
    row_counts = [len(observations) for _, observations, _ in histories]
    if row_counts and max(row_counts) < SETTINGS.max_dominant_fraction * sum(row_counts):
        histories.append((POOLED_SOURCES, concatenate_observations([rows for _, rows, _ in histories]), 0.0))
    members = []
    for index, observations, log_prior in histories:
        max_rows = SETTINGS.max_training_rows
        max_rows = max_rows if index == POOLED_SOURCES else min(max_rows, rows_per_source)
        related = create_transfer_model(*train_on_sample(curves, create_training_data(spec, observations), max_rows))
        unchanged = create_transfer_model(related, related.prior.covariance, UNCHANGED_DISTANCE)
        members += [
            EnsembleMember(unchanged, index, PriorKind.UNCHANGED, log_prior),
            EnsembleMember(related, index, PriorKind.RELATED, log_prior + SETTINGS.related_log_prior),
        ]
    no_data = create_training_data(spec, create_empty_observations(len(spec.level_counts)))
    log_prior = SETTINGS.no_source_log_prior if members else 0.0
    # For a quantity, the anchor only selects the price at which the level is measured.
    is_anchored = has_owner_prices or spec.outcome_type != "purchase"
    for curve in curves:
        model = create_initial_model(curve, no_data, is_linear=curve.is_mixture, is_anchored=is_anchored)
        members.append(EnsembleMember(model, NO_SOURCE, PriorKind.RELATED, log_prior))
    max_log_prior = max(member.log_prior for member in members)
    return [member._replace(log_posterior_gap=max_log_prior - member.log_prior) for member in members]


def compute_member_weights(members: Sequence[EnsembleMember]) -> FloatArray:
    """Return each member's posterior weight, or 0 if it is negligible. The weights sum to 1."""
    weights = np.exp([-member.log_posterior_gap for member in members])
    weights[weights < SETTINGS.min_relative_weight] = 0
    return np.asarray(weights / weights.sum())


def map_weighted_models(
    members: Sequence[EnsembleMember], update_model: Callable[[FittedModel], FittedModel]
) -> list[EnsembleMember]:
    """Return `members` with `update_model` applied to the model of each one that has weight."""
    return [
        member._replace(model=update_model(member.model)) if weight else member
        for member, weight in zip(members, compute_member_weights(members), strict=True)
    ]


def get_best_member(members: Sequence[EnsembleMember]) -> EnsembleMember:
    """Return the member with the highest posterior weight."""
    return min(members, key=lambda member: member.log_posterior_gap)


def train_ensemble(
    members: Sequence[EnsembleMember], data: TrainingData, observation_count: int
) -> tuple[list[EnsembleMember], TrainingResult]:
    """Return `members` trained on `data`, and the best one's result. `observation_count` is the target's total."""
    due_indices = [
        index
        for index, member in enumerate(members)
        if member.log_posterior_gap < training.SETTINGS.max_evidence_gap
        or observation_count - member.trained_at_count >= SETTINGS.stale_fraction * len(data)
    ]
    results = [train_model(members[index].model, data) for index in due_indices]
    log_posteriors = compute_log_evidences(results) + [members[index].log_prior for index in due_indices]
    members = list(members)
    for index, result, log_posterior in zip(due_indices, results, log_posteriors, strict=True):
        gap = float(log_posteriors.max() - log_posterior)
        members[index] = members[index]._replace(
            model=result.to_model(), log_posterior_gap=gap, trained_at_count=observation_count
        )
    return members, results[int(log_posteriors.argmax())]


def _reset_members(members: Sequence[EnsembleMember], data: TrainingData) -> list[EnsembleMember]:
    """Return `members` as they were before any training on the target, whose covariates are those of `data`."""

    def reset_model(model: FittedModel) -> FittedModel:
        if model.inherited_term_count:
            return reset_to_prior(model)
        return create_initial_model(model.curve, data.select_rows(slice(0)), is_anchored=model.is_anchored)

    return [member._replace(model=reset_model(member.model), log_posterior_gap=0.0) for member in members]


def train_with_change_points(
    members: Sequence[EnsembleMember], data: TrainingData, observation_count: int
) -> tuple[list[EnsembleMember], int]:
    """Train on the time-ordered `data`, restarting at each change point. Also return the last one's index, or 0."""
    last_change_point = 0
    for _ in range(SETTINGS.max_change_points):
        members, best_result = train_ensemble(members, data, observation_count)
        if (change_point := find_change_point(best_result.solver)) is None:
            return members, last_change_point
        pre_change_member = EnsembleMember(
            model=train_model(best_result.to_model(), data.select_rows(slice(change_point))).to_transfer_model(),
            source_index=get_best_member(members).source_index,
            prior_kind=PriorKind.PRE_CHANGE,
            log_prior=SETTINGS.pre_change_log_prior,
            trained_at_count=observation_count,
        )
        others = [member for member in members if member.prior_kind != PriorKind.PRE_CHANGE]
        members = [*_reset_members(others, data), pre_change_member]
        data, last_change_point = data.select_rows(slice(change_point, None)), last_change_point + change_point
    return train_ensemble(members, data, observation_count)[0], last_change_point


def replace_baseline_member(
    members: Sequence[EnsembleMember], data: TrainingData, observation_count: int
) -> list[EnsembleMember]:
    """Return `members` with a new `BASELINE` member for `data`, whose prices may be confounded as a source's are."""
    others = [member for member in members if member.prior_kind != PriorKind.BASELINE]
    candidates, best_result = train_ensemble(_reset_members(others, data), data, observation_count)
    baseline_member = EnsembleMember(
        model=best_result.to_transfer_model(),
        source_index=get_best_member(candidates).source_index,
        prior_kind=PriorKind.BASELINE,
        log_prior=SETTINGS.baseline_log_prior,
        trained_at_count=observation_count,
    )
    return [*others, baseline_member]
