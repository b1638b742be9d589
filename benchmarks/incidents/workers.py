"""The command-line options, worker processes and temporary directories of the incident and false alarm benchmarks."""

import argparse
import logging
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path

_MEMORY_DIRECTORY = Path("/dev/shm")


def create_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="select the runs whose name contains a NAME")
    parser.add_argument("--traffic", nargs="+", type=int, help="select these traffic levels, in quotes per day")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="the number of worker processes")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def is_selected(arguments: argparse.Namespace, name: str, quotes_per_day: int) -> bool:
    """Return True if the filters in `arguments` select the run."""
    has_name = not arguments.names or any(substring in name for substring in arguments.names)
    return has_name and (not arguments.traffic or quotes_per_day in arguments.traffic)


@contextmanager
def create_pool(job_count: int) -> Iterator[ProcessPoolExecutor]:
    """Yield `job_count` workers that use one BLAS thread and log only exceptions. Exiting cancels pending tasks."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    pool = ProcessPoolExecutor(job_count, multiprocessing.get_context("spawn"), _configure_logging)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def run_tasks(pool: ProcessPoolExecutor, tasks) -> Iterator:
    """Yield the result of each of `tasks` as it finishes."""
    for future in as_completed([pool.submit(task) for task in tasks]):
        yield future.result()


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a directory that is in memory if possible, so that commits do not wait for a disk."""
    with tempfile.TemporaryDirectory(dir=_MEMORY_DIRECTORY if _MEMORY_DIRECTORY.is_dir() else None) as directory:
        yield Path(directory)


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: bool(record.exc_info))
    logging.basicConfig(handlers=[handler])
