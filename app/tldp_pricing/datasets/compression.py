"""Decompresses a text file, with a limit on the decompressed size."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from tldp_pricing.datasets import file_limits
from tldp_pricing.errors import TldpError

SIGNATURE_BYTES = 10
_CHUNK_BYTES = 2**24
_ZSTANDARD_SIGNATURE = b"\x28\xb5\x2f\xfd"
_BINARY_CONTENT_PATTERN = rb"(?s)PAR1|PK\x03\x04|\x1f\x8b|.{257}ustar[\0 ]"
"""Matches the start of a Parquet, zip, gzip or tar file."""
_DECOMPRESSION_ERRORS = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)

_Opener = Callable[[Path], AbstractContextManager[Any]]
_OPENERS_BY_SIGNATURE: dict[bytes, _Opener] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
}


def decompress_file(path: Path, signature: bytes) -> bytes | None:
    """Return the decompressed content of `path`, which starts with `signature`, or None if it is not compressed.

    Raises TldpError if the file is corrupt, does not contain text, or decompresses to more than `MAX_FILE_BYTES`.
    """
    if (open_stream := _select_opener(path, signature)) is None:
        return None
    chunks, byte_count = [], 0
    try:
        with open_stream(path) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                if (byte_count := byte_count + len(chunk)) > file_limits.MAX_FILE_BYTES:
                    raise file_limits.build_size_error(f"{file_limits.MAX_FILE_BYTES >> 30} GB after decompression")
                chunks.append(chunk)
    except _DECOMPRESSION_ERRORS as error:
        raise TldpError(f"cannot be decompressed ({error}); export it again") from None
    if chunks and re.match(_BINARY_CONTENT_PATTERN, chunks[0]):
        raise TldpError("the compressed content is not CSV or TSV text; extract it first")
    return b"".join(chunks)


def _select_opener(path: Path, signature: bytes) -> _Opener | None:
    if signature.startswith(_ZSTANDARD_SIGNATURE):
        raise TldpError("Zstandard compression is unsupported; use gzip, bzip2, xz or zip")
    # An xlsx workbook is also a zip archive, so the signature alone is insufficient.
    if signature.startswith(b"PK") and path.suffix.lower() == ".zip":
        return _open_zip_member
    return next((opener for pattern, opener in _OPENERS_BY_SIGNATURE.items() if re.match(pattern, signature)), None)


@contextmanager
def _open_zip_member(path: Path) -> Iterator[Any]:
    with zipfile.ZipFile(path) as archive:
        # macOS adds hidden metadata files to an archive.
        members = [
            member
            for member in archive.infolist()
            if not member.is_dir() and not PurePosixPath(member.filename).name.startswith(".")
        ]
        if len(members) != 1:
            raise TldpError(f"the zip archive contains {len(members):,} files instead of 1; extract it and use a glob")
        with archive.open(members[0]) as stream:
            yield stream
