"""Compares the figures that Chromium displays with a tally of the requests that the scenario sent."""

import csv
import re
from datetime import datetime, timedelta
from statistics import fmean
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from tests.dashboard.page_helpers import locate_metric_value, parse_number, read_rows, read_table
from tests.dashboard.scenario import LIST_PRICES, TIMEZONE, build_market_url


def select_quotes(sent_quotes, market_name, **fields):
    return [each for each in sent_quotes if each.market == market_name and fields.items() <= each.request.items()]


def compute_totals(quotes):
    """Return the expected quote count, sale count, units, revenue and profit."""
    sums = (sum(getattr(quote, name) for quote in quotes) for name in ("is_sale", "units", "revenue", "profit"))
    return pytest.approx([len(quotes), *sums], abs=0.006)


def read_displayed_totals(page):
    """Return the values of `compute_totals`, and check the two tiles that are ratios of them."""
    script = "tiles => tiles.map(tile => [...tile.children].map(child => child.innerText))"
    tiles = {label: texts for label, *texts in page.locator("#totals .metric").evaluate_all(script)}
    quote_count = parse_number(tiles["Sales"][1])
    sale_count, units, revenue, profit, sale_percent, mean_price = (
        parse_number(tiles[label][0])
        for label in ("Sales", "Units sold", "Revenue", "Profit", "Sale rate", "Average price")
    )
    assert sale_percent == pytest.approx(100 * sale_count / quote_count, abs=0.051)
    assert mean_price == pytest.approx(revenue / units, abs=0.006)
    return [quote_count, sale_count, units, revenue, profit]


def test_market_list_and_lift_match_tally(page, server, sent_quotes):
    quotes = select_quotes(sent_quotes, "cape")
    page.goto("/")
    row = read_table(page, "#markets")["cape"]
    assert row[3:5] == [f"€{sum(getattr(quote, name) for quote in quotes):,.2f}" for name in ("revenue", "profit")]
    assert row[1:3] == [f"{len(quotes):,}", f"{fmean(quote.is_sale for quote in quotes):.1%}"]
    page.get_by_role("link", name="cape").click()
    expect(page.locator("#counts")).to_contain_text(f"quoted price is €{fmean(each.price for each in quotes):.2f}")
    assert read_displayed_totals(page) == compute_totals(quotes)
    extra_profit = parse_number(page.locator(".hero-value").inner_text())
    assert extra_profit == pytest.approx(server.get_market("cape")["lift"]["extra_profit"], abs=0.5)
    # Every customer buys at the baseline price of 12, for a profit of 7.
    assert extra_profit == pytest.approx(sum(quote.profit - 7 for quote in quotes if quote.price != 12), rel=0.05)
    expect(page.locator("#lift")).to_contain_text(re.compile("own price of €12.00.*Confirmed gain", re.S))


def test_periods_follow_clock(page, server, sent_quotes):
    page.goto(build_market_url("cape"))
    quote_counts = []
    for elapsed_days in (0, 1):
        today = server.advance_clock(days=elapsed_days).astimezone(ZoneInfo(TIMEZONE)).date()
        for day_count in (7, 30, 90):
            page.get_by_role("link", name=f"{day_count} days").click()
            expect(page.get_by_role("heading", name=f"Results, last {day_count} days")).to_be_visible()
            quotes = [each for each in select_quotes(sent_quotes, "cape") if (today - each.day).days < day_count]
            assert read_displayed_totals(page) == compute_totals(quotes)
            quote_counts.append(len(quotes))
            first_tooltip = page.locator("#sales title").first.text_content()
            assert first_tooltip.startswith(f"{today - timedelta(days=day_count - 1):%d %b %Y}")
    assert quote_counts == [300, 500, 600, 200, 400, 500]


def test_report_and_download_match_tally(page, sent_quotes):
    quotes = select_quotes(sent_quotes, "cape")
    days = sorted({quote.day for quote in quotes})[1:4]
    page.goto(build_market_url("cape") + "/report")
    page.get_by_label("Group by").select_option("day")
    page.get_by_label("First day").fill(str(days[0]))
    page.get_by_label("Last day").fill(str(days[-1]))
    expect(page.locator("#report td:first-child")).to_have_text(
        ["Total", *(f"{day:%a %d %b %Y}" for day in days[::-1])]
    )
    expect(page.locator("main")).to_contain_text("It differs from the summary's extra profit")
    table = read_table(page, "#report")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    csv_rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    for day, csv_row in zip(days, csv_rows, strict=True):
        expected = compute_totals([quote for quote in quotes if quote.day == day])
        assert list(map(parse_number, table[f"{day:%a %d %b %Y}"][:5])) == expected
        assert [
            float(csv_row[name]) for name in ("quote_count", "sale_count", "units", "revenue", "profit")
        ] == expected


