"""Bar and column charts, which have one value per label."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from tldp_pricing.charts.axes import (
    Axis,
    Scale,
    build_axis,
    format_interval,
    format_value,
    to_bound_array,
    to_float_array,
)
from tldp_pricing.charts.figure import (
    Chart,
    create_empty_chart,
    escape_text,
    get_color_class,
    render_grid,
    truncate_text,
)

_MAX_BARS = 30
_BAR_ROW_HEIGHT = 40
_MAX_BAR_LABEL_LENGTH = 36
_MAX_COLUMNS = 200
_TOTAL_COLUMN_WIDTH_PERCENT = 80
_MAX_COLUMN_WIDTH_PERCENT = 16
_AXIS_WIDTH_CHARACTERS = 40
"""The number of label characters that fit along the x axis of the narrowest chart."""
_MIN_TRUNCATED_LABEL_LENGTH = 8


def plot_bars(
    labels: Sequence[str],
    values: ArrayLike,
    *,
    lower: ArrayLike | None = None,
    upper: ArrayLike | None = None,
    color_indices: Sequence[int] | None = None,
    title: str = "",
    unit: str = "",
    scale: Scale = "linear",
) -> Chart:
    """Plot `values` as horizontal bars, with error bars from `lower` to `upper`.

    Only the first 30 of `labels` are plotted; a final row states how many were omitted.
    """
    lengths = to_float_array(values)
    rows = np.column_stack([lengths, to_bound_array(lower, lengths), to_bound_array(upper, lengths)])[:_MAX_BARS]
    if not np.isfinite(rows[:, 0]).any():
        return create_empty_chart(title, _BAR_ROW_HEIGHT)
    x_axis = build_axis([rows, [0]])
    elements = []
    for index, row in enumerate(rows.tolist()):
        color_class = get_color_class(0 if color_indices is None else color_indices[index])
        bar = _render_bar(x_axis, labels[index], scale, row)
        elements.append(f'<g class="{color_class}" transform="translate(0 {index * _BAR_ROW_HEIGHT})">{bar}</g>')
    if len(labels) > _MAX_BARS:
        elements.append(f'<text y="{_MAX_BARS * _BAR_ROW_HEIGHT + 14}">and {len(labels) - _MAX_BARS:,} more</text>')
    return Chart(title, "".join(elements), len(elements) * _BAR_ROW_HEIGHT, unit, has_axes=False)


def plot_columns(
    labels: Sequence[str],
    values: ArrayLike,
    *,
    title: str = "",
    x_label: str = "",
    y_label: str = "",
    y_scale: Scale = "linear",
    color_index: int = 0,
    height: int = 200,
) -> Chart:
    """Plot `values` as vertical bars, in a plot area of `height` pixels. Tooltips contain the full `labels`.

    More than 200 values are downsampled to the one of largest magnitude in each group of consecutive values.
    """
    heights = to_float_array(values)
    if not np.isfinite(heights).any():
        return create_empty_chart(title, height)
    group_size = math.ceil(len(heights) / _MAX_COLUMNS)
    magnitudes = np.pad(np.nan_to_num(np.abs(heights)), (0, -len(heights) % group_size)).reshape(-1, group_size)
    indices = np.arange(0, len(heights), group_size) + magnitudes.argmax(axis=1)
    heights, labels = heights[indices], [labels[index] for index in indices]
    x_axis = _build_label_axis(labels)
    y_axis = build_axis([heights, [0]], y_scale, round_limits=True)
    width = min(_TOTAL_COLUMN_WIDTH_PERCENT / len(labels), _MAX_COLUMN_WIDTH_PERCENT)
    baseline = float(y_axis.to_percent(0))
    columns = "".join(
        f'<rect x="{x_axis.to_percent(index) - width / 2:.2f}%" y="{100 - max(top, baseline):.2f}%" '
        f'width="{width:.2f}%" height="{abs(top - baseline):.2f}%" rx="2">'
        f"<title>{escape_text(label)}: {format_value(heights[index], y_scale)}</title></rect>"
        for index, (label, top) in enumerate(zip(labels, y_axis.to_percent(heights).tolist(), strict=True))
        if math.isfinite(top)
    )
    grid = render_grid(x_axis, y_axis, x_label)
    return Chart(title, f'{grid}<g class="chart-bar {get_color_class(color_index)}">{columns}</g>', height, y_label)


def _build_label_axis(labels: Sequence[str]) -> Axis:
    """Return an axis with one unit per label. Tick labels are truncated and skipped so that they do not overlap."""
    label_count = len(labels)
    max_length = min(max(map(len, labels)), max(_MIN_TRUNCATED_LABEL_LENGTH, _AXIS_WIDTH_CHARACTERS // label_count))
    stride = math.ceil(label_count * (max_length + 1) / (_AXIS_WIDTH_CHARACTERS + label_count**0.5))
    ticks = tuple(enumerate(truncate_text(label, max_length) for label in labels))
    return Axis(-0.5, label_count - 0.5, ticks=ticks[::stride])


def _render_bar(x_axis: Axis, label: str, scale: Scale, row: Sequence[float]) -> str:
    value, lower, upper = row
    interval = format_interval(lower, upper, scale)
    zero_x, value_x, lower_x, upper_x = x_axis.to_percent([0, value, lower, upper]).tolist()
    svg = (
        f"<title>{escape_text(label)}: {format_value(value, scale)}{interval}</title>"
        f'<text class="chart-label" y="14">{escape_text(label, _MAX_BAR_LABEL_LENGTH)}</text>'
        f'<text class="chart-value" x="100%" y="14" text-anchor="end">{format_value(value, scale)}</text>'
        '<rect class="chart-track" y="20" width="100%" height="12" rx="3"/>'
    )
    if math.isfinite(value):
        svg += (
            f'<rect class="chart-bar" x="{min(zero_x, value_x):.2f}%" y="20" width="{abs(value_x - zero_x):.2f}%" '
            'height="12" rx="3"/>'
        )
    if x_axis.lower < 0:
        svg += f'<line class="chart-zero-line" x1="{zero_x:.2f}%" x2="{zero_x:.2f}%" y1="17" y2="35"/>'
    if interval:
        for x1, x2, y1, y2 in ((lower_x, upper_x, 26, 26), (lower_x, lower_x, 22, 30), (upper_x, upper_x, 22, 30)):
            svg += f'<line class="chart-whisker" x1="{x1:.2f}%" x2="{x2:.2f}%" y1="{y1}" y2="{y2}"/>'
    return svg
