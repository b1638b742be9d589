"""The client's public methods, implemented once as `Operation` generators.

Every quote is requested with `shown: false`, and marked as shown only when it is returned to the caller. The service
therefore voids a quote whose response was lost to a timeout, an outage or a crash. An explicit void would be
unreliable and also incorrect: the lost id may be an alias of a held quote that the customer did see.
"""

import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from http import HTTPStatus
from typing import Any
from urllib.parse import quote as percent_encode
from urllib.parse import urlencode

from pydantic import ValidationError

from tldp_pricing import schemas
from tldp_pricing.client.circuit_breaker import CircuitBreaker
from tldp_pricing.client.encoding import encode_json, get_request_fields
from tldp_pricing.client.exceptions import ClientError, Refused, Unavailable, is_body_too_large
from tldp_pricing.client.outbox import Outbox, logger, send_feedback_batch
from tldp_pricing.client.responses import (
    ClockTime,
    Explanation,
    InventoryEntry,
    InventoryPage,
    MarketStatus,
    Phase,
    PhasesResponse,
    Quote,
    QuoteBatchResponse,
    Receipt,
    Record,
)
from tldp_pricing.client.transport import ModelT, Operation, T, Transport

Money = float | Decimal

FALLBACK_ID_PREFIX = "fallback:"
"""Identifies a fallback quote, so that a client in any process skips its feedback."""
_CALLER_ERROR_CODES = (
    HTTPStatus.UNAUTHORIZED,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.NOT_FOUND,
    HTTPStatus.UNPROCESSABLE_ENTITY,
)
"""The service rejects an invalid key, market or field with these. A fallback price would hide such an error."""


