import re
from contextlib import closing
from datetime import UTC, datetime

import numpy as np
import pytest

from tests.dashboard.scenario import HTML_NAME, READ_KEY, build_market_url
from tldp_pricing.config import Market
from tldp_pricing.config.encoder import CovariateEncoder
from tldp_pricing.dashboard import overview_page
from tldp_pricing.dashboard.price_charts import QuoteSample, plot_price_by_covariate, plot_price_histogram
from tldp_pricing.dashboard.trend_charts import plot_checkpoints
from tldp_pricing.evaluation.embedded_service import EmbeddedService
from tldp_pricing.quotes.checkpoints import Checkpoint
from tldp_pricing.schemas import Record

EDGE_CASE_VALUES = ["", "7 days", " ", "-1", "0", "1e999", "nan", "1e300", "9" * 5000, "²", "\x00", HTML_NAME]


MARKET = Market(price={"min": 1, "max": 9})
PARAMETERS_BY_PATH = {
    "/": ("page", "find"),
    "/dashboard/search": ("q",),
    build_market_url("cape") + "/what-if": ("x.income", "x.risk", "cost"),
    build_market_url("cape") + "/report": ("group_by", "from", "to"),
    build_market_url("cape") + "/quotes": ("find", "before"),
    build_market_url("paper") + "/groups": ("by",),
    build_market_url("plants") + "/items": ("find", "sort", "show", "page", "last"),
    build_market_url("plants") + "/what-if": ("item_id", "list_price"),
}


@pytest.mark.parametrize(
    ("path", "parameter"), [(path, name) for path, names in PARAMETERS_BY_PATH.items() for name in names]
)
def test_edge_case_query_value_returns_escaped_page(server, path, parameter):
    for value in EDGE_CASE_VALUES:
        response = server.http.get(path, params={parameter: value})
        assert response.status_code == 200, value
        assert "<img" not in response.text


def test_unknown_market_returns_not_found_page(server):
    response = server.http.get(build_market_url("capes"))
    assert (response.status_code, response.headers["content-type"]) == (404, "text/html; charset=utf-8")
    assert "There is no market with this name" in response.text


@pytest.mark.parametrize("path", ["/missing", "/dashboard/missing", build_market_url("cape") + "/quote?id=missing"])
def test_unknown_path_returns_html_to_browser(server, path):
    response = server.http.get(path, headers={"accept": "text/html"})
    assert (response.status_code, response.headers["content-type"]) == (404, "text/html; charset=utf-8")


@pytest.mark.parametrize("page", ["", "/report", "/quotes", "/items", "/groups", "/history", "/what-if"])
def test_market_without_quotes_has_every_page(server, page):
    assert server.http.get(build_market_url("minimal") + page).status_code == 200


@pytest.mark.parametrize(
    ("reports", "expected_label"),
    [
        ([{"revenue": 0}], "No sale"),
        ([{"revenue": 0, "units": 1}], "Sold"),
        ([{"revenue": 20}, {"revenue": 0, "amend": True}], "Refunded"),
        ([{"revenue": 20}, {"revenue": 0, "amend": True}, {"revenue": 20, "amend": True}], "Sold"),
        ([{"revenue": 20}, {"revenue": -5, "event_id": "refund"}], "Partly refunded"),
        ([{"revenue": 20}, {"revenue": -50, "event_id": "default"}], "Loss"),
    ],
)
def test_quote_page_labels_outcome(server, reports, expected_label):
    quote_id = server.request_quote("paper", covariates={"income": 1, "risk": "low"})["quote_id"]
    for report in reports:
        server.post_json("/feedback", quote_id=quote_id, **report)
    html = server.http.get(build_market_url("paper") + "/quote", params={"id": quote_id}).text
    assert re.search(r"<h3>Outcome\s*<span[^>]*>(.*?)<", html)[1] == expected_label