def test_quote_list_matches_tally_on_two_pages(page, sent_quotes):
    quotes = select_quotes(sent_quotes, "cape")[::-1]
    page.goto(build_market_url("cape") + "/quotes")
    for page_quotes in (quotes[:50], quotes[50:100]):
        expect(page.locator("#quotes td:nth-child(2)")).to_have_text(
            [each.request["customer_id"] for each in page_quotes]
        )
        assert [[row[2], *row[4:]] for row in read_rows(page, "#quotes")] == [
            [f"€{each.price:.2f}", "Sold" if each.is_sale else "No sale", f"€{each.revenue:.2f}"]
            for each in page_quotes
        ]
        page.get_by_role("link", name="Older").press("Enter")


def test_keyboard_search_opens_explanation_that_sums_to_price(page, sent_quotes):
    quote = next(each for each in select_quotes(sent_quotes, "cape")[200:] if each.price != 12)
    page.goto("/")
    for _ in range(3):
        page.keyboard.press("Tab")
    page.keyboard.type(quote.request["customer_id"] + "\n")
    page.locator("#quotes a").first.press("Enter")
    expect(page.get_by_role("heading", name=f"Why €{quote.price:.2f}?")).to_be_visible()
    *parts, price = (parse_number(row[-1]) for row in read_table(page, "#explanation").values())
    assert sum(parts) == pytest.approx(price, abs=0.04)
    expect(page.locator("#request")).to_contain_text(quote.quote_id)
    expect(page.locator("#events")).to_contain_text(f"{quote.day.day} {quote.day:%b %Y}")


def test_item_list_and_item_page_match_tally(page, server, sent_quotes):
    quotes_by_item = {item_id: select_quotes(sent_quotes, "plants", item_id=item_id) for item_id in LIST_PRICES}
    page.goto(build_market_url("plants") + "/items")
    table, item_links = read_table(page, "#items"), page.locator("#items tbody a")
    assert list(table) == sorted(LIST_PRICES, key=lambda name: -sum(each.profit for each in quotes_by_item[name]))
    for item_id, quotes in quotes_by_item.items():
        assert parse_number(table[item_id][0]) == quotes[-1].price
        assert list(map(parse_number, table[item_id][3:8])) == compute_totals(quotes)
    page.get_by_role("link", name="List price").click()
    expect(item_links).to_have_text(sorted(LIST_PRICES, key=LIST_PRICES.get, reverse=True))
    changes = {name: abs(quotes[-1].price / quotes[-2].price - 1) for name, quotes in quotes_by_item.items()}
    moved_ids = sorted(filter(changes.get, changes), key=changes.get, reverse=True)
    for label, expected_ids in (("Moved", moved_ids), ("Selling out", ["orchid"]), ("Left over", ["fern"])):
        page.get_by_role("link", name=label).click()
        expect(item_links).to_have_text(expected_ids)
    item_links.click()
    fern_quotes = quotes_by_item["fern"]
    expect(page.locator("#stock")).to_contain_text(f"{10_000 - sum(each.is_sale for each in fern_quotes):,} in stock")
    assert read_displayed_totals(page) == compute_totals(fern_quotes)
    expect(page.locator("#demand .chart-line")).to_have_count(2)
    page.get_by_role("link", name="90 days").click()
    page.wait_for_url("**last=90*")
    today = datetime.fromisoformat(server.get_json("/clock")["now"]).astimezone(ZoneInfo(TIMEZONE)).date()
    assert read_displayed_totals(page) == compute_totals([each for each in fern_quotes if (today - each.day).days < 90])
    page.get_by_role("link", name="Items", exact=True).click()
    page.get_by_label("Find an item").fill("ARBOL-de")
    expect(item_links).to_have_text(["Árbol de jade"])


def test_price_groups_and_history_match_tally(page, sent_quotes):
    page.goto(build_market_url("cape") + "/groups")
    table, mean_prices = read_table(page, "#groups"), []
    for area in ("city", "country"):
        quotes = select_quotes(sent_quotes, "cape", labels={"area": area})
        mean_prices.append(fmean(quote.price for quote in quotes))
        assert table[area][:2] == [str(len(quotes)), f"€{mean_prices[-1]:.2f}"]
    expect(page.locator("#gap")).to_contain_text(f"“city” are quoted €{mean_prices[0] - mean_prices[1]:.2f} more")
    assert next(iter(read_table(page, "#causes"))) == "income"
    page.get_by_role("link", name="History").click()
    expect(locate_metric_value(page, "Rows used")).to_have_text("1,000")
    expect(page.locator("#sources .badge")).to_have_text("Helping")
