"""Tests of whether the arms of a holdout experiment are comparable, valid under continuous monitoring."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import ConfigDict, with_config

from tldp_pricing.monitoring.objective_loss import GoalSums
from tldp_pricing.schemas import AlarmEvidence


@dataclass(frozen=True)
class ArmBalanceSettings:
    """A difference between the arms must be both significant and at least the stated size.

    Attributes:
        alpha: The false alarm probability of each test over the whole experiment.
        tuning_count: The sample size at which the mixture boundary has one unit of information.
        min_void_difference: In the fraction of closed quotes that are void.
        min_reporting_difference: In the fraction of no-sale outcomes that are reported explicitly.
        min_mismatch_difference: In the fraction of sales whose revenue is not the price.
        min_expected_feedback: An arm with no feedback at all is invalid once this many items were expected.
        withholding_z_score: A verdict is withheld while the void fractions differ by this many standard errors, and by
            enough to explain half of the lift.
    """

    alpha: float = 0.0005
    tuning_count: int = 100
    min_void_difference: float = 0.02
    min_reporting_difference: float = 0.05
    min_mismatch_difference: float = 0.1
    min_expected_feedback: float = 30.0
    withholding_z_score: float = 2.5


SETTINGS = ArmBalanceSettings()


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class OutcomeCounts:
    """How the closed quotes of one arm ended. Field names are stored JSON keys."""

    void_count: int = 0
    expired_count: int = 0
    reported_no_sale_count: int = 0
    sale_count: int = 0
    mismatch_count: int = 0
    possibly_lost_sales: float = 0.0
    """The sales that are missing in a drop that the sales detector has not yet confirmed or dismissed."""
    goal_sums: GoalSums | None = None
    """None unless the market has an `objective`."""

    @property
    def no_sale_count(self) -> int:
        return self.reported_no_sale_count + self.expired_count

    @property
    def feedback_count(self) -> int:
        return self.reported_no_sale_count + self.sale_count

    @property
    def closed_count(self) -> int:
        return self.void_count + self.expired_count + self.feedback_count


class Imbalance(NamedTuple):
    """A reason why the arms are not comparable, with the kind of alarm that reports it."""

    alarm_kind: Literal["sample_ratio", "lift_invalid"]
    reason: str
    evidence: AlarmEvidence


class _Comparison(NamedTuple):
    treatment_fraction: float
    holdout_fraction: float
    deviance: float
    min_size: float

    @property
    def difference(self) -> float:
        return abs(self.treatment_fraction - self.holdout_fraction)


def _compute_deviance(count: float, total: float, probability: float) -> float:
    """Return twice the log likelihood ratio of `count` successes in `total` trials against `probability`."""
    cells = (count, total * probability), (total - count, total * (1 - probability))
    return 2 * sum(observed * math.log(observed / expected) for observed, expected in cells if observed > 0 < expected)


def _is_significant(deviance: float, sample_size: float) -> bool:
    """Compare `deviance`, a squared z-score, with Robbins' normal mixture boundary."""
    information = 1 + sample_size / SETTINGS.tuning_count
    return deviance > (1 + 1 / information) * math.log((1 + information) / SETTINGS.alpha**2)


def _compare_fractions(treatment: tuple[int, int], holdout: tuple[int, int], cluster_size: float) -> _Comparison:
    """Compare two pairs of a count and a total. Quotes come in clusters of `cluster_size` per customer."""
    if min(treatment[1], holdout[1]) <= 0:
        return _Comparison(0.0, 0.0, 0.0, 0.0)
    pooled = (treatment[0] + holdout[0]) / (treatment[1] + holdout[1])
    deviance = (_compute_deviance(*treatment, pooled) + _compute_deviance(*holdout, pooled)) / cluster_size
    return _Comparison(treatment[0] / treatment[1], holdout[0] / holdout[1], deviance, min(treatment[1], holdout[1]))


