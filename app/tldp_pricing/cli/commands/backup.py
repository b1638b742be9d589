"""The `tldp backup` command."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from tldp_pricing.cli.database import DEFAULT_CONFIG_PATH, ConfigOption, StoreOption, resolve_database_url
from tldp_pricing.cli.output_files import exit_on_termination


def run_command(
    file: Annotated[Path, typer.Argument(help="The output file, which must not exist.")],
    database: StoreOption = None,
    config: ConfigOption = DEFAULT_CONFIG_PATH,
) -> None:
    """Copy a SQLite store and verify the copy. The service may be running.

    The copy is itself a store: to restore it, back it up to a new file and serve that.
    """
    from tldp_pricing.store.backup import create_backup
    from tldp_pricing.store.database import Store

    database_url = resolve_database_url(database, config)
    with exit_on_termination(), closing(Store(database_url, is_read_only=True)) as store:
        quote_count = create_backup(store, file)
    print(f"{file}: {quote_count:,} quotes, {file.stat().st_size / 1e6:,.1f} MB, checked")
