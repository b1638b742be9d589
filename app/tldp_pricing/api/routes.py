"""The API routes. They delegate to the service; `RequestMiddleware` has already authorized the request.

A route function's name is its OpenAPI operation id, which is part of the public interface.
"""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Path, Query, Request, Response

from tldp_pricing import schemas
from tldp_pricing.api.metrics import MetricsResponse
from tldp_pricing.api.query_parameters import TimeParameter
from tldp_pricing.errors import UnavailableError
from tldp_pricing.quotes.feedback import build_unknown_quote_error
from tldp_pricing.reporting import phases
from tldp_pricing.reporting.audit import MIN_READER_GROUP_SIZE, compute_audit
from tldp_pricing.reporting.curve import compute_curve
from tldp_pricing.reporting.explanations import find_explanation
from tldp_pricing.reporting.items import list_items
from tldp_pricing.reporting.period_report import build_report, format_csv
from tldp_pricing.reporting.price_lists import read_price_list
from tldp_pricing.reporting.records import find_record, list_records
from tldp_pricing.reporting.status import read_market_statuses
from tldp_pricing.rollout.config_versions import MAX_VERSIONS, list_versions
from tldp_pricing.rollout.schemas import ConfigVersions
from tldp_pricing.service import Service
from tldp_pricing.store.config_versions import MAX_VERSION_NUMBER

DEFAULT_PAGE_SIZE = 100
DEFAULT_VERSION_PAGE_SIZE = 20
_CSV_MEDIA_TYPE = "text/csv"
_CSV_HEADERS = {"content-disposition": 'attachment; filename="report.csv"', "x-content-type-options": "nosniff"}


async def _get_service(request: Request) -> Service:
    service: Service = request.app.state.service
    await service.sync_test_replica()
    return service


ServiceDependency = Annotated[Service, Depends(_get_service)]
QuoteIdParameter = Annotated[schemas.Id, Path()]
WaitParameter = Annotated[bool, Query(description="Respond only after the model is trained on all available outcomes")]

router = APIRouter()


@router.post("/quote", tags=["checkout"])
async def create_quote(body: schemas.Ask, service: ServiceDependency) -> schemas.Quote:
    """Return a price for one customer."""
    return (await service.create_quotes([body]))[0]


@router.post("/quote/batch", tags=["checkout"])
async def create_quote_batch(body: schemas.Asks, service: ServiceDependency) -> schemas.Quotes:
    """Return one price per item, in request order. If any item is invalid, the whole batch is rejected."""
    return schemas.Quotes(quotes=await service.create_quotes(body.quotes))


@router.get("/quote/price-list", tags=["checkout"])
def get_price_list(
    market: schemas.Id,
    batch_id: schemas.Id,
    service: ServiceDependency,
    after: Annotated[schemas.Id | None, Query(description="The `next` cursor of the previous page")] = None,
) -> schemas.PriceList:
    """Return the quotes of a batch of `tldp quote`, and the column names that its files can have."""
    model = service.markets.get_market(market).get_model()
    return read_price_list(service.store, model.market_id, model.market, batch_id, after)


@router.post("/quote/set", tags=["checkout"])
async def create_quote_set(body: schemas.QuoteSetRequest, service: ServiceDependency) -> schemas.Quotes:
    """Return joint prices for items that compete on one page, in request order."""
    return schemas.Quotes(quotes=await service.create_quote_set(body))


@router.post("/feedback", tags=["checkout"])
async def record_feedback(
    body: schemas.Feedback, service: ServiceDependency, wait: WaitParameter = False
) -> schemas.Receipt:
    """Record the outcome of a quote. Idempotent."""
    return await service.record_feedback(body, wait=wait)


@router.post("/feedback/batch", tags=["checkout"])
async def record_feedback_batch(
    body: schemas.Feedbacks, service: ServiceDependency, wait: WaitParameter = False
) -> schemas.Receipts:
    """Record outcomes, and return one status per item. An unknown quote or a conflict does not fail the batch."""
    return schemas.Receipts(results=await service.record_feedback_batch(body.feedback, wait=wait))


@router.post("/quotes/shown", tags=["checkout"])
async def mark_quotes_shown(body: schemas.QuoteIds, service: ServiceDependency) -> schemas.Shown:
    """Mark quotes created with `shown: false` as shown to the customer."""
    return await service.mark_quotes_shown(body.quote_ids)


@router.post("/quotes/{quote_id:path}/void", tags=["checkout"])
async def void_quote(quote_id: QuoteIdParameter, service: ServiceDependency) -> schemas.Record:
    """Void a quote that was never shown or was out of stock. It is excluded from training and rejects feedback."""
    return await service.void_quote(quote_id)


