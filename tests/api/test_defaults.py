"""Under default settings, no data is silently changed, lost or shown to other users."""

import datetime as dt
import os
import stat
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import skipstone
from skipstone import CorruptionError, DataError, NotSupportedError

FINE = pd.Timestamp("2024-01-01 00:00:00.123456789")


@pytest.mark.plain_folder
def test_damaged_rows_are_never_rewritten_into_new_files(db, parquet_files):
    db.sql("CREATE TABLE t AS SELECT i AS id, hash(i) AS v FROM range(60000) r(i)")
    [path] = map(Path, parquet_files())
    damaged = bytearray(path.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    path.write_bytes(damaged)
    for statement in (
        "UPDATE t SET id = id + 1",
        "ALTER TABLE t ALTER id TYPE HUGEINT",
        "CREATE OR REPLACE TABLE t AS FROM t",
        "CREATE INDEX by_v ON t (v)",
    ):
        with pytest.raises(CorruptionError, match="checksum"):
            db.sql(statement)


def test_a_replaced_table_keeps_its_retention(db):
    db.sql("CREATE TABLE t WITH (retention = '0 seconds') AS FROM range(5000)")
    db.sql("CREATE OR REPLACE TABLE t AS FROM range(6000)")
    assert db.sql("VACUUM t").fetchall()
    db.sql("CREATE OR REPLACE TABLE t WITH (retention = '1 day') AS SELECT 1")
    assert not db.sql("VACUUM t").fetchall()


@pytest.mark.plain_folder
def test_a_new_lake_is_closed_to_other_users(tmp_path):
    before = os.umask(0o022)
    try:
        skipstone.connect(tmp_path / "lake", catalog=f"sqlite:///{tmp_path}/apart.db").close()
    finally:
        os.umask(before)
    modes = [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("lake", "apart.db")]
    assert modes == [0o700, 0o640]


def test_values_that_arrow_would_change_are_returned_as_text(db):
    texts = [str(2**128 - 1), "10:00:00+05", "0101", str(10**50)]
    result = db.sql("SELECT [?::UHUGEINT] u, ?::TIMETZ t, ?::BIT b, ?::BIGNUM n", texts)
    expected = [dict(zip("utbn", [texts[:1], *texts[1:]], strict=True))]
    assert result.to_arrow_table().to_pylist() == result.pl().to_dicts() == expected
    assert result.to_arrow_reader().read_all().to_pylist() == expected


def test_a_parameter_is_exact_or_refused(db):
    given = [np.int32(7), np.float32(0.5), np.True_, np.datetime64("2024-01-01T00:00:01", "ns")]
    expected = 7, 0.5, True, dt.datetime(2024, 1, 1, 0, 0, 1)
    assert db.sql("SELECT ?, ?, ?, ?", given).fetchone() == expected
    given = [pd.Timestamp.max, Decimal(0.1), Decimal("1." + "0" * 40)]  # noqa: RUF032
    assert db.sql("SELECT year(?), ?, ?", given).fetchone() == (2262, 0.1, 1)
    for value in (
        FINE,
        [FINE],
        FINE.to_numpy(),
        pd.Timedelta(5),
        Decimal("1." + "1" * 45),
        10**5000,
    ):
        with pytest.raises(DataError, match="Give it as text"):
            db.sql("SELECT ?", [value])


def test_frames_and_dicts_lose_nothing(db):
    frame = pd.DataFrame({"g": ["a"], "x": [1]})
    db.write("shares", frame[["x"]].quantile([0.25]))
    db.write("stacked", frame.set_index("g").stack().to_frame("n"))
    assert db.sql("FROM shares, stacked").fetchall() == [(0.25, 1, "a", "x", 1)]
    noon = dt.time(12, tzinfo=dt.timezone(dt.timedelta(hours=5)))
    db.sql("CREATE TABLE times (fine TIMESTAMP_NS, noon TIMETZ)")
    db.write("times", [{"fine": FINE, "noon": noon}])
    assert db.sql("SELECT fine::VARCHAR, noon FROM times").fetchall() == [(str(FINE), noon)]
    with pytest.raises(DataError, match="nanoseconds"):
        db.write("spans", [{"span": pd.Timedelta(5)}])


def test_a_load_says_what_it_leaves_out(db, save, tmp_path, caplog):
    for name in ("a.csv", "license.csv", "README.TXT", "run.log"):
        save("code,n\n12E3,1\n,\n", f"in/{name}")
    db.load("t", tmp_path / "in")
    assert db.sql("FROM t").fetchall() == [("12E3", 1)] * 2
    assert db.sql("FROM '{}'".format(save("n\n1.5\n10e6\n"))).types == ["DOUBLE"]
    assert "2 lines of only delimiters" in caplog.text and "run.log" in caplog.text


def test_earlier_rejects_are_kept(db, save, tmp_path):
    db.sql("CREATE TABLE t (n INT, list INT[], pair STRUCT(a DATE, b INT[]))")
    good = """1,"[1, NULL]","{a: 2024-01-01, b: [2]}"\n"""
    first, second = '2,"[1.7]",\n', '3,,"{a: NULL, b: [0.5]}"\n'
    for bad in (first, second, second):
        db.load("t", save(f"n,list,pair\n{good}{bad}"), rejects=tmp_path / "bad.csv")
    kept = {path.name: path.read_text().partition("\n")[2] for path in tmp_path.glob("bad*")}
    assert kept == {"bad.1.csv": first, "bad.csv": second}
    assert db.sql("FROM t").fetchall() == [(1, [1, None], {"a": dt.date(2024, 1, 1), "b": [2]})] * 3


def test_parquet_that_would_be_read_as_something_else(db, tmp_path):
    pq.write_table(pa.table({"d": pa.array([1], pa.decimal256(50, 2))}), tmp_path / "wide.parquet")
    for statement in ("FROM", "CREATE EXTERNAL TABLE e FROM"):
        with pytest.raises(NotSupportedError, match=r'"d" .* 50 digits'):
            db.sql(f"{statement} '{tmp_path}/wide.parquet'")
    (tmp_path / "times").mkdir()
    for zone in (None, "UTC"):
        times = pa.table({"at": pa.array([0], pa.timestamp("us", zone))})
        pq.write_table(times, tmp_path / f"times/{zone}.parquet")
    with pytest.raises(NotSupportedError, match="a time zone in some"):
        db.sql(f"CREATE EXTERNAL TABLE e FROM '{tmp_path}/times'")


def test_erasing_a_table_s_past_erases_its_queries(db):
    db.sql("CREATE TABLE people AS SELECT 'x' AS name; CREATE TABLE other AS SELECT 1")
    db.sql("FROM other people; DELETE FROM people WHERE name = 'secret'")
    db.sql("ALTER TABLE people RENAME TO folk; VACUUM folk RETAIN 0 SECONDS")
    assert [row[0] for row in db.sql("SHOW QUERIES")] == ["FROM other people"]
