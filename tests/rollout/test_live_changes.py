"""Renames, source acceptance and market deletion in a running service."""

import polars as pl
import sqlalchemy as sa

from tests.harness import Server, run_cli, wait_until
from tests.rollout.helpers import write_history
from tldp_pricing.store import tables
from tldp_pricing.store.database import Store
from tldp_pricing.training.sources import read_metadata

DEFAULTS = """
[defaults]
policy = "tldp"
price = { min = 10, max = 30 }
baseline_price = 20
"""
OLD_CONFIG = f"""{DEFAULTS}
[markets.copy]
covariates.visits = {{}}
sources = [{{ market = "shop" }}]
[markets.shop]
hold = "1h"
holdout = 0.01
covariates.visits = {{ min = 0, max = 10 }}
sources = [{{ path = "past.csv", price = "price", sold = "sold" }}]
"""
RENAMED_CONFIG = OLD_CONFIG.replace("[markets.shop]", '[markets.store]\nrenamed_from = "shop"').replace(
    "visits = { min", 'sessions = { renamed_from = "visits", min'
)


def get_demand(server, market_name, **covariates):
    return server.post_json(f"/markets/{market_name}/curve", covariates=covariates) | {"model_version": None}


def test_rename_and_its_rollback_preserve_market(tmp_path):
    write_history(tmp_path, 200)
    with Server(tmp_path, OLD_CONFIG) as server:
        requests = [{"market": "shop", "covariates": {"visits": i % 10}, "customer_id": f"c{i}"} for i in range(40)]
        quotes = server.post_json("/quote/batch", quotes=requests)["quotes"]
        server.send_feedback(quotes[:-1], 15)
        expected, expected_demand = server.get_market("shop"), get_demand(server, "shop", visits=3)
        assert server.reload_config(RENAMED_CONFIG) == "the config was reloaded"
        status = server.get_market("store")
        assert (status["counts"], status["lift"]) == (expected["counts"], expected["lift"])
        assert get_demand(server, "store", sessions=3) == expected_demand
        assert server.get_market("copy")["sources"][0]["rows"] == 39

        open_quote = server.request_quote("store", covariates={"sessions": 9}, customer_id="c39")
        assert open_quote["quote_id"] == quotes[-1]["quote_id"]
        held_quote = server.request_quote("shop", covariates={"visits": 4}, customer_id="c1")
        assert (held_quote["price"], held_quote["reason"]) == (quotes[1]["price"], "held")
        assert ["renamed" in warning for warning in held_quote["warnings"]] == [True, True]
        server.request_quote("store", covariates={"sessions": 7})
        assert run_cli(tmp_path, "export", "out.parquet", "--market", "store").returncode == 0
        table = pl.read_parquet(tmp_path / "out.parquet")
        assert ("visits" in table.columns, table["sessions"].to_list()[-3:]) == (False, [9, 4, 7])

        server.post_json("/markets/store/pause")
        assert server.reload_config(OLD_CONFIG) == "the config was reloaded"
        assert server.get_counts("shop")["quotes"] == 42
        assert server.request_quote("store", covariates={"sessions": 1})["reason"] == "paused"


def test_acknowledged_source_is_loaded_and_removed_market_is_deleted(tmp_path, database_url):
    write_history(tmp_path, 200)
    flags = "--database", database_url
    with Server(tmp_path, OLD_CONFIG + "[markets.kept]", *flags) as server:
        kept_quote = server.request_quote("kept", quote_id="kept")
        quotes = server.request_quotes("shop", 900, covariates={"visits": 1})
        quotes += [server.request_quote("shop", covariates={"visits": 1}, customer_id="c", quote_id=i) for i in "ab"]
        server.send_feedback(quotes[:-1], 15)  # The last id remains an alias.
        for _ in range(2):
            server.request_quotes("shop", 900, covariates={"visits": 1})

        write_history(tmp_path, 29)
        server.reload_config(OLD_CONFIG + "[markets.kept]")
        assert "source_invalid" in server.get_alarm_kinds("shop")
        server.post_json("/markets/shop/alarms/source_invalid/acknowledge")
        wait_until(lambda: server.get_market("shop")["sources"][0]["rows"] == 29, 60)
        assert "source_invalid" not in server.get_alarm_kinds("shop")

        assert "is in the applied config" in run_cli(tmp_path, "delete-market", "shop", "--yes", *flags).stderr
        server.reload_config(DEFAULTS + "[markets.kept]")
        assert "2,701 quotes" in run_cli(tmp_path, "delete-market", "shop", "--yes", *flags).stdout
        assert server.send_feedback([kept_quote, quotes[0]], 15) == ["recorded", "unknown"]
        store = Store(database_url)
        with store.begin_read() as connection:
            assert connection.scalars(sa.select(tables.quotes.c.id)).all() == ["kept"]
            for table in (tables.aliases, tables.last_prices, tables.experiment_units):
                assert not connection.execute(sa.select(table)).all()
            assert "shop" not in connection.scalars(sa.select(tables.markets.c.name)).all()

        def read_stored_row_counts():
            with store.begin_read() as connection:
                return [each.row_count for each in read_metadata(connection, 1)], len(
                    connection.execute(sa.select(tables.histories.c.digest)).all()
                )

        wait_until(lambda: read_stored_row_counts() == ([0], 1), 60)  # Only the empty source of `copy` remains.
        store.engine.dispose()
        assert server.reload_config(OLD_CONFIG + "[markets.kept]") == "the config was reloaded"
        assert server.get_counts("shop")["quotes"] == 0
        assert "Traceback" not in server.log
        assert '"stack"' not in server.log
