"""A market's policy in memory: restored from a snapshot, then updated with the observations recorded since."""

import threading
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import sqlalchemy as sa

from tldp_core.arrays import FloatArray
from tldp_core.demand.serialization import deserialize_tuple, serialize_tuple
from tldp_core.demand.types import DemandCurve
from tldp_core.observations import Observations
from tldp_core.offers import Offers
from tldp_core.policies import get_policy_class
from tldp_core.policies.base import DemandPolicy, Policy
from tldp_core.pricing.decision import PriceDecision, PricingBatch
from tldp_core.pricing.inventory_profile import InventoryProfile
from tldp_core.pricing.objective import create_profit_objective
from tldp_core.random import create_random_keys
from tldp_pricing.config import CovariateEncoder
from tldp_pricing.markets.definitions import MarketDefinition, read_market_definition
from tldp_pricing.markets.state import MarketState
from tldp_pricing.schemas import Ask
from tldp_pricing.store import snapshots
from tldp_pricing.training.observations import ObservationReader
from tldp_pricing.training.offers import build_offers
from tldp_pricing.training.open_quotes import has_interval_elapsed, has_new_reports
from tldp_pricing.training.sources import SourceMetadata, load_sources, read_metadata

if TYPE_CHECKING:
    from tldp_core.policies.objective_policy import ObjectivePolicy

_UPDATE_BATCH_ROWS = 128
"""The number of observations added per acquisition of the policy lock, which blocks quoting."""
_UPDATE_READ_QUOTES = 1000
"""The number of quotes that one query of an online update covers."""
_PROFILE_KEY = "inventory_profile"


class SnapshotUnavailableError(Exception):
    """A market's snapshot is missing, corrupt or of another format version."""


@dataclass(eq=False)
class LoadedPolicy:
    """A policy with the market definition and the training position that it corresponds to.

    Attributes:
        definition_version: The `MarketState.definition_version` of `market`.
        snapshot_version: The `MarketState.snapshot_version` from which the policy was restored.
        revision: The `MarketState.revision` of the observations in that snapshot.
        snapshot_watermark: The snapshot covers the quotes with a lower ordinal.
        watermark: The policy covers the quotes with a lower ordinal.
        plan_cache: The inventory plans under this policy. Only the writer thread uses it.
        prepared_plans: The inputs and the plan of each item of the queued large batches, by item id.
        lock: Must be held for every use of `policy`.
    """

    market_id: int
    market_name: str
    definition_version: int
    market: MarketDefinition
    sources: list[SourceMetadata]
    policy: Policy
    snapshot_version: int
    revision: int
    snapshot_watermark: int
    watermark: int
    lock: threading.Lock = field(default_factory=threading.Lock)
    inventory_profile: InventoryProfile | None = None
    plan_cache: dict[Hashable, tuple[float, ...]] = field(default_factory=dict)
    prepared_plans: dict[str, tuple[Any, tuple[float, ...]]] = field(default_factory=dict)

    @cached_property
    def encoder(self) -> CovariateEncoder:
        return self.market.create_encoder()

    @property
    def objective_policy(self) -> "ObjectivePolicy | None":
        """`policy` if it is `guided`, and None if it is one of the paper's."""
        return cast("ObjectivePolicy", self.policy) if self.market.policy == "guided" else None

    @cached_property
    def has_monotonic_covariates(self) -> bool:
        return any(covariate.monotonic for covariate in self.market.covariates.values())

    @property
    def version(self) -> str:
        """The API's `model_version`."""
        return f"{self.market.policy}-{self.definition_version}.{self.snapshot_version}.{self.watermark}"

    def list_name_warnings(self, request: Ask) -> list[str]:
        """Return a warning if `request` uses a former name of the market."""
        if request.market == self.market_name:
            return []
        return [f"market: {request.market!r} was renamed; send {self.market_name!r}"]

    def restore_original_names(self, request: Ask) -> Ask:
        """Return `request` with the original market and covariate names, so that a rename changes no request key."""
        market = self.market
        if not market.name_history and not market.covariate_histories:
            return request
        market_name = market.name_history[0] if market.name_history else request.market
        covariates = market.restore_original_names(request.covariates)
        return request.model_copy(update={"market": market_name, "covariates": covariates})

    def get_seed(self, default_seed: int) -> int:
        """Return the market's configured `seed`, or `default_seed` if it has none."""
        return default_seed if self.market.seed is None else self.market.seed

    def create_batch(
        self,
        offers: Offers,
        costs: Sequence[float],
        index_ranges: Sequence[tuple[int, int]],
        ordinals: Sequence[int],
        *,
        default_seed: int,
    ) -> PricingBatch:
        """Return the requests in the form that `select_prices` takes.

        Args:
            offers: The covariates, item and time of each request.
            costs: The unit cost of each request, including tax.
            index_ranges: The lowest and highest allowed price index of each request, inclusive.
            ordinals: The ordinal of each quote, ascending. With the seed, it determines the random draws.
            default_seed: Used if the market's config has no `seed`.
        """
        seed = self.get_seed(default_seed)
        first_ordinal = ordinals[0]
        random_keys = create_random_keys(seed, first_ordinal, ordinals[-1] - first_ordinal + 1)
        min_index, max_index = np.ascontiguousarray(np.array(index_ranges, np.int64).T)
        return PricingBatch(
            covariates=offers.covariates,
            objective=create_profit_objective(np.array(costs, np.float64)),
            min_index=min_index,
            max_index=max_index,
            random_key=random_keys[np.array(ordinals) - first_ordinal],
            item_key=offers.item_key,
            list_price=offers.list_price,
            local_time=offers.local_time,
        )

    def select_prices(self, batch: PricingBatch) -> PriceDecision:
        """Return the policy's decision on each request of `batch`."""
        with self.lock:
            decision = self.policy.select_prices(batch)
        if ((decision.price_index < batch.min_index) | (decision.price_index > batch.max_index)).any():
            raise AssertionError(f"policy {self.market.policy!r} selected a price_index outside the allowed range")
        return decision

    def is_refit_due(self, state: MarketState) -> bool:
        """Return True if the policy requests a refit, or if it uses events and `state` has enough new ones."""
        with self.lock:
            return self.policy.is_refit_due() or (self.market.policy == "guided" and state.ledger.is_refit_due)

    def has_new_reports(self, state: MarketState) -> bool:
        """Return True if the policy trains on open quotes, and `state` has enough new reports on them for a refit."""
        return has_new_reports(state, self.market) and isinstance(self.policy, DemandPolicy)

    def is_open_refit_due(self, connection: sa.Connection, state: MarketState, now: float) -> bool:
        """Return True if the quotes above the watermark justify a refit at the Unix time `now`."""
        return self.has_new_reports(state) and has_interval_elapsed(connection, self.market_id, state, self.market, now)

    def create_reader(self, connection: sa.Connection, state: MarketState) -> ObservationReader:
        """Return a reader of this market's observations that omits the excluded ranges in `state`."""
        return ObservationReader(connection, self.market_id, state, self.market, self.encoder)

    def train_until(self, connection: sa.Connection, state: MarketState, end_ordinal: int) -> None:
        """Add the observations with `watermark <= ordinal < end_ordinal` to the policy, and advance `watermark`."""
        reader = self.create_reader(connection, state)
        while self.watermark < end_ordinal:
            chunk_end = min(self.watermark + _UPDATE_READ_QUOTES, end_ordinal)
            observations = reader.read_range(self.watermark, chunk_end)
            for start in range(0, len(observations), _UPDATE_BATCH_ROWS):
                with self.lock:
                    self.policy.add_observations(observations.select_rows(slice(start, start + _UPDATE_BATCH_ROWS)))
            self.watermark = chunk_end

    def warm_up_kernels(self) -> None:
        """Compile the kernels that serving uses. This adds a synthetic observation, so discard the instance after."""
        market = self.market
        offer = build_offers(
            market, [[0.0] * len(market.covariates)], [None], [market.price.get_price(0)], [time.time()]
        )
        decision = self.select_prices(self.create_batch(offer, [0.0], [(0, 0)], [0], default_seed=0))
        prices = market.price.grid.get_prices(decision.price_index)
        predict_offer_curve(self.policy, offer, 0.0, prices)
        if isinstance(self.policy, DemandPolicy):
            self.policy.predict_demand(offer, prices[None])
            if market.price.relative_to:
                item_offer = offer._replace(item_key=np.ones(1, np.int64))
                self.policy.sample_demand(item_offer, prices[None], np.zeros(1, np.uint64))
        self.policy.add_observations(
            Observations(
                **offer._asdict(),
                price=prices,
                cost=np.zeros(1),
                outcome=np.ones(1),
                is_policy_price=np.ones(1, np.bool_),
            )
        )