def test_read_key_gets_no_value_from_individual_quote(server):
    """The admin key's responses show that each marker would be found."""
    headers = {"authorization": f"Bearer {READ_KEY}"}
    fields = {"covariates": {"income": 12.3456, "risk": "low"}, "customer_id": "private-customer"}
    quote_id = server.request_quote("paper", **fields)["quote_id"]
    paper_url, html_url = build_market_url("paper"), build_market_url(HTML_NAME)
    for path, marker, expected_status in [
        (paper_url, "private-customer", 200),
        (paper_url + "/quotes", "private-customer", 403),
        (f"{paper_url}/quote?id={quote_id}", "private-customer", 403),
        (paper_url + "/what-if", "12.3456", 200),
        (paper_url + "/groups?by=income", 'id="by-covariate"', 200),
        (html_url + "/groups", 'id="groups"', 200),  # Its only group has one quote.
        (build_market_url("plants") + "/item?id=fern", "/quote?id=", 200),
        ("/dashboard/search?q=private-customer", "Quotes in paper", 200),
        (f"/dashboard/search?q={quote_id}", "Quotes in paper", 200),
        (paper_url, "/pause", 200),
    ]:
        assert marker in server.http.get(path).text, path
        response = server.http.get(path, headers=headers)
        assert (response.status_code, marker in response.text) == (expected_status, False), path


def test_partition_chart_requires_numeric_covariate(server):
    for name, is_expected in (("income", True), ("risk", False)):
        assert ('id="partition"' in server.http.get(build_market_url("paper"), params={"by": name}).text) == is_expected


def test_market_list_is_paginated(tmp_path, monkeypatch):
    monkeypatch.setattr(overview_page, "PAGE_SIZE", 2)
    config_path = tmp_path / "tldp.toml"
    config_path.write_text('[defaults]\npolicy = "abe"\nprice = { ladder = [1] }\n[markets]\na = {}\nb = {}\nc = {}')
    with closing(EmbeddedService(config_path, datetime.now(UTC))) as embedded:
        pages = [overview_page.build_context(embedded.service, "", page_number) for page_number in (1, 2, 3)]
    assert [[status.name for status, _ in page["rows"]] for page in pages] == [["a", "b"], ["c"], ["c"]]


def get_tooltip_values(chart):
    return [tooltip.rpartition(": ")[2] for tooltip in re.findall("<title>(.*?)</title>", chart.plot_svg)]


def build_checkpoints(*totals):
    """Return one checkpoint per cumulative (quote count, sale count) pair, at one-second intervals."""
    return [
        Checkpoint(
            at=timestamp,
            quotes=quote_count,
            sales=sale_count,
            revenue=0,
            profit=3 * sale_count,
            prices=10 * quote_count,
            lift=None,
        )
        for timestamp, (quote_count, sale_count) in enumerate(totals)
    ]


def test_trends_plot_per_period_means():
    trends = plot_checkpoints(MARKET, build_checkpoints((200, 100), (210, 110), (400, 150), (900, 200)))
    assert get_tooltip_values(trends.sales) == ["50%", "25%", "10%"]
    assert get_tooltip_values(trends.profit) == ["1.5", "0.75", "0.3"]


def test_trends_include_partial_final_period():
    trends = plot_checkpoints(MARKET, build_checkpoints((1_000_000, 500_000), (1_001_000, 500_100)))
    assert get_tooltip_values(trends.sales) == ["50%", "10%"]


def test_trends_omit_periods_excluded_from_training():
    trends = plot_checkpoints(MARKET, build_checkpoints((200, 100), (400, 100), (200, 100), (0, 0), (1000, 500)))
    assert get_tooltip_values(trends.sales) == ["50%"]


def build_record(price, **covariates):
    return Record.model_construct(price=price, covariates=covariates)


def test_histogram_has_uniform_bins_and_extra_bins_outside_grid():
    market = Market(price={"min": 1, "max": 1.83})
    quotes = [build_record(price) for price in [0.5, *np.arange(100, 184) / 100, 9, 9]]
    assert get_tooltip_values(plot_price_histogram(market, QuoteSample(quotes, ""))) == ["1", *["3"] * 28, "2"]


def test_price_by_covariate_omits_missing_values():
    market = Market(price={"min": 1, "max": 9}, covariates={"member": {"type": "boolean"}})
    quotes = [
        build_record(2, member=False),
        build_record(6, member=True),
        build_record(6, member="yes"),
        build_record(9),
    ]
    chart = plot_price_by_covariate(market, CovariateEncoder(market.covariates), "member", quotes)
    assert get_tooltip_values(chart) == ["2 (2 to 2)", "6 (6 to 6)"]
