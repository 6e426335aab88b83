"""Data frames and streams go in and come out unchanged."""

import datetime as dt
import subprocess
import sys
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import polars.testing
import pyarrow as pa
import pytest

import skipstone

MOMENTS = pd.to_datetime(["2024-01-01 10:00", None, "2024-07-01 00:00"])
LATE_VALUES = "SELECT if(i > 500, i / 2, NULL) AS x, 9007199254740993 AS id FROM range(1000) r(i)"


def test_pandas(db, lake):
    frame = pd.DataFrame(
        {
            "long": pd.array([1, None, 2**62 + 1], "Int64"),
            "full": pd.array([1, 2, 3], "UInt8"),
            "flag": pd.array([True, None, False], "boolean"),
            "x": pd.array([1.5, None, 2], "Float64"),
            "nan": [1.5, float("nan"), 2],
            "s": pd.array(["a", None, ""], "string"),
            "kind": pd.Categorical(["b", None, "a"], ["b", "unused", "a"]),
            "size": pd.Categorical(["S", "L", None], ["S", "L"], ordered=True),
            "code": pd.Categorical([1, 2, None]),
            "oslo": MOMENTS.tz_localize("Europe/Oslo"),
            "fine": MOMENTS.tz_localize("Asia/Tokyo").as_unit("ns") + pd.Timedelta(1, "ns"),
            "offset": MOMENTS.tz_localize(dt.timezone(dt.timedelta(hours=-3))).as_unit("s"),
            "took": pd.to_timedelta([1000, None, 40 * 86400 * 10**9]),
            "day": [dt.date(2024, 1, 1), None, None],
            "price": [Decimal("1.10"), None, Decimal("2.34")],
            "arrow": pd.array([1, None, 2], "int32[pyarrow]"),
            "arrow day": pd.array([1, None, 2], pd.ArrowDtype(pa.date32())),
            "arrow price": pd.array([Decimal(1), None, None], pd.ArrowDtype(pa.decimal128(30, 2))),
        }
    )
    given = frame.copy()
    db.write("t", frame)
    db.write("t", frame)
    pd.testing.assert_frame_equal(frame, given)
    with skipstone.connect(lake) as other:
        pd.testing.assert_frame_equal(
            other.sql("FROM t").df(), pd.concat([frame, frame], ignore_index=True)
        )


def test_no_type_comes_from_a_sample(db):
    for at, (usual, rare) in enumerate(
        [(Decimal("1.5"), Decimal("1.2345")), (1, 2.7), ([1], [1.7])]
    ):
        values = [rare if position == 1234 else usual for position in range(5000)]
        db.write(f"t{at}", pd.DataFrame({"x": pd.Series(values, dtype=object)}))
        assert db.sql(f"FROM t{at} OFFSET 1234").fetchone() == (rare,)


def test_bins_and_an_index_of_times(db):
    db.write("t", pd.DataFrame({"bin": pd.cut([1], [0, 5])}, index=MOMENTS[:1]))
    assert db.sql("FROM t").fetchall() == [(dt.datetime(2024, 1, 1, 10), "(0, 5]")]


def test_later_values_need_not_fit_the_first_frames_dtypes(db):
    first = {"kind": pd.Categorical(["b"]), "at": MOMENTS[:1].tz_localize("UTC").as_unit("s")}
    db.write("t", pd.DataFrame(first | {"took": pd.to_timedelta([1], "s").as_unit("s")}))
    db.write("t", pd.DataFrame({"kind": pd.Categorical(["a"])}))
    db.sql("INSERT INTO t VALUES ('c', '2024-01-01 00:00:00.5Z', INTERVAL 1 MONTH)")
    frame = db.sql("FROM t").df()
    assert (frame["kind"].dtype, frame["kind"].tolist()) == ("category", ["b", "a", "c"])
    assert frame["at"][2] == pd.Timestamp("2024-01-01 00:00:00.5Z")
    assert db.sql("SELECT took FROM t").to_arrow_table()[0][2].as_py().months == 1


