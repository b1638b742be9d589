"""Readmission of a long excluded range in several transactions."""

from contextlib import closing
from datetime import UTC, datetime
from functools import partial

from tldp_pricing.evaluation.embedded_service import EmbeddedService
from tldp_pricing.markets.locked_market import lock_markets
from tldp_pricing.markets.state import read_market_state
from tldp_pricing.quotes import excluded_ranges
from tldp_pricing.schemas import Ask, Feedback

CONFIG = '[markets.shop]\npolicy = "tldp"\nprice = { min = 10, max = 40 }\nholdout = 0.5\nbaseline_price = 20\nseed = 1'
MARKET_ID = 1


def change_market(transaction, change):
    with lock_markets(transaction, [MARKET_ID]) as locked_markets:
        change(locked_markets[MARKET_ID])


def test_long_range_is_readmitted_in_steps_with_one_rebuild(tmp_path, monkeypatch):
    def read_state():
        with service.store.begin_read() as connection:
            return read_market_state(connection, MARKET_ID)[1]

    def report_outcomes(quotes):
        embedded.send_feedback(
            [Feedback(quote_id=each.quote_id, revenue=each.price * (each.price < 25)) for each in quotes]
        )

    monkeypatch.setattr(excluded_ranges, "_RECOUNT_CHUNK_SIZE", 30)
    (tmp_path / "tldp.toml").write_text(CONFIG)
    with closing(EmbeddedService(tmp_path / "tldp.toml", datetime(2027, 3, 1, tzinfo=UTC))) as embedded:
        service = embedded.service
        quotes = embedded.create_quotes([Ask(market="shop", customer_id=str(index)) for index in range(101)])
        report_outcomes(quotes[:100])
        expected = read_state()
        for change in (
            partial(excluded_ranges.open_range, start_ordinal=0, cause="sales_drop"),
            partial(excluded_ranges.readmit_open_range, cause="sales_drop"),
        ):
            service.writer.run_transaction(partial(change_market, change=change))
        state = read_state()
        assert (state.training_totals.quote_count, state.excluded_count, state.has_backlog) == (30, 70, True)

        report_outcomes(quotes[100:])
        assert (read_state().excluded_count, read_state().watermark) == (40, 100)
        for _ in range(2):
            service.expiry_worker.process_markets([MARKET_ID])
        state = read_state()
        assert (state.training_totals, state.feedback_monitor.excluded_ranges) == (expected.training_totals, [])
        assert (state.experiment.holdout, state.experiment.treatment) == (
            expected.experiment.holdout,
            expected.experiment.treatment,
        )
        assert state.revision == expected.revision + 2  # One for the exclusion and one for the readmission.
        service.synchronize_markets([MARKET_ID])
        assert (read_state().watermark, read_state().has_backlog) == (101, False)
