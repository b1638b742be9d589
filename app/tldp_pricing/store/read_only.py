"""Read access to a store of this or an earlier release, for commands that must not modify it."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import sqlalchemy as sa

from tldp_pricing.errors import TldpError
from tldp_pricing.store.backup import create_backup
from tldp_pricing.store.database import Store
from tldp_pricing.store.migration import SCHEMA_REVISION, build_unknown_revision_error


@contextmanager
def open_read_only_store(url: str, temporary_parent: Path) -> Iterator[Store]:
    """Yield the store at `url` in the current schema, without modifying it.

    A SQLite store of an earlier release is copied to an owner-only directory in `temporary_parent`, and the copy is
    migrated. Raises `TldpError` if `url` is not a store, is corrupt, has a newer schema, or is PostgreSQL with an
    older schema.
    """
    with closing(Store(url, is_read_only=True)) as store:
        revision = store.read_revision()
        if revision == SCHEMA_REVISION:
            store.check_integrity()
            yield store
            return
        if revision > SCHEMA_REVISION:
            raise build_unknown_revision_error(revision)
        if store.is_postgresql:
            raise TldpError(
                f"the store {store.display_url} has schema revision {revision}, and this command reads only "
                f"{SCHEMA_REVISION} and never migrates. Upgrade the store by starting this release's `tldp serve` on "
                "it, or run the command with the release that serves it."
            )
        with tempfile.TemporaryDirectory(prefix=".tldp-", dir=temporary_parent) as temporary_directory:
            copy_path = Path(temporary_directory, "tldp.db")
            create_backup(store, copy_path)
            with closing(Store(sa.URL.create("sqlite", database=str(copy_path)).render_as_string())) as store_copy:
                store_copy.migrate_schema()
                yield store_copy
