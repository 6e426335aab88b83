"""The Python API writes and returns rows unchanged: as results, data frames or DB-API."""

import datetime as dt
import gc
import subprocess
import sys
import uuid

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import skipstone

ROWS = [{"id": 1, "name": "a"}, {"id": 2, "name": None}]
TUPLES = [(1, "a"), (2, None)]
LARGE = "SELECT i, repeat('x', 100) AS filler FROM range(1500000) r(i)"


class OnlyAStream:
    def __init__(self):
        self.reader = pa.Table.from_pylist(ROWS).to_reader()

    def __arrow_c_stream__(self, requested_schema=None):
        return self.reader.__arrow_c_stream__(requested_schema)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ROWS,
        lambda: [{"id": 1, "name": "a"}, {"id": 2}],
        lambda: pa.Table.from_pylist(ROWS),
        lambda: pa.RecordBatch.from_pylist(ROWS),
        lambda: pa.Table.from_pylist(ROWS).to_reader(),
        lambda: pd.DataFrame(ROWS),
        lambda: pl.DataFrame(ROWS),
        lambda: pl.LazyFrame(ROWS),
        OnlyAStream,
    ],
)
def test_write_and_register(db, make):
    assert db.write("t", make()).rowcount == 2
    db.write("t", make())
    assert db.sql("FROM t").fetchall() == TUPLES * 2
    db.register("frame", make())
    assert db.sql("SELECT count(*) FROM frame JOIN t USING (id)").fetchall() == [(4,)]
    assert db.sql("FROM frame").fetchall() == TUPLES


def test_write_goes_by_name_and_loses_nothing(db):
    db.sql("CREATE SCHEMA s; CREATE TABLE s.t (a INT, b VARCHAR DEFAULT 'none', d DECIMAL(5, 2))")
    db.write("s.t", [{"D": 0.1}, {"D": 19.99, "a": 2.0}])
    assert db.sql("SELECT a, b, d::VARCHAR FROM s.t").fetchall() == [
        (None, "none", "0.10"),
        (2, "none", "19.99"),
    ]
    with pytest.raises(skipstone.DataError, match=r"\"a\" is INTEGER.*'6\.75'"):
        db.write("s.t", [{"a": 6.75}])
    with pytest.raises(skipstone.ProgrammingError, match='no column "z"'):
        db.write("s.t", [{"a": 1}, {"z": 1}])
    with pytest.raises(skipstone.DataError, match="do not form a column"):
        db.write("s.t", [{"a": 1}, {"a": "x"}])
    with pytest.raises(skipstone.InterfaceError, match="Cannot read a str"):
        db.write("s.t", "rows")
    assert db.sql("SELECT count(*) FROM s.t").fetchall() == [(2,)]


@pytest.mark.parametrize(
    ("type_", "values", "texts"),
    [
        ("TIMESTAMP", [dt.date(2020, 1, 1), dt.datetime(2020, 1, 1, 10, 30)], ["00:00", "10:30"]),
        ("MAP(VARCHAR, INT)", [{"x": 1}, {"y": 2}, {}], ["{x=1}", "{y=2}", "{}"]),
        ("JSON", [{"x": 1}, [{"y": None}]], ['{"x": 1}', '[{"y": null}]']),
        ("VARIANT", [{"x": 1}, "a"], ["{'x': 1}", "a"]),
        ("STRUCT(x INT, y INT[])", [{"x": 1}, {"y": [2]}], ["1, 'y': NULL", "NULL, 'y': [2]"]),
        ("UUID", [uuid.UUID(int=5)], ["-000000000005"]),
        ("UBIGINT", [2**63, 1], ["9223372036854775808", "1"]),
        ("FLOAT[]", [[0.1], []], ["[0.1]", "[]"]),
    ],
)
def test_dicts_keep_their_values(db, type_, values, texts):
    db.sql(f"CREATE TABLE t (v {type_})")
    db.write("t", [{"v": value} for value in (*values, None)])
    *stored, null = (text for (text,) in db.sql("SELECT v::VARCHAR FROM t"))
    assert all(text in each for text, each in zip(texts, stored, strict=True)) and null is None


