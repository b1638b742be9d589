"""Server-rendered SVG charts that use no script and make no external request.

A `Chart` is safe markup: insert it in a template as `{{ chart }}` and include `CSS` in the page's styles. It fills
its container's width while its text keeps a fixed size. `Chart.write_svg` writes a standalone file.
"""

from tldp_pricing.charts.axes import Scale, format_number
from tldp_pricing.charts.categorical import plot_bars, plot_columns
from tldp_pricing.charts.figure import CSS, Chart
from tldp_pricing.charts.numeric import Series, plot_lines, plot_rectangles, plot_scatter

__all__ = [
    "CSS",
    "Chart",
    "Scale",
    "Series",
    "format_number",
    "plot_bars",
    "plot_columns",
    "plot_lines",
    "plot_rectangles",
    "plot_scatter",
]
