"""The `tldp demo` command."""

import gc
from typing import Annotated

import typer

_STARTUP_GC_THRESHOLD = 1_000_000
"""Startup creates little garbage, so collections are deferred. The server sets its own threshold when it is ready."""


def run_command(port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8000) -> None:
    """Serve a fictional shop with simulated customers and a dashboard."""
    print("Starting the demo. The first start compiles the pricing kernels, which can take a minute.", flush=True)
    gc.set_threshold(_STARTUP_GC_THRESHOLD)
    from tldp_pricing.demo import run_demo

    run_demo(port)
