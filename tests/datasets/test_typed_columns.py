from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from math import nan
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from numpy.testing import assert_array_equal

from tldp_pricing.datasets import parse_numbers, read_table
from tldp_pricing.errors import TldpError

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"


@pytest.fixture
def table_reader(tmp_path):
    def read_content(content, **options):
        path = tmp_path / "history"
        if isinstance(content, dict):
            pl.DataFrame(content).write_parquet(path)
        elif isinstance(content, list):
            with xlsxwriter.Workbook(path) as workbook:
                sheet = workbook.add_worksheet()
                for row_index, row in enumerate(content):
                    sheet.write_row(row_index + 1, 1, row)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return read_content


@pytest.mark.parametrize(
    ("content", "decimal", "expected"),
    [
        ([["price", "size"], [1.459, "1,5 l"], [1.479, "2,5"]], None, [1.459, 1.479]),
        ([["price", "size"], [1.459, 1], ["1.250", 1], ["980,50", 1]], None, [1.459, 1250, 980.5]),
        ([["price", "size"], ["1.200", "9,5"], ["800", 4.5]], None, [1200, 800]),
        ([["price", "size"], [1.459, 1], ["1.459", 1]], ",", [1.459, 1459]),
        ({"price": pl.Series(["1,250", "980.50"], dtype=pl.Categorical)}, None, [1250, 980.5]),
        ({"price": pl.Series(["1,250", "980.50"], dtype=pl.Enum(["980.50", "1,250"]))}, None, [1250, 980.5]),
        ({"price": [b"1.5", b"2"]}, None, [1.5, 2]),
        ('price,size\n1.459,"1,5 l"\n1.479,"0,5 l"\n', None, [1.459, 1.479]),
        ("price,size\n" + "1.459,a\n" * 99 + '"1,5",a\n', None, [1.459] * 99 + [1.5]),
        ("price,sold\n133.000 ₫,1\n1.250.000 ₫,0\n", None, [133_000, 1_250_000]),
        ("price,sold\n133.000 ₫,1\n", ",", [133_000]),
        ("price,sold\n0.8899999856948853,1\n1.19000005722046,0\n2.5,0\n0.59,1\n", None, [0.89, 1.19, 2.5, 0.59]),
        ("price,sold\n0.123456789012,1\n16777217,0\n", None, [0.123456789012, 16777217]),
    ],
)
def test_numbers_keep_their_value(table_reader, content, decimal, expected):
    assert table_reader(content, decimal=decimal).parse_numbers("price").tolist() == expected


@pytest.mark.parametrize(
    "content",
    [
        "price,rating\n133.000 ₫,4.5\n76.000 ₫,3.5\n",
        "price,sold\n12.990,1\n9.990,0\n",
        "price,sold\n1.255,1\n950,0\n",
        'price,rating\n1.459,"4,5"\n',
        [["price", "rating"], ["1,459", 4.5]],
    ],
)
def test_ambiguous_number_error_names_column_and_key(table_reader, content):
    with pytest.raises(TldpError, match=r"line \d: .* in column 'price' is ambiguous.*decimal ="):
        table_reader(content).parse_numbers("price")


@pytest.mark.parametrize(
    "template", ["{}円", "{}元", "{}zł", "{} Kč", "Rp{}", "RM {}", "USD{}", "{}EUR", "{},-", "kr. {},-"]
)
def test_currency_affix_is_parsed(template):
    assert_array_equal(parse_numbers(pl.Series([template.format(2230), template.format(15), "4G"])), [2230, 15, nan])


def test_identifiers_keep_their_text(table_reader):
    identifiers = ["90.750", "90.75", "10,000", "10.000", "10", "007"]
    table = table_reader("sku;price\n" + "".join(f"{identifier};27,50\n" for identifier in identifiers))
    assert sorted(table.parse_categories("sku").levels) == sorted(identifiers)
    assert [table.match_rows("sku", [identifier]).sum() for identifier in identifiers] == [1] * len(identifiers)
    assert table.match_rows("price", ["27.5"]).all()


def test_decimal_column_has_levels_without_trailing_zeros(table_reader):
    table = table_reader({"size": pl.Series([Decimal("1.50"), Decimal("10.00")], dtype=pl.Decimal(10, 2))})
    assert table.parse_categories("size").levels == ["1.5", "10"]


def test_text_is_decoded_strictly_with_encoding_key(table_reader):
    content = "town,price\nМосква,1\n".encode("cp1251")
    assert table_reader(content, encoding="cp1251").frame["town"][0] == "Москва"
    with pytest.raises(TldpError, match=r"line 2 is not valid utf-8.*encoding ="):
        table_reader(content)
    with pytest.raises(TldpError, match="'base64' is not a text encoding"):
        table_reader(content, encoding="base64")


