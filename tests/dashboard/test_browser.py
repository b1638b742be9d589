import re
from zoneinfo import ZoneInfo

from playwright.sync_api import expect

from tests.dashboard.page_helpers import confirm_action, list_overflowing_elements, locate_metric_value, read_table
from tests.dashboard.scenario import ADMIN_KEY, CONFIG, HTML_NAME, TIMEZONE, build_market_url


def test_sign_in_redirects_to_requested_page_and_sign_out_ends_session(anonymous_page):
    page = anonymous_page
    assert page.goto(build_market_url("cape") + "?by=risk").status == 401
    page.get_by_label("Admin key").fill("invalid key")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("That key is not correct.")
    page.get_by_label("Admin key").fill(ADMIN_KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#by-covariate")).to_contain_text("Price by risk")
    page.go_back()
    expect(page.locator(".brand")).to_be_visible()
    assert page.evaluate("document.cookie") == ""
    page.goto("/dashboard")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Admin key")).to_be_visible()
    assert page.goto(build_market_url("cape")).status == 401


def test_what_if_form_updates_best_price_without_creating_quotes(page, server):
    initial_quote_count = server.get_counts("cape")["quotes"]
    page.goto(build_market_url("cape") + "?x.risk=high")
    income_input = page.locator("[name='x.income']")
    for income in (5, 95):
        curve = server.post_json("/markets/cape/curve", covariates={"income": income, "risk": "high"})
        income_input.fill(str(income))
        expect(locate_metric_value(page, "Best price")).to_have_text(f"€{curve['best_price']:.2f}")
    page.reload()
    expect(income_input).to_have_value("95")
    income_input.fill("rich")
    expect(page.locator("#what-if")).to_contain_text("Enter a number for income")
    income_input.fill("1,250,000")
    expect(locate_metric_value(page, "Best price")).to_be_visible()
    assert server.get_counts("cape")["quotes"] == initial_quote_count


def test_what_if_shows_next_price_of_paper_policy(page, server):
    page.goto(build_market_url("paper") + "/what-if?x.income=40&x.risk=low")
    displayed_price = locate_metric_value(page, "Price quoted").inner_text()
    assert displayed_price == f"{server.request_quote('paper', covariates={'income': 40, 'risk': 'low'})['price']:.2f}"


def test_refresh_updates_outcomes_unless_table_has_focus(page, server):
    page.clock.install()
    page.goto(build_market_url("paper") + "/quotes?find=refunded")
    server.request_quote("paper", covariates={"income": 1, "risk": "low"}, quote_id="refunded")
    server.post_json("/feedback", quote_id="refunded", revenue=20)
    server.post_json("/feedback", quote_id="refunded", revenue=-20, event_id="refund")
    page.clock.fast_forward(3000)
    row = page.locator("#quotes tbody tr")
    expect(row).to_contain_text("Refunded")
    row.locator("a").focus()
    server.post_json("/quotes/refunded/void")
    with page.expect_request_finished():
        page.clock.fast_forward(3000)
    expect(row).to_contain_text("Refunded")
    page.get_by_label("Find a quote").focus()
    page.clock.fast_forward(3000)
    expect(row).to_contain_text(re.compile(r"Void\s*–"))


def test_pause_requires_confirmation_and_reports_failure(page, server):
    page.clock.install()
    page.goto(build_market_url("cape") + "/what-if")
    page.get_by_role("button", name="Pause", exact=True).click()
    page.keyboard.press("Escape")
    page.context.set_offline(True)
    confirm_action(page, "Pause")
    expect(page.get_by_role("alert")).to_contain_text("Not paused")
    page.clock.fast_forward(3000)
    expect(page.get_by_text("No response; retrying")).to_be_visible()
    page.context.set_offline(False)
    page.context.clear_cookies()
    page.get_by_role("button", name="Pause market").click()
    expect(page.get_by_role("alert")).to_contain_text("Not paused, because you are no longer signed in")
    assert not server.get_market("cape")["paused"]
    page.get_by_label("Admin key").fill(ADMIN_KEY)
    page.keyboard.press("Enter")
    confirm_action(page, "Pause")
    expect(page.locator(".notices")).to_contain_text("Customers get your own price, €12.00")
    page.get_by_role("link", name="What if").click()
    expect(locate_metric_value(page, "Price quoted")).to_have_text("€12.00")
    confirm_action(page, "Resume")
    expect(page.locator(".page-title .badge")).to_have_text("Live")


def test_outage_alarm_under_default_window_is_listed_first_and_sets_quotes_aside(page, server):
    quotes = server.request_quotes("outage", 300)
    server.send_feedback(quotes[135:], lambda quote: quote["price"])
    page.goto(build_market_url("outage"))
    expect(locate_metric_value(page, "Sale rate")).to_have_text("55.0%")
    server.request_quotes("outage", 300)
    alarm_time = server.advance_clock(minutes=31).astimezone(ZoneInfo(TIMEZONE))
    for query in ("", "?last=7+days"):
        page.goto(build_market_url("outage") + query)
        expect(page.locator("#totals")).to_contain_text(re.compile(r"55.0%\s*Without the 300 quotes set aside"))
    page.goto("/")
    assert read_table(page, "#markets")["outage"][1:3] == ["600", "55.0%"]
    since = f"since {alarm_time.day} {alarm_time:%b %Y, %H:%M}"
    pattern = f"outage: No sales reports.*{since}.*last 300 quotes.*Your own price, 20.00.*What to do.*resend"
    expect(page.locator(".notices > .notice").first).to_contain_text(re.compile(pattern, re.S))
    expect(page.locator("tbody a").first).to_have_text("outage")
    page.get_by_label("Find a market").fill("sao paulo")
    expect(page.locator("tbody a")).to_have_text(["São-Paulo"])
    page.locator("tbody a").click()
    page.get_by_role("link", name="‹ All markets").click()
    expect(page.get_by_label("Find a market")).to_have_value("sao paulo")


def test_acknowledge_button_hides_alarm(page, server):
    server.send_feedback(server.request_quotes("discounted", 100), 10)
    page.goto(build_market_url("discounted"))
    expect(page.locator(".page-title")).to_contain_text("Simulated data")
    expect(page.locator(".notices")).to_contain_text("The latest was 50% of it")
    confirm_action(page, "Acknowledge")
    expect(page.locator(".notices > .notice")).to_have_count(0)
    assert server.get_alarm_kinds("discounted") == []


def test_confirmed_loss_is_listed_first_and_large_amounts_fit(page, server):
    requests = [{"market": "loss", "customer_id": f"loss-{index}"} for index in range(600)]
    quotes = server.post_json("/quote/batch", quotes=requests)["quotes"]
    sold_ids = {each["quote_id"] for index, each in enumerate(quotes) if each["reason"] == "holdout" or index % 8 == 0}
    server.send_feedback(quotes, lambda quote: quote["price"] * (quote["quote_id"] in sold_ids))
    for path, width in (("/", 960), (build_market_url("loss"), 960), (build_market_url("loss"), 360)):
        page.set_viewport_size({"width": width, "height": 740})
        page.goto(path)
        pattern = re.compile("less per customer.*has paused itself.*Your own price, ¥2,000,000.*resume", re.S)
        expect(page.locator(".notices > .notice").first).to_contain_text(pattern)
        assert list_overflowing_elements(page) == [], path
    confirm_action(page, "Resume")
    expect(page.locator("#phases tbody tr")).to_contain_text(["Too early to tell", "Confirmed loss"])


def test_new_holdout_starts_listed_phase(page, server):
    server.reload_config(CONFIG.replace("holdout = 0.2", "holdout = 0.4"))
    page.goto(build_market_url("São-Paulo"))
    expect(page.locator("#phases tbody tr")).to_contain_text(["40%", "20%"])


def test_html_in_names_is_escaped(page):
    page.goto("/")
    page.get_by_label("Search by customer").fill(HTML_NAME)
    page.keyboard.press("Enter")
    page.locator("#quotes a").click()
    expect(page.locator("#request")).to_contain_text(HTML_NAME)
    expect(page.locator("img, b")).to_have_count(0)
    for name in ("Summary", "Reports", "Who pays more", "History", "What if"):
        page.get_by_role("link", name=name, exact=True).click()
        expect(page.locator(".tabs [aria-current]")).to_have_text(name)
        expect(page.locator("h1")).to_have_text(HTML_NAME)
        expect(page.locator("img, b")).to_have_count(0)


def test_pages_have_no_horizontal_overflow(page, sent_quotes):
    quote_path = f"/quote?id={sent_quotes[0].quote_id}"
    paths = [build_market_url("cape") + path for path in ("", "/report", quote_path, "/groups", "/history", "/what-if")]
    for path in paths + [build_market_url("plants") + path for path in ("/items", "/item?id=ivy/large")]:
        page.goto(path)
        for width in (360, 960):
            page.set_viewport_size({"width": width, "height": 740})
            assert list_overflowing_elements(page) == [], (path, width)
