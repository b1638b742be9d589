"""The writer's handler for quote requests: validation, idempotency and storage under the market locks."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple, cast

from pydantic_core import from_json

from tldp_pricing.errors import QuoteIdReusedError, TldpError
from tldp_pricing.markets.locked_market import lock_markets
from tldp_pricing.quotes.constraints import PriceConstraints, build_constraints
from tldp_pricing.quotes.guardrails.recent_quotes import review_recent_quotes
from tldp_pricing.quotes.item_batch import ItemBatch
from tldp_pricing.quotes.market_batch import AliasedQuote, MarketQuoteBatch
from tldp_pricing.quotes.request_identity import SetMember, generate_quote_ids, matches_stored_request, parse_set_id
from tldp_pricing.quotes.set_requests import constrain_set
from tldp_pricing.schemas import Ask, Quote, Reason
from tldp_pricing.store import quotes
from tldp_pricing.store.database import Transaction
from tldp_pricing.store.quotes import QuoteRow
from tldp_pricing.training.loaded_policy import LoadedPolicy

QuoteCall = Sequence[tuple[Ask, LoadedPolicy]]
"""The requests of one API call, each with the model of its market."""


class _PendingResponse(NamedTuple):
    """A response whose `row.price` is not set until its batch is finalized."""

    quote_id: str
    market_name: str
    row: QuoteRow
    reason: Reason
    market_currency: str | None

    def to_quote(self) -> Quote:
        row = self.row
        return Quote(
            quote_id=self.quote_id,
            market=self.market_name,
            price=row.price,
            currency=row.currency or self.market_currency,
            expires_at=datetime.fromtimestamp(row.expires_at, UTC),
            reason=self.reason,
            warnings=from_json(row.warnings) if row.warnings else [],
            list_price=row.list_price,
            previous_price=row.previous_price,
        )


def create_quotes(transaction: Transaction, calls: list[QuoteCall]) -> list[list[Quote] | TldpError]:
    """Price and store the requests of `calls`, and return one result per call.

    Each call is atomic: its result is a quote for every request, or the error of its first invalid request.
    """
    requests_by_market: dict[int, list[Ask]] = {}
    models: dict[int, LoadedPolicy] = {}
    for call in calls:
        for request, model in call:
            requests_by_market.setdefault(model.market_id, []).append(request)
            models[model.market_id] = model
    with lock_markets(transaction, models.keys(), caches_state=True) as locked_markets:
        batches = {
            market_id: MarketQuoteBatch(locked_markets[market_id], model, requests_by_market[market_id])
            for market_id, model in models.items()
        }
        client_ids = {request.quote_id for call in calls for request, _ in call if request.quote_id}
        quotes_by_id = quotes.find_quotes(
            transaction.connection, quotes.find_used_ids(transaction.connection, client_ids)
        )
        generated_ids = generate_quote_ids(transaction.now, sum(map(len, calls)))
        item_batches = [batch.items for batch in batches.values() if batch.items]
        results = [_process_call(call, batches, item_batches, quotes_by_id, generated_ids) for call in calls]
        for batch in batches.values():
            batch.finalize_prices()
        new_rows = [row for batch in batches.values() for row in batch.new_rows]
        new_aliases = [alias for batch in batches.values() for alias in batch.new_aliases]
        quotes.insert_quotes(transaction.connection, new_rows, new_aliases)
        for batch in batches.values():
            review_recent_quotes(batch.locked_market, batch.model)
    return [
        result if isinstance(result, TldpError) else [response.to_quote() for response in result] for result in results
    ]


def _process_call(
    call: QuoteCall,
    batches: dict[int, MarketQuoteBatch],
    item_batches: list[ItemBatch],
    quotes_by_id: dict[str, AliasedQuote],
    generated_ids: Iterator[str],
) -> list[_PendingResponse] | TldpError:
    """Validate the requests of `call`, then add them to `batches`, and to `quotes_by_id` if they have a `quote_id`."""
    request_constraints: list[PriceConstraints | None] = []  # None marks a duplicate request.
    earlier_requests: dict[str, Ask] = {}
    is_set = bool(item_batches and call) and type(call[0][0]) is SetMember
    try:
        for request, model in call:
            batch = batches[model.market_id]
            if _is_duplicate_request(request, batch, quotes_by_id, earlier_requests):
                request_constraints.append(None)
            else:
                list_price = batch.items.stage_request(request) if batch.items else request.list_price
                links = batch.links
                assigned_id = links.get_assigned_id(request.customer_id, model.market.window) if links else None
                request_constraints.append(
                    build_constraints(request, batch.model, batch.locked_market.state, list_price, assigned_id)
                )
        if is_set:
            _validate_set(call, batch, request_constraints)
    except TldpError as error:
        for item_batch in item_batches:
            item_batch.discard_staged()
        if len(call) == 1 or (index := len(request_constraints)) == len(call):
            return error
        return type(error)(f"{'items' if is_set else 'quotes'}[{index}]: {error}")
    for item_batch in item_batches:
        item_batch.commit_staged()
    set_quotes = None
    if is_set and request_constraints[0]:
        set_id = parse_set_id(call[0][0].quote_id or "") or next(generated_ids)
        set_quotes = iter(
            batch.add_set([request for request, _ in call], list(filter(None, request_constraints)), set_id)
        )
    responses = []
    for (request, model), constraints in zip(call, request_constraints, strict=True):
        if constraints is None:
            row, alias = quotes_by_id[request.quote_id or ""]
        elif set_quotes:
            row, alias = next(set_quotes)
        else:
            quote_id = request.quote_id or next(generated_ids)
            row, alias = batches[model.market_id].add_request(request, constraints, quote_id)
        if request.quote_id:
            quotes_by_id[request.quote_id] = row, alias
        # A request without a quote_id that reuses an open quote receives that quote's id: no alias is stored.
        response_id, reason = request.quote_id or row.id, (alias or row).reason
        responses.append(_PendingResponse(response_id, request.market, row, reason, model.market.currency))
    return responses


def _validate_set(call: QuoteCall, batch: MarketQuoteBatch, request_constraints: list[PriceConstraints | None]) -> None:
    """Apply the rules of the choice set `call` to `request_constraints`, unless it is a retry."""
    members = [cast(SetMember, request) for request, _ in call]
    new_constraints = list(filter(None, request_constraints))
    if len(new_constraints) == len(members):
        constrain_set(batch.model.market, members, new_constraints)
    elif new_constraints:
        set_id = parse_set_id(members[0].quote_id or "")
        raise QuoteIdReusedError(f"quote_id {set_id!r} was used for a set that is partly deleted; use a new quote_id")


def _is_duplicate_request(
    request: Ask, batch: MarketQuoteBatch, quotes_by_id: dict[str, AliasedQuote], earlier_requests: dict[str, Ask]
) -> bool:
    """Return True if an equal request has used `request.quote_id`. A first use is added to `earlier_requests`.

    Raises `QuoteIdReusedError` if a different request has used the id.
    """
    quote_id = request.quote_id
    if quote_id is None:
        return False
    if quote_id in quotes_by_id:
        row, alias = quotes_by_id[quote_id]
        if batch.links and batch.is_same_customer(request.customer_id, row.customer_id):
            request = request.model_copy(update={"customer_id": row.customer_id})
        is_equal = matches_stored_request(request, batch.model.market_id, row, alias)
    elif earlier_requests.setdefault(quote_id, request) is request:
        return False
    else:
        is_equal = earlier_requests[quote_id] == request
    if not is_equal:
        raise QuoteIdReusedError(
            f"quote_id {quote_id!r} was used for another request; resend the original request, or use a new quote_id"
        )
    return True
