"""A report that renders both to a terminal and to a self-contained HTML page."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Literal

import jinja2
import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from tldp_pricing import charts
from tldp_pricing.errors import TldpError
from tldp_pricing.files import write_atomically

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tldp_pricing.evaluation"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_CONTROL_CHARACTERS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_NUMERIC_CELL = re.compile(r"[-+−]?(?:[A-Z]{3}\xa0|[A-Z]{0,2}[^\w\s])?\d|[–-]?$")
"""Matches the start of a number, which may have a currency code or symbol."""
_TERMINAL_STYLES = {"plain": "", "good": "bold green", "warning": "yellow"}
_MIN_TERMINAL_TABLE_WIDTH = 60


@dataclass(frozen=True)
class Heading:
    """A section heading."""

    text: str


@dataclass(frozen=True)
class Note:
    """A paragraph. `tone` selects its color."""

    text: str
    tone: Literal["plain", "good", "warning"] = "plain"


@dataclass(frozen=True)
class Table:
    """A table of formatted strings, with `note` as its caption. Numeric columns are right-aligned."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def get_numeric_column_flags(self) -> list[bool]:
        """Return whether each column is numeric. The first column contains row labels and is never numeric."""
        return [
            index > 0 and all(_NUMERIC_CELL.match(row[index]) for row in self.rows)
            for index in range(len(self.columns))
        ]


ReportPart = Heading | Note | Table | charts.Chart


@dataclass(frozen=True)
class Report:
    """A titled sequence of `parts`. Charts appear only in HTML, where consecutive charts share a grid."""

    title: str
    parts: Sequence[ReportPart]
    subtitle: str = ""

    def print_to_terminal(self, console: Console | None = None) -> None:
        """Print every part except charts to `console`, by default on standard output."""
        console = console or Console()
        console.print(_escape_text(self.title, "bold"))
        if self.subtitle:
            console.print(_escape_text(self.subtitle, "dim"))
        for part in self.parts:
            if not isinstance(part, charts.Chart):
                console.print()
                console.print(_to_renderable(part))

    def render_html(self) -> str:
        """Return an HTML document that loads no external resource."""
        part_groups = [(part_type.__name__, list(parts)) for part_type, parts in groupby(self.parts, type)]
        return _TEMPLATES.get_template("report.html").render(report=self, part_groups=part_groups, chart_css=charts.CSS)

    def write_html(self, path: Path, *, overwrite: bool = False) -> None:
        """Write the HTML document to the owner-only file `path`, creating its directory.

        Raises TldpError if the write fails, or if `path` exists and `overwrite` is False.
        """
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(path, overwrite=overwrite) as temporary_path:
                temporary_path.write_text(self.render_html(), encoding="utf-8")
        except OSError as error:
            raise TldpError(f"{path}: cannot write the report ({error.strerror}); choose another path") from error


def _escape_text(text: str, style: str = "") -> Text:
    """Prevent user-supplied `text` from being interpreted as rich markup or as a terminal escape sequence."""
    return Text(_CONTROL_CHARACTERS.sub(" ", text), style=style)


def _to_renderable(part: Heading | Note | Table) -> Text | rich.table.Table:
    if isinstance(part, Heading):
        return _escape_text(part.text, "bold underline")
    if isinstance(part, Note):
        return _escape_text(part.text, _TERMINAL_STYLES[part.tone])
    table = rich.table.Table(
        title=_escape_text(part.title, "bold"),
        caption=_escape_text(part.note, "dim"),
        title_justify="left",
        caption_justify="left",
        box=rich.box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        min_width=_MIN_TERMINAL_TABLE_WIDTH,
    )
    for name, is_numeric in zip(part.columns, part.get_numeric_column_flags(), strict=True):
        table.add_column(_escape_text(name), justify="right" if is_numeric else "left", overflow="fold")
    for row in part.rows:
        table.add_row(*map(_escape_text, row))
    return table
