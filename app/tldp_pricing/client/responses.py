"""The service's response schemas, relaxed so that responses from an older or newer release parse.

Enumerations are plain strings, unknown fields are ignored, and a field that release 0.1.0 lacks has a default.
"""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from tldp_pricing import schemas


class Quote(schemas.Quote):
    """A quote. `reason` is "fallback" if the client created it from `fallback_price`."""

    reason: str  # type: ignore[assignment]


class Receipt(schemas.Receipt):
    """The result of feedback. `status` is "skipped" for a fallback quote, whose feedback is not sent."""

    status: str  # type: ignore[assignment]


class Record(schemas.Record):
    """A stored quote."""

    state: str  # type: ignore[assignment]
    reason: str  # type: ignore[assignment]


class Explanation(schemas.Explanation):
    """The contributions that lead from the market's mean price to a quote's price."""

    reason: str  # type: ignore[assignment]


class Alarm(schemas.Alarm):
    """An active alarm. Release 0.1.0 sends only `kind` and `detail`."""

    kind: str  # type: ignore[assignment]
    severity: str | None = None  # type: ignore[assignment]
    started_at: datetime | None = None  # type: ignore[assignment]
    evidence: dict[str, Any] = Field(default_factory=dict)
    serving: str | None = None  # type: ignore[assignment]
    action: str | None = None  # type: ignore[assignment]


class Lift(schemas.Lift):
    """Profit per customer in the treatment arm minus the holdout arm."""

    verdict: str  # type: ignore[assignment]


class MarketStatus(schemas.MarketStatus):
    """The counts, lift, alarms and sources of a market."""

    lift: Lift | None
    alarms: list[Alarm]  # type: ignore[assignment]


class Phase(schemas.Phase):
    """A period with constant experiment settings, and its lift."""

    end_reason: str | None  # type: ignore[assignment]
    lift: Lift | None


class PhasesResponse(BaseModel):
    """The response body of `GET /markets/{name}/phases`."""

    phases: list[Phase]


class InventoryEntry(schemas.InventoryEntry):
    """The inventory of one item."""

    state: str  # type: ignore[assignment]


class InventoryPage(schemas.InventoryPage):
    """The response body of the inventory routes."""

    inventory: list[InventoryEntry]  # type: ignore[assignment]


class ClockTime(schemas.ClockTime):
    """The time of the test clock."""

    model_config = ConfigDict(extra="ignore")


class QuoteBatchResponse(BaseModel):
    """The response body of `POST /quote/batch`."""

    quotes: list[Quote]


class FeedbackBatchResponse(BaseModel):
    """The response body of `POST /feedback/batch`."""

    results: list[Receipt]
