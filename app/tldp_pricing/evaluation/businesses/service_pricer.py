"""The service as a policy under test, configured as the business's owner would configure it."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from tldp_core.arrays import FloatArray, IntArray
from tldp_pricing.evaluation.businesses.definition import START_TIME, Inventory, Visits
from tldp_pricing.evaluation.businesses.simulation import Briefing, Pricer
from tldp_pricing.evaluation.embedded_service import EmbeddedService
from tldp_pricing.schemas import Ask, Feedback, InventoryCount

_MARKET_NAME = "business"
_HISTORY_FILE_NAME = "history.csv"


@contextmanager
def create_service_pricer(briefing: Briefing) -> Iterator[Pricer]:
    """A `PricerFactory` that serves one market from a temporary directory."""
    with tempfile.TemporaryDirectory(prefix="tldp-simulate-") as directory:
        config_path = Path(directory, "tldp.toml")
        config_path.write_text(_format_config(briefing))
        _write_history(briefing, config_path.with_name(_HISTORY_FILE_NAME))
        with closing(EmbeddedService(config_path, START_TIME)) as embedded_service:
            yield _ServicePricer(embedded_service, briefing)


class _ServicePricer:
    def __init__(self, embedded_service: EmbeddedService, briefing: Briefing) -> None:
        self._embedded_service, self._briefing = embedded_service, briefing
        self._covariate_names = _list_covariate_names(briefing)
        self._stocked_items: set[int] = set()

    def advance_clock(self, day: float) -> None:
        self._embedded_service.service.advance_clock(_to_datetime(day))

    def quote_prices(self, rows: IntArray, visits: Visits) -> FloatArray:
        if self._briefing.inventory:
            self._post_new_inventory(self._briefing.inventory, visits)
        is_catalogue = self._briefing.business.is_catalogue
        columns = rows, visits.item_index, visits.covariates, visits.list_price, visits.cost
        requests = [
            Ask(
                market=_MARKET_NAME,
                quote_id=str(row),
                covariates=dict(zip(self._covariate_names, covariates, strict=True)),
                cost=cost,
                item_id=_format_item_id(item) if is_catalogue else None,
                list_price=list_price if is_catalogue else None,
            )
            for row, item, covariates, list_price, cost in zip(*(each.tolist() for each in columns), strict=True)
        ]
        return np.array([quote.price for quote in self._embedded_service.create_quotes(requests)])

    def void_quotes(self, rows: IntArray) -> None:
        self._embedded_service.void_quotes([str(row) for row in rows])

    def record_outcomes(self, rows: IntArray, prices: FloatArray, units: FloatArray) -> None:
        outcomes = zip(rows.tolist(), (prices * units).tolist(), units.tolist(), strict=True)
        self._embedded_service.send_feedback(
            [Feedback(quote_id=str(row), revenue=revenue, units=count) for row, revenue, count in outcomes]
        )

    def _post_new_inventory(self, inventory: Inventory, visits: Visits) -> None:
        """Post each item's units at its first visit. Only a price list knows how many quotes will follow."""
        business, new_items = self._briefing.business, set(visits.item_index.tolist()) - self._stocked_items
        remaining_steps = (inventory.expiry_day - visits.day[0]) / business.step_days
        counts = [
            InventoryCount(
                item_id=_format_item_id(item),
                units=float(inventory.units[item]),
                expires_at=_to_datetime(inventory.expiry_day[item]),
                expected_quote_count=float(remaining_steps[item]) if business.outcome == "units" else None,
            )
            for item in sorted(new_items)
        ]
        if counts:
            self._embedded_service.service.set_inventory(_MARKET_NAME, counts)
        self._stocked_items |= new_items


def _format_config(briefing: Briefing) -> str:
    business, list_price = briefing.business, briefing.list_price
    low, high = business.relative_bounds
    lines = [
        f"[markets.{_MARKET_NAME}]",
        f'outcome = "{business.outcome}"',
        f'silence = "{business.silence}"',
        f'window = "{24 * business.window_days:g}h"',
        'cost = "request"',
        f"seed = {briefing.seed}",
        *(f"covariates.{name} = {{ min = 0, max = 1 }}" for name in _list_covariate_names(briefing)),
    ]
    if business.is_catalogue:
        lines.append(f'price = {{ min = {low}, max = {high}, relative_to = "list_price" }}')
    else:
        lines.append(f"price = {{ min = {low * list_price:.2f}, max = {high * list_price:.2f} }}")
        lines.append(f"baseline_price = {list_price}")
    if len(briefing.history):
        columns = ["timestamp", "price", "cost", "units", *(("item_id", "list_price") * business.is_catalogue)]
        lines += [f"[[markets.{_MARKET_NAME}.sources]]", f'path = "{_HISTORY_FILE_NAME}"', "own = true"]
        lines += [f'{column} = "{column}"' for column in columns]
    return "\n".join(lines)


def _write_history(briefing: Briefing, path: Path) -> None:
    history = briefing.history
    columns = {
        "timestamp": [_to_datetime(day).isoformat() for day in history.day.tolist()],
        "item_id": list(map(_format_item_id, history.item_index.tolist())),
        "list_price": history.list_price,
        "price": briefing.history_price,
        "cost": history.cost,
        "units": briefing.history_outcome,
        **dict(zip(_list_covariate_names(briefing), history.covariates.T.round(5), strict=True)),
    }
    pl.DataFrame(columns).write_csv(path)


def _list_covariate_names(briefing: Briefing) -> list[str]:
    return [f"x{index}" for index in range(briefing.covariate_count)]


def _format_item_id(item_index: int) -> str:
    return f"item-{item_index}"


def _to_datetime(day: float) -> datetime:
    return START_TIME + timedelta(days=float(day))