@router.get("/quotes/{quote_id:path}/explanation", tags=["checkout"], response_model=schemas.Explanation)
def get_explanation(quote_id: QuoteIdParameter, service: ServiceDependency) -> schemas.Explanation | Response:
    """Return the contributions that lead from the market's mean price to the quote's price. They never change."""
    if explanation := find_explanation(service.store, quote_id):
        return explanation
    # A quote id can itself end in /explanation, and its record has this path.
    if record := find_record(service.store, f"{quote_id}/explanation"):
        return Response(record.model_dump_json(), media_type="application/json")
    raise build_unknown_quote_error(quote_id)


@router.get("/quotes/{quote_id:path}", tags=["checkout"])
def get_quote(quote_id: QuoteIdParameter, service: ServiceDependency) -> schemas.Record:
    """Return the stored quote, or 404 if `quote_id` is unknown."""
    if record := find_record(service.store, quote_id):
        return record
    raise build_unknown_quote_error(quote_id)


@router.get("/markets", tags=["admin"])
def list_markets(service: ServiceDependency) -> schemas.Markets:
    """Return the status of every active market."""
    runtimes = [runtime for runtime in service.markets.list_active_markets() if runtime.model]
    return schemas.Markets(markets=read_market_statuses(service.store, runtimes))


@router.get("/markets/{name}", tags=["admin"])
def get_market_status(name: str, service: ServiceDependency) -> schemas.MarketStatus:
    """Return the market's status, or 404 if `name` is unknown."""
    return read_market_statuses(service.store, [service.markets.get_market(name)])[0]


@router.get("/markets/{name}/phases", tags=["admin"])
def list_phases(name: str, service: ServiceDependency) -> schemas.Phases:
    """Return the phases of the market's holdout experiment, oldest first, each with its lift."""
    return schemas.Phases(phases=phases.list_phases(service.store, service.markets.get_market(name).id))


@router.get("/markets/{name}/quotes", tags=["admin"])
def list_quotes(
    name: str,
    service: ServiceDependency,
    *,
    limit: Annotated[int, Query(ge=1, le=schemas.MAX_BATCH_SIZE)] = DEFAULT_PAGE_SIZE,
    before: Annotated[int | None, Query(ge=0, description="The `next` cursor of the previous page")] = None,
    state: schemas.QuoteState | None = None,
    reason: schemas.Reason | None = None,
    customer_id: schemas.Id | None = None,
    item_id: schemas.Id | None = None,
    since: TimeParameter = None,
    until: TimeParameter = None,
) -> schemas.Page:
    """Return a page of quotes, newest first. A filtered page may be short or empty; continue until `next` is null."""
    return list_records(
        service.store,
        service.markets.get_market(name).id,
        limit,
        before=before,
        state=state,
        reason=reason,
        customer_id=customer_id,
        item_id=item_id,
        since=since,
        until=until,
    )


@router.get("/markets/{name}/audit", tags=["admin"])
def get_audit(
    name: str,
    request: Request,
    service: ServiceDependency,
    *,
    group_by: Annotated[str, Query(description="The name of a label or a covariate")],
    since: TimeParameter = None,
    until: TimeParameter = None,
) -> schemas.Audit:
    """Return the mean price and sale rate of each group, and the contributions to the gap between the groups."""
    min_group_size = MIN_READER_GROUP_SIZE if request.scope["role"] == "reader" else 1
    market_id = service.markets.get_market(name).id
    return compute_audit(service.store, market_id, group_by, since=since, until=until, min_group_size=min_group_size)


@router.get("/markets/{name}/items", tags=["admin"])
def list_market_items(
    name: str,
    service: ServiceDependency,
    limit: Annotated[int, Query(ge=1, le=schemas.MAX_BATCH_SIZE)] = DEFAULT_PAGE_SIZE,
    after: Annotated[schemas.Id | None, Query(description="The `next` cursor of the previous page")] = None,
    search: Annotated[schemas.Id | None, Query(description="Text that the item id contains")] = None,
) -> schemas.ItemPage:
    """Return a page of the market's items, in order of id."""
    return list_items(service.store, service.markets.get_market(name).id, limit, after=after, search=search)


