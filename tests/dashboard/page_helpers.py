"""Functions that read and operate a dashboard page in Chromium."""

import re

from playwright.sync_api import expect

expect.set_options(timeout=10_000)


def locate_metric_value(page, label):
    return page.locator(".metric", has=page.locator("dt", has_text=re.compile(f"^{label}$"))).locator(".metric-value")


def parse_number(text):
    return float(re.sub(r"[^\d.-]", "", text.replace("−", "-")))


def read_rows(page, selector):
    """Return the text of each body row's cells."""
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"
    return page.locator(f"{selector} tbody tr").evaluate_all(script)


def read_table(page, selector):
    """Return the rows of `read_rows`, keyed by their first cell."""
    return {row[0]: row[1:] for row in read_rows(page, selector)}


def confirm_action(page, verb):
    """Open the confirmation dialog and confirm it, by keyboard."""
    page.get_by_role("button", name=verb, exact=True).press("Enter")
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")


def list_overflowing_elements(page):
    """Return the id or class of each element whose content is wider than it, in the current viewport."""
    script = "all => all.filter(each => each.scrollWidth > each.clientWidth).map(each => each.id || each.className)"
    return page.locator("html, .card, .metric, .hero-value").evaluate_all(script)
