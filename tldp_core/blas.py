"""The limit on BLAS threads during a fit, so that its result does not depend on the number of cores."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import scipy.linalg  # noqa: F401  # The controller finds only the BLAS libraries that are already loaded.
from threadpoolctl import ThreadpoolController

_THREAD_POOLS = ThreadpoolController()
_lock, _active_limit = threading.Lock(), ExitStack()
_holder_count = 0


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Use one BLAS thread. The limit is global to the process, so it lasts until the last concurrent holder exits."""
    global _holder_count
    with _lock:
        if not _holder_count:
            _active_limit.enter_context(_THREAD_POOLS.limit(limits=1))
        _holder_count += 1
    try:
        yield
    finally:
        with _lock:
            _holder_count -= 1
            if not _holder_count:
                _active_limit.close()
