"""The numba options that every kernel is compiled with."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def compile_kernel(function: FunctionT) -> FunctionT:
    """Compile `function` with numba, cached on disk and releasing the GIL, and keep its annotations for mypy."""
    dispatcher = numba.njit(cache=True, nogil=True, error_model="numpy", forceinline=True)(function)
    if not numba.config.DISABLE_JIT:
        # numba validates a cached kernel against its own file only, so after an upgrade it would keep running the old
        # code of the kernels and constants that it inlines. Its public hook for this is a process-wide setting.
        cache_file = dispatcher._cache._cache_file
        cache_file._source_stamp = cache_file._source_stamp, _hash_core_source()
    return cast(FunctionT, dispatcher)


@cache
def _hash_core_source() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
