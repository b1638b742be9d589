"""Terminal and HTML rendering of reports."""

import io

import pytest
from rich.console import Console

from tldp_pricing import charts
from tldp_pricing.errors import TldpError
from tldp_pricing.evaluation.report import Heading, Note, Report, Table

MARKUP_TEXT = "[/red]<img src=x>:smile:"
REPORT = Report(
    MARKUP_TEXT,
    [
        Heading(MARKUP_TEXT),
        Note(MARKUP_TEXT + "\x1b[2J", "warning"),
        Table(MARKUP_TEXT, [MARKUP_TEXT, "Profit"], [[MARKUP_TEXT, "12.5"]], MARKUP_TEXT),
        charts.plot_bars(["a"], [1], title=MARKUP_TEXT),
    ],
    subtitle=MARKUP_TEXT,
)


def test_terminal_output_escapes_markup_and_control_characters():
    output = io.StringIO()
    REPORT.print_to_terminal(Console(file=output, width=100))
    assert output.getvalue().count(MARKUP_TEXT) == 8
    assert "\x1b" not in output.getvalue()


def test_html_is_self_contained_and_escapes_markup(tmp_path):
    REPORT.write_html(tmp_path / "new" / "report.html")
    html = (tmp_path / "new" / "report.html").read_text(encoding="utf-8")
    assert "[/red]&lt;img src=x&gt;" in html
    assert '<td class="number single">12.5</td>' in html
    assert "<svg" in html
    assert not any(reference in html for reference in ("<img", "<script", "http:", "https:", "url("))


def test_html_is_private_and_replaces_a_file_only_with_overwrite(tmp_path):
    path = tmp_path / "report.html"
    path.write_text("previous")
    with pytest.raises(TldpError, match="exists"):
        REPORT.write_html(path)
    assert path.read_text() == "previous"
    REPORT.write_html(path, overwrite=True)
    assert path.read_text(encoding="utf-8") == REPORT.render_html()
    assert [entry.stat().st_mode & 0o777 for entry in tmp_path.iterdir()] == [0o600]


def test_unwritable_path_raises_error(tmp_path):
    with pytest.raises(TldpError, match="cannot write the report"):
        REPORT.write_html(tmp_path)
