"""Application of configs to a SQLite store, without a server."""

from contextlib import closing
from functools import partial
from pathlib import Path

from tldp_pricing.config import parse_config
from tldp_pricing.markets.definitions import read_market_definition
from tldp_pricing.markets.state import MarketState
from tldp_pricing.rollout.config_plan import build_plan
from tldp_pricing.rollout.plan_commit import apply_plan
from tldp_pricing.store import markets
from tldp_pricing.store.database import Store
from tldp_pricing.store.writer import Writer
from tldp_pricing.training.item_import import import_remaining_batches
from tldp_pricing.training.sources import read_metadata

RELEASE_DIRECTORY = Path(__file__).parents[1] / "releases" / "0.1.0"


def open_store(directory):
    store = Store(f"sqlite:///{directory / 'tldp.db'}")
    store.migrate_schema()
    return store


def apply_config(store, config, plan_builder=build_plan):
    with closing(Writer(store)) as writer:
        for item_import in writer.run_transaction(partial(apply_plan, plan=plan_builder(store, config))):
            import_remaining_batches(writer, item_import)


def read_stored_market(store, name):
    """Return the market's state, definition and source metadata."""
    with store.begin_read() as connection:
        row = markets.find_market(connection, name)
        state = MarketState.from_json(row.state_json)
        return state, read_market_definition(connection, row.id, state), read_metadata(connection, row.id)


def apply_config_text(store, text):
    """Apply the TOML `text`, with source paths relative to the store's directory, and return the config."""
    config = parse_config(text, Path(store.engine.url.database).with_name("tldp.toml"))
    apply_config(store, config)
    return config


def write_history(directory, row_count):
    rows = "".join(f"{index % 11},{'ab'[index % 2]},{10 + index % 20},{index % 3 % 2}\n" for index in range(row_count))
    (directory / "past.csv").write_text(f"visits,plan,price,sold\n{rows}")
