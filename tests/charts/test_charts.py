import xml.etree.ElementTree as ET

import jinja2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tldp_pricing import charts
from tldp_pricing.charts import Series
from tldp_pricing.charts.axes import build_axis

SVG_NAMESPACE = "{http://www.w3.org/2000/svg}"


def plot_all_chart_types(x, y, name="a", scale="linear"):
    labels = [name] * len(y)
    series = [Series(name, x, y, y, x), Series(name, y, x, dashed=True)]
    captions = {"title": name, "x_label": name, "y_label": name}
    return {
        "lines": charts.plot_lines(series, x_scale=scale, y_scale=scale, **captions),
        "scatter": charts.plot_scatter(series, x_scale=scale, **captions),
        "bars": charts.plot_bars(labels, y, lower=x, upper=y, title=name, unit=name),
        "columns": charts.plot_columns(labels, y, **captions),
        "rectangles": charts.plot_rectangles(x, y, y, x, y, tooltips=labels, value_label=name, **captions),
    }


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.floats(), st.floats()), max_size=5),
    st.text(max_size=12),
    st.sampled_from(["linear", "log", "percent", "time"]),
)
def test_arbitrary_input_produces_well_formed_svg_with_finite_coordinates(points, name, scale):
    for chart in plot_all_chart_types([x for x, _ in points], [y for _, y in points], name, scale).values():
        for element in ET.fromstring(chart.to_svg()).iter():
            attribute_values = [value for key, value in element.attrib.items() if key != "class"]
            assert not any("nan" in value or "inf" in value for value in attribute_values)


def test_html_in_labels_is_escaped():
    name = '"><script>alert(1)</script>'
    template = jinja2.Environment(autoescape=True).from_string("{{ chart }}")
    for chart in plot_all_chart_types([1, 2], [3, 5], name).values():
        figure = ET.fromstring(template.render(chart=chart))
        assert figure.find("figcaption").text == name
        assert not list(figure.iter("script"))


def test_marker_coordinates_match_axis_limits():
    document = ET.fromstring(charts.plot_lines([Series("a", [10, 0, 5, 7], [100, 0, 20, None])]).to_svg())
    markers = document.iter(f"{SVG_NAMESPACE}circle")
    assert [(marker.get("cx"), marker.get("cy"), marker[0].text) for marker in markers] == [
        ("0.00%", "100.00%", "a\n0: 0"),
        ("50.00%", "80.00%", "a\n5: 20"),
        ("100.00%", "0.00%", "a\n10: 100"),
    ]


def test_downsampling_bounds_svg_size_and_preserves_outliers():
    x, y = np.arange(300_001.0), np.ones(300_001)
    y[123_457] = 500
    charts_by_type = plot_all_chart_types(x, y)
    assert max(len(chart.to_svg()) for chart in charts_by_type.values()) < 300_000
    assert "41.15,0.00" in charts.plot_lines([Series("a", x, y)]).to_svg()
    assert "a: 500" in charts_by_type["columns"].to_svg()


def test_empty_input_renders_placeholder():
    assert all("No data yet" in chart.to_svg() for chart in plot_all_chart_types([], []).values())


@pytest.mark.parametrize(
    ("values", "scale", "expected_labels"),
    [
        ([0, 0.3], "linear", ["0", "0.1", "0.2", "0.3"]),
        ([0, 4e6], "linear", ["0", "1M", "2M", "3M", "4M"]),
        ([1000, 1002], "linear", ["1,000", "1,000.5", "1,001", "1,001.5", "1,002"]),
        ([0, 0.1], "percent", ["0%", "2%", "4%", "6%", "8%", "10%"]),
        ([10, 10_000], "log", ["10", "100", "1k", "10k"]),
        ([0, 3 * 86_400], "time", ["01 Jan", "02 Jan", "03 Jan", "04 Jan"]),
    ],
)
def test_tick_labels_are_round_values(values, scale, expected_labels):
    assert [label for _, label in build_axis([values], scale).ticks] == expected_labels
