"""Template rendering. The Content-Security-Policy allows only the inlined stylesheet and script."""

import hashlib
from base64 import b64encode
from collections.abc import Mapping
from importlib.resources import files
from urllib.parse import quote, urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from markupsafe import Markup

from tldp_pricing import charts
from tldp_pricing.config.text import format_level
from tldp_pricing.dashboard import formatting
from tldp_pricing.dashboard.alarm_messages import ALARM_LABELS


def _read_static_file(filename: str) -> Markup:
    return Markup(files(__package__).joinpath("static", filename).read_text(encoding="utf-8"))


def _compute_csp_hash(source: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def build_market_url(market_name: str, page: str = "", /, **parameters: object) -> str:
    """Return the URL of `page` of `market_name`, with the non-empty `parameters` as its query."""
    query = urlencode({name: value for name, value in parameters.items() if value})
    return f"/dashboard/markets/{quote(market_name, safe='')}{'/' * bool(page)}{page}{'?' * bool(query)}{query}"


@pass_context
def _format_money(context: Context, amount: float | None, sign: str = "") -> str:
    return formatting.format_money(amount, sign, context["currency"])


_STYLESHEET = charts.CSS + _read_static_file("dashboard.css")
_SCRIPT = _read_static_file("auto_refresh.js") + _read_static_file("navigation.js")
_RESPONSE_HEADERS = {
    "content-security-policy": (
        f"default-src 'none'; style-src {_compute_csp_hash(_STYLESHEET)}; script-src {_compute_csp_hash(_SCRIPT)}; "
        "img-src data:; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "cache-control": "no-store",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}
_HEADERS_BY_STATUS_CODE = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}

_ENVIRONMENT = Environment(
    loader=PackageLoader("tldp_pricing.dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_ENVIRONMENT.globals.update(
    stylesheet=_STYLESHEET, script=_SCRIPT, logo=_read_static_file("logo.svg"), ALARM_LABELS=ALARM_LABELS
)
_ENVIRONMENT.filters.update(
    build_market_url=build_market_url,
    format_amount=formatting.format_amount,
    format_count=formatting.format_count,
    format_code_spans=formatting.format_code_spans,
    format_group=formatting.format_group,
    format_units=formatting.format_units,
    format_level=format_level,
    format_money=_format_money,
    format_market_money=formatting.format_money,
    format_time=formatting.format_time,
    format_timezone=formatting.format_timezone,
    format_percent=formatting.format_percent,
    format_price=formatting.format_price,
    format_relative_lift=formatting.format_relative_lift,
)


def render_page(
    request: Request, template_name: str, context: Mapping[str, object], status_code: int = 200
) -> HTMLResponse:
    """Render `template_name` with the variables in `context`, and add the security headers."""
    keys = request.app.state.keys
    html = _ENVIRONMENT.get_template(template_name).render(
        context,
        has_admin_key=bool(keys.admin_digest),
        has_read_key=bool(keys.read_digest),
        is_read_only=request.scope["role"] != "admin",
        has_session="dashboard_session" in request.scope,
        query=request.query_params,
    )
    return HTMLResponse(html, status_code, _RESPONSE_HEADERS | _HEADERS_BY_STATUS_CODE.get(status_code, {}))
