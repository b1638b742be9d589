"""Seeded fuzzing: a parser may reject its input, but only with the product's own error types."""

import os
import random
from contextlib import suppress
from datetime import datetime

import polars as pl
import pytest

from tldp_pricing.datasets import ParsedTable, read_table
from tldp_pricing.datasets.dates import parse_local_times
from tldp_pricing.errors import TldpError

CASE_COUNT = int(os.environ.get("TLDP_FUZZ_CASES", "25"))
TOKENS = [
    *"0019.,.,-−+()%$€円eE'’ \u00a0٣１²\0*^:TZ\\",
    *("000", "234", "1.234", "1,234", "1e999", "9" * 40, "nan", "inf", "n/a", "USD", " kg", ",-", "Total", "'="),
    *("2024-01-01", "0000-00-00", "9999-12-31", "0001-01-01", "T23:59", " 24:00:60", "+05:30"),
]
DELIMITERS = [*',,;\t|\n\n\r"', '""', '\\"', "\ufeff"]


def generate_text(rng, tokens=TOKENS, max_length=4):
    return "".join(rng.choices(tokens, k=rng.randint(0, max_length)))


def parse_all_columns(table, rng):
    for name in table.column_names:
        for parse in (table.parse_numbers, table.parse_categories, table.parse_sold_flags, table.find_missing):
            with suppress(TldpError):
                parsed = parse(name)
                assert len(getattr(parsed, "codes", parsed)) == table.frame.height
        with suppress(TldpError):
            assert len(table.match_rows(name, [generate_text(rng), "1.5"])) == table.frame.height


def test_number_and_date_parsers_raise_only_input_errors():
    for seed in range(CASE_COUNT):
        rng = random.Random(seed)
        cells = [generate_text(rng) for _ in range(rng.choice([1, 3, 30]))]
        frame = pl.DataFrame({"text": cells, "time": [datetime(2024, 1, 1)] * len(cells)})
        parse_all_columns(ParsedTable.from_frame(frame), rng)
        with suppress(TldpError):
            assert len(parse_local_times(ParsedTable.from_frame(frame), "text", "UTC")) == len(cells)


def test_text_reader_raises_only_input_errors(tmp_path):
    path = tmp_path / "history.csv"
    for seed in range(CASE_COUNT):
        rng = random.Random(seed)
        text = rng.choice(["", "a,b\n", "a;b;c\n", "a\tb\n"]) + generate_text(rng, TOKENS + 3 * DELIMITERS, 40)
        path.write_text(text, encoding=rng.choice(["utf-8"] * 5 + ["utf-16"]))
        with suppress(TldpError):
            parse_all_columns(read_table(path, decimal=rng.choice([None, None, ".", ","])), rng)


@pytest.mark.parametrize("writer_name", ["write_parquet", "write_excel"])
def test_corrupt_binary_file_raises_only_input_errors(tmp_path, writer_name):
    path = tmp_path / "history"
    frame = pl.DataFrame({"price": [1.459, None], "size": ["1,5 l", "1.250"], "time": [datetime(2024, 1, 1)] * 2})
    with path.open("wb") as file:
        getattr(frame, writer_name)(file)
    original = path.read_bytes()
    for seed in range(CASE_COUNT):
        rng, content = random.Random(seed), bytearray(original)
        content[rng.randrange(len(content))] = rng.randrange(256)
        path.write_bytes(content[: rng.randrange(len(content))] if seed % 10 == 0 else content)
        with suppress(TldpError):
            parse_all_columns(read_table(path), rng)
