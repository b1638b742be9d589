"""Charts with two numeric axes. Large inputs are downsampled, so the size of the SVG is bounded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tldp_core.arrays import FloatArray
from tldp_pricing.charts.axes import (
    Axis,
    Scale,
    build_axis,
    format_interval,
    format_number,
    format_value,
    to_bound_array,
    to_float_array,
)
from tldp_pricing.charts.figure import (
    MAX_SERIES_NAME_LENGTH,
    Chart,
    create_empty_chart,
    escape_text,
    get_color_class,
    render_grid,
    wrap_in_viewbox,
)

_MAX_LINE_POINTS = 600
_MAX_VISIBLE_MARKERS = 16
"""On a line with more points, a marker is visible only on hover."""
_MAX_LINE_TOOLTIPS = 40
_MAX_SCATTER_POINTS = 1500
_MAX_RECTANGLES = 2000
_MAX_INTENSITY = 9
"""The `chart-intensity-N` classes run from 1 to this value; 0 is for a missing value."""


@dataclass(frozen=True)
class Series:
    """Points in any order. Points with a non-finite coordinate are omitted.

    Attributes:
        name: The legend entry.
        x: The x coordinates.
        y: The y coordinates.
        lower: The lower bounds of a band around the line.
        upper: The upper bounds of that band.
        dashed: Whether the line is dashed.
        color_index: From 0 to 7, where 7 is grey. Defaults to the index of the series in the chart.
    """

    name: str
    x: ArrayLike
    y: ArrayLike
    lower: ArrayLike | None = None
    upper: ArrayLike | None = None
    dashed: bool = False
    color_index: int | None = None


def plot_lines(
    series: Sequence[Series],
    *,
    title: str = "",
    x_label: str = "",
    y_label: str = "",
    x_scale: Scale = "linear",
    y_scale: Scale = "linear",
    include_zero: bool = False,
    height: int = 200,
    annotations: Sequence[tuple[float, str]] = (),
) -> Chart:
    """Plot each of `series` as a line, in a plot area of `height` pixels. `include_zero` extends the y axis to 0.

    Each of `annotations` is the x coordinate and the label of a vertical line.
    """
    point_arrays = [_downsample_extrema(_extract_points(line, x_scale, y_scale)) for line in series]
    if not any(points.size for points in point_arrays):
        return create_empty_chart(title, height)
    x_axis = build_axis([*(points[0] for points in point_arrays), [x for x, _ in annotations]], x_scale)
    y_axis = build_axis([*(points[1:] for points in point_arrays), [0] * include_zero], y_scale, round_limits=True)
    bands, paths, markers = [], [], []
    for line, css_class, points in zip(series, _get_css_classes(series), point_arrays, strict=True):
        bands.append(_render_band(x_axis, y_axis, points, css_class))
        paths.append(f'<path class="chart-line {css_class}" d="{_format_path(x_axis, y_axis, *points[:2])}"/>')
        marker_class = f"{css_class} {_get_marker_class(line, points.shape[1])}"
        tooltip_points = _downsample_evenly(points, _MAX_LINE_TOOLTIPS)
        markers.append(_render_markers(x_axis, y_axis, tooltip_points, line.name, marker_class))
    plot_svg = render_grid(x_axis, y_axis, x_label) + wrap_in_viewbox(bands + paths) + "".join(markers)
    plot_svg += "".join(_render_annotation(float(x_axis.to_percent(x)), label) for x, label in annotations)
    return Chart(title, plot_svg, height, y_label, _build_legend(series))


def plot_scatter(
    series: Sequence[Series],
    *,
    title: str = "",
    x_label: str = "",
    y_label: str = "",
    x_scale: Scale = "linear",
    y_scale: Scale = "linear",
    height: int = 200,
) -> Chart:
    """Plot at most 1,500 points of `series`, in a plot area of `height` pixels."""
    point_arrays = [_extract_points(group, x_scale, y_scale) for group in series]
    if not any(points.size for points in point_arrays):
        return create_empty_chart(title, height)
    x_axis = build_axis([points[0] for points in point_arrays], x_scale)
    y_axis = build_axis([points[1] for points in point_arrays], y_scale, round_limits=True)
    plot_svg = render_grid(x_axis, y_axis, x_label)
    for group, css_class, points in zip(series, _get_css_classes(series), point_arrays, strict=True):
        sample = _downsample_evenly(points, _MAX_SCATTER_POINTS // len(series))
        plot_svg += _render_markers(x_axis, y_axis, sample, group.name, f"{css_class} chart-scatter-point")
    return Chart(title, plot_svg, height, y_label, _build_legend(series))


def plot_rectangles(
    left: ArrayLike,
    right: ArrayLike,
    bottom: ArrayLike,
    top: ArrayLike,
    values: ArrayLike,
    *,
    tooltips: Sequence[str] | None = None,
    title: str = "",
    x_label: str = "",
    y_label: str = "",
    value_label: str = "value",
    height: int = 260,
) -> Chart:
    """Plot rectangles with the edges `left`, `right`, `bottom` and `top`, and a color intensity set by `values`.

    The 2,000 largest are plotted, in descending order of area. A NaN in `values` gives a grey rectangle.
    """
    edges = np.stack([to_float_array(edge) for edge in (left, right, bottom, top)])
    fill_values = to_float_array(values)
    indices = np.flatnonzero(np.isfinite(edges).all(axis=0))
    if not indices.size:
        return create_empty_chart(title, height)
    x_axis, y_axis = build_axis([edges[:2, indices]]), build_axis([edges[2:, indices]])
    x_start, x_end = np.sort(x_axis.to_percent(edges[:2]), axis=0)
    y_start, y_end = np.sort(100 - y_axis.to_percent(edges[2:]), axis=0)
    widths, heights = x_end - x_start, y_end - y_start
    indices = indices[np.argsort(-(widths * heights)[indices], kind="stable")][:_MAX_RECTANGLES]
    finite_values = fill_values[indices][np.isfinite(fill_values[indices])]
    min_value, max_value = (finite_values.min(), finite_values.max()) if finite_values.size else (0.0, 0.0)
    intensities = np.nan_to_num(1 + (_MAX_INTENSITY - 1) * (fill_values - min_value) / (max_value - min_value or 1.0))
    shapes = []
    for index in indices.tolist():
        tooltip = f"{value_label}: {format_number(fill_values[index])}" if tooltips is None else tooltips[index]
        shapes.append(
            f'<rect class="chart-cell chart-intensity-{intensities[index]:.0f}" x="{x_start[index]:.2f}" '
            f'y="{y_start[index]:.2f}" width="{widths[index]:.2f}" height="{heights[index]:.2f}">'
            f"<title>{escape_text(tooltip)}</title></rect>"
        )
    legend = (
        (f"{value_label} {format_number(min_value)}", "chart-intensity-1"),
        (format_number(max_value), f"chart-intensity-{_MAX_INTENSITY}"),
    )
    plot_svg = render_grid(x_axis, y_axis, x_label) + wrap_in_viewbox(shapes)
    return Chart(title, plot_svg, height, y_label, legend if max_value > min_value else ())


def _extract_points(series: Series, x_scale: Scale, y_scale: Scale) -> FloatArray:
    """Return the plottable points, sorted by x, as an array with the rows x, y, lower and upper."""
    x, y = to_float_array(series.x), to_float_array(series.y)
    is_plottable = (x > (0 if x_scale == "log" else -np.inf)) & (y > (0 if y_scale == "log" else -np.inf))
    points = np.stack([x, y, to_bound_array(series.lower, y), to_bound_array(series.upper, y)])
    return points[:, np.flatnonzero(is_plottable)[np.argsort(x[is_plottable], kind="stable")]]


def _downsample_extrema(points: FloatArray) -> FloatArray:
    """Keep both endpoints and the minimum and maximum y of each bucket, so that outliers stay visible."""
    point_count = points.shape[1]
    if point_count <= _MAX_LINE_POINTS:
        return points
    bucket_size = math.ceil(point_count / (_MAX_LINE_POINTS // 2))
    buckets = np.pad(points[1], (0, -point_count % bucket_size), mode="edge").reshape(-1, bucket_size)
    offsets = np.arange(0, point_count, bucket_size)
    indices = np.concatenate([[0, point_count - 1], offsets + buckets.argmin(1), offsets + buckets.argmax(1)])
    return points[:, np.unique(indices)]


def _downsample_evenly(points: FloatArray, max_count: int) -> FloatArray:
    point_count = points.shape[1]
    return points[:, np.linspace(0, point_count - 1, min(point_count, max_count)).round().astype(np.int64)]


def _get_css_classes(series: Sequence[Series]) -> list[str]:
    return [
        get_color_class(index if line.color_index is None else line.color_index) + " chart-dashed" * line.dashed
        for index, line in enumerate(series)
    ]


def _build_legend(series: Sequence[Series]) -> tuple[tuple[str, str], ...]:
    entries = zip(series, _get_css_classes(series), strict=True)
    return tuple((line.name, css_class) for line, css_class in entries if line.name) if len(series) > 1 else ()


def _get_marker_class(series: Series, point_count: int) -> str:
    is_visible = point_count <= (1 if series.dashed else _MAX_VISIBLE_MARKERS)
    return "chart-marker" if is_visible else "chart-tooltip-target"


def _format_path(x_axis: Axis, y_axis: Axis, x_values: FloatArray, y_values: FloatArray) -> str:
    coordinates = zip(x_axis.to_percent(x_values).tolist(), (100 - y_axis.to_percent(y_values)).tolist(), strict=True)
    return "M" + " ".join(f"{x:.2f},{y:.2f}" for x, y in coordinates) if x_values.size else ""


def _render_annotation(x_percent: float, label: str) -> str:
    x, is_right_half = f"{x_percent:.2f}%", x_percent > 100 / 2
    alignment = 'dx="-5" text-anchor="end"' if is_right_half else 'dx="5"'
    return (
        f'<line class="chart-annotation" x1="{x}" x2="{x}" y1="-10" y2="100%"/>'
        f'<text x="{x}" y="-2" {alignment}>{escape_text(label)}</text>'
    )


def _render_band(x_axis: Axis, y_axis: Axis, points: FloatArray, css_class: str) -> str:
    x_values, _, lower, upper = points[:, np.isfinite(y_axis.to_percent(points[2:])).all(axis=0)]
    path = _format_path(x_axis, y_axis, np.r_[x_values, x_values[::-1]], np.r_[upper, lower[::-1]])
    return f'<path class="chart-band {css_class}" d="{path}Z"/>' if path else ""


def _render_markers(x_axis: Axis, y_axis: Axis, points: FloatArray, name: str, css_class: str) -> str:
    prefix = f"{escape_text(name, MAX_SERIES_NAME_LENGTH)}\n" if name else ""
    rows = np.vstack([x_axis.to_percent(points[0]), y_axis.to_percent(points[1]), points]).T
    circles = []
    for x_percent, y_percent, x, y, lower, upper in rows.tolist():
        interval = format_interval(lower, upper, y_axis.scale)
        tooltip = f"{prefix}{format_value(x, x_axis.scale)}: {format_value(y, y_axis.scale)}{interval}"
        circles.append(
            f'<circle cx="{x_percent:.2f}%" cy="{100 - y_percent:.2f}%" r="3"><title>{tooltip}</title></circle>'
        )
    return f'<g class="{css_class}">{"".join(circles)}</g>'