@pytest.mark.parametrize(
    ("separator", "cell"), [(",", '27" screen'), ("\t", '27" screen'), ("\t", '"Best" seller'), ("\t", '"open')]
)
def test_literal_quotation_marks_lose_no_row(table_reader, separator, cell):
    cells = [cell if index in (3, 7) else "plain" for index in range(10)]
    table = table_reader(f"name{separator}price\n" + "".join(f"{name}{separator}5\n" for name in cells))
    assert table.frame["name"].to_list() == cells


@pytest.mark.parametrize(
    "content", ['a,b\nx,1\n"27\\" screen",2\ny,3\n"27\\" screen",4\n', 'a\tb\nx\t1\n"y\t2\nz\t3\n5"\t4\n']
)
def test_stray_quotation_marks_are_reported_with_line(table_reader, content):
    with pytest.raises(TldpError, match="line 3 has an unescaped quotation mark"):
        table_reader(content)


def test_long_and_multiline_fields_are_loaded(table_reader):
    notes = ["x, " * 50_000 + "x", "1 Main St\nSpringfield, 62701"]
    assert table_reader("price,note\n" + "".join(f'5,"{note}"\n' for note in notes)).frame["note"].to_list() == notes


def test_rows_that_are_not_data_are_reported(table_reader):
    assert table_reader("Offers\nshop,price,sold\na,1,1\nshop,price,sold\nb,2,0\nTotal,3,1\n").warnings == [
        "ignored text above the header in 1 row (line 1)",
        "ignored a repeated header in 1 row (line 4)",
        "ignored a totals label in 1 row (line 6)",
    ]


@pytest.mark.parametrize("reference", ["XFD1048576", "XFD2", "A1048576"])
@pytest.mark.parametrize("value", [None, "note"])
def test_isolated_workbook_cell_is_ignored(tmp_path, reference, value):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column("A1", ["price", 1, 2])
        sheet.write(reference, value, workbook.add_format({"bold": True}))
    table = read_table(tmp_path / "a.xlsx")
    assert table.parse_numbers("price").tolist() == [1, 2]
    assert [reference in warning for warning in table.warnings] == ([True] if value else [])


def test_oversized_sheet_is_rejected_before_parsing(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write("A1", "price")
        sheet.write_row(1_000_000, 16_000, range(200))
    with pytest.raises(TldpError, match="limit of 60,000,000 cells"):
        read_table(tmp_path / "a.xlsx")


def test_unsupported_parquet_columns_are_named(table_reader):
    table = table_reader({"price": [1], "wait": [timedelta(1)], "hash": [b"\xff"]})
    assert table.unsupported_columns == {"wait": "Duration", "hash": "Binary"}
    with pytest.raises(TldpError, match="'wait' has the unsupported type Duration"):
        table.parse_numbers("wait")


@pytest.mark.parametrize("name", ["offset_zone", "z_zone", "arrow_json", "interval"])
def test_parquet_types_of_other_writers_do_not_prevent_loading(name):
    table = read_table(FIXTURE_DIRECTORY / f"{name}.parquet")
    assert table.parse_numbers("price")[0] == 1.5
    assert "x" in table.unsupported_columns if name == "interval" else len(table.parse_categories("x").levels) == 2


@pytest.mark.parametrize(
    ("dtype", "infinity"),
    [
        (pl.Datetime("us"), 2**63 - 1),
        (pl.Datetime("ns"), 2**63 - 1),
        (pl.Datetime("ns"), 1 - 2**63),
        (pl.Date, 2**31 - 1),
    ],
)
def test_infinite_timestamp_is_missing(table_reader, dtype, infinity):
    table = table_reader({"day": pl.Series([0, infinity]).cast(dtype)})
    assert table.parse_categories("day").codes.tolist() == [0, -1]


@pytest.mark.parametrize(
    ("value", "expected"),
    [(date(2024, 1, 1), [0, 1]), ("2024-01-01T09:30", [1]), ("2024-01-01 10:30+01:00", [1]), ("", [3]), ("May", [])],
)
def test_filter_matches_timestamps(table_reader, value, expected):
    timestamps = [datetime(2024, 1, *time, tzinfo=UTC) for time in ((1,), (1, 9, 30), (2,))]
    assert np.flatnonzero(table_reader({"x": [*timestamps, None]}).match_rows("x", [str(value)])).tolist() == expected
