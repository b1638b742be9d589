"""The title, legend, grid and axis labels of a chart, rendered as HTML or as a standalone SVG document.

Coordinates are percentages of the plot area, so a chart resizes without scaling its text or strokes.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from markupsafe import Markup, escape

from tldp_pricing.charts.axes import Axis

CSS = Markup(files(__package__).joinpath("charts.css").read_text(encoding="utf-8"))
MAX_SERIES_NAME_LENGTH = 60
_COLOR_COUNT = 8
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
# Margins for the axis labels, in pixels. They must equal the padding of `.chart-axes` in charts.css.
_MARGIN_TOP, _MARGIN_RIGHT, _MARGIN_BOTTOM, _MARGIN_LEFT = 10, 18, 42, 52
# The layout of a standalone document, in pixels.
_DOCUMENT_PADDING = 8
_TEXT_INDENT = 16
_TITLE_BASELINE = 26
_LEGEND_LINE_HEIGHT = 20
_LEGEND_ENTRY_PADDING = 34
_MEAN_CHARACTER_WIDTH = 6.6


def escape_text(text: str, max_length: int = 300) -> str:
    """Truncate `text` to `max_length` characters and escape it for an XML element or attribute."""
    return str(escape(truncate_text(_INVALID_XML_CHARACTERS.sub(" ", text), max_length)))


def truncate_text(text: str, max_length: int) -> str:
    """Return at most `max_length` characters of `text`, ending with an ellipsis if any were removed."""
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def get_color_class(color_index: int) -> str:
    """Return the CSS class of `color_index`, modulo the palette size."""
    return f"chart-color-{color_index % _COLOR_COUNT}"


@dataclass(frozen=True)
class Chart:
    """A rendered plot with its captions.

    Attributes:
        title: The caption above the plot.
        plot_svg: The SVG elements of the plot area, with text already escaped.
        height: The height of the plot area, in pixels.
        y_label: The unit, displayed above the plot area.
        legend: The name and CSS classes of each legend entry.
        has_axes: Whether to reserve margins for axis labels.
    """

    title: str
    plot_svg: str
    height: int
    y_label: str = ""
    legend: tuple[tuple[str, str], ...] = ()
    has_axes: bool = True

    def __html__(self) -> Markup:
        caption = f"<figcaption>{escape_text(self.title)}</figcaption>" if self.title else ""
        entries = "".join(
            f'<li class="{css_class}">{escape_text(name, MAX_SERIES_NAME_LENGTH)}</li>'
            for name, css_class in self.legend
        )
        legend = f'<ul class="chart-legend">{entries}</ul>' if entries else ""
        unit = f'<div class="chart-unit">{escape_text(self.y_label)}</div>' if self.y_label else ""
        container_class = "chart-axes" if self.has_axes else "chart-no-axes"
        aria_label = escape_text(self.title or self.y_label)
        return Markup(
            f'<figure class="chart">{caption}{legend}{unit}<div class="{container_class}">'
            f'<svg width="100%" height="{self.height}" role="img" aria-label="{aria_label}">'
            f"{self.plot_svg}</svg></div></figure>"
        )

    def to_svg(self, width: int = 640) -> str:
        """Return a standalone SVG document that is `width` pixels wide."""
        header, top = self._render_header(width)
        left = _MARGIN_LEFT + _DOCUMENT_PADDING if self.has_axes else _TEXT_INDENT
        bottom = _MARGIN_BOTTOM + _DOCUMENT_PADDING if self.has_axes else 12
        height = top + self.height + bottom
        plot_width = width - left - _MARGIN_RIGHT - _DOCUMENT_PADDING
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" class="chart" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" role="img"><style>{CSS}</style>'
            f'<rect class="chart-background" width="100%" height="100%" rx="8"/>{header}'
            f'<svg x="{left}" y="{top}" width="{plot_width}" height="{self.height}">{self.plot_svg}</svg>'
            "</svg>\n"
        )

    def write_svg(self, path: Path, width: int = 640) -> None:
        """Write the document of `to_svg(width)` to `path`."""
        path.write_text(self.to_svg(width), encoding="utf-8")

    def _render_header(self, width: int) -> tuple[str, int]:
        """Return the SVG of the title, legend and unit, and the y coordinate of the plot area."""
        x, y = width, _TITLE_BASELINE
        elements = [f'<text class="chart-title" x="{_TEXT_INDENT}" y="{y}">{escape_text(self.title)}</text>']
        for name, css_class in self.legend:
            entry_width = _LEGEND_ENTRY_PADDING + round(_MEAN_CHARACTER_WIDTH * min(len(name), MAX_SERIES_NAME_LENGTH))
            if x + entry_width > width:
                x, y = _TEXT_INDENT, y + _LEGEND_LINE_HEIGHT
            label = escape_text(name, MAX_SERIES_NAME_LENGTH)
            elements.append(f'<path class="chart-line {css_class}" d="M{x} {y - 4}h14"/>')
            elements.append(f'<text class="chart-label" x="{x + 20}" y="{y}">{label}</text>')
            x += entry_width
        if self.y_label:
            y += _LEGEND_LINE_HEIGHT + 2
            elements.append(f'<text x="{_TEXT_INDENT}" y="{y}">{escape_text(self.y_label)}</text>')
        return "".join(elements), y + _MARGIN_TOP + 6


def render_grid(x_axis: Axis, y_axis: Axis, x_label: str) -> str:
    """Return the SVG of the horizontal grid lines, the tick labels of both axes, and `x_label`."""
    elements = []
    for value, label in y_axis.ticks:
        y = f"{100 - y_axis.to_percent(value):.2f}%"
        elements.append(f'<line class="chart-{"grid" if value else "zero-line"}" x2="100%" y1="{y}" y2="{y}"/>')
        elements.append(f'<text x="-8" y="{y}" dy="4" text-anchor="end">{escape_text(label)}</text>')
    for index, (value, label) in enumerate(x_axis.ticks):
        # A narrow chart hides every second time label.
        attribute = ' class="chart-minor-tick"' if index % 2 and x_axis.scale in ("time", "local_time", "date") else ""
        x = f"{x_axis.to_percent(value):.2f}%"
        elements.append(f'<text{attribute} x="{x}" y="100%" dy="18" text-anchor="middle">{escape_text(label)}</text>')
    elements.append(f'<text x="50%" y="100%" dy="37" text-anchor="middle">{escape_text(x_label)}</text>')
    return "".join(elements)


def wrap_in_viewbox(shapes: Iterable[str]) -> str:
    """Wrap `shapes` in a 100 by 100 viewBox that fills the plot area, because SVG paths accept no percentages."""
    return f'<svg viewBox="0 0 100 100" preserveAspectRatio="none">{"".join(shapes)}</svg>'


def create_empty_chart(title: str, height: int) -> Chart:
    """Return a placeholder as tall as a chart whose plot area is `height` pixels."""
    plot_svg = '<text x="50%" y="50%" text-anchor="middle">No data yet</text>'
    return Chart(title, plot_svg, height + _MARGIN_TOP + _MARGIN_BOTTOM, has_axes=False)
