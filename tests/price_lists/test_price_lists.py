"""`tldp quote` and `tldp feedback`, against one server that requires the checkout key."""

import csv
import io
from datetime import datetime

import pytest

from tests.harness import Server, run_cli
from tests.onboarding.test_catalogue_onboarding import generate_sales
from tldp_pricing.errors import TldpError
from tldp_pricing.price_lists.batch import open_batch
from tldp_pricing.price_lists.item_file import FileOptions
from tldp_pricing.price_lists.quoting import write_price_list
from tldp_pricing.price_lists.sales_report import report_sales

KEYS = {"TLDP_API_KEY": "checkout-key", "TLDP_ADMIN_KEY": "admin-key"}
CONFIG = """
[markets.shop]
outcome = "units"
silence = "void"
window = "10d"
timezone = "Europe/Berlin"
price = { min = 0.7, max = 1.3, relative_to = "list_price" }
covariates.weight = { min = 0, max = 9, optional = true }
sources = [{ path = "sales.csv", price = "price", units = "qty", item_id = "sku", timestamp = "when", own = true }]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("price_lists")
    generate_sales(day_count=20).write_csv(directory / "sales.csv")
    with Server(directory, CONFIG, env=KEYS) as server:
        yield server


class Commands:
    """Runs the commands in this process, on one batch."""

    def __init__(self, server, directory):
        self.server, self.path, self.batch_id = server, directory / "input.csv", directory.name
        self.output = io.BytesIO()

    def run_quote(self, text, effective_at=None, **options):
        self.path.write_text(text)
        self.output = io.BytesIO()
        with open_batch(self.server.url, "shop", self.batch_id) as batch:
            write_price_list(batch, FileOptions(path=self.path, **options), effective_at, self.output)
        return self.read_output()

    def run_feedback(self, text, missing=None, amend=False, **options):
        self.path.write_text(text)
        with open_batch(self.server.url, "shop", self.batch_id) as batch:
            report_sales(batch, FileOptions(path=self.path, **options), missing, amend=amend)

    def read_output(self):
        return list(csv.DictReader(self.output.getvalue().decode().splitlines()))

    def get_records(self, rows, field):
        return [self.server.get_json(f"/quotes/{row['quote_id']}")[field] for row in rows]


@pytest.fixture
def commands(server, tmp_path, monkeypatch):
    monkeypatch.setenv("TLDP_API_KEY", KEYS["TLDP_API_KEY"])
    return Commands(server, tmp_path)


def test_round_trip_through_the_cli(server, commands, tmp_path):
    (tmp_path / "items.csv").write_text("sku\n001\n007\n")
    flags = ("--market", "shop", "--url", server.url, "--batch-id", "week 1/2")
    result = run_cli(tmp_path, "quote", "items.csv", *flags, "--effective-at", "2027-03-01", env=KEYS)
    assert (result.returncode, "Priced 2 items" in result.stderr) == (0, True), result.stderr
    rows = list(csv.DictReader(result.stdout.splitlines()))
    assert [row["item_id"] for row in rows] == ["001", "007"]
    assert commands.get_records(rows, "effective_at") == ["2027-02-28T23:00:00Z"] * 2
    assert commands.get_records(rows, "shown") == [True, True]
    (tmp_path / "sales.csv").write_text("SKU;Qty\n001;3\n007;0\n001;2\n")
    assert run_cli(tmp_path, "feedback", "sales.csv", *flags, env=KEYS).returncode == 0
    assert commands.get_records(rows, "revenue") == pytest.approx([5 * float(rows[0]["price"]), 0])


def test_rerun_keeps_prices_and_reports_a_changed_file(commands, capsys):
    first = commands.run_quote("item_id,weight\n001,1\n002,2\n")
    second = commands.run_quote("item_id,weight\n003,\n002,2\n002,2\n")
    assert second[1] == first[1]
    messages = capsys.readouterr().err
    assert "1 price from an earlier run, and 1 new" in messages
    assert "1 item that this file lacks ('001')" in messages
    with pytest.raises(TldpError, match=r"line 3: batch .* has already priced the item '002' with other values"):
        commands.run_quote("item_id,weight\n004,1\n002,3\n")
    with pytest.raises(TldpError, match="with other values"):
        commands.run_quote("item_id,weight\n002,2\n", datetime.fromisoformat("2027-03-01"))
    assert commands.read_output() == []


def test_invalid_rows_are_reported_and_the_others_are_priced(commands):
    with pytest.raises(TldpError, match=r"(?s)3 of 5 rows.*weight is not a number.*line 3: item 'new'.*line 6: cost"):
        commands.run_quote("item_id,weight,cost\n001,1,\nnew,1,\n002,heavy,\n003,1,\n004,1,-2\n")
    assert [row["item_id"] for row in commands.read_output()] == ["001", "003"]


def test_rows_of_one_item_need_a_key(commands):
    text = "sku,when\n001,2027-03-25\n001,2027-03-26\n"
    with pytest.raises(TldpError, match=r"line 2 and line 3 have the item '001'.*--key"):
        commands.run_quote(text)
    rows = commands.run_quote(text, key_columns=["when"])
    commands.run_feedback("sku,when,units\n001,26.03.2027,4\n001,25.03.2027,9\n", key_columns=["when"])
    assert commands.get_records(rows, "units") == [9, 4]


def test_text_round_trips_through_a_spreadsheet(commands):
    rows = commands.run_quote('item_id,list_price\n=1+1,5\n-5,5\n"a,""b""",5\n0042,5\n')
    assert [row["item_id"] for row in rows] == ["'=1+1", "'-5", 'a,"b"', "0042"]
    header, *lines = commands.output.getvalue().decode().replace("0042,", "4.2E+01,", 1).splitlines()
    commands.run_feedback(f"{header},units\n" + "".join(f"{line},2\n" for line in lines))
    assert commands.get_records(rows, "units") == [2] * 4
    assert commands.get_records(rows, "item_id") == ["=1+1", "-5", 'a,"b"', "0042"]


