"""The read-only phase of applying a config: it validates the changes, loads the sources and trains the models."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from tldp_pricing.config import Config, Covariate, FileSource, Market, MarketSource
from tldp_pricing.config.conversion import convert_inherited_covariates, remove_outdated_ranges
from tldp_pricing.datasets import FileCache
from tldp_pricing.datasets.source_loader import MAX_SOURCE_BYTES
from tldp_pricing.errors import TldpError
from tldp_pricing.markets.definitions import MarketDefinition, read_definition_history
from tldp_pricing.markets.phases import have_equal_phase_settings
from tldp_pricing.markets.state import MarketState
from tldp_pricing.rollout.covariate_renames import build_covariate_histories
from tldp_pricing.rollout.differences import compare_settings, compare_sources
from tldp_pricing.rollout.file_sources import FileSourceLoader, FileSources, SourceProblem
from tldp_pricing.rollout.fingerprints import (
    MarketFingerprints,
    compute_config_fingerprint,
    compute_market_fingerprints,
)
from tldp_pricing.rollout.market_renames import build_name_history, match_markets, reject_implicit_renames
from tldp_pricing.rollout.parallel_training import TrainingTask, train_models
from tldp_pricing.rollout.schemas import SettingDifference, SourceDifference
from tldp_pricing.rollout.stored_markets import StoredMarket, read_stored_markets
from tldp_pricing.store.database import Store
from tldp_pricing.store.markets import Definition
from tldp_pricing.training.jobs import TrainingResult
from tldp_pricing.training.sources import SourceMarket, StoredSource, copy_source_market, read_metadata

_UNKNOWN_FINGERPRINTS = MarketFingerprints("", "")
"""For a definition that was not built from a config. They match no config, so the next one reads the files again."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MarketChange:
    """A new definition of a market.

    Attributes:
        market_id: The stored market, which may have another name; None for a new market.
        base_version: The stored definition version that the change was planned against.
        starts_phase: The change ends the current phase of a stored market.
        source_problems: The sources that use their stored rows, by name.
        setting_differences: The keys that differ from the stored definition.
        source_differences: The sources whose rows differ from the stored ones.
    """

    market_id: int | None
    base_version: int
    definition: Definition
    holdout_fraction: float
    holdout_unit: str
    starts_phase: bool
    source_problems: dict[str, SourceProblem]
    requires_training: bool
    setting_differences: list[SettingDifference]
    source_differences: list[SourceDifference]


@dataclass(frozen=True)
class ConfigPlan:
    """The writes that apply a config.

    Attributes:
        fingerprint: Identifies the config and its source files. None if the plan leaves the applied config in effect.
        changes: One entry per market of the plan; None if the stored definition is identical.
        training_results: One entry per market whose change requires retraining.
    """

    fingerprint: str | None
    changes: dict[str, MarketChange | None]
    training_results: dict[str, TrainingResult]


def build_plan(store: Store, config: Config, *, skip_training: bool = False) -> ConfigPlan:
    """Compare `config` with `store`, and load the sources and train the models of the changed markets.

    Writes nothing. With `skip_training`, the plan has no models and must not be applied. Raises TldpError if a source
    without stored rows is invalid, if a stored market's `outcome` or `currency` would change, or if a rename is invalid
    or lacks `renamed_from`.
    """
    stored_markets = read_stored_markets(store)
    matches = match_markets(config, stored_markets)
    planner = _Planner(store, matches)
    # A market can inherit covariate ranges from its source markets, so those must be resolved first.
    markets = config.get_markets_in_source_order()
    fingerprints = {
        name: compute_market_fingerprints(market, planner.file_cache, [markets[each] for each in market.source_markets])
        for name, market in markets.items()
    }
    changed_names = [name for name in markets if planner.requires_planning(name, fingerprints[name])]
    for name in changed_names:
        planner.define_market(name, markets[name])
    changes = {name: planner.plan_market(name, fingerprints[name]) for name in changed_names}
    reject_implicit_renames(config, stored_markets, matches)
    return ConfigPlan(
        fingerprint=compute_config_fingerprint(config, planner.file_cache),
        changes={name: changes.get(name) for name in config.markets},
        training_results={} if skip_training else train_models(store, planner.training_tasks),
    )


