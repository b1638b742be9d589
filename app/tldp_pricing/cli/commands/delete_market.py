"""The `tldp delete-market` command."""

from contextlib import closing
from typing import Annotated

import typer

from tldp_pricing.cli.database import DEFAULT_CONFIG_PATH, ConfigOption, StoreOption, resolve_database_url


def run_command(
    name: Annotated[str, typer.Argument(help="A market that is no longer in the applied config.")],
    database: StoreOption = None,
    config: ConfigOption = DEFAULT_CONFIG_PATH,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
) -> None:
    """Delete a removed market's quotes, source rows and model. The service may be running."""
    from tldp_pricing.rollout.market_deletion import delete_market, find_deletable_market
    from tldp_pricing.store.database import Store
    from tldp_pricing.store.writer import Writer

    store = Store(resolve_database_url(database, config))
    store.check_exists()
    store.migrate_schema()
    with store.begin_read() as connection:
        find_deletable_market(connection, name)
    if not yes:
        typer.confirm(f"Permanently delete market {name!r} and all of its data from {store.display_url}?", abort=True)
    with closing(Writer(store)) as writer:
        quote_count = delete_market(store, writer, name)
        print(f"Deleted market {name!r} and its {quote_count:,} quotes. Existing backups and exports are unchanged.")
        writer.truncate_wal()
