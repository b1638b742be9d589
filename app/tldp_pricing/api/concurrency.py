"""Limits on concurrent slow requests, which wait here instead of in the thread pool that a pause also needs."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import Depends, Request

from tldp_pricing.quotes.gil import shorten_switch_interval

_MAX_TRAINING_REQUESTS = 8
_TRAINING_PATH_SUFFIXES = ("/acknowledge", "/clock")
"""These POST routes wait for training."""
_REPORT_PATH_SUFFIXES = ("/report", "/audit", "/quotes", "/items")
"""These GET routes, and the dashboard's pages, can use the CPU for long."""


class ConcurrencyLimiter:
    """Serves one report at a time. Reports share the GIL, so running several would not finish them sooner."""

    def __init__(self) -> None:
        self._report_lock = asyncio.Lock()
        self._training_semaphore = asyncio.Semaphore(_MAX_TRAINING_REQUESTS)
        self.dependency = Depends(self._limit_request, scope="function")

    async def _limit_request(self, request: Request) -> AsyncIterator[None]:
        route_path = request.scope["route"].path
        is_page = route_path == "/" or route_path.startswith("/dashboard/markets/")
        if request.method == "GET" and (is_page or route_path.endswith(_REPORT_PATH_SUFFIXES)):
            async with self._report_lock:
                with shorten_switch_interval():
                    yield
        elif request.method == "POST" and route_path.endswith(_TRAINING_PATH_SUFFIXES):
            async with self._training_semaphore:
                yield
        else:
            yield