@router.get(
    "/markets/{name}/report",
    tags=["admin"],
    response_model=schemas.Report,
    responses={200: {"content": {_CSV_MEDIA_TYPE: {}}}},
)
def get_report(
    name: str,
    service: ServiceDependency,
    *,
    since: Annotated[str | None, Query(description="The first day, in the market's time zone: 2027-03-01")] = None,
    until: Annotated[str | None, Query(description="The day after the last one")] = None,
    group_by: Annotated[
        str, Query(description="`day`, `week`, `month`, `reason`, `item_id` or the name of a covariate")
    ] = "month",
    output_format: Annotated[Literal["json", "csv"], Query(alias="format")] = "json",
) -> Response:
    """Return quotes, sales, revenue and profit by group. An amount counts on the day on which it was reported."""
    runtime = service.markets.get_market(name)
    report = build_report(service.store, service.ledger_worker.aggregator, runtime, group_by, since=since, until=until)
    if output_format == "csv":
        return Response(format_csv(report), media_type=_CSV_MEDIA_TYPE, headers=_CSV_HEADERS)
    # Serialized here, because FastAPI would do it in the event loop, which also serves quotes.
    return Response(report.model_dump_json(), media_type="application/json")


@router.post("/markets/{name}/curve", tags=["admin"])
def predict_curve(name: str, body: schemas.CurveAsk, service: ServiceDependency) -> schemas.Curve:
    """Return one customer's predicted demand and profit at each price. Nothing is stored."""
    return compute_curve(service.store, service.markets.get_market(name).get_model(), body)


@router.post("/markets/{name}/pause", tags=["admin"])
def pause_market(name: str, service: ServiceDependency) -> schemas.MarketStatus:
    """Quote the baseline price until the market is resumed. Applies to every replica and persists across restarts."""
    service.set_paused(name, paused=True)
    return get_market_status(name, service)


@router.post("/markets/{name}/resume", tags=["admin"])
def resume_market(name: str, service: ServiceDependency) -> schemas.MarketStatus:
    """Resume policy pricing in a paused market."""
    service.set_paused(name, paused=False)
    return get_market_status(name, service)


@router.post("/markets/{name}/alarms/{kind}/acknowledge", tags=["admin"])
def acknowledge_alarm(name: str, kind: schemas.AlarmKind, service: ServiceDependency) -> schemas.MarketStatus:
    """Accept the change that raised an alarm as real, and train on the data that the alarm excluded."""
    service.acknowledge_alarm(name, kind)
    return get_market_status(name, service)


@router.post("/customers/link", tags=["checkout"])
async def link_customer(body: schemas.LinkRequest, service: ServiceDependency) -> schemas.LinkResult:
    """Treat two ids as one customer in every market: one arm, one held price and one erasure. Idempotent."""
    return await service.link_customer(body)


@router.post("/customers/erase", tags=["admin"])
async def erase_customer(body: schemas.Erasure, service: ServiceDependency) -> schemas.Erased:
    """Remove a customer's id and covariates from the store and the models, in every market."""
    return schemas.Erased(quotes=await service.erasure_queue.erase_customer(body.customer_id))


@router.get("/config/versions", tags=["admin"])
def list_config_versions(
    service: ServiceDependency,
    limit: Annotated[int, Query(ge=1, le=MAX_VERSIONS)] = DEFAULT_VERSION_PAGE_SIZE,
    before: Annotated[
        int | None, Query(ge=0, le=MAX_VERSION_NUMBER, description="The `next` cursor of the previous page")
    ] = None,
) -> ConfigVersions:
    """Return the applied configs, newest first, each with its differences from the previous one."""
    return list_versions(service.store, limit, before)


@router.get("/clock", tags=["admin"])
def get_clock(service: ServiceDependency) -> schemas.ClockTime:
    """Return the time of the test clock, or 404 if the service uses the real clock."""
    return schemas.ClockTime(now=service.read_test_clock())


@router.post("/clock", tags=["admin"])
def advance_clock(body: schemas.ClockTime, service: ServiceDependency) -> schemas.ClockTime:
    """Move the test clock forward to `now`, and respond once expiry and training have caught up."""
    service.advance_clock(body.now)
    return get_clock(service)


@router.get("/metrics", tags=["admin"], response_class=MetricsResponse)
def get_metrics(request: Request) -> Response:
    """Return the metrics in the Prometheus text format."""
    return MetricsResponse(request.app.state.metrics.render_text())


@router.get("/healthz", tags=["health"], openapi_extra={"security": []})
async def check_liveness() -> dict[str, str]:
    """Return 200 while the process is running."""
    return {"status": "alive"}


@router.get("/readyz", tags=["health"], openapi_extra={"security": []})
async def check_readiness(service: ServiceDependency) -> dict[str, str]:
    """Return 200 while the store accepts writes, and 503 otherwise."""
    if not service.is_ready:
        raise UnavailableError("the store is not accepting writes; see the service log")
    return {"status": "ready"}
