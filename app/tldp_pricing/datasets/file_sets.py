"""Expands a source's `path`, if it is a glob or a directory, to the files that it denotes."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from tldp_pricing.datasets.file_limits import MAX_FILE_COUNT
from tldp_pricing.datasets.parquet import PARQUET_SIGNATURE
from tldp_pricing.errors import TldpError

_NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"
_AUXILIARY_NAME_PATTERN = re.compile(r"\.|~\$|_[^=]*$")
"""Matches hidden files, spreadsheet lock files and the markers of export jobs, such as _SUCCESS and _temporary."""


class MemberFile(NamedTuple):
    """One file of a set. `name` is its POSIX path relative to the directory, or to the fixed prefix of the glob."""

    path: Path
    name: str

    @property
    def partition_values(self) -> dict[str, str | None]:
        """The value of each hive partition, which is a directory named KEY=VALUE, by key."""
        pairs = (directory.partition("=") for directory in self.name.split("/")[:-1])
        return {
            unquote(key): None if value == _NULL_PARTITION_VALUE else unquote(value)
            for key, separator, value in pairs
            if key and separator
        }


def is_file_set(path: Path) -> bool:
    """Return True if `path` is a directory or a glob. An existing file is never a glob, whatever its name."""
    return path.is_dir() or (not path.exists() and bool(re.search(r"[*?[]", _split_glob(path)[1])))


def list_member_files(path: Path) -> list[MemberFile]:
    """Return the files of the directory or glob `path`, sorted by name.

    Raises TldpError if there are none, or more than `MAX_FILE_COUNT`.
    """
    root, pattern = (path, "") if path.is_dir() else _split_glob(path)
    members: dict[Path, MemberFile] = {}
    for file_path in _find_matches(root, pattern) if pattern else _find_parquet_files(root):
        name = os.fsencode(file_path.relative_to(root).as_posix()).decode(errors="backslashreplace")
        # The key is the resolved path, so that a symbolic link does not duplicate rows.
        members.setdefault(Path(os.path.realpath(file_path)), MemberFile(file_path, name))
        if len(members) > MAX_FILE_COUNT:
            raise TldpError(f"exceeds the limit of {MAX_FILE_COUNT:,} files; select fewer files, or merge them")
    if not members:
        raise TldpError(
            "no file matches the glob; check the path"
            if pattern
            else "the directory contains no Parquet file; for other formats, use a glob such as *.csv"
        )
    return sorted(members.values(), key=lambda member: member.name)


def _split_glob(path: Path) -> tuple[Path, str]:
    """Return the deepest existing directory of `path`, whose name may contain glob characters, and the remainder."""
    root = next((parent for parent in path.parents if parent.is_dir()), path.parent)
    return root, str(path.relative_to(root))


def _find_matches(root: Path, pattern: str) -> Iterator[Path]:
    explicit_names = Path(pattern).parts
    # `Path.glob` omits files for a trailing ** before Python 3.13.
    for match in sorted(glob.iglob(pattern, root_dir=root, recursive=True)):  # noqa: PTH207
        if not any(_AUXILIARY_NAME_PATTERN.match(name) and name not in explicit_names for name in Path(match).parts):
            yield from _find_parquet_files(root / match) if (root / match).is_dir() else [root / match]


def _find_parquet_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (resolved := directory.resolve()) in ancestors:
        return
    if (directory / "_delta_log").exists():
        raise TldpError(f"{directory.name!r} is a Delta table, whose files include deleted rows; export it as Parquet")
    for path in sorted(directory.iterdir()):
        if _AUXILIARY_NAME_PATTERN.match(path.name):
            continue
        if path.is_dir():
            yield from _find_parquet_files(path, (*ancestors, resolved))
        elif path.suffix.lower() == ".parquet" or (path.is_file() and _has_parquet_signature(path)):
            yield path


def _has_parquet_signature(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(PARQUET_SIGNATURE)) == PARQUET_SIGNATURE