@pytest.mark.parametrize(
    ("type_", "data"),
    [
        ("DOUBLE", [{"v": 9007199254740993}]),
        ("STRUCT(x INT)", [{"v": {"x": 1, "y": 2}}]),
        ("INT[]", [{"v": [1.5]}]),
        ("BOOLEAN", [{"v": 7}]),
        ("INT DEFAULT 1", [{"v": 1.5}, {}]),
        ("TIMESTAMP", pd.DataFrame({"v": [pd.Timestamp("2020-01-01 00:00:00.000000001")]})),
    ],
)
def test_write_refuses_to_change_a_value(db, type_, data):
    db.sql(f"CREATE TABLE t (v {type_})")
    with pytest.raises(skipstone.DataError, match="cannot hold"):
        db.write("t", data)


def test_a_missing_key_takes_the_default(db):
    db.sql("CREATE TABLE t (a INT, b INT DEFAULT 5)")
    db.write("t", [{"a": 1}, {"a": 2, "b": None}, {"a": 3, "b": 9}])
    assert db.sql("FROM t").fetchall() == [(1, 5), (2, None), (3, 9)]
    with pytest.raises(skipstone.DataError, match="no value to tell its type by"):
        db.write("new", [{"a": None}])


def test_a_named_index_is_data(db):
    db.write("t", pd.DataFrame({"k": ["a", "a"], "v": [1, 2]}).groupby("k").sum())
    assert db.sql("SELECT k, v FROM t").fetchall() == [("a", 3)]


def test_a_stream_that_fails_writes_nothing(db):
    def batches():
        yield pa.RecordBatch.from_pylist(ROWS)
        raise ValueError("the source broke")

    with pytest.raises(skipstone.Error, match="the source broke"):
        db.write(
            "t", pa.RecordBatchReader.from_batches(pa.Table.from_pylist(ROWS).schema, batches())
        )
    assert db.version == 0


@pytest.mark.parametrize("extra", ["1 AS x", "INTERVAL 1 DAY AS x"])
def test_a_result_is_read_in_every_form_after_the_connection_closes(db, extra, capsys):
    db.write("t", ROWS)
    result = db.sql(f"SELECT *, {extra} FROM t")
    db.close()
    assert result.columns == ["id", "name", "x"]
    assert result.fetchone()[:2] == (1, "a")
    assert [row[:2] for row in result.fetchall()] == TUPLES[1:]
    assert result.to_arrow_table()["id"].to_pylist() == [1, 2]
    assert result.to_arrow_reader().read_all().num_rows == 2
    assert pa.table(result).num_rows == 2
    assert result.df()["id"].tolist() == [1, 2]
    result.show()
    assert "NULL" in capsys.readouterr().out
    with pytest.raises(skipstone.InterfaceError, match="closed"):
        db.sql("SELECT 1")


def test_results_go_to_other_libraries(db):
    result = db.sql("SELECT 1 AS a, 2 AS a, '<b>' AS \"<i>\"")
    assert result.pl().rows(named=True) == [{"a": 1, "a_1": 2, "<i>": "<b>"}]
    assert duckdb.connect().from_arrow(db.sql("SELECT 5")).fetchall() == [(5,)]
    assert "&lt;b&gt;" in result._repr_html_() and "<i>" not in result._repr_html_()


def test_a_query_runs_when_it_is_called(db):
    db.sql("CREATE TABLE t AS SELECT 1 AS a")
    result = db.sql("SELECT a, random() FROM t")
    db.sql("DROP TABLE t")
    assert result.fetchall() == result.fetchall() == [(1, result.df().iloc[0, 1])]


def test_a_large_result_streams_beside_other_statements(db):
    result, other = db.sql(LARGE), db.sql(LARGE)
    assert db.sql("CREATE TABLE t AS SELECT 1").rowcount == 1
    assert sum(batch.num_rows for batch in result.to_arrow_reader()) == 1500000
    with pytest.raises(skipstone.InterfaceError, match="streamed"):
        result.fetchall()
    assert [row[0] for row in other.fetchmany(9000)] == list(range(9000))
    assert other.fetchone()[0] == 9000
    assert db.write("big", other).rowcount == 1500000


