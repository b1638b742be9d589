"""Imported once by the fork server. It must start no thread, because only the calling thread survives a fork."""

import gc
from importlib import import_module

from numba.core.registry import cpu_target

MODULE_NAMES = (
    "alembic.command",
    "psycopg",
    "pytest",  # multiprocessing imports the caller's main script in each child.
    "sqlalchemy.dialects.postgresql",
    "sqlalchemy.dialects.sqlite",
    "tldp_pricing.api.server",
    "tldp_pricing.cli.main",
    "uvloop",
)

gc.disable()
for module_name in MODULE_NAMES:
    import_module(module_name)
cpu_target.target_context.refresh()  # numba otherwise loads its implementations with the first kernel.
gc.freeze()
gc.enable()
