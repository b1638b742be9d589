"""The interface between the service and a pricing policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol, Self, runtime_checkable

from tldp_core.arrays import FloatArray, KeyArray, NamedArrays
from tldp_core.demand.types import DemandCurve, SourceDifference
from tldp_core.demand.types import PartitionCells as PartitionCells
from tldp_core.observations import Observations, OutcomeType, Source
from tldp_core.offers import Offers
from tldp_core.price_grid import PriceGrid
from tldp_core.pricing.decision import PriceDecision, PricingBatch
from tldp_core.pricing.goal import Goal

MAX_REFIT_OBSERVATIONS = 100_000
"""`Policy.refit` receives at most this many of the latest observations, unless the market has items."""
MAX_CATALOGUE_REFIT_OBSERVATIONS = 1_000_000


@dataclass(frozen=True)
class PaperConstants:
    """The constants of the paper's algorithm, under its symbols. A value of None is estimated from the data."""

    horizon: int = 10_000
    gamma: float | None = None
    kappa: float | None = None
    c_i: float = 1.0
    c_r: float = 0.25
    reward_max: float | None = None


@dataclass(frozen=True)
class PolicyConfig:
    """The static inputs of a policy.

    Attributes:
        outcome_type: What an observation's `outcome` measures.
        price_grid: The prices that the market may charge.
        level_counts: The number of levels of each covariate; 0 for a numeric covariate.
        default_cost: The market's unit cost. Each request and observation carries its own.
        seed: The seed of any randomness that is not tied to a request.
        constants: Used by the paper's policies only.
        relative_bounds: The lowest and highest multiple of an offer's list price, if prices are relative to it.
            `price_grid` then has the prices of all items, and each request's indices limit it to its own range.
        baseline_price: The owner's price, around which a market with no history starts.
        explores: False if equal requests must get equal prices.
        goal: What the prices maximise besides profit.
        monotonic_directions: For each covariate, 1 if the price must not decrease in it, -1 if it must not increase,
            and otherwise 0. It may be empty if all are 0.
        tax_rate: The tax that prices and `default_cost` include.
        min_margin: The market's lowest margin, as a fraction of the price. Each request's indices enforce it.
    """

    outcome_type: OutcomeType
    price_grid: PriceGrid
    level_counts: tuple[int, ...]
    default_cost: float = 0.0
    seed: int = 0
    constants: PaperConstants = field(default_factory=PaperConstants)
    relative_bounds: tuple[float, float] | None = None
    baseline_price: float | None = None
    explores: bool = True
    goal: Goal = field(default_factory=Goal)
    monotonic_directions: tuple[int, ...] = ()
    tax_rate: float = 0.0
    min_margin: float = 0.0


@dataclass(frozen=True)
class SourceReport:
    """A policy's estimates for one source. A field is None until it is estimated, or if the policy has no such value.

    Attributes:
        overlap: The fraction of the target's covariate distribution that the source covers.
        kappa: The paper's exploration coefficient of the source's prices.
        gamma: The paper's transfer exponent.
        trust: The fraction of quotes priced by models that use the source.
        difference: How the target's demand differs from the source's.
    """

    overlap: float | None = None
    kappa: float | None = None
    gamma: float | None = None
    trust: float | None = None
    difference: SourceDifference | None = None


class Policy(Protocol):
    """A deterministic pricing policy: the same observations, with refits at the same rows, give the same state."""

    uses_recent_only: ClassVar[bool]
    """True if retraining needs only the latest `MAX_REFIT_OBSERVATIONS` observations."""

    @classmethod
    def from_sources(cls, config: PolicyConfig, sources: Sequence[Source]) -> Self:
        """Return a policy that is trained on `sources` and on no observation of the target market."""

    @classmethod
    def from_state(cls, config: PolicyConfig, state: NamedArrays, load_sources: Callable[[], Sequence[Source]]) -> Self:
        """Invert `export_state`. `load_sources` reads the store, so a policy calls it only if it needs the rows."""

    def export_state(self) -> NamedArrays:
        """Return the arrays from which `from_state` restores this policy."""

    def select_prices(self, batch: PricingBatch) -> PriceDecision:
        """Price each request of `batch` independently of the others, without mutating the policy."""

    def add_observations(self, observations: Observations) -> None:
        """Apply a cheap online update. The result does not depend on how the rows are split between calls."""

    def is_refit_due(self) -> bool:
        """Return True if the caller should call `refit`."""

    def refit(self, sources: Sequence[Source], recent_observations: Observations) -> None:
        """Run the expensive update, on a copy that serves no quotes. The last row is the latest one added."""

    def predict_curve(self, covariates: FloatArray, unit_cost: float, prices: FloatArray) -> DemandCurve:
        """Return the expected outcome of one customer, with `covariates` of shape (covariates,), at each price."""

    def get_source_reports(self) -> list[SourceReport]:
        """Return one report per source, in the order of the sources."""

    def get_partition_cells(self) -> PartitionCells:
        """Return the cells of the policy's partition; none if the policy has no partition."""


@runtime_checkable
class DemandPolicy(Policy, Protocol):
    """A policy with a demand model. In its methods, `prices` and each result have the shape (offers, prices)."""

    @property
    def max_refit_observations(self) -> int:
        """The number of latest observations that `refit` can use."""

    def refit(
        self,
        sources: Sequence[Source],
        recent_observations: Observations,
        open_observations: Observations | None = None,
    ) -> None:
        """See `Policy.refit`; it need not be due. `open_observations` follow the last added row, and are not kept."""

    def predict_demand(self, offers: Offers, prices: FloatArray) -> FloatArray:
        """Return the expected outcome of each of `offers` at its row of `prices`."""

    def predict_interval(self, offers: Offers, prices: FloatArray) -> DemandCurve:
        """Return the expected outcome with its 90% credible interval, made decreasing in the price for a quantity."""

    def sample_demand(self, offers: Offers, prices: FloatArray, random_key: KeyArray) -> FloatArray:
        """Return the posterior sample from which exploration prices each offer, given its entry of `random_key`."""

    def find_supported_prices(self, offers: Offers) -> tuple[FloatArray, FloatArray]:
        """Return the lowest and the highest price of each offer's trust region."""

    def select_optimal_prices(self, batch: PricingBatch) -> PriceDecision:
        """Return the result of `select_prices` without exploration, which does not depend on `batch.random_key`."""