def test_a_late_error_never_passes_for_the_end(db):
    result = db.sql(LARGE + " WHERE i < 1499999 OR error('late')")
    for _ in range(2):
        with pytest.raises(skipstone.DataError, match="late"):
            result.to_arrow_table()
    with pytest.raises(skipstone.DataError, match="late"):
        db.sql(LARGE + " WHERE i < 1499999 OR error('late'); CREATE TABLE later (a INT)")
    assert db.version == 0


def test_each_run_of_executemany_sees_the_earlier_ones(db):
    db.sql("CREATE TABLE t (id INT)")
    new_only = "INSERT INTO t SELECT $1 WHERE NOT EXISTS (FROM t WHERE id = $1)"
    assert db.cursor().executemany(new_only, [[1], [1], [2]]).rowcount == 2


def test_dbapi(db):
    assert (skipstone.apilevel, skipstone.paramstyle) == ("2.0", "qmark")
    cursor = db.cursor()
    assert cursor.execute("CREATE TABLE t (id INT NOT NULL, day DATE)").description is None
    version = db.version
    cursor.executemany(
        "INSERT INTO t VALUES (?, ?)", [(i, skipstone.Date(2024, 1, 1)) for i in range(5)]
    )
    assert (cursor.rowcount, db.version) == (5, version + 1)
    with pytest.raises(skipstone.IntegrityError):
        cursor.executemany("INSERT INTO t (id) VALUES (?)", [(9,), (None,)])
    cursor.executemany("INSERT INTO t FROM t WHERE id = ?", [(0,), (4,)])

    cursor.execute("SELECT id, day FROM t WHERE id > $low ORDER BY id", {"low": 0})
    assert [column[:2] for column in cursor.description] == [
        ("id", skipstone.NUMBER),
        ("day", skipstone.DATETIME),
    ]
    assert cursor.fetchone() == (1, dt.date(2024, 1, 1))
    assert [row[0] for row in cursor.fetchmany(2)] == [2, 3]
    assert [row[0] for row in cursor.fetchall()] == [4, 4]
    assert (cursor.fetchone(), cursor.fetchall()) == (None, [])
    cursor.close()
    with pytest.raises(skipstone.InterfaceError):
        cursor.execute("SELECT 1")


def test_a_build_spills_within_its_memory_limit_and_close_cleans_up(lake, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    with skipstone.connect(lake, memory_limit="150MB", threads=1) as db:
        db.sql("CREATE TABLE t AS SELECT hash(i) AS h, md5(i::VARCHAR) FROM range(2000000) r(i)")
        db.sql("CREATE INDEX i ON t (h)")
        assert list(lake.glob("spill-*"))
    assert not list(lake.glob("spill-*"))


def test_connect_options(lake):
    with skipstone.connect(lake, memory_limit="200MB", threads=1) as db:
        assert db.sql("SELECT current_setting('threads')").fetchall() == [(1,)]
    with pytest.raises(skipstone.Error, match="lots"):
        skipstone.connect(lake, memory_limit="lots")
    with pytest.raises(skipstone.NotSupportedError, match="s3://bucket/prefix"):
        skipstone.connect("gs://bucket/prefix")


@pytest.mark.plain_folder
def test_a_program_that_only_reads_imports_little(tmp_path):
    with skipstone.connect(tmp_path / "lake") as db:
        db.sql("CREATE TABLE t AS SELECT i, 'k' || i AS k FROM range(9000) r(i)")
        db.sql("CREATE INDEX by_k ON t (k)")
    program = """if True:
        import sys, skipstone
        with skipstone.connect(sys.argv[1]) as db:
            assert db.sql("SELECT i FROM t WHERE k = ?", ["k7"]).fetchall() == [(7,)]
        print(*sys.modules)
    """
    loaded = subprocess.check_output([sys.executable, "-c", program, tmp_path / "lake"], text=True)
    slow = {"pandas", "pyarrow.compute", "pyarrow.parquet", "fsspec", "ray", "cryptography"}
    slow |= {"skipstone.sql.ast_statements", "skipstone.maintain", "skipstone.write.row_writer"}
    slow |= {"skipstone.plan.matviews", "skipstone.read.matviews"}
    assert slow.isdisjoint(loaded.split()), slow.intersection(loaded.split())