def test_changed_sales_need_amend(commands, capsys):
    rows = commands.run_quote("item_id\n001\n002\n")
    for _ in range(2):
        commands.run_feedback("item_id,units,revenue\n001,2,40\n002,1,30\n")
    assert "2 already reported" in capsys.readouterr().err
    changed = "item_id,units,revenue\n001,3,40\n002,1,31\n"
    with pytest.raises(TldpError, match=r"(?s)2 of 2 rows were not recorded.*--amend"):
        commands.run_feedback(changed)
    commands.run_feedback(changed, amend=True)
    assert (commands.get_records(rows, "units"), commands.get_records(rows, "revenue")) == ([3, 1], [40, 31])


def test_items_missing_from_either_file(commands, capsys):
    with pytest.raises(TldpError, match="has no quote in batch"):
        commands.run_feedback("item_id,units\n001,1\n")
    rows = commands.run_quote("item_id\n001\n002\n003\n004\n")
    with pytest.raises(TldpError, match="no row matches a quote"):
        commands.run_feedback("item_id,units\nother,1\n", "zero")
    commands.run_feedback("item_id,units\n001,1\nother,1\n")
    messages = capsys.readouterr().err
    assert "Ignored 1 item that the batch lacks: 'other'" in messages
    assert "The file lacks 3 items of the batch" in messages
    with pytest.raises(TldpError, match="no item '2', but has '002'"):
        commands.run_feedback("item_id,units\n2,5\n003,1\n", "zero")
    assert commands.get_records(rows, "units") == [1, None, 1, 0]
    commands.run_feedback("item_id,units\n001,1\n", "void")
    assert commands.get_records(rows, "state") == ["settled", "void", "settled", "settled"]


def test_wrong_key_names_the_variable(commands, monkeypatch):
    monkeypatch.setenv("TLDP_API_KEY", "other")
    with pytest.raises(TldpError, match="TLDP_API_KEY"):
        commands.run_quote("item_id\n001\n")
