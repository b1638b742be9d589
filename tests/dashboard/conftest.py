import pytest
from playwright.sync_api import sync_playwright

from tests.dashboard.scenario import ADMIN_KEY, CONFIG, HTML_NAME, KEY_ENV, generate_history_csv, simulate_days
from tests.harness import TEST_CLOCK_FLAGS, Server

EXPECTED_CONSOLE_ERRORS = ("status of 401", "status of 403", "ERR_INTERNET_DISCONNECTED")
DAY_INTERVALS = (0, 5, 60, 10, 13, 5, 1)
"""Traffic is 94, 89, 29, 19, 6, 1 and 0 days old, so one more day moves a batch out of each period."""


@pytest.fixture(scope="package")
def scenario(tmp_path_factory):
    """A server that requires keys and has a test clock, and the quotes that it was sent."""
    directory = tmp_path_factory.mktemp("dashboard")
    (directory / "history.csv").write_text(generate_history_csv())
    with Server(directory, CONFIG, *TEST_CLOCK_FLAGS, env=KEY_ENV) as server:
        sent_quotes = simulate_days(server, DAY_INTERVALS)
        covariates = {HTML_NAME: HTML_NAME}
        quote = server.request_quote(HTML_NAME, covariates=covariates, customer_id=HTML_NAME, quote_id=HTML_NAME)
        server.send_feedback([quote], 5)
        yield server, sent_quotes


@pytest.fixture
def server(scenario):
    return scenario[0]


@pytest.fixture
def sent_quotes(scenario):
    return scenario[1]


# The scope must not be wider: Playwright runs an event loop in this thread, which breaks other modules' asyncio tests.
@pytest.fixture(scope="module")
def browser(chromium):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def anonymous_page(browser, server):
    """A page without a session. Teardown fails on an unexpected console message or a request to another origin."""
    context = browser.new_context(base_url=server.url)
    page, errors = context.new_page(), []

    def check_console_message(message):
        if not any(text in message.text for text in EXPECTED_CONSOLE_ERRORS):
            errors.append(message.text)

    page.on("console", check_console_message)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: request.url.startswith(server.url) or errors.append(request.url))
    yield page
    context.close()
    assert errors == []


@pytest.fixture
def page(anonymous_page):
    """A page with an admin session."""
    assert anonymous_page.request.post("/dashboard/sign-in", form={"key": ADMIN_KEY}).ok
    return anonymous_page