def predict_offer_curve(policy: Policy, offer: Offers, unit_cost: float, prices: FloatArray) -> DemandCurve:
    """Return the demand for the single `offer` at `prices`. The paper's policies use only its covariates."""
    if isinstance(policy, DemandPolicy):
        return DemandCurve(*(values[0] for values in policy.predict_interval(offer, prices[None])))
    return policy.predict_curve(offer.covariates[0], unit_cost, prices)


def serialize_model(policy: Policy, inventory_profile: InventoryProfile | None) -> bytes:
    """Return the snapshot data that `restore_policy` reads."""
    profile_arrays = {_PROFILE_KEY: serialize_tuple(inventory_profile)} if inventory_profile else {}
    return snapshots.serialize_arrays({**policy.export_state(), **profile_arrays})


def restore_policy(connection: sa.Connection, market_id: int, market_name: str, state: MarketState) -> LoadedPolicy:
    """Return the policy in the snapshot of `market_id`. `state` must have been read on the same `connection`.

    Raises SnapshotUnavailableError if the snapshot is missing or cannot be deserialized.
    """
    market = read_market_definition(connection, market_id, state)
    source_metadata = read_metadata(connection, market_id)
    snapshot = snapshots.read_snapshot(connection, market_id)
    if snapshot is None:
        raise SnapshotUnavailableError
    policy_class, policy_config = get_policy_class(market.policy), market.to_policy_config()
    try:
        arrays = snapshots.deserialize_arrays(cast(bytes, snapshot.data))
        profile = deserialize_tuple(InventoryProfile, arrays.pop(_PROFILE_KEY)) if _PROFILE_KEY in arrays else None
        policy = policy_class.from_state(policy_config, arrays, partial(load_sources, connection, source_metadata))
    except sa.exc.SQLAlchemyError:
        raise
    except Exception as error:  # Corrupt data raises many exception types, and a rebuild resolves all of them.
        raise SnapshotUnavailableError from error
    return LoadedPolicy(
        market_id=market_id,
        market_name=market_name,
        definition_version=state.definition_version,
        market=market,
        sources=source_metadata,
        policy=policy,
        snapshot_version=state.snapshot_version,
        revision=snapshot.revision,
        snapshot_watermark=snapshot.watermark,
        watermark=snapshot.watermark,
        inventory_profile=profile,
    )
