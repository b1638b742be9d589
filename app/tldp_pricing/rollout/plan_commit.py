"""The write phase of applying a config: one transaction that stores a plan, or one that records its rejection."""

from tldp_pricing.errors import ConflictError
from tldp_pricing.markets.locked_market import LockedMarket, lock_markets
from tldp_pricing.markets.phases import start_phase
from tldp_pricing.markets.state import MarketState
from tldp_pricing.rollout.config_plan import ConfigPlan, MarketChange
from tldp_pricing.rollout.config_versions import record_version
from tldp_pricing.rollout.market_effects import describe_effect
from tldp_pricing.store import customer_links, markets, snapshots
from tldp_pricing.store.database import Transaction
from tldp_pricing.store.migration import lock_schema
from tldp_pricing.training.item_import import ItemImport
from tldp_pricing.training.jobs import TrainingResult, save_result


def apply_plan(transaction: Transaction, plan: ConfigPlan) -> list[ItemImport]:
    """Write `plan` in `transaction`. If it has a fingerprint, deactivate the stored markets that it omits, and
    record a config version. Return the item imports that the caller must complete after the commit.

    Raises ConflictError if another process has redefined, renamed or deleted a market since the plan was built.
    """
    connection = transaction.connection
    lock_schema(connection)
    # Source rows are large. Writing them before the markets are locked lets other replicas continue to quote.
    for result in plan.training_results.values():
        for digest, content in result.source_update.contents.items() if result.source_update else ():
            snapshots.save_history(connection, digest, content)
    ids_by_name = {row.name: row.id for row in markets.read_all_markets(connection)}
    market_ids, new_names = set(ids_by_name.values()), {}
    for name, change in plan.changes.items():
        if change and change.market_id is None and name not in ids_by_name:
            customer_links.lock_links(connection)
            state = MarketState(has_customer_links=customer_links.has_links(connection))
            ids_by_name[name] = markets.create_market(connection, name, state.to_json())
            market_ids.add(ids_by_name[name])
        market_id = (change and change.market_id) or ids_by_name.get(name)
        if market_id not in market_ids or ids_by_name.get(name, market_id) != market_id:
            raise _build_conflict_error(name)
        new_names[market_id] = name
    differences, item_imports = [], []
    with lock_markets(transaction, market_ids if plan.fingerprint else list(new_names)) as locked_markets:
        for market in locked_markets.values():
            new_name = new_names.get(market.id)
            change = plan.changes[new_name] if new_name else None
            if plan.fingerprint:
                if difference := describe_effect(market.name, market.state, new_name, change):
                    differences.append(difference)
                market.state.is_active = market.id in new_names
                market.state.alarms.clear_alarm("config_rejected")
            if new_name and change:
                training_result = plan.training_results.get(new_name)
                is_applied = _apply_change(market, new_name, change, training_result)
                if is_applied and training_result and (update := training_result.source_update):
                    item_imports.append(ItemImport(market.id, market.state.snapshot_version, update.item_batches))
    snapshots.delete_unused_histories(connection)
    if plan.fingerprint:
        markets.record_config(connection, plan.fingerprint, transaction.real_time)
        record_version(transaction, differences)
    return item_imports


def record_rejection(transaction: Transaction, message: str) -> None:
    """Raise the alarm `config_rejected`, with the error `message`, on every active market."""
    market_ids = [row.id for row in markets.read_all_markets(transaction.connection)]
    detail = f"The last reload was refused, and the previous config stays in effect: {message}"
    with lock_markets(transaction, market_ids) as locked_markets:
        for market in locked_markets.values():
            market.state.alarms.clear_alarm("config_rejected")  # An acknowledgement covers only the earlier error.
            if market.state.is_active:
                market.state.alarms.raise_alarm("config_rejected", market.now, detail, {"error": message})


def clear_acknowledged_rejections(transaction: Transaction, market_ids: list[int]) -> None:
    """Clear the alarm `config_rejected` of each of `market_ids` in which it is acknowledged."""
    with lock_markets(transaction, market_ids) as locked_markets:
        for market in locked_markets.values():
            if (record := market.state.alarms.find_alarm("config_rejected")) and record.is_acknowledged:
                market.state.alarms.clear_alarm("config_rejected")


def _apply_change(
    market: LockedMarket, name: str, change: MarketChange, training_result: TrainingResult | None
) -> bool:
    """Return False if another replica has already applied the same change."""
    state = market.state
    if state.definition_version != change.base_version:
        current_definition = markets.read_definition(market.connection, market.id, state.definition_version)
        if (market.name, current_definition.fingerprint) == (name, change.definition.fingerprint):
            return False
        raise _build_conflict_error(name)
    if market.name != name:
        markets.rename_market(market.connection, market.id, name)
    if change.starts_phase:
        start_phase(market, "config")
    if change.starts_phase or not state.definition_version:
        state.experiment.holdout_fraction = change.holdout_fraction
        state.experiment.min_definition_version = state.definition_version + 1
    state.experiment.holdout_unit = change.holdout_unit
    state.definition_version += 1
    markets.insert_definition(market.connection, market.id, state.definition_version, change.definition, market.now)
    if training_result:
        save_result(market, training_result)
    else:
        state.snapshot_version += 1  # Replicas reload the definition when this version changes.
    for record in list(state.alarms.records):
        if record.kind == "source_invalid" and record.subject not in change.source_problems:
            state.alarms.clear_alarm("source_invalid", record.subject)
    for source_name, problem in change.source_problems.items():
        state.alarms.raise_alarm("source_invalid", market.now, problem.detail, problem.evidence, source_name)
    return True


def _build_conflict_error(name: str) -> ConflictError:
    return ConflictError(f"market {name!r} was redefined concurrently by another process; retry")
