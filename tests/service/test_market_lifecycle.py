"""Market state across restarts, config reloads, customer erasure and export."""

import csv
from concurrent.futures import ThreadPoolExecutor
from random import Random

import polars as pl
import pytest

from tests.harness import Server, run_cli, wait_until

SHOP_CONFIG = """
[markets.shop]
policy = "tldp"
seed = 3
price = { min = 10, max = 40 }
covariates.visits = { min = 0, max = 50 }
"""
FILE_SOURCE = 'sources = [{ path = "history.csv", price = "price", sold = "sold" }]\n'
MARKET_SOURCE = 'sources = [{ market = "shop" }]\n'


def write_history(directory, row_count=400, max_visits=50):
    rng = Random(0)
    offers = [(rng.uniform(0, max_visits), rng.uniform(10, 40)) for _ in range(row_count)]
    directory.mkdir(exist_ok=True)
    lines = [f"{visits:.1f},{price:.2f},{int(price < rng.uniform(10, 35))}\n" for visits, price in offers]
    (directory / "history.csv").write_text("visits,price,sold\n" + "".join(lines))


def simulate_traffic(server, batch_count):
    """Quote `batch_count` batches of 50 customers in `shop`, who buy below a price of 24. Return the prices."""
    prices = []
    for _ in range(batch_count):
        requests = [{"market": "shop", "covariates": {"visits": visits}} for visits in range(50)]
        quotes = server.post_json("/quote/batch", quotes=requests)["quotes"]
        server.send_feedback(quotes, lambda quote: quote["price"] * (quote["price"] < 24))
        prices += [quote["price"] for quote in quotes]
    return prices


def get_curve(server, market_name="shop"):
    return server.post_json(f"/markets/{market_name}/curve", covariates={"visits": 9})


@pytest.mark.parametrize("policy", ["tldp", "guided"])
def test_prices_after_sigkill_match_uninterrupted_run(tmp_path, policy):
    config = SHOP_CONFIG.replace('"tldp"', f'"{policy}"') + FILE_SOURCE
    write_history(tmp_path / "uninterrupted")
    write_history(tmp_path / "killed")
    with Server(tmp_path / "uninterrupted", config) as server:
        expected_prices = simulate_traffic(server, 16)
    with Server(tmp_path / "killed", config) as server:
        prices_before_kill = simulate_traffic(server, 9)
        server.post_json("/markets/shop/pause")
        server.kill_process()
    with server:
        assert server.get_market("shop")["paused"]
        server.post_json("/markets/shop/resume")
        assert prices_before_kill + simulate_traffic(server, 7) == expected_prices
    assert server.process.returncode == 0
    assert len(set(expected_prices)) > 50


def test_amended_feedback_gives_same_model_as_correct_feedback(tmp_path):
    config = SHOP_CONFIG.replace("{ min = 10, max = 40 }", "{ ladder = [10, 20] }")
    with Server(tmp_path, config + config.replace("shop", "reference")) as server:
        amended_quotes = server.request_quotes("shop", 40, covariates={"visits": 9})
        reference_quotes = server.request_quotes("reference", 40, covariates={"visits": 9})
        server.send_feedback(amended_quotes, 0)
        server.send_feedback(reference_quotes, 20)
        assert get_curve(server) != get_curve(server, "reference")
        amendments = [{"quote_id": quote["quote_id"], "revenue": 20, "amend": True} for quote in amended_quotes]
        server.post_json("/feedback/batch?wait=true", feedback=amendments)
        assert get_curve(server) == get_curve(server, "reference")


def test_valid_reload_preserves_data_and_invalid_reload_is_rejected(tmp_path, database_url):
    write_history(tmp_path)
    new_config = (
        SHOP_CONFIG.replace("max = 40", "max = 60").replace('"tldp"', '"abe"')
        + "covariates.age = { min = 0, max = 9, optional = true }\n"
    )
    with Server(tmp_path, SHOP_CONFIG + SHOP_CONFIG.replace("shop", "removed"), "--database", database_url) as server:
        simulate_traffic(server, 4)
        status_before = server.get_market("shop")
        removed_market_quote = server.request_quote("removed", covariates={"visits": 1})
        for invalid_config, expected_text in [
            (SHOP_CONFIG + 'widnow = "1m"', "window"),
            (new_config + SHOP_CONFIG.replace("shop", "new") + FILE_SOURCE.replace("history", "absent"), "absent.csv"),
            (SHOP_CONFIG + 'outcome = "units"\nsilence = "void"', "outcome"),
        ]:
            message = server.reload_config(invalid_config)
            assert "not reloaded" in message
            assert expected_text in message
            (alarm,) = server.get_market("shop")["alarms"]
            assert (alarm["kind"], expected_text in alarm["detail"]) == ("config_rejected", True)
            assert server.get_alarm_kinds("removed") == ["config_rejected"]
        assert server.get_market("shop") | {"alarms": []} == status_before
        with ThreadPoolExecutor(1) as pool:
            reload_future, quote_count = pool.submit(server.reload_config, new_config + FILE_SOURCE), 0
            while not reload_future.done():
                quote_count += len(server.request_quotes("shop", 1, covariates={"visits": 1}))
        status_after = server.get_market("shop")
        assert (status_after["policy"], status_after["alarms"]) == ("abe", [])
        assert (status_after["revenue"], status_after["counts"]["learned"]) == (status_before["revenue"], 200)
        assert (status_after["counts"]["open"], status_after["sources"][0]["rows"]) == (quote_count, 400)
        assert server.request_quote("shop", covariates={"visits": 1, "age": 2}, min_price=50)["price"] >= 50
        assert server.http.get("/markets/removed").status_code == 404
        assert server.send_feedback([removed_market_quote], 12) == ["recorded"]


