"""INT96, the time type of Hive and Impala, keeps its nanoseconds or its distant years."""

from datetime import datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import skipstone

FINE = {
    "2023-11-14 22:13:20.123456789": 1_700_000_000_123_456_789,
    "1969-12-31 23:59:59.999999999": -1,
}
NANOSECONDS = pa.timestamp("ns")


def write(path, **columns):
    pq.write_table(pa.table(columns), path, use_deprecated_int96_timestamps=True)
    return path


def ways_in(db, folder):
    """Yield a FROM item for each way of reading the folder's files."""
    db.load("loaded", folder)
    db.sql(f"CREATE EXTERNAL TABLE outside FROM '{folder}'")
    yield from ("loaded", "outside", f"'{folder}/*.parquet'")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "files").mkdir()
    return tmp_path / "files"


@pytest.mark.parametrize("text", FINE)
@pytest.mark.parametrize(
    ("type_", "wrap", "part"),
    [
        (NANOSECONDS, lambda time: time, "t"),
        (pa.list_(NANOSECONDS), lambda time: [None, time], "t[2]"),
        (pa.struct({"n": pa.int8(), "a.b": NANOSECONDS}), lambda time: {"a.b": time}, 't."a.b"'),
        (pa.map_(pa.string(), NANOSECONDS), lambda time: [("k", time)], "t['k']"),
    ],
)
def test_nanoseconds_are_kept(db, folder, text, type_, wrap, part):
    write(folder / "a.parquet", t=pa.array([wrap(1000), None], type_))
    write(folder / "b.parquet", t=pa.array([wrap(FINE[text])], type_))
    for source in ways_in(db, folder):
        rows = db.sql(f"SELECT CAST({part} AS VARCHAR) FROM {source}").fetchall()
        assert rows == [("1970-01-01 00:00:00.000001",), (None,), (text,)], source


def test_distant_times_are_kept(db, folder):
    times = [datetime(1, 1, 1), datetime(9999, 12, 31, 23, 59, 59, 999_999)]
    write(folder / "a.parquet", t=times)
    for source in ways_in(db, folder):
        assert db.sql(f"FROM {source}").fetchall() == [(time,) for time in times], source


def test_each_column_gets_the_type_that_it_needs(db, folder):
    end, wait = datetime(9999, 12, 31, 1, 2, 3, 4), timedelta(seconds=5)
    nested = [{"end": end, "wait": wait}]
    table = pa.table({"t": pa.array([1], NANOSECONDS), "valid_to": [end], "s": nested})
    spark_key = {"org.apache.spark.sql.parquet.row.metadata": "{}"}  # kept from a file of Spark's
    pq.write_table(table.replace_schema_metadata(spark_key), folder / "a.parquet", flavor="spark")
    for source in ways_in(db, folder):
        rows = db.sql(f"SELECT epoch_ns(t), valid_to, s FROM {source}").fetchall()
        assert rows == [(1, end, *nested)], source


def test_what_no_type_holds_is_refused(db, folder):
    fine, distant = pa.array([1], NANOSECONDS), [datetime(9999, 12, 31)]
    both = pa.StructArray.from_arrays([fine, pa.array(distant)], ["a", "b"])
    with pytest.raises(skipstone.NotSupportedError, match=r"both\.parquet.*nanoseconds"):
        db.load("t", write(folder.parent / "both.parquet", t=both))
    write(folder / "fine.parquet", t=fine)
    write(folder / "distant.parquet", t=distant)
    with pytest.raises(skipstone.DataError, match=r"distant\.parquet., row 1: .*9999-12-31"):
        db.load("t", folder)
    db.sql("CREATE TABLE coarse (t TIMESTAMP)")
    with pytest.raises(skipstone.DataError, match=r"fine\.parquet.*000000001"):
        db.load("coarse", folder / "fine.parquet")
