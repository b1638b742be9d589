import zipfile
from datetime import date
from math import nan

import polars as pl
import pytest
import xlsxwriter
from numpy.testing import assert_array_equal

from tldp_pricing.datasets import (
    find_column,
    parse_numbers,
    parse_sold_flags,
    read_table,
)
from tldp_pricing.errors import TldpError

REFERENCE_CSV = "town,price,income,sold\nZürich,9.5,1200,1\nGenève,0.995,800,0\nZürich,1234.5,3000,0\n"
REFERENCE_ROWS = [["Zürich", 9.5, 1200, True], ["Genève", 0.995, 800, False], ["Zürich", 1234.5, 3000, False]]
HEADER = ["town", "price", "income", "sold"]


def read_content(tmp_path, content, **options):
    (tmp_path / "past.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(tmp_path / "past.csv", **options)


def assert_reference_values(table):
    towns = table.parse_categories("town")
    assert [towns.levels[code].title() for code in towns.codes] == ["Zürich", "Genève", "Zürich"]
    assert_array_equal(
        [table.parse_numbers("price"), table.parse_numbers("income"), table.parse_sold_flags("sold")],
        list(zip(*REFERENCE_ROWS, strict=True))[1:],
    )


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                sheet.write_row(row_index, 1, row)
    return path


CSV_VARIANTS = {
    "reference": REFERENCE_CSV,
    "byte-order mark": REFERENCE_CSV.encode("utf-8-sig"),
    "Windows": REFERENCE_CSV.replace("\n", "\r\n").encode(),
    "Unicode text": REFERENCE_CSV.replace(",", "\t").encode("utf-16"),
    "old Mac": REFERENCE_CSV.replace("\n", "\r"),
    "decimal commas": REFERENCE_CSV.replace(",", ";").replace(".", ","),
    "thousands points": "town;price;income;sold\nZürich;9,5;1.200;WAHR\nGenève;0,995;800;FALSCH\nZürich;1234,5;3.000;0",
    "thousands commas": REFERENCE_CSV.replace("1200", '"1,200"').replace("1234.5", '"$1,234.50"'),
    "title": "Offers, 2026\n\n" + REFERENCE_CSV,
    "padded title": "Offers,,,\nBy:,me,,\n,,,\n" + REFERENCE_CSV + ",,,\n",
    "group names": "where,what,who,\n" + REFERENCE_CSV,
    "separator hint": "sep=;\n" + REFERENCE_CSV.replace(",", ";"),
    "capitals and spaces": REFERENCE_CSV.upper().replace(",", " , "),
    "total": REFERENCE_CSV + "\nTotal,1244.995,5000,1\n",
    "repeated header": REFERENCE_CSV.replace("Genève", ",".join(HEADER) + "\nGenève"),
    "unnamed index": "".join(f"{i or ''},{line}\n" for i, line in enumerate(REFERENCE_CSV.splitlines())),
    "trailing separator": REFERENCE_CSV.replace("\n", ",\n"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_parses_to_reference_values(tmp_path, variant):
    assert_reference_values(read_content(tmp_path, CSV_VARIANTS[variant]))


@pytest.mark.parametrize("name", ["Ã", "Бата", "对光", "👨‍🔧 ✅", "35 ℃, 67 µm", "é"])
def test_utf8_is_not_detected_as_another_encoding(tmp_path, name):
    for row_count in (1, 500):
        assert read_content(tmp_path, "a;b\n" + "x;1\n" * 50 + f"{name};1\n" * row_count).frame["a"][-1] == name


def test_xlsx_and_parquet_parse_to_reference_values(tmp_path):
    table = read_table(
        write_workbook(tmp_path / "a.xlsx", notes=[["Read me"]], data=[[], ["Offers"], [], HEADER, *REFERENCE_ROWS])
    )
    assert_reference_values(table)
    assert table.line_numbers.tolist() == [5, 6, 7]
    typed_frame = pl.DataFrame(REFERENCE_ROWS, HEADER, orient="row").with_columns(
        pl.col("price").cast(pl.Float32), tags=pl.lit([1])
    )
    typed_frame.with_columns(pl.col("town").cast(pl.Categorical)).write_parquet(tmp_path / "a[1].parquet")
    assert_reference_values(read_table(tmp_path / "a[1].parquet"))


def test_sheets_of_equal_width_require_sheet_option(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", old=[HEADER, *REFERENCE_ROWS[:2]], new=[HEADER, *REFERENCE_ROWS])
    with pytest.raises(TldpError, match="sheet"):
        read_table(path)
    assert read_table(path, sheet="old").frame.height == 2


def test_xlsx_numbers_keep_their_precision(tmp_path):
    values = [1.23456789e-7, 0.000123456, 1234567.891, 1.234]
    table = read_table(write_workbook(tmp_path / "a.xlsx", data=[["a", "b"], *([value, 1] for value in values)]))
    assert_array_equal(table.parse_numbers("a"), values)


def test_xlsx_date_has_no_time_suffix(tmp_path):
    pl.DataFrame({"day": [date(2026, 2, 1)], "b": [1]}).write_excel(tmp_path / "a.xlsx")
    assert read_table(tmp_path / "a.xlsx").frame["day"][0] == "2026-02-01"


def test_line_numbers_include_empty_rows_and_quoted_newlines(tmp_path):
    assert read_content(tmp_path, 'title\na,b\n"x\ny",1\n\nz,2\n').line_numbers.tolist() == [3, 6]


def test_formula_escape_apostrophes_are_removed(tmp_path):
    table = read_content(tmp_path, "'=total,b\n'+x,'-5\n'twas,1\n")
    assert table.column_names == ["=total", "b"]
    assert table.frame["=total"].to_list() == ["+x", "'twas"]
    assert_array_equal(table.parse_numbers("b"), [-5, 1])


@pytest.mark.parametrize(
    ("cell", "expected_with_point", "expected_with_comma"), [("1.234", 1.234, 1234), ("1,234", 1234, 1.234)]
)
def test_ambiguous_separator_requires_decimal_option(tmp_path, cell, expected_with_point, expected_with_comma):
    text = f"price;day\n{cell};01.02.2026\n"
    with pytest.raises(TldpError, match=f"line 2: '{cell}'.*decimal"):
        read_content(tmp_path, text).parse_numbers("price")
    assert [read_content(tmp_path, text, decimal=mark).parse_numbers("price")[0] for mark in ".,"] == [
        expected_with_point,
        expected_with_comma,
    ]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0,995", "1 234,567", "1'234.5", "12,34,567", "1.234.567"], [0.995, 1234.567, 1234.5, 1234567, 1234567]),
        (["0,995 €", "−2 €", "(3,5 €)", "$4"], [0.995, -2, -3.5, nan]),
        (["6.75%", "7 %", "1e2"], [6.75, 7, 100]),
        (["1", "2", "5 k", "about 3", "inf", "#DIV/0!", "1.2.3", None], [1, 2, nan, nan, nan, nan, nan, nan]),
    ],
)
def test_parse_numbers_accepts_locale_formats_and_units(cells, expected):
    assert_array_equal(parse_numbers(pl.Series(cells)), expected)


def test_parse_sold_flags_accepts_boolean_and_status_literals():
    cells = ["1", "0.0", "Yes", "N", "TRUE", "lost", "2", "maybe", None, "1,000"]
    assert_array_equal(parse_sold_flags(pl.Series(cells)), [1, 0, 1, 0, 1, 0, nan, nan, nan, 1])


@pytest.mark.parametrize("name", ["*", "^b$"])
def test_column_name_is_not_interpreted_as_regex(tmp_path, name):
    pl.DataFrame({name: ["1,5"], "b": ["2,5"]}).write_parquet(tmp_path / "a.parquet")
    for table in (read_content(tmp_path, f"{name};b\n1,5;2,5\n"), read_table(tmp_path / "a.parquet")):
        assert table.parse_numbers(name).tolist() == [1.5]


def test_duplicate_column_name_raises_only_on_lookup(tmp_path):
    table = read_content(tmp_path, "Gross Income,note,note\n1,2,3\n")
    assert find_column(table.frame, "gross_income") == "Gross Income"
    with pytest.raises(TldpError, match="2 columns are named 'note'"):
        find_column(table.frame, "note")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "empty"),
        (",,\n,,\n", "empty"),
        ("a,b\n", "no rows"),
        ("1,2\n3,4\n", "add a header"),
        ("just some words\n", "no table"),
        ('a,b\n1,2\n"5" screen,3\n4,5\n', "line 3 has an unescaped quotation mark"),
        (b"PAR1 and no more", "Parquet"),
        (b"PK\3\4 and no more", "xlsx"),
        (b"\xd0\xcf\x11\xe0", "save it as xlsx"),
        (b"\x89PNG\x8d\x90\x81", "CSV UTF-8"),
        ("a," * 6000 + "\n", "limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unreadable_file_error_names_path_and_cause(tmp_path, content, expected_message):
    with pytest.raises(TldpError, match=rf"past\.csv: .*{expected_message}"):
        read_content(tmp_path, content)


def test_unsupported_oversized_empty_and_missing_paths_are_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as archive:
        archive.writestr("past.csv", REFERENCE_CSV)
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    write_workbook(tmp_path / "blank.xlsx", data=[])
    cases = {"a.xlsx": "xlsx", "huge.csv": "of 1 GB", "blank.xlsx": "empty", "": "no Parquet", "b": "no such file"}
    for name, expected_message in cases.items():
        with pytest.raises(TldpError, match=expected_message):
            read_table(tmp_path / name)
