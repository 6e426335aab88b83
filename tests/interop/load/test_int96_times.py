"""INT96, the time type of Hive and Impala, keeps its nanoseconds or its distant years."""

from datetime import datetime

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


def test_what_no_type_holds_is_refused(db, folder):
    fine, distant = pa.array([1], NANOSECONDS), [datetime(9999, 12, 31)]
    with pytest.raises(skipstone.NotSupportedError, match=r"both\.parquet.*nanoseconds"):
        db.load("t", write(folder.parent / "both.parquet", a=fine, b=distant))
    write(folder / "fine.parquet", t=fine)
    write(folder / "distant.parquet", t=distant)
    with pytest.raises(skipstone.DataError, match="9999-12-31"):
        db.load("t", folder)
    db.sql("CREATE TABLE coarse (t TIMESTAMP)")
    with pytest.raises(skipstone.DataError, match=r"fine\.parquet.*000000001"):
        db.load("coarse", folder / "fine.parquet")
