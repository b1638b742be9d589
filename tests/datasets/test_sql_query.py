"""Query sources, on SQLite and PostgreSQL."""

import traceback

import pytest
import sqlalchemy as sa

from tests.datasets.test_source_locations import load_prices, load_source, parse_market
from tldp_pricing.datasets import FileCache, file_limits, sql_query
from tldp_pricing.errors import TldpError


def format_keys(query):
    return f'query = """{query}"""\ndatabase_url_env = "WAREHOUSE_URL"\n'


@pytest.fixture(scope="module")
def warehouse(module_database_url):
    engine = sa.create_engine(module_database_url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)
    with engine.begin() as connection:
        connection.exec_driver_sql("create table offers (price numeric(8, 3), sold boolean, day date, note text)")
        connection.exec_driver_sql(
            "insert into offers values (1.125, true, '2026-01-01', 'a:b'), (20, false, '2026-01-02', 'a:c'), "
            "(null, true, '2026-01-03', null), (30.5, true, '2026-01-04', 'x')"
        )
        if engine.name == "postgresql":
            connection.exec_driver_sql(
                "create function purge() returns int language sql as 'delete from offers returning 1'"
            )
    return engine


@pytest.fixture
def engine(warehouse, module_database_url, monkeypatch):
    monkeypatch.setenv("WAREHOUSE_URL", module_database_url)
    monkeypatch.setattr(sql_query, "_BATCH_ROWS", 1)
    return warehouse


def test_query_rows_are_loaded(tmp_path, engine):
    source = load_source(tmp_path, format_keys("select * from offers order by day;"))
    assert (source.name, source.observations.price.tolist()) == ("query", [1.125, 20, 30.5])
    assert list(map(str, source.skips)) == ["price is blank in 1 row (line 3)"]
    assert load_prices(tmp_path, format_keys("select * from offers where note like 'a:%' -- :x")) == [1.125, 20]
    date_filter = "where = { day = { min = 2026-01-02 } }"
    assert load_prices(tmp_path, format_keys("select * from offers") + date_filter) == [20, 30.5]


def test_database_specific_types(tmp_path, engine):
    if engine.name == "sqlite":
        query = "select 1.125 price, 1 sold, x'ff' extra union all select '2,5', 'no', null"
        keys = 'decimal = ","'
    else:
        query = (
            "select price, sold, array[1] extra, gen_random_uuid(), timestamptz '2026-01-02 01:00+05' as time "
            "from (values (1.125, true), (2.5, false)) as offers (price, sold)"
        )
        keys = "where = { time = { max = 2026-01-01 } }"
    source = load_source(tmp_path, format_keys(query) + keys)
    assert source.observations.price.tolist() == [1.125, 2.5]
    assert "'extra' of the unsupported type" in source.warnings[0]


@pytest.mark.parametrize(
    "query",
    [
        "delete from offers returning *",
        "drop table offers",
        "select 1; commit; begin read write; delete from offers; commit",
        "with deleted as (delete from offers returning *) select * from deleted",
        "select purge()",
        "select set_config('transaction_read_only', 'off', true), purge()",
        "vacuum into '{directory}/copy.db'",
        "attach '{directory}/copy.db' as copy",
    ],
)
def test_database_rejects_writes(tmp_path, engine, query):
    with pytest.raises(TldpError, match="the query failed"):
        load_source(tmp_path, format_keys(query.format(directory=tmp_path)))
    with engine.connect() as connection:
        assert connection.exec_driver_sql("select count(*) from offers").scalar() == 4
    assert not list(tmp_path.iterdir())


def test_query_errors_and_limits(tmp_path, engine, monkeypatch):
    unbounded = "with recursive n(i) as (select 1 union all select i + 1 from n) select {} from n"
    monkeypatch.setattr(file_limits, "MAX_CELLS", 20)
    for query, message in [
        ("select * from absent", "absent"),
        ("select * from offers where 1 = 0", "no rows"),
        (unbounded.format("i"), "limit of 20 cells"),
    ]:
        with pytest.raises(TldpError, match=message):
            load_source(tmp_path, format_keys(query))
    monkeypatch.setattr(sql_query, "QUERY_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(TldpError, match="exceeded the timeout"):
        load_source(tmp_path, format_keys(unbounded.format("count(*)")))


def test_digest_depends_on_rows_but_not_on_their_order(tmp_path, engine):
    ascending, descending, subset = (
        FileCache().compute_source_digest(parse_market(tmp_path, format_keys(f"select * from offers {end}")).sources[0])
        for end in ("order by day", "order by day desc", "limit 3")
    )
    assert ascending == descending != subset


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("", "WAREHOUSE_URL is not set"),
        ("secret", "not a database URL"),
        ("postgresql://secret:secret@127.0.0.1:secret/secret", "not a database URL"),
        ("postgresql://secret:secret@127.0.0.1:{port}/secret", "connection was refused"),
        ("postgresql://secret:secret@127.0.0.1:{port}/secret?secret=1", "cannot connect"),
        ("mysql://secret:secret@127.0.0.1:{port}/secret", "must be a postgresql"),
        ("sqlite:///{directory}/secret.db", "does not exist"),
    ],
)
def test_error_omits_url(tmp_path, monkeypatch, unreachable_port, url, message):
    monkeypatch.setenv("WAREHOUSE_URL", url.format(port=unreachable_port, directory=tmp_path))
    with pytest.raises(TldpError, match=message) as raised:
        load_source(tmp_path, format_keys("select 1"))
    assert "secret" not in "".join(traceback.format_exception(raised.value))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("", "exactly one of path, query and market"),
        ('path = "a"\n' + format_keys("select 1"), "exactly one of path, query and market"),
        ('query = "select 1"', "set both query and database_url_env"),
        ('query = "select 1"\ndatabase_url_env = "postgresql://a:secret@b/c"', "name of an environment variable"),
        ('path = "postgresql://a:secret@b/c"', "not a URL"),
    ],
)
def test_invalid_location_is_rejected(tmp_path, keys, message):
    with pytest.raises(TldpError, match=message) as raised:
        parse_market(tmp_path, keys)
    assert "secret" not in str(raised.value)
