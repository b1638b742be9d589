"""Detection of deleted values in the unallocated space of a SQLite file's b-tree pages.

`secure_delete` zeroes a deleted cell, but not the stale copies that an earlier page rebalancing left behind.

The scan runs this module as a script, because it would hold the GIL, and because a process that closes any descriptor
of the database file loses all of SQLite's POSIX locks on it. The module therefore imports only the standard library.
"""

import json
import mmap
import os
import struct
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

# See https://www.sqlite.org/fileformat2.html#b_tree_pages
_HEADER_BYTES_BY_PAGE_TYPE = {2: 12, 5: 12, 10: 8, 13: 8}
PAGE_HEADER = struct.Struct(">BxxHH")
"""The page type, the cell count and the offset of the cell content area."""
_CELL_POINTER_BYTES = 2
_MAX_PAGE_BYTES = 2**16
_NICE_INCREMENT = 10


def find_stale_pages(path: Path, page_size: int, values: Collection[str]) -> list[int]:
    """Return the offsets of the pages of the file `path` that have one of `values` in their unallocated space.

    A value that also occurs in a stored row, for example as part of a longer id, cannot be removed and is ignored.
    Raises `CalledProcessError` or `OSError` if the scan fails.
    """
    command = [sys.executable, "-I", "-S", __file__, str(path), str(page_size)]
    result = subprocess.run(command, input=json.dumps(list(values)), capture_output=True, check=True, text=True)
    return sorted(map(int, result.stdout.split()))


def find_unallocated_range(page_header: bytes) -> range:
    """Return the offsets between a page's cell pointers and its cells. It is empty for any other type of page."""
    page_type, cell_count, content_offset = PAGE_HEADER.unpack(page_header)
    if page_type not in _HEADER_BYTES_BY_PAGE_TYPE:
        return range(0)
    start = _HEADER_BYTES_BY_PAGE_TYPE[page_type] + _CELL_POINTER_BYTES * cell_count
    return range(start, content_offset or _MAX_PAGE_BYTES)


def _find_value(content: mmap.mmap, page_size: int, value: bytes) -> set[int]:
    page_offsets, offset = set(), page_size - 1  # The first page contains only the file header and the schema.
    while (offset := content.find(value, offset + 1)) >= 0:
        page_offset = offset - offset % page_size
        if offset - page_offset not in find_unallocated_range(content[page_offset : page_offset + PAGE_HEADER.size]):
            return set()
        page_offsets.add(page_offset)
    return page_offsets


def _scan_file(path: Path, page_size: int, values: list[str]) -> set[int]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return {offset for value in values for offset in _find_value(content, page_size, value.encode())}


if __name__ == "__main__":
    if os.name == "posix":
        os.nice(_NICE_INCREMENT)
    print(*_scan_file(Path(sys.argv[1]), int(sys.argv[2]), json.load(sys.stdin)))