def test_changed_source_file_is_reloaded_and_inferred_range_is_preserved(tmp_path):
    write_history(tmp_path)
    server = Server(tmp_path, SHOP_CONFIG.replace("{ min = 0, max = 50 }", "{}") + FILE_SOURCE)
    with server:
        warnings = server.request_quote("shop", covariates={"visits": 400})["warnings"]
    write_history(tmp_path, row_count=500, max_visits=500)
    with server:
        assert server.get_market("shop")["sources"][0]["rows"] == 500
        assert server.request_quote("shop", covariates={"visits": 400})["warnings"] == warnings != []


def test_market_source_is_refreshed_as_source_market_grows(tmp_path, database_url):
    target_config = SHOP_CONFIG.replace("shop", "new").replace("{ min = 0, max = 50 }", "{}") + MARKET_SOURCE
    with Server(tmp_path, target_config + SHOP_CONFIG, "--database", database_url) as server:
        initial_curve, source_row_counts = get_curve(server, "new"), []
        for _ in range(4):
            simulate_traffic(server, 1)
            source_row_counts.append(server.get_market("new")["sources"][0]["rows"])
        assert source_row_counts == [50, 100, 100, 200]
        assert get_curve(server, "new") != initial_curve
        assert server.get_counts("new")["learned"] == 0


def test_erasure_removes_customer_from_store_and_models(tmp_path, database_url):
    config = SHOP_CONFIG + 'hold = "1h"\nholdout = 0.01\nbaseline_price = 20\n'
    config += SHOP_CONFIG.replace("shop", "new") + MARKET_SOURCE
    with Server(tmp_path, config, "--database", database_url) as server:
        initial_curves = get_curve(server), get_curve(server, "new")
        request = {"covariates": {"visits": 9.87654321}, "customer_id": "forget-me"}
        quotes = [server.request_quote("shop", **request), server.request_quote("shop", **request, quote_id="alias")]
        server.send_feedback(quotes[1:], 20)
        open_quote = server.request_quote("shop", **request)
        assert server.post_json("/customers/erase", customer_id="forget-me") == {"quotes": 2}
        assert server.send_feedback([open_quote], 15) == ["recorded"]
        record, market = server.get_json("/quotes/alias"), server.get_market("shop")
        assert (record["customer_id"], record["covariates"], record["revenue"]) == (None, {}, 20)
        assert (market["revenue"], market["counts"]["learned"], market["lift"]["customers"]) == (35, 0, 0)
        assert (get_curve(server), get_curve(server, "new")) == initial_curves
        assert server.get_market("new")["sources"][0]["rows"] == 0
        database_bytes = b"".join(path.read_bytes() for path in tmp_path.glob("tldp.db*"))
        assert b"forget-me" not in database_bytes
        assert b"9.87654321" not in database_bytes
        assert server.request_quote("shop", **request)["reason"] == "policy"


def test_export_escapes_formulas_and_loads_as_source(tmp_path, database_url):
    config = SHOP_CONFIG + 'window = "1s"\ncovariates.state = { levels = ["=1+1", "Zürich"] }\n'
    with Server(tmp_path, config, "--database", database_url) as server:
        quotes = server.request_quotes("shop", 20, covariates={"visits": 2, "state": "=1+1"})
        quotes.append(
            server.request_quote("shop", covariates={"visits": 3.5, "state": "Zürich"}, customer_id="@SUM(A1)")
        )
        server.send_feedback(quotes[:8], 20)
        server.post_json(f"/quotes/{quotes[8]['quote_id']}/void")
        wait_until(lambda: server.get_counts("shop")["learned"] == 20)
        for file_name in ("out.csv", "out.parquet"):
            assert "21 quotes" in run_cli(tmp_path, "export", file_name, "--database", database_url).stdout
        assert "--force" in run_cli(tmp_path, "export", "out.csv", "--database", database_url).stderr
        with (tmp_path / "out.csv").open(encoding="utf-8-sig") as stream:
            rows = list(csv.DictReader(stream))
        assert (rows[0]["state"], rows[-1]["customer_id"], rows[-1]["quote_state"]) == ("'=1+1", "'@SUM(A1)", "expired")
        table = pl.read_parquet(tmp_path / "out.parquet")
        assert table["sold"].to_list() == [1] * 8 + [None] + [0] * 12
        assert table["price"].to_list() == [quote["price"] for quote in quotes]
        sources = [
            f'{{ name = "{name}", path = "out.{name}", price = "price", sold = "sold", where = {{ learned = true }} }}'
            for name in ("csv", "parquet")
        ]
        assert server.reload_config(config + f"sources = [{', '.join(sources)}]") == "the config was reloaded"
        source_statuses = server.get_market("shop")["sources"]
        assert [(source["rows"], source["skipped"]) for source in source_statuses] == [(20, 0), (20, 0)]