def _compare_voids(treatment: OutcomeCounts, holdout: OutcomeCounts, cluster_size: float) -> _Comparison:
    return _compare_fractions(
        (treatment.void_count, treatment.closed_count), (holdout.void_count, holdout.closed_count), cluster_size
    )


def check_sample_ratio(treatment_size: int, holdout_size: int, holdout_fraction: float) -> Imbalance | None:
    """Return the imbalance if the arms' customer counts do not match `holdout_fraction`."""
    total = treatment_size + holdout_size
    if not _is_significant(_compute_deviance(holdout_size, total, holdout_fraction), total):
        return None
    reason = (
        f"The holdout has {holdout_size / total:.1%} of the {total:,} counted customers, "
        f"but {holdout_fraction:.1%} of customers are assigned to it."
    )
    evidence: AlarmEvidence = {
        "customers": treatment_size,
        "holdout_customers": holdout_size,
        "holdout": holdout_fraction,
    }
    return Imbalance("sample_ratio", reason, evidence)


def describe_shared_inventory(holdout_unit: str) -> Imbalance:
    """Return the imbalance of an experiment whose arms, assigned by `holdout_unit`, sell from the same inventory."""
    reason = (
        f'With holdout_unit = "{holdout_unit}", both arms sell from the same inventory, so a sale in one arm removes '
        'a unit from the other. Set holdout_unit = "item" and report inventory per item, or remove the holdout.'
    )
    return Imbalance("lift_invalid", reason, {"holdout_unit": holdout_unit})


def check_outcome_balance(treatment: OutcomeCounts, holdout: OutcomeCounts, cluster_size: float) -> Imbalance | None:
    """Return the first way in which the arms' quotes are closed or reported differently."""
    reporting = _compare_fractions(
        (treatment.reported_no_sale_count, treatment.no_sale_count),
        (holdout.reported_no_sale_count, holdout.no_sale_count),
        cluster_size,
    )
    mismatch = _compare_fractions(
        (treatment.mismatch_count, treatment.sale_count), (holdout.mismatch_count, holdout.sale_count), cluster_size
    )
    voids = _compare_voids(treatment, holdout, cluster_size)
    for comparison, min_difference, description in (
        (voids, SETTINGS.min_void_difference, "of closed quotes are void"),
        (reporting, SETTINGS.min_reporting_difference, "of no-sale outcomes are reported"),
        (mismatch, SETTINGS.min_mismatch_difference, "of sales have a revenue other than the price"),
    ):
        if comparison.difference >= min_difference and _is_significant(comparison.deviance, comparison.min_size):
            reason = (
                f"{comparison.treatment_fraction:.1%} {description} in the treatment arm, "
                f"and {comparison.holdout_fraction:.1%} in the holdout."
            )
            evidence: AlarmEvidence = {
                "treatment": comparison.treatment_fraction,
                "holdout": comparison.holdout_fraction,
            }
            return Imbalance("sample_ratio" if comparison is voids else "lift_invalid", reason, evidence)
    for name, arm, other in ("treatment", treatment, holdout), ("holdout", holdout, treatment):
        expected_count = arm.closed_count * other.feedback_count / max(other.closed_count, 1)
        if not arm.feedback_count and expected_count >= SETTINGS.min_expected_feedback:
            reason = f"None of the {arm.closed_count:,} closed quotes in the {name} arm has received feedback."
            return Imbalance("lift_invalid", reason, {"arm_without_feedback": name, "quotes": arm.closed_count})
    return None


def could_explain_lift(
    treatment: OutcomeCounts, holdout: OutcomeCounts, cluster_size: float, relative_lift: float
) -> bool:
    """Return True if an imbalance that is not yet established could account for `relative_lift`."""
    if any(arm.closed_count and not arm.feedback_count for arm in (treatment, holdout)):
        return True
    voids = _compare_voids(treatment, holdout, cluster_size)
    retained_fraction = 1 - min(voids.treatment_fraction, voids.holdout_fraction)
    is_significant = voids.deviance > SETTINGS.withholding_z_score**2
    return is_significant and 2 * voids.difference > abs(relative_lift) * retained_fraction
