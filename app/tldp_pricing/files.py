"""Atomic creation of output files."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PRIVATE_FILE_MODE = 0o600
"""Owner-only permissions, for every file that may contain customer data."""


@contextmanager
def write_atomically(path: Path, *, overwrite: bool = False, is_private: bool = True) -> Iterator[Path]:
    """Yield the path of an empty temporary file, which is synced and moved to `path` if the block succeeds.

    The temporary file is in an owner-only directory next to `path`. The caller may put intermediate files there; the
    directory is always deleted. The result has `PRIVATE_FILE_MODE` if `is_private`, and otherwise follows the umask.

    Raises:
        FileExistsError: `path` exists at the end of the block, and `overwrite` is False.
        OSError: The file cannot be written. The exception's `filename` is `path`.
    """
    try:
        with tempfile.TemporaryDirectory(prefix=".tldp-", dir=path.parent) as temporary_directory:
            temporary_path = Path(temporary_directory, "output")
            temporary_path.touch(PRIVATE_FILE_MODE if is_private else 0o666)
            yield temporary_path
            _sync_path(temporary_path, os.O_RDWR)
            if overwrite:
                temporary_path.replace(path)
            else:
                _move_without_overwrite(temporary_path, path)
        if os.name == "posix":
            _sync_path(path.parent, os.O_RDONLY)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def _move_without_overwrite(source_path: Path, target_path: Path) -> None:
    try:
        os.link(source_path, target_path)  # Unlike a rename, this fails atomically if the target exists.
    except OSError:
        if os.path.lexists(target_path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from None
        source_path.rename(target_path)  # FAT and some network file systems have no hard links.


def _sync_path(path: Path, open_flags: int) -> None:
    descriptor = os.open(path, open_flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
