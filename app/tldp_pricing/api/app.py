"""The ASGI application."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from importlib.metadata import version

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tldp_pricing import dashboard
from tldp_pricing.api import inventory_routes, routes
from tldp_pricing.api.auth import ApiKeys
from tldp_pricing.api.concurrency import ConcurrencyLimiter
from tldp_pricing.api.error_handlers import build_error_response, convert_request_validation_error
from tldp_pricing.api.metrics import Metrics
from tldp_pricing.api.middleware import RequestMiddleware
from tldp_pricing.api.openapi import PROBLEM_RESPONSES, PricingApi
from tldp_pricing.api.query_parameters import reject_unknown_parameters
from tldp_pricing.errors import TldpError
from tldp_pricing.service import Service


def create_app(open_service: Callable[[], AbstractContextManager[Service]], keys: ApiKeys) -> RequestMiddleware:
    """Return the ASGI application. It enters `open_service()` for its lifespan, and authenticates with `keys`."""

    @asynccontextmanager
    async def manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
        with open_service() as service:
            app.state.service, app.state.metrics = service, Metrics(service)
            yield

    async def handle_error(request: Request, error: Exception) -> Response:
        if isinstance(error, RequestValidationError):
            error = convert_request_validation_error(error, request.scope["route"])
        return build_error_response(error)

    app = PricingApi(
        title="tldp-pricing",
        summary="Request a price and report its outcome; the service trains on the feedback.",
        version=version("tldp-pricing"),
        lifespan=manage_lifespan,
        docs_url=None,  # Swagger UI and ReDoc both load scripts from a third-party site.
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys((TldpError, RequestValidationError, HTTPException, Exception), handle_error),
    )
    app.state.keys = keys
    limiter = ConcurrencyLimiter()
    for router in (routes.router, inventory_routes.router):
        app.include_router(
            router, dependencies=[Depends(reject_unknown_parameters), limiter.dependency], responses=PROBLEM_RESPONSES
        )
    app.include_router(dashboard.router, dependencies=[limiter.dependency])
    return RequestMiddleware(app, keys)