def test_polars(db):
    numbers = pl.Series([1000, None])
    frame = pl.DataFrame(
        {
            "kind": pl.Series(["a", None], dtype=pl.Categorical),
            "size": pl.Series(["L", None], dtype=pl.Enum(["S", "L"])),
            "oslo": numbers.cast(pl.Datetime("ns", "Europe/Oslo")),
            "took": numbers.cast(pl.Duration("ns")),
            "clock": numbers.cast(pl.Time),
            "pair": pl.Series([[1, 2], None], dtype=pl.Array(pl.Int8, 2)),
            "nested": [{"a": [1.5]}, None],
            "nan": [float("nan"), None],
            "price": [Decimal("1.10"), None],
        }
    )
    db.write("t", frame)
    db.write("t", frame.lazy())
    polars.testing.assert_frame_equal(db.sql("FROM t").pl(), pl.concat([frame, frame]))


def test_arrow(db):
    table = pa.table(
        {
            "at": pa.array([1, None], pa.timestamp("ms", "America/New_York")),
            "took": pa.array([-5, None], pa.duration("s")),
            "tags": [["a"], None],
            "kind": pa.array(["a", None]).dictionary_encode(),
        }
    )
    db.write("t", table.to_reader())
    result = db.sql("FROM t")
    assert (
        result.to_arrow_table() == pa.table(result) == result.to_arrow_reader().read_all() == table
    )


def test_a_duration_is_not_cut(db):
    table = pa.table({"took": pa.array([1], pa.duration("ns"))})
    for data in (table, table.to_reader(), table.to_pandas(), pl.from_arrow(table)):
        with pytest.raises(skipstone.DataError, match=r"keeps microseconds\.$"):
            db.write("t", data)


@pytest.mark.filterwarnings("ignore:pandas only supports SQLAlchemy")
def test_readers_of_databases(db):
    db.sql(f"CREATE TABLE t AS {LATE_VALUES}")
    expected = db.sql("FROM t").pl()
    polars.testing.assert_frame_equal(pl.read_database("FROM t", db), expected)
    batches = pl.read_database("FROM t", db, iter_batches=True, batch_size=300)
    polars.testing.assert_frame_equal(pl.concat(batches), expected)
    none = pl.read_database("FROM t WHERE id = ?", db, execute_options={"parameters": [1]})
    assert (none.schema, none.height) == (expected.schema, 0)
    pd.testing.assert_frame_equal(pd.read_sql("FROM t", db), db.sql("FROM t").df())
    chunks = pd.read_sql("FROM t WHERE x > ?", db, params=[400], chunksize=100)
    assert list(map(len, chunks)) == [100, 99]


def test_a_large_result_streams_into_duckdb(db):
    result = db.sql("SELECT i, repeat('x', 100) AS s FROM range(1000000) r(i)")
    assert duckdb.from_arrow(result).sum("i").fetchall() == [(499999500000,)]


STREAMS = """
import sys, pyarrow as pa, skipstone
batch = pa.record_batch({"s": ["x" * 1000] * 10_000})
with skipstone.connect(sys.argv[1], memory_limit="300MB") as db:
    db.write("t", pa.RecordBatchReader.from_batches(batch.schema, (batch for _ in range(400))))
    rows = sum(each.num_rows for each in pa.RecordBatchReader.from_stream(db.sql("FROM t")))
# Unlike ru_maxrss, VmHWM leaves out the peak of the parent process.
print(rows, next(int(e.split()[1]) for e in open('/proc/self/status') if 'VmHWM' in e) // 1000)
"""


@pytest.mark.thorough
def test_a_stream_of_4_gb_passes_in_and_out_in_bounded_memory(lake):
    done = subprocess.run([sys.executable, "-c", STREAMS, lake], capture_output=True, check=True)
    rows, megabytes = map(int, done.stdout.split())
    assert (rows, megabytes < 1500) == (4_000_000, True), megabytes


@pytest.mark.parametrize("zone", ["UTC", "America/New_York"])
@pytest.mark.parametrize(
    "times",
    [
        "[TIMESTAMPTZ '2024-01-01 10:00:00+00', NULL]",
        "[['2024-01-01 10:00:00+00']]::TIMESTAMPTZ[1][]",
        "['2024-01-01 10:00:00+00', 'infinity']::TIMESTAMPTZ[]",
        "['2024-01-01 10:00:00.123456+00']::TIMESTAMPTZ_NS[]",
        "['2024-01-01 10:00:00.123456789+00']::TIMESTAMPTZ_NS[]",
    ],
)
def test_zoned_times_in_a_list_are_written_back_in_any_zone(db, zone, times):
    db.sql(f"SET TimeZone = '{zone}'; CREATE TABLE t AS SELECT {times} AS times")
    frame = db.sql("FROM t").df()
    db.sql("SET TimeZone = 'Asia/Tokyo'")
    db.write("t", frame)
    assert db.sql("SELECT count(*), count(DISTINCT times) FROM t").fetchone() == (2, 1)