def build_acceptance_plan(store: Store, config: Config) -> ConfigPlan:
    """Plan the acceptance of every source whose `source_invalid` alarm is acknowledged.

    The stored definitions stay in effect. `config`, which may be an older one, supplies only this host's file paths.
    """
    stored_markets = read_stored_markets(store)
    planner = _Planner(store, stored_markets)
    for name, stored in stored_markets.items():
        if any(_read_source_alarms(stored.state).values()):
            planner.definitions[name] = _use_local_paths(stored.market, config.markets.get(name))
    changes = {name: planner.plan_market(name, _UNKNOWN_FINGERPRINTS) for name in planner.definitions}
    return ConfigPlan(None, changes, train_models(store, planner.training_tasks))


class _Planner:
    """Plans one market at a time, and defers training. `stored_markets` is keyed by the markets' new names."""

    def __init__(self, store: Store, stored_markets: Mapping[str, StoredMarket]) -> None:
        self._store = store
        self._stored_markets = stored_markets
        self._data_by_digest: dict[str, bytes] = {}
        self.training_tasks: dict[str, TrainingTask] = {}
        self.file_cache = FileCache()
        self.definitions: dict[str, MarketDefinition] = {}

    def requires_planning(self, name: str, fingerprints: MarketFingerprints) -> bool:
        """Return True if the market `name` is new, renamed or changed, or has an invalid source to read again."""
        stored = self._stored_markets.get(name)
        if stored is None or _read_source_alarms(stored.state):
            return True
        return (stored.name, stored.definition.fingerprint) != (name, fingerprints.definition)

    def define_market(self, name: str, market: Market) -> None:
        """Validate `market` against its stored definitions, and add it to `definitions` with its name histories."""
        stored, earlier_definitions = self._stored_markets.get(name), []
        if stored:
            if stored.market.outcome != market.outcome:
                raise TldpError(
                    f"markets.{name}.outcome: the store has this as a {stored.market.outcome} market, "
                    f"and its outcomes cannot be read as {market.outcome}; give the new market another name"
                )
            with self._store.begin_read() as connection:
                earlier_definitions = read_definition_history(connection, stored.id, stored.state)
            if stored.state.quote_count:
                _reject_currency_change(name, market, earlier_definitions)
        self.definitions[name] = MarketDefinition.model_construct(
            **dict(market),
            name_history=build_name_history(name, market, stored),
            covariate_histories=build_covariate_histories(name, market, earlier_definitions),
            former_labels=tuple(
                sorted({label for each in earlier_definitions for label in each.labels}.difference(market.labels))
            ),
        )

    def plan_market(self, name: str, fingerprints: MarketFingerprints) -> MarketChange | None:
        """Return the change that stores `definitions[name]`, or None if it would change nothing."""
        stored, market = self._stored_markets.get(name), self.definitions[name]
        market_id, state = (stored.id, stored.state) if stored else (None, MarketState())
        source_alarms, problems = _read_source_alarms(state), {}
        source_differences = []
        if stored and stored.definition.model_fingerprint == fingerprints.model and not source_alarms:
            market = market.model_copy(update={"covariates": stored.market.covariates})
        else:
            loader = FileSourceLoader(self._store, self.file_cache, name, stored, self._collect_known_covariates(name))
            accepted_names = [source_name for source_name, is_accepted in source_alarms.items() if is_accepted]
            file_sources = loader.load_sources(market, accepted_names)
            market, problems = file_sources.market, file_sources.problems
            is_unchanged = stored and (stored.name, stored.definition.fingerprint) == (name, fingerprints.definition)
            if is_unchanged and problems.keys() == source_alarms.keys():
                return None
            stored_sources = self._collect_sources(name, file_sources)
            with self._store.begin_read() as connection:
                previous_metadata = read_metadata(connection, stored.id) if stored else []
            source_differences = compare_sources(previous_metadata, [source.metadata for source in stored_sources])
            self.training_tasks[name] = TrainingTask(market_id, state, market, stored_sources)
        self.definitions[name] = market
        definition = Definition(fingerprints.definition, fingerprints.model, market.model_dump_json())
        return MarketChange(
            market_id,
            state.definition_version,
            definition,
            market.holdout,
            market.holdout_unit,
            stored is not None and not have_equal_phase_settings(stored.market, market),
            problems,
            requires_training=name in self.training_tasks,
            setting_differences=compare_settings(stored.market if stored else None, market),
            source_differences=source_differences,
        )

    def _collect_known_covariates(self, name: str) -> dict[str, Covariate]:
        """Return the resolved covariates of the source markets, overridden by those stored for `name` itself."""
        covariates: dict[str, Covariate] = {}
        for market_name in [*self.definitions[name].source_markets, name]:
            stored, planned = self._stored_markets.get(market_name), self.definitions.get(market_name)
            versions = [stored.market] if stored else []
            versions += [planned] if planned else []
            for market in versions[:-1] if market_name == name else versions:
                resolved = {key: covariate for key, covariate in market.covariates.items() if covariate.is_resolved}
                for names in versions[-1].covariate_histories.values():
                    resolved |= {alias: resolved[each] for each in names if each in resolved for alias in names}
                if market_name == name:
                    covariates |= remove_outdated_ranges(resolved, market, self.definitions[name])
                else:
                    covariates |= convert_inherited_covariates(resolved, self.definitions[name], market_name, market)
        return covariates

    def _find_source_market(self, name: str) -> SourceMarket | None:
        stored = self._stored_markets.get(name)
        return SourceMarket(stored.id, stored.state, self.definitions.get(name) or stored.market) if stored else None

    def _collect_sources(self, name: str, file_sources: FileSources) -> list[StoredSource]:
        """Return `file_sources` and copies of the source markets, in config order."""
        market, stored_sources = file_sources.market, []
        for source_config in market.sources:
            if isinstance(source_config, MarketSource):
                source_market = self._find_source_market(source_config.market)
                with self._store.begin_read() as connection:
                    metadata, data = copy_source_market(connection, source_config, source_market, market)
            else:
                metadata, data = file_sources.sources[source_config.name]
            if metadata.origin and len(data) > MAX_SOURCE_BYTES:  # `load_market` checks the files.
                max_rows = metadata.row_count * MAX_SOURCE_BYTES // len(data)
                raise TldpError(
                    f"markets.{name}: source {metadata.name!r} is over {MAX_SOURCE_BYTES // 10**6} MB when encoded; "
                    f"set its max_rows below {max_rows:,}, or remove covariates"
                )
            # Markets with identical rows share one bytes object, in memory and in the pickled plan.
            stored_sources.append(StoredSource(metadata, self._data_by_digest.setdefault(metadata.digest, data)))
            log.info(
                "source %s: %d rows, %d skipped",
                metadata.name,
                metadata.row_count,
                metadata.skipped_row_count,
                extra={"market": name},
            )
        return stored_sources