class Operations:
    """The methods of `Client` and `AsyncClient`.

    A method raises `Refused` for an invalid request and, if it waits for a response, `Unavailable` on a timeout.
    """

    def __init__(
        self, transport: Transport, outbox: Outbox, timeout_seconds: float, fallback_timeout_seconds: float
    ) -> None:
        self._transport, self._outbox = transport, outbox
        self._timeout_seconds, self._fallback_timeout_seconds = timeout_seconds, fallback_timeout_seconds
        self._circuit_breaker = CircuitBreaker(fallback_timeout_seconds)

    def quote(
        self,
        market: str,
        covariates: Mapping[str, Any] | None = None,
        *,
        customer_id: str | int | None = None,
        labels: Mapping[str, Any] | None = None,
        item_id: str | int | None = None,
        list_price: Money | None = None,
        effective_at: date | None = None,
        fallback_price: Money | None = None,
        min_price: Money | None = None,
        max_price: Money | None = None,
        cost: Money | None = None,
        tax_rate: float | Decimal | None = None,
        discount: float | Decimal | None = None,
        baseline_price: Money | None = None,
        quote_id: str | None = None,
        shown: bool = True,
    ) -> Operation[Quote]:
        """Return a quote in `market` for a customer with `covariates`.

        The price is `fallback_price`, if set, when the service is unavailable or the market is paused without a
        baseline price. With `shown=False`, the quote is voided unless it is passed to `shown` or receives feedback.
        The other parameters are the fields of `Ask`.
        """
        request = _validate_fields(
            schemas.Ask,
            market=market,
            covariates=covariates or {},
            customer_id=customer_id,
            labels=labels,
            item_id=item_id,
            list_price=list_price,
            effective_at=effective_at,
            min_price=min_price,
            max_price=max_price,
            cost=cost,
            tax_rate=tax_rate,
            discount=discount,
            baseline_price=baseline_price,
            quote_id=quote_id,
            shown=shown,
        )
        quotes = yield from self.quote_batch(
            [request], fallback_prices=None if fallback_price is None else [fallback_price]
        )
        return quotes[0]

    def quote_batch(
        self, asks: Sequence[schemas.Ask], *, fallback_prices: Sequence[Money] | None = None
    ) -> Operation[list[Quote]]:
        """Return one quote per item of `asks`, in order. `fallback_prices`, if set, must have the same length."""
        if fallback_prices is not None:
            _validate_fallback_prices(asks, fallback_prices)
        quotes: list[Quote] = []
        try:
            for batch in _split_into_batches(asks):
                if fallback_prices is None:
                    quotes += yield from self._request_quotes(batch, self._timeout_seconds)
                else:
                    quotes += yield from self._apply_circuit_breaker(
                        self._request_quotes(batch, self._fallback_timeout_seconds)
                    )
        except ClientError as error:
            if fallback_prices is None or _is_caller_error(error):
                raise
            quotes += [
                _create_fallback_quote(asks[index], fallback_prices[index], error)
                for index in range(len(quotes), len(asks))
            ]
        self._outbox.enqueue_shown_ids(
            quote.quote_id
            for quote, request in zip(quotes, asks, strict=True)
            if request.shown and not _is_fallback_id(quote.quote_id)
        )
        return quotes

    def quote_set(
        self,
        /,
        market: str,
        items: Sequence[schemas.SetItem | Mapping[str, Any]],
        covariates: Mapping[str, Any] | None = None,
        *,
        min_price_ratio: float | Decimal | None = None,
        fallback_prices: Sequence[Money] | None = None,
        **fields: Any,
    ) -> Operation[list[Quote]]:
        """Return one quote per entry of `items`, which compete on one page, in order.

        `fallback_prices`, if set, has one price per item. `fields` are those of `Ask`, such as `customer_id`.
        """
        request = _validate_fields(
            schemas.QuoteSetRequest,
            market=market,
            items=items,
            covariates=covariates or {},
            min_price_ratio=min_price_ratio,
            **fields,
        )
        if fallback_prices is None:
            quotes = yield from self._request_set(request, self._timeout_seconds)
        else:
            _validate_fallback_prices([request] * len(items), fallback_prices)
            try:
                quotes = yield from self._apply_circuit_breaker(
                    self._request_set(request, self._fallback_timeout_seconds)
                )
            except ClientError as error:
                if _is_caller_error(error):
                    raise
                return [_create_fallback_quote(request, price, error) for price in fallback_prices]
        if request.shown:
            self._outbox.enqueue_shown_ids(quote.quote_id for quote in quotes)
        return quotes

    def feedback(
        self,
        quote_id: str,
        revenue: Money,
        *,
        units: Money | None = None,
        profit: Money | None = None,
        amend: bool = False,
        event_id: str | None = None,
        wait: bool = False,
    ) -> Operation[Receipt]:
        """Record the outcome of `quote_id`; `revenue` is 0 for no sale. `amend` replaces an earlier outcome.

        With `event_id`, the amounts are a later event, such as a renewal or a refund, and are added once.
        Returns once the outcome is stored or, with `wait`, once the model is trained on it.
        """
        feedback = _validate_fields(
            schemas.Feedback,
            quote_id=quote_id,
            revenue=revenue,
            units=units,
            profit=profit,
            amend=amend,
            event_id=event_id,
        )
        if _is_fallback_id(feedback.quote_id):
            return Receipt(quote_id=quote_id, status="skipped")
        return (yield from self._send_request("POST", "/feedback" + "?wait=true" * wait, feedback, Receipt))

    def feedback_later(
        self,
        quote_id: str,
        revenue: Money,
        *,
        units: Money | None = None,
        profit: Money | None = None,
        amend: bool = False,
        event_id: str | None = None,
    ) -> None:
        """Queue the outcome of `quote_id` for background delivery. Raises `Unavailable` if the queue is full."""
        feedback = _validate_fields(
            schemas.Feedback,
            quote_id=quote_id,
            revenue=revenue,
            units=units,
            profit=profit,
            amend=amend,
            event_id=event_id,
        )
        if not _is_fallback_id(feedback.quote_id):
            self._outbox.enqueue_feedback(feedback)

    def feedback_batch(self, feedback: Sequence[schemas.Feedback], *, wait: bool = False) -> Operation[list[Receipt]]:
        """Return one receipt per item of `feedback`, in order. The statuses `unknown` and `conflict` do not raise."""
        receipts: list[Receipt] = []
        for batch in _split_into_batches([item for item in feedback if not _is_fallback_id(item.quote_id)]):
            receipts += yield from send_feedback_batch(self._transport, batch, self._timeout_seconds, wait=wait)
        receipt_iterator = iter(receipts)
        return [
            Receipt(quote_id=item.quote_id, status="skipped")
            if _is_fallback_id(item.quote_id)
            else next(receipt_iterator)
            for item in feedback
        ]

    def shown(self, *quote_ids: str) -> None:
        """Mark `quote_ids`, which were requested with `shown=False`, as shown. The request is sent asynchronously."""
        bodies = [_validate_fields(schemas.QuoteIds, quote_ids=batch) for batch in _split_into_batches(quote_ids)]
        self._outbox.enqueue_shown_ids(
            quote_id for body in bodies for quote_id in body.quote_ids if not _is_fallback_id(quote_id)
        )

    def void(self, quote_id: str) -> Operation[Record | None]:
        """Exclude `quote_id` and its aliases from training. Returns the record, or None for a fallback quote."""
        if _is_fallback_id(quote_id):
            return None
        path = f"/quotes/{_encode_path_segment(quote_id)}/void"
        return (yield from self._send_request("POST", path, None, Record))

    def record(self, quote_id: str) -> Operation[Record]:
        """Return the stored record of `quote_id`."""
        return (yield from self._send_request("GET", f"/quotes/{_encode_path_segment(quote_id)}", None, Record))

    def get_explanation(self, quote_id: str) -> Operation[Explanation]:
        """Return the contributions that lead from the market's mean price to the price of `quote_id`."""
        path = f"/quotes/{_encode_path_segment(quote_id)}/explanation"
        return (yield from self._send_request("GET", path, None, Explanation))

    def get_audit(
        self, market: str, group_by: str, *, since: datetime | None = None, until: datetime | None = None
    ) -> Operation[schemas.Audit]:
        """Compare the prices of `market` by the label or covariate `group_by`. Requires the admin or the read key."""
        times = {name: time.isoformat() for name, time in (("since", since), ("until", until)) if time}
        path = f"/markets/{_encode_path_segment(market)}/audit?{urlencode({'group_by': group_by, **times})}"
        return (yield from self._send_request("GET", path, None, schemas.Audit))

    def get_price_list(self, market: str, batch_id: str, *, after: str | None = None) -> Operation[schemas.PriceList]:
        """Return one page of the quotes that `tldp quote` requested with `batch_id`. `after` is a page's `next`."""
        query = urlencode({"market": market, "batch_id": batch_id} | ({"after": after} if after else {}))
        return (yield from self._send_request("GET", f"/quote/price-list?{query}", None, schemas.PriceList))

    def market(self, name: str) -> Operation[MarketStatus]:
        """Return the counts, sources and alarms of the market `name`. Requires the admin key."""
        path = f"/markets/{_encode_path_segment(name)}"
        return (yield from self._send_request("GET", path, None, MarketStatus))

    def list_phases(self, market: str) -> Operation[list[Phase]]:
        """Return the experiment phases of `market`, oldest first. Requires the admin key or the read key."""
        path = f"/markets/{_encode_path_segment(market)}/phases"
        return (yield from self._send_request("GET", path, None, PhasesResponse)).phases

    def link_customer(self, customer_id: str | int, *, previous_id: str | int) -> Operation[schemas.LinkResult]:
        """Treat `customer_id` and `previous_id` as one customer in every market. Call it before the next quote."""
        body = _validate_fields(schemas.LinkRequest, customer_id=customer_id, previous_id=previous_id).model_dump()
        return (yield from self._send_request("POST", "/customers/link", body, schemas.LinkResult))

    def list_items(
        self, market: str, *, search: str | None = None, after: str | None = None, limit: int = 100
    ) -> Operation[schemas.ItemPage]:
        """Return a page of the items of `market` whose id contains `search`. Requires the admin key or the read key."""
        parameters = {"search": search, "after": after, "limit": limit}
        query = "&".join(f"{name}={percent_encode(str(value), safe='')}" for name, value in parameters.items() if value)
        path = f"/markets/{_encode_path_segment(market)}/items?{query}"
        return (yield from self._send_request("GET", path, None, schemas.ItemPage))

    def get_report(
        self, market: str, group_by: str = "month", *, since: date | None = None, until: date | None = None
    ) -> Operation[schemas.Report]:
        """Return the report of `market` from the local date `since` until `until`, which is exclusive.

        `group_by` is "day", "week", "month", "reason", "item_id" or a covariate. Requires the admin or read key.
        """
        parameters = {"group_by": group_by, "since": since, "until": until}
        query = urlencode({name: value for name, value in parameters.items() if value is not None})
        path = f"/markets/{_encode_path_segment(market)}/report?{query}"
        return (yield from self._send_request("GET", path, None, schemas.Report))

    def acknowledge_alarm(self, market: str, kind: str) -> Operation[MarketStatus]:
        """Accept the change that raised the alarm `kind` in `market` as real. Requires the admin key."""
        path = f"/markets/{_encode_path_segment(market)}/alarms/{_encode_path_segment(kind)}/acknowledge"
        return (yield from self._send_request("POST", path, None, MarketStatus))

    def set_inventory(self, market: str, counts: Sequence[schemas.InventoryCount]) -> Operation[list[InventoryEntry]]:
        """Replace the units on hand in `market`, and return one entry per item of `counts`, in order."""
        entries: list[InventoryEntry] = []
        for batch in _split_into_batches(counts):
            body = {"inventory": [count.model_dump(mode="json", exclude_none=True) for count in batch]}
            entries += (
                yield from self._send_request("POST", _build_inventory_path(market), body, InventoryPage)
            ).inventory
        return entries

    def list_inventory(self, market: str, *, item_id: str | None = None) -> Operation[list[InventoryEntry]]:
        """Return every inventory entry of `market`, or only that of `item_id`."""
        entries: list[InventoryEntry] = []
        cursor = None
        while True:
            path = _build_inventory_path(market, item_id=item_id, after=cursor)
            page = yield from self._send_request("GET", path, None, InventoryPage)
            entries += page.inventory
            if (cursor := page.next) is None:
                return entries

    def get_inventory_history(self, market: str, item_id: str | None = None) -> Operation[schemas.InventoryHistory]:
        """Return the units on hand of one inventory entry over time."""
        path = _build_inventory_path(market, "/history", item_id=item_id)
        return (yield from self._send_request("GET", path, None, schemas.InventoryHistory))

    def get_clock(self) -> Operation[ClockTime]:
        """Return the time of the test clock. Requires the admin key."""
        return (yield from self._send_request("GET", "/clock", None, ClockTime))

    def set_clock(self, now: datetime) -> Operation[ClockTime]:
        """Advance the test clock to `now`, which must have a time zone. Requires the admin key.

        Returns once expiry and training have caught up.
        """
        body = _validate_fields(schemas.ClockTime, now=now).model_dump(mode="json")
        return (yield from self._send_request("POST", "/clock", body, ClockTime))

    def _send_request(self, method: str, path: str, body: object, response_type: type[ModelT]) -> Operation[ModelT]:
        deadline = time.monotonic() + self._timeout_seconds
        content = None if body is None else encode_json(body)
        return self._transport.send_request(method, path, content, response_type, deadline)

    def _request_set(self, request: schemas.QuoteSetRequest, timeout_seconds: float) -> Operation[list[Quote]]:
        deadline = time.monotonic() + timeout_seconds
        body = encode_json(_build_quote_body(request))
        return (
            yield from self._transport.send_request("POST", "/quote/set", body, QuoteBatchResponse, deadline)
        ).quotes

    def _request_quotes(self, requests: Sequence[schemas.Ask], timeout_seconds: float) -> Operation[list[Quote]]:
        deadline = time.monotonic() + timeout_seconds
        bodies = list(map(_build_quote_body, requests))
        if len(bodies) == 1:
            quote = yield from self._transport.send_request(
                "POST",
                "/quote",
                encode_json(bodies[0]),
                Quote,
                deadline,
                lambda response: response.quote_id == bodies[0]["quote_id"],
                quote_market=requests[0].market,
            )
            return [quote]
        responses = yield from self._transport.send_batch(
            "/quote/batch",
            "quotes",
            bodies,
            QuoteBatchResponse,
            deadline,
            lambda response, items: (
                [quote.quote_id for quote in response.quotes] == [item["quote_id"] for item in items]
            ),
        )
        return [quote for response in responses for quote in response.quotes]

    def _apply_circuit_breaker(self, request_quotes: Operation[list[Quote]]) -> Operation[list[Quote]]:
        start_time = time.monotonic()
        if not self._circuit_breaker.allow_request():
            raise Unavailable("the request was not sent because a recent request to the pricing service failed")
        try:
            quotes = yield from request_quotes
        except ClientError as error:
            if isinstance(error, Unavailable) and not is_body_too_large(error):
                self._circuit_breaker.record_failure(start_time, error.retry_after)
            else:
                self._circuit_breaker.record_response()
            # The quote ids are newly generated, so a conflict means that the market is paused, which is not a failure.
            if not (_is_caller_error(error) or (isinstance(error, Refused) and error.status == HTTPStatus.CONFLICT)):
                logger.warning("using fallback prices: %s", error)
            raise
        self._circuit_breaker.record_response()
        return quotes


