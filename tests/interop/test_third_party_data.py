"""Data and queries written by others, which are not part of this repository.

SKIPSTONE_OUTSIDE names a folder with tpch/q01.sql to q22.sql, nycflights13's
flights/flights.csv.gz, csv-spectrum's files in csv/, and apache/parquet-testing's in parquet/.
"""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from oracle import Twins, comparable
from shared_workers import EXCHANGE_MODES, SIZES, force_exchange_mode, kill_workers, report

OUTSIDE = Path(os.environ.get("SKIPSTONE_OUTSIDE", ""))
TPCH_SCALE = os.environ.get("SKIPSTONE_TPCH_SCALE", "0.1")
TPCH_INDEXES = """
    CREATE INDEX by_shipdate ON lineitem (l_shipdate);
    CREATE INDEX by_receipt ON lineitem USING kdtree (l_receiptdate, l_shipmode);
    CREATE INDEX by_deal ON lineitem USING zorder (l_shipdate, l_discount, l_quantity)
        INCLUDE (l_extendedprice);
    CREATE INDEX by_date ON orders (o_orderdate);
    CREATE INDEX by_brand ON part (p_brand, p_size DESC);
    CREATE INDEX by_segment ON customer (c_mktsegment);
"""

pytestmark = pytest.mark.skipif(
    "SKIPSTONE_OUTSIDE" not in os.environ, reason="SKIPSTONE_OUTSIDE is not set"
)


@pytest.fixture
def queries(twins, tmp_path):
    """TPC-H's queries, once its tables are loaded into `twins`."""
    twins.float_digits = 14  # the last bit of avg() differs between DuckDB's own plans
    generator = Path(sys.executable).with_name("tpchgen-cli")
    options = ["-s", TPCH_SCALE, "--output-dir", tmp_path / "tpch"]
    subprocess.run([generator, "parquet", *options], check=True, capture_output=True)
    for path in (tmp_path / "tpch").iterdir():
        twins.duck.execute(f"CREATE TABLE {path.stem} AS FROM '{path}'")
        twins.db.sql(f"CREATE TABLE {path.stem} WITH (file_rows = 65536) AS FROM '{path}'")
    queries = [path.read_text() for path in sorted((OUTSIDE / "tpch").glob("q*.sql"))]
    assert len(queries) == 22
    return queries


@pytest.mark.thorough
@pytest.mark.parametrize(("size", "exchange_mode"), list(zip(SIZES, EXCHANGE_MODES, strict=True)))
def test_tpch_on_a_warehouse(twins, queries, workers, monkeypatch, size, exchange_mode):
    workers.use(twins.db, size)
    for query in queries:
        twins.check(query, ordered=True, modes=["true"])
    force_exchange_mode(monkeypatch, exchange_mode)
    tasks = itertools.count(1)
    killed = kill_workers(monkeypatch, lambda task, kills: next(tasks) > 25 and not kills)
    for query in queries:
        twins.check(query, ordered=True, modes=["true"])
        assert report(twins.db, query).is_distributed
    assert killed


@pytest.mark.thorough
def test_tpch_with_and_without_indexes(twins, queries):
    for query in queries:
        assert twins.check(query, ordered=True, modes=["true"])[0].scans
    twins.db.sql(TPCH_INDEXES)
    results = [twins.check(query, ordered=True)[0] for query in queries]
    assert sum(any(s.source != s.table for s in result.scans) for result in results) >= 10


@pytest.mark.thorough
def test_tpch_ingested_and_run_through_adbc(twins, queries, account):
    connection = account.adbc(autocommit=False)
    with connection.cursor() as cursor:
        for (name,) in twins.duck.sql("SHOW TABLES").fetchall():
            cursor.adbc_ingest(name, twins.db.sql(f"FROM {name}").to_arrow_reader())
        connection.commit()
        for query in queries:
            cursor.execute(query)
            ours, theirs = cursor.fetch_arrow_table(), twins.duck.sql(query).to_arrow_table()
            rows = (comparable(map(dict.values, t.to_pylist()), True, 14) for t in (ours, theirs))
            assert ours.schema == theirs.schema and next(rows) == next(rows)
    assert account.owner.sql("SELECT count(*) FROM lineitem").fetchone()[0] > 50_000


def test_flights(db):
    path = OUTSIDE / "flights" / "flights.csv.gz"
    twins = Twins(db)
    twins.duck.execute(f"""
        CREATE TABLE flights AS SELECT * REPLACE (coalesce(tailnum, 'NA') AS tailnum)
        FROM read_csv('{path}', nullstr = 'NA', sample_size = -1)
    """)
    assert db.load("flights", path).rowcount == 336776
    db.sql("CREATE INDEX by_plane ON flights (tailnum)")
    db.sql("CREATE INDEX by_delay_distance ON flights USING zorder (dep_delay, distance)")
    for condition, source in [
        ("tailnum = 'N14228'", "by_plane"),
        ("tailnum = 'NA'", "by_plane"),
        ("tailnum LIKE 'N14%'", "by_plane"),
        ("dep_delay > 120 AND distance < 500", "by_delay_distance"),
        ("dep_delay IS NULL", "by_delay_distance"),
        ("distance BETWEEN 2500 AND 2600", "by_delay_distance"),
    ]:
        [scan] = twins.scans(f"FROM flights WHERE {condition}")
        assert scan.source == source
        assert scan.files_read <= scan.files_total / 2
        assert twins.scans(f"SELECT count(*) FROM flights WHERE {condition}")[0].source == source


def test_parquet_from_many_writers(twins):
    paths = sorted((OUTSIDE / "parquet").glob("*.parquet"))
    assert paths
    for number, path in enumerate(paths):
        twins.duck.execute(f"CREATE TABLE t{number} AS FROM '{path}'")
        twins.db.load(f"t{number}", path)
        for name, type_, *_ in twins.duck.execute(f"DESCRIBE t{number}").fetchall():
            if '"NULL"' in type_:  # a table's column leaves room for values
                wider = type_.replace('"NULL"', "VARCHAR")
                twins.duck.execute(f'ALTER TABLE t{number} ALTER "{name}" TYPE {wider}')
        twins.check(
            f"SELECT CAST(COLUMNS(*) AS VARCHAR), typeof(COLUMNS(*)) FROM t{number}", modes=["true"]
        )


def test_csv_spectrum(db):
    paths = sorted((OUTSIDE / "csv").glob("*.csv"))
    assert paths
    for path in paths:
        expected = json.loads(path.with_suffix(".json").read_text())
        db.load(path.stem, path)
        result = db.sql(f'SELECT CAST(COLUMNS(*) AS VARCHAR) FROM "{path.stem}"')
        assert result.to_arrow_table().to_pylist() == expected, path


def test_no_wrong_statistics_of_those_files_are_trusted(db):
    for path in sorted((OUTSIDE / "parquet").glob("*.parquet")):
        db.sql(f"CREATE OR REPLACE TABLE own AS FROM '{path}'")
        db.sql(f"CREATE OR REPLACE EXTERNAL TABLE e FROM '{path}'")
        name, type_, *_ = db.sql("DESCRIBE own").fetchone()
        test = f'"{name}" = ?' if type_.startswith(("INT", "DECIMAL", "DOUBLE")) else "? IS NULL"
        for value in db.sql(f'SELECT min("{name}"), max("{name}") FROM own').fetchone():
            counts = {
                db.sql(
                    f"SELECT count(*) FROM {each} WHERE {test}", [value if "=" in test else None]
                ).fetchone()
                for each in ("own", "e", f"'{path}'")
            }
            assert len(counts) == 1, path
