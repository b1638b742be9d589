"""Computation of report totals from quotes and ledger entries."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import sqlalchemy as sa
from pydantic_core import from_json

from tldp_core.arrays import FloatArray, IntArray
from tldp_pricing.markets.definitions import MarketDefinition
from tldp_pricing.markets.ledger import dimensions
from tldp_pricing.markets.ledger.dimensions import Labels
from tldp_pricing.markets.ledger.timeline import DefinitionTimeline, find_month_start
from tldp_pricing.monitoring.fixed_point import FIXED_POINT_SCALE
from tldp_pricing.store import ledger
from tldp_pricing.store.ledger import SUM_COLUMNS, LedgerEntry, QuoteAttributes, TotalsKey

_get_entry_values = attrgetter("reported_at", "sale_count", "revenue", "profit", "units")


class TotalsBuilder:
    """Accumulates daily totals of `market_id`, in every dimension or only in `selected_dimensions`.

    A quote counts on the day of its creation, and an entry on the day of its report.
    """

    def __init__(
        self,
        connection: sa.Connection,
        market_id: int,
        timeline: DefinitionTimeline,
        selected_dimensions: Collection[str] | None = None,
    ) -> None:
        self._connection, self._market_id, self._timeline = connection, market_id, timeline
        self._selected_dimensions = selected_dimensions
        self.daily_sums: dict[TotalsKey, list[int]] = {}
        """Each list has the order of `SUM_COLUMNS`."""

    def add_quotes(self, ordinals: Collection[int], sign: int = 1) -> None:
        """Add (`sign` = +1) or subtract (`sign` = -1) the counts of the quotes with `ordinals`."""
        if ordinals:
            timestamps, attributes = ledger.read_quote_attributes(self._connection, self._market_id, ordinals)
            amounts = np.zeros((len(timestamps), len(SUM_COLUMNS)))
            amounts[:, 0] = sign
            self._add_rows(np.array(timestamps, np.float64), amounts, attributes)

    def add_entries(
        self, max_rows: int | None, *, ordinals: Collection[int] | None = None, sign: int = 1
    ) -> list[LedgerEntry]:
        """Add or subtract, and return, the entries that `store.ledger.read_entries` selects with these arguments."""
        entries, attributes = ledger.read_entries(self._connection, self._market_id, max_rows, ordinals)
        if entries:
            timestamps, sale_counts, *amounts = np.array(list(map(_get_entry_values, entries))).T
            columns = np.zeros(len(entries)), sale_counts, *chain.from_iterable(map(_split_amounts, amounts))
            self._add_rows(timestamps, sign * np.column_stack(columns), attributes)
        return entries

    def build_stored_sums(self) -> dict[TotalsKey, list[int]]:
        """Return the nonzero daily totals, and the monthly ones, with which a long period reads few rows."""
        sums_by_key = {key: sums for key, sums in self.daily_sums.items() if any(sums)}
        month_starts = {day: find_month_start(day) for day in {key.first_day for key in sums_by_key}}
        for (dimension, _, day, value), sums in list(sums_by_key.items()):
            add_sums(sums_by_key, TotalsKey(dimension, True, month_starts[day], value), sums)
        return sums_by_key

    def _add_rows(self, timestamps: FloatArray, amounts: FloatArray, attributes: QuoteAttributes) -> None:
        for definition, indices, days in self._timeline.split_by_definition(timestamps):
            for dimension, labels in self._label_rows(definition, attributes):
                self._add_groups(dimension, days, Labels(labels.codes[indices], labels.texts), amounts[indices])

    def _label_rows(self, definition: MarketDefinition, attributes: QuoteAttributes) -> Iterator[tuple[str, Labels]]:
        yield dimensions.REASON_DIMENSION, dimensions.label_values(attributes.reasons, str)
        if self._is_selected(dimensions.ITEM_DIMENSION) and any(attributes.item_ids):
            yield dimensions.ITEM_DIMENSION, dimensions.label_values(attributes.item_ids, lambda text: text or None)
        if self._is_selected(dimensions.ARM_DIMENSION) and any(attributes.arms):
            definitions = self._timeline.definitions
            labels = dimensions.label_values(attributes.arms, lambda arm: dimensions.format_arm_label(arm, definitions))
            yield dimensions.ARM_DIMENSION, labels
        documents = None
        for name, covariate in definition.covariates.items():
            if self._is_selected(dimension := dimensions.get_covariate_dimension(definition, name)):
                documents = documents or _parse_covariates(attributes.covariates_json, definition)
                yield dimension, dimensions.label_covariate(documents, name, covariate)

    def _is_selected(self, dimension: str) -> bool:
        return self._selected_dimensions is None or dimension in self._selected_dimensions

    def _add_groups(self, dimension: str, days: IntArray, labels: Labels, amounts: FloatArray) -> None:
        groups, group_indices = np.unique(days * len(labels.texts) + labels.codes, return_inverse=True)
        group_sums = np.column_stack([np.bincount(group_indices, column) for column in amounts.T])
        for group, sums in zip(groups.tolist(), group_sums.tolist(), strict=True):
            day, code = divmod(group, len(labels.texts))
            if (text := labels.texts[code]) is not None:
                add_sums(self.daily_sums, TotalsKey(dimension, False, day, text), list(map(int, sums)))


def add_sums(sums_by_key: dict[Any, list[int]], key: object, sums: Sequence[int]) -> None:
    """Add `sums` to the entry of `sums_by_key` under `key`, element by element."""
    old_sums = sums_by_key.get(key)
    sums_by_key[key] = list(sums) if old_sums is None else [a + b for a, b in zip(old_sums, sums, strict=True)]


def _split_amounts(amounts: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the whole part of each of `amounts`, and its fraction in fixed-point units."""
    whole_parts = np.trunc(amounts)
    return whole_parts, np.rint((amounts - whole_parts) * FIXED_POINT_SCALE)


def _parse_covariates(covariates_json: str, definition: MarketDefinition) -> list[Any]:
    documents: list[Any] = from_json(covariates_json)
    if not definition.covariate_aliases:
        return documents
    return list(map(definition.create_encoder().resolve_aliases, documents))