def test_a_short_float_goes_into_a_decimal_as_it_is_printed(db):
    db.sql("CREATE TABLE t (a DECIMAL(12, 6), b DECIMAL(38, 9)[])")
    short = pa.float32()
    db.write(
        "t", pa.table({"a": pa.array([1234.56], short), "b": pa.array([[19.99]], pa.list_(short))})
    )
    assert db.sql("SELECT a = 1234.56, b[1] = 19.99 FROM t").fetchone() == (True, True)


def test_an_index_that_differs_from_the_column_of_its_name_is_refused(db):
    frame = pd.DataFrame({"city": ["Oslo", "Oslo", "Rome"]})
    with pytest.raises(skipstone.DataError, match='both called "city"'):
        db.write("t", frame.groupby("city").agg({"city": "count"}))
    with pytest.raises(skipstone.DataError, match='both called "city"'):
        db.write("t", frame.groupby("city").agg({"city": ["count"]}))
    assert db.write("t", frame.set_index("city", drop=False).convert_dtypes()).rowcount == 3


def test_an_index_that_only_numbers_rows_adds_no_column(db):
    frame = pd.DataFrame({"k": pd.Categorical(list("abab")), "x": [1, 2, 0, 3]}).query("x > 0")
    db.write("t", frame)
    db.write("t", frame.set_index("k", drop=False))
    assert db.sql("FROM t").fetchall() == [("a", 1), ("b", 2), ("b", 3)] * 2


def test_periods_are_refused_wherever_they_are(db):
    frame = pd.DataFrame({"p": pd.period_range("2024-01", periods=2, freq="M")})
    nested = pa.StructArray.from_arrays([pa.array(frame["p"])], ["inner"])
    for data in (
        pl.from_pandas(frame),
        pa.table(frame.astype("category")),
        pa.table({"p": nested}),
    ):
        with pytest.raises(skipstone.NotSupportedError, match='periods in "p"'):
            db.write("t", data)


def test_parquet_that_only_pandas_can_restore_is_refused(db, tmp_path):
    path = tmp_path / "rows.parquet"
    indexed = pd.DataFrame({"x": [7, 8]}, pd.RangeIndex(101, 103, name="id"))
    for frame in (
        indexed,
        indexed.rename(columns={"x": "id"}),
        pd.DataFrame({"id": pd.period_range("2024-01", periods=2, freq="M")}),
    ):
        frame.to_parquet(path)
        with pytest.raises(skipstone.NotSupportedError, match=r'pandas .* "id"'):
            db.load("t", path)
        with pytest.raises(skipstone.NotSupportedError, match=r'pandas .* "id"'):
            db.write("t", pa.Table.from_pandas(frame))
    indexed.to_parquet(path, index=True)
    db.load("t", path)
    assert db.sql("SELECT id, x FROM t").fetchall() == [(101, 7), (102, 8)]


@pytest.mark.parametrize("type_", ["VARCHAR", "VARCHAR COLLATE NOCASE"])
def test_objects_keep_their_own_spelling_in_a_text_column(db, type_):
    db.sql(f"CREATE TABLE t (v {type_})")
    db.write("t", [{"v": v} for v in (250, 250.0, Decimal("1.5"), Decimal("1.25"))])
    db.write("t", pd.DataFrame({"v": pd.Categorical([1, "a"])}))
    db.write("t", [{"v": "café".encode()}])
    texts = ["250", "250.0", "1.5", "1.25", "1", "a", "café"]
    assert db.sql("FROM t").fetchall() == [(text,) for text in texts]


def test_times_that_arrow_would_change_are_refused(db):
    for times in (
        [np.datetime64("9999-12-31"), np.datetime64(1, "ns")],
        [pd.Timestamp(np.datetime64("-0043-03-15", "s"))],
    ):
        with pytest.raises(skipstone.DataError, match=r"range|years"):
            db.write("t", [{"v": time} for time in times])
    db.sql("CREATE TABLE t (v TIMESTAMP)")
    db.write("t", [{"v": np.datetime64("2024-01-01T01:00")}, {"v": dt.datetime(2024, 1, 1, 1)}])
    assert db.sql("FROM t").fetchall() == [(dt.datetime(2024, 1, 1, 1),)] * 2
