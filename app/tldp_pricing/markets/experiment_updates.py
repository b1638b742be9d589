"""The pending changes that one transaction makes to the holdout experiments of a market's phases."""

from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa
from pydantic import TypeAdapter

from tldp_pricing.markets.state import MarketState
from tldp_pricing.monitoring.holdout import CUSTOMER_UNIT, HoldoutExperiment, is_held_out
from tldp_pricing.store import customer_links, experiment_units, phases
from tldp_pricing.store.experiment_units import ExperimentUnit
from tldp_pricing.store.phases import PhaseRow
from tldp_pricing.store.quotes import QuoteRow

EXPERIMENT_ADAPTER = TypeAdapter(HoldoutExperiment)


class _UnitUpdate(NamedTuple):
    unit_key: str
    held_out: bool
    quote_count_delta: int
    profit_delta: float
    control_variate: float | None


class ExperimentUpdates:
    """Routes each outcome to the phase in which its quote was created, and buffers the writes until `flush_updates`."""

    def __init__(self, connection: sa.Connection, market_id: int, state: MarketState) -> None:
        self._connection, self._market_id, self._state = connection, market_id, state
        self._ended_phases: list[tuple[PhaseRow, HoldoutExperiment]] = []
        self._updates_by_start_ordinal: dict[int, list[_UnitUpdate]] = {}

    def find_experiment(self, ordinal: int) -> HoldoutExperiment | None:
        """Return the experiment of the phase that contains the quote `ordinal`. Changes to it are saved.

        The result is None for a quote of an experiment that release 0.1.0 discarded.
        """
        current = self._state.experiment
        if ordinal >= current.start_ordinal:
            return current
        for phase, experiment in self._ended_phases:
            if phase.start_ordinal <= ordinal < phase.stop_ordinal:
                return experiment
        if current.phase_index and (row := phases.find_phase(self._connection, self._market_id, ordinal)):
            self._ended_phases.append((row, EXPERIMENT_ADAPTER.validate_json(row.experiment_json)))
            return self._ended_phases[-1][1]
        return None

    def add_quote(self, row: QuoteRow, profit: float, sign: int) -> None:
        """Add (`sign` = +1) or subtract (`sign` = -1) `row`, which earned `profit`, in the totals of its unit."""
        unit_key = row.unit_key or row.customer_id
        if row.held_out is not None and unit_key and (experiment := self.find_experiment(row.ordinal)):
            update = _UnitUpdate(unit_key, row.held_out, sign, sign * profit, row.control_variate)
            self._updates_by_start_ordinal.setdefault(experiment.start_ordinal, []).append(update)

    def mark_duplicate(self, unit: ExperimentUnit) -> None:
        """Stop counting `unit` as a separate customer. Its profit stays in the arm whose prices it received."""
        experiment = self.find_experiment(unit.experiment_id)
        if experiment and experiment.start_ordinal == unit.experiment_id:
            held_out = is_held_out(unit.customer_id, experiment.holdout_fraction)
            _count_unit(experiment, unit, -1, held_out=held_out)
            unit.is_duplicate = True
            _count_unit(experiment, unit, +1, held_out=held_out)
            experiment_units.save_units(self._connection, [unit])

    def flush_updates(self) -> None:
        """Apply the pending updates to the experiments, and write the units and the ended phases."""
        for start_ordinal, updates in self._updates_by_start_ordinal.items():
            if experiment := self.find_experiment(start_ordinal):
                self._apply_updates(experiment, updates)
        self._updates_by_start_ordinal.clear()
        for phase, experiment in self._ended_phases:
            phase.experiment_json = EXPERIMENT_ADAPTER.dump_json(experiment).decode()
        phases.save_phases(self._connection, [phase for phase, _ in self._ended_phases])
        self._ended_phases.clear()

    def _apply_updates(self, experiment: HoldoutExperiment, updates: list[_UnitUpdate]) -> None:
        unit_keys = {update.unit_key for update in updates}
        units = self._read_units(experiment, unit_keys)
        groups = {}
        if self._state.has_customer_links:
            groups = customer_links.read_link_groups(self._connection, unit_keys - units.keys())
        counted_customers = {groups[key][0].canonical_id for key in self._read_units(experiment, groups.keys())}
        for unit_key, held_out, quote_count_delta, profit_delta, control_variate in updates:
            if (unit := units.get(unit_key)) is None:
                unit = ExperimentUnit(unit_key, self._market_id, experiment.start_ordinal, 0, 0.0, control_variate)
                units[unit_key] = unit
                if group := groups.get(unit_key):
                    unit.is_duplicate = group[0].canonical_id in counted_customers
                    counted_customers.add(group[0].canonical_id)
            _count_unit(experiment, unit, -1, held_out=held_out)
            unit.quote_count += quote_count_delta
            unit.profit = unit.profit + profit_delta if unit.quote_count else 0.0
            _count_unit(experiment, unit, +1, held_out=held_out)
        experiment_units.save_units(self._connection, units.values())

    def _read_units(self, experiment: HoldoutExperiment, unit_keys: Collection[str]) -> dict[str, ExperimentUnit]:
        return experiment_units.read_units(self._connection, self._market_id, experiment.start_ordinal, unit_keys)


def _count_unit(experiment: HoldoutExperiment, unit: ExperimentUnit, sign: int, *, held_out: bool) -> None:
    """Add (`sign` = +1) or subtract (`sign` = -1) the totals of `unit` in its arm, if it has a counted quote."""
    if not unit.quote_count:
        return
    arm = experiment.holdout if held_out else experiment.treatment
    arm.add_customer(unit.profit, sign, unit.quote_count, unit.control_variate or 0.0)
    if unit.is_duplicate:
        arm.duplicate_count += sign
    if experiment.holdout_unit != CUSTOMER_UNIT:
        experiment.quote_square_sum += sign * unit.quote_count**2