def _reject_currency_change(name: str, market: Market, earlier_definitions: list[MarketDefinition]) -> None:
    """Raise TldpError if `market` has another currency than the latest of `earlier_definitions` that sets one."""
    stored_currency = next((each.currency for each in earlier_definitions if each.currency), None)
    if stored_currency and market.currency not in (None, stored_currency):
        raise TldpError(
            f"markets.{name}.currency: the stored quotes are in {stored_currency}, and cannot be combined with quotes "
            f"in {market.currency}; add a market with another name, and use this one as its source with a price_scale"
        )


def _read_source_alarms(state: MarketState) -> dict[str, bool]:
    """Return whether each `source_invalid` alarm in `state` is acknowledged, by source name."""
    return {each.subject: each.is_acknowledged for each in state.alarms.records if each.kind == "source_invalid"}


def _use_local_paths(market: MarketDefinition, local_market: Market | None) -> MarketDefinition:
    """Return `market` with the path from `local_market` for each file source that both have."""
    local_sources = local_market.sources if local_market else []
    paths = {(each.name, each.path.name): each.path for each in local_sources if isinstance(each, FileSource)}
    sources = [
        source.model_copy(update={"path": paths.get((source.name, source.path.name), source.path)})
        if isinstance(source, FileSource)
        else source
        for source in market.sources
    ]
    return market.model_copy(update={"sources": sources})
