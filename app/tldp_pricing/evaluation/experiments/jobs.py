"""Parallel execution of seeded runs, with a progress bar and a disk cache from which an interrupted command resumes."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import joblib
from rich.console import Console
from rich.progress import track

ResultT = TypeVar("ResultT")
_TEMPORARY_CACHE_DIRECTORY = Path(".tldp-runs")


@dataclass(frozen=True)
class JobRunner:
    """Runs jobs in worker processes and caches their results.

    Attributes:
        worker_count: The number of processes. None means one per core.
        cache_directory: A persistent cache. With None, results are cached only until `run_jobs` succeeds.
    """

    worker_count: int | None = None
    cache_directory: Path | None = None

    def run_jobs(self, function: Callable[..., ResultT], job_arguments: Sequence[tuple[Any, ...]]) -> list[ResultT]:
        """Return `function` applied to each tuple in `job_arguments`. The tuple is the cache key of its result."""
        if self.cache_directory:
            directory = self.cache_directory / version("tldp-pricing")
        else:
            directory = _TEMPORARY_CACHE_DIRECTORY / str(joblib.hash(job_arguments))
        cached_function = joblib.Memory(directory, verbose=0).cache(function)
        worker_count = min(self.worker_count or joblib.cpu_count(), len(job_arguments))
        pending_results = joblib.Parallel(worker_count, return_as="generator")(
            joblib.delayed(cached_function)(*arguments) for arguments in job_arguments
        )
        console = Console(stderr=True)
        results = list(
            track(pending_results, "Running", len(job_arguments), console=console, disable=not console.is_terminal)
        )
        if not self.cache_directory:
            has_other_caches = len(list(_TEMPORARY_CACHE_DIRECTORY.iterdir())) > 1
            shutil.rmtree(directory if has_other_caches else _TEMPORARY_CACHE_DIRECTORY)
        return results
