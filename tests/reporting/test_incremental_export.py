from datetime import UTC, datetime, timedelta
from itertools import pairwise

import polars as pl
import pytest

from tests.harness import TEST_CLOCK_FLAGS, TEST_CLOCK_START, Server, run_cli
from tests.rollout.helpers import apply_config_text, open_store
from tldp_pricing.errors import TldpError
from tldp_pricing.markets.timestamp_runs import MAX_INVERSION_SECONDS
from tldp_pricing.reporting import export

CONFIG = '[markets.shop]\npolicy = "abe"\nprice = { min = 10, max = 40 }\nwindow = "10d"'
DAYS = [datetime.fromisoformat(TEST_CLOCK_START) + timedelta(days=index) for index in range(4)]


@pytest.fixture(scope="module")
def server(tmp_path_factory, module_database_url):
    """A server with quotes at the first and the last microsecond of each of three days."""
    flags = ("--database", module_database_url, *TEST_CLOCK_FLAGS)
    with Server(tmp_path_factory.mktemp("export"), CONFIG, *flags) as server:
        for day_index in range(3):
            server.request_quote("shop", quote_id=f"first-{day_index}")
            server.advance_clock(days=1, microseconds=-1)
            server.request_quote("shop", quote_id=f"last-{day_index}")
            server.advance_clock(microseconds=1)
        yield server


@pytest.fixture
def export_period(server, module_database_url, tmp_path):
    def export_period(since, until):
        path = tmp_path / "quotes.parquet"
        summary = export.export_quotes(module_database_url, None, path, overwrite=True, since=since, until=until)
        table = pl.read_parquet(path)
        assert summary.quotes == len(table)
        return table

    return export_period


@pytest.mark.parametrize("chunk_size", [1, 100])
def test_consecutive_periods_partition_quotes(export_period, monkeypatch, chunk_size):
    monkeypatch.setattr(export, "_CHUNK_SIZE", chunk_size)
    tables = [export_period(since, until) for since, until in pairwise([None, *DAYS, None])]
    expected_ids = [[], *([f"first-{index}", f"last-{index}"] for index in range(3)), []]
    assert [table["quote_id"].to_list() for table in tables] == expected_ids
    assert pl.concat(tables).equals(export_period(None, None))


def test_later_feedback_appears_only_in_period_of_its_quote(server, export_period):
    assert export_period(DAYS[0], DAYS[1]).select("state", "revenue").row(0) == ("open", None)
    server.send_feedback([{"quote_id": "first-0"}], 20)
    assert export_period(DAYS[0], DAYS[1]).select("state", "revenue", "feedback_at").row(0) == ("settled", 20, DAYS[3])
    assert "first-0" not in export_period(DAYS[1], None)["quote_id"]


def test_future_or_inverted_period_is_rejected(export_period, tmp_path):
    with pytest.raises(TldpError, match="after the store's current time"):
        export_period(None, DAYS[3] + timedelta(seconds=1))
    with pytest.raises(TldpError, match="--since must not be after --until"):
        export_period(DAYS[1], DAYS[0])
    assert not list(tmp_path.iterdir())


def test_recent_until_waits_for_pending_commits(tmp_path, monkeypatch):
    store, delays, until = open_store(tmp_path), [], datetime.now(UTC)
    apply_config_text(store, CONFIG)
    store.close()
    monkeypatch.setattr(export.time, "sleep", delays.append)
    monkeypatch.setattr(export, "read_store_time", lambda *_: until.timestamp() + 1)
    export.export_quotes(store.url, None, tmp_path / "quotes.csv", until=until)
    assert delays == [pytest.approx(MAX_INVERSION_SECONDS - 1)]


def test_command_accepts_dates_and_offsets(server, module_database_url, tmp_path):
    period = ("--since", "2027-03-02", "--until", "2027-03-03T01:00+01:00")
    result = run_cli(tmp_path, "export", "quotes.csv", "--database", module_database_url, *period)
    assert "Open quotes, with no outcome yet: 2." in result.stdout, result.stderr
    assert pl.read_csv(tmp_path / "quotes.csv")["quote_id"].to_list() == ["first-1", "last-1"]
