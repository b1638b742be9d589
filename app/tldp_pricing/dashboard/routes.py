"""The routes that require authentication. They are synchronous, so they run in threads and do not block quoting."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import get_args

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from tldp_pricing.dashboard import (
    audit_page,
    item_pages,
    market_page,
    overview_page,
    quote_pages,
    report_page,
    what_if,
)
from tldp_pricing.dashboard.auth import SIGN_OUT_PATH, AuthenticatedRoute, delete_session_cookies
from tldp_pricing.dashboard.market_view import Context, MarketView, get_integer, get_search_text
from tldp_pricing.dashboard.rendering import build_market_url, render_page
from tldp_pricing.errors import AlarmNotFoundError, NotFoundError
from tldp_pricing.reporting.period_report import format_csv
from tldp_pricing.schemas import AlarmKind
from tldp_pricing.store.sessions import revoke_session

_PAGES: dict[str, tuple[str, Callable[[MarketView], Context]]] = {
    "": ("market.html", market_page.build_context),
    "report": ("report.html", report_page.build_context),
    "quotes": ("quotes.html", quote_pages.build_list_context),
    "quote": ("quote.html", quote_pages.build_quote_context),
    "items": ("items.html", item_pages.build_list_context),
    "item": ("item.html", item_pages.build_item_context),
    "groups": ("audit.html", audit_page.build_context),
    "history": ("sources.html", lambda _: {}),
    "what-if": ("what_if.html", what_if.build_context),
}
"""The template and context builder of each page of a market, by the last segment of its path."""
_CSV_HEADERS = {"content-disposition": 'attachment; filename="report.csv"', "cache-control": "no-store"}
_NOT_FOUND_MESSAGE = "There is no page at this address."

router = APIRouter(route_class=AuthenticatedRoute)


@router.get("/")
def show_overview(request: Request) -> Response:
    query = request.query_params
    context = overview_page.build_context(
        request.app.state.service, get_search_text(query), get_integer(query, "page") or 1
    )
    return render_page(request, "overview.html", context)


@router.get("/dashboard/search")
def show_search_results(request: Request) -> Response:
    text, is_admin = get_search_text(request.query_params, "q"), request.scope["role"] == "admin"
    context = quote_pages.build_search_context(request.app.state.service, text, includes_quotes=is_admin)
    return render_page(request, "search.html", context)


@router.get("/dashboard/markets/{name}")
def show_market(request: Request, name: str) -> Response:
    """Show the summary, unless the query has the parameters of the what-if form or of the price groups."""
    query = request.query_params
    has_what_if_input = any(key == "cost" or key.startswith("x.") for key in query)
    return show_market_page(request, name, "what-if" if has_what_if_input else "groups" if "by" in query else "")


@router.get("/dashboard/markets/{name}/report.csv")
def download_report(request: Request, name: str) -> Response:
    view = _load_view(request, name)
    return Response(format_csv(report_page.build_selected_report(view)), headers=_CSV_HEADERS, media_type="text/csv")


@router.get("/dashboard/markets/{name}/{page}")
def show_market_page(request: Request, name: str, page: str) -> Response:
    if page not in _PAGES:
        raise NotFoundError(_NOT_FOUND_MESSAGE)
    template_name, build_context = _PAGES[page]
    view = _load_view(request, name)
    return render_page(request, template_name, {"page": page} | view.build_context() | build_context(view))


@router.post("/dashboard/markets/{name}/pause")
def pause_market(request: Request, name: str) -> Response:
    request.app.state.service.set_paused(name, paused=True)
    return RedirectResponse(build_market_url(name), 303)


@router.post("/dashboard/markets/{name}/resume")
def resume_market(request: Request, name: str) -> Response:
    request.app.state.service.set_paused(name, paused=False)
    return RedirectResponse(build_market_url(name), 303)


@router.post("/dashboard/markets/{name}/acknowledge")
def acknowledge_alarm(request: Request, name: str, kind: str = "") -> Response:
    if kind not in get_args(AlarmKind):
        raise NotFoundError("There is no such alarm.")
    with suppress(AlarmNotFoundError):  # It has ended, or someone else has acknowledged it.
        request.app.state.service.acknowledge_alarm(name, kind)
    return RedirectResponse(build_market_url(name), 303)


@router.post(SIGN_OUT_PATH)
def delete_session(request: Request) -> Response:
    if session := request.scope.get("dashboard_session"):
        revoke = partial(revoke_session, session_id=session.id, expires_at=session.expires_at)
        request.app.state.service.writer.run_transaction(revoke)
    response = RedirectResponse("/", 303)
    delete_session_cookies(request, response)
    return response


@router.get("/dashboard")
@router.get("/dashboard/{subpath:path}")
def handle_unknown_path(subpath: str = "") -> Response:
    if subpath:
        raise NotFoundError(_NOT_FOUND_MESSAGE)
    return RedirectResponse("/", 303)


def _load_view(request: Request, market_name: str) -> MarketView:
    is_admin = request.scope["role"] == "admin"
    try:
        return MarketView.load_market(request.app.state.service, market_name, request.query_params, is_admin=is_admin)
    except NotFoundError:
        raise NotFoundError("There is no market with this name. It may have been renamed or removed.") from None
