"""The dashboard: server-rendered pages that make no external request."""

from fastapi import APIRouter

from tldp_pricing.dashboard import auth, routes

router = APIRouter(include_in_schema=False)
router.include_router(auth.router)
router.include_router(routes.router)

__all__ = ["router"]
