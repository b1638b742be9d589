"""Training of the models that a config needs: once for identical new markets, and on several cores."""

import os
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from tldp_pricing.markets.definitions import MarketDefinition
from tldp_pricing.markets.state import MarketState
from tldp_pricing.store.database import Store
from tldp_pricing.training.jobs import TrainingResult, train_model
from tldp_pricing.training.sources import StoredSource
from tldp_pricing.training.worker_process import map_in_processes

_CORE_COUNT = min(os.cpu_count() or 1, 8)
_MIN_PROCESS_TASKS = 32
"""A small fit mostly holds the GIL. From this many, child processes save more time than their start takes."""
_MAX_PROCESS_SOURCE_BYTES = 2**20
"""Larger sources are trained in threads, which share them instead of copying them for every market."""


class TrainingTask(NamedTuple):
    """The arguments of `train_model`. `market_id` is None for a new market."""

    market_id: int | None
    state: MarketState
    market: MarketDefinition
    stored_sources: list[StoredSource]


def train_models(store: Store, tasks: Mapping[str, TrainingTask]) -> dict[str, TrainingResult]:
    """Return the result of each of `tasks`, under the same market name."""
    keys = {name: _compute_task_key(task) for name, task in tasks.items()}
    distinct_tasks = {keys[name]: task for name, task in tasks.items()}
    # Concurrent first imports of a policy's libraries can deadlock, so one market per policy is trained serially.
    serial_keys = {task.market.policy: key for key, task in distinct_tasks.items()}.values()
    results = {key: _run_task(store, distinct_tasks.pop(key)) for key in serial_keys}
    results.update(zip(distinct_tasks, _run_concurrently(store, list(distinct_tasks.values())), strict=True))
    return {name: results[key] for name, key in keys.items()}


def _compute_task_key(task: TrainingTask) -> Hashable:
    """A new market has no quotes, so its model depends only on its definition and its sources."""
    return task.market_id or (
        task.market.model_dump_json(),
        *(source.metadata.model_dump_json() for source in task.stored_sources),
    )


def _run_task(store: Store, task: TrainingTask) -> TrainingResult:
    return train_model(store, task.market_id or 0, task.state, task.market, task.stored_sources)


def _run_concurrently(store: Store, tasks: Sequence[TrainingTask]) -> list[TrainingResult]:
    source_byte_counts = [sum(len(source.data) for source in task.stored_sources) for task in tasks]
    if _CORE_COUNT > 1 and len(tasks) >= _MIN_PROCESS_TASKS and max(source_byte_counts) <= _MAX_PROCESS_SOURCE_BYTES:
        return map_in_processes(_run_task, store, tasks, _CORE_COUNT)
    with ThreadPoolExecutor(_CORE_COUNT) as pool:
        return list(pool.map(partial(_run_task, store), tasks))
