"""Authentication and CSRF protection. Every dashboard route except sign-in is an `AuthenticatedRoute`."""

import time
from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import parse_qsl, quote

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute

from tldp_pricing.dashboard import sessions
from tldp_pricing.dashboard.rendering import build_market_url, render_page
from tldp_pricing.errors import ForbiddenError, TldpError
from tldp_pricing.store.sessions import is_session_revoked

_API_KEY_MESSAGE = "That key is for checkouts. Use the admin key or the read key."
_INVALID_KEY_MESSAGE = "That key is not correct."
_FAILED_ACTION_TITLES = {"pause": "Not paused", "resume": "Not resumed", "acknowledge": "Not acknowledged"}
_ERROR_TITLES = {403: "Not allowed", 404: "Not found", 503: "Try again shortly"}
SIGN_OUT_PATH = "/dashboard/sign-out"


class PageRoute(APIRoute):
    """A route that rejects cross-site POST requests and renders a `TldpError` as an HTML page."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        call_endpoint = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            try:
                if request.method == "POST" and _is_cross_site(request):
                    raise ForbiddenError("Cross-site POST requests are forbidden. Submit the form from the dashboard.")
                return await run_in_threadpool(self.check_access, request) or await call_endpoint(request)
            except TldpError as error:
                title = _get_failure_title(request) or _ERROR_TITLES.get(error.status_code, "Something is wrong")
                context = {"title": title, "detail": str(error)}
                return render_page(request, "error.html", context, error.status_code)

        return handle_request

    def check_access(self, request: Request) -> Response | None:
        """Return the response that denies `request`, or None if it is authorized."""
        return None


class AuthenticatedRoute(PageRoute):
    """A route that requires the admin role, or the reader role for a GET request or a sign-out.

    The role comes from the bearer key or the session cookie, and is stored in `scope["role"]`.
    """

    def check_access(self, request: Request) -> Response | None:
        role = request.scope["role"]
        if role != "admin":
            role = request.scope["role"] = _find_session_role(request) or role
        if role == "admin" or (role == "reader" and (request.method == "GET" or self.path == SIGN_OUT_PATH)):
            return None
        if role == "reader":
            raise ForbiddenError("You have read-only access. Sign in with the admin key to change a market.")
        if title := _get_failure_title(request):
            message = f"{title}, because you are no longer signed in. Sign in and try again."
            return _render_sign_in_form(request, role, build_market_url(request.path_params["name"]), message)
        next_url = f"{quote(request.scope['path'])}?{request.scope['query_string'].decode('latin-1')}".rstrip("?")
        return _render_sign_in_form(request, role, next_url if request.method == "GET" else "/")


router = APIRouter(route_class=PageRoute)


@router.post("/dashboard/sign-in")
async def create_session(request: Request) -> Response:
    """Set the session cookie and redirect to the form's `next_url`, if the form's `key` is the admin or read key."""
    # Decoding and encoding as Latin-1 preserves the bytes that the browser sent.
    form = dict(parse_qsl((await request.body()).decode("latin-1"), encoding="latin-1"))
    keys, next_url = request.app.state.keys, form.get("next_url", "/")
    next_url = next_url if next_url.startswith(("/dashboard/", "/?")) else "/"
    role = keys.get_role(form.get("key", "").encode("latin-1").strip())
    if not (key_digest := _get_session_digests(request).get(role)):
        return _render_sign_in_form(request, role, next_url, _INVALID_KEY_MESSAGE)
    response = RedirectResponse(next_url, 303)
    delete_session_cookies(request, response, except_role=role)
    response.set_cookie(
        sessions.get_cookie_name(key_digest),
        sessions.create_token(key_digest, time.time()),
        max_age=sessions.LIFETIME_SECONDS,
        httponly=True,
        samesite="lax",
        # TLS terminates at a proxy, so the Origin header has the browser's scheme and the request URL does not.
        secure=request.headers.get("origin", "").startswith("https:"),
    )
    return response


@router.get("/dashboard/sign-in")
def redirect_to_overview() -> Response:
    """Handle a GET of the form's action URL, which stays in the address bar after a failed sign-in."""
    return RedirectResponse("/", 303)


def _get_session_digests(request: Request) -> dict[str, bytes | None]:
    """Return the digest of the key that signs each role's sessions. The signature therefore determines the role."""
    keys = request.app.state.keys
    return {"admin": keys.admin_digest, "reader": keys.read_digest}


def delete_session_cookies(request: Request, response: Response, except_role: str = "") -> None:
    """Make `response` delete the session cookies in `request`, other than that of `except_role`."""
    for role, key_digest in _get_session_digests(request).items():
        if key_digest and role != except_role and (name := sessions.get_cookie_name(key_digest)) in request.cookies:
            response.delete_cookie(name)


def _find_session_role(request: Request) -> str | None:
    """Return the role of a valid session cookie, and store its session in `scope["dashboard_session"]`."""
    for role, key_digest in _get_session_digests(request).items():
        if not key_digest:
            continue
        token = request.cookies.get(sessions.get_cookie_name(key_digest), "")
        if session := sessions.verify_token(key_digest, token, time.time()):
            with request.app.state.service.store.begin_read() as connection:
                if not is_session_revoked(connection, session.id):
                    request.scope["dashboard_session"] = session
                    return role
    return None


def _get_failure_title(request: Request) -> str | None:
    return _FAILED_ACTION_TITLES.get(request.scope["path"].rpartition("/")[2]) if request.method == "POST" else None


def _render_sign_in_form(request: Request, role: str, next_url: str, error_message: str = "") -> Response:
    has_api_key = role == "checkout"
    context = {"next_url": next_url, "error_message": _API_KEY_MESSAGE if has_api_key else error_message}
    return render_page(request, "sign_in.html", context, 403 if has_api_key else 401)


def _is_cross_site(request: Request) -> bool:
    """Check Sec-Fetch-Site, then Origin. Browsers send at least one with a form, and scripts can set neither."""
    if fetch_site := request.headers.get("sec-fetch-site"):
        return fetch_site != "same-origin"
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