def _build_quote_body(request: schemas.Ask) -> dict[str, Any]:
    """The id makes a retry idempotent, and a quote is marked as shown only once its response has arrived."""
    return get_request_fields(request) | {"quote_id": request.quote_id or _generate_quote_id(), "shown": False}


def _is_caller_error(error: ClientError) -> bool:
    # An unknown route means that a gateway rewrote the path, or that the service is a different release.
    return (
        isinstance(error, Refused) and error.status in _CALLER_ERROR_CODES and error.problem_name != "route-not-found"
    )


def _generate_quote_id() -> str:
    """Return a microsecond timestamp followed by 72 random bits. Time-ordered ids keep the store's index compact."""
    return f"{time.time_ns() // 1000:014x}{os.urandom(9).hex()}"


def _is_fallback_id(quote_id: str) -> bool:
    return quote_id.startswith(FALLBACK_ID_PREFIX)


def _validate_fallback_prices(requests: Sequence[schemas.Ask], prices: Sequence[Money]) -> None:
    if len(prices) != len(requests):
        raise Refused(
            422, f"fallback_prices has {len(prices)} values but asks has {len(requests)}; the lengths must be equal"
        )
    for index, (request, price) in enumerate(zip(requests, prices, strict=True)):
        if not math.isfinite(price):
            raise Refused(422, f"fallback_prices[{index}] must be a finite number, got {price}")
        if request.quote_id:
            raise Refused(
                422,
                f"quote_id={request.quote_id!r} cannot be combined with a fallback price, because a fallback sale "
                "could be attributed to a price that was never shown; omit quote_id and store the returned id",
            )


def _create_fallback_quote(request: schemas.Ask, price: Money, error: Exception) -> Quote:
    return Quote(
        quote_id=FALLBACK_ID_PREFIX + _generate_quote_id(),
        market=request.market,
        price=float(price),
        expires_at=datetime.now(UTC),
        reason="fallback",
        warnings=[str(error)],
    )


def _validate_fields(model_type: type[ModelT], **fields: object) -> ModelT:
    try:
        return model_type.model_validate(fields, strict=False)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise Refused(422, f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}") from None


def _split_into_batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + schemas.MAX_BATCH_SIZE] for start in range(0, len(items), schemas.MAX_BATCH_SIZE))


def _build_inventory_path(market: str, suffix: str = "", **parameters: str | None) -> str:
    query = urlencode({name: value for name, value in parameters.items() if value is not None})
    return f"/markets/{_encode_path_segment(market)}/inventory{suffix}?{query}".removesuffix("?")


def _encode_path_segment(segment: str) -> str:
    # Dots are encoded too, because URL normalization would resolve the id ".." to the parent path.
    return percent_encode(segment, safe="").replace(".", "%2E")
