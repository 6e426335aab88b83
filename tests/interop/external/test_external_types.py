"""An external table over Parquet files has the values that a load of them has, or is refused."""

import datetime as dt

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

import skipstone

ZONED, LONG = pa.timestamp("us", "UTC"), 2**60 + 1


def write(folder, files):
    """Write Parquet files, and return their folder.

    `files` is a list, or a dict by file name. Each item is an Arrow table, or the values of a
    column `a`.
    """
    for name, values in files.items() if isinstance(files, dict) else enumerate(files):
        (path := folder / f"{name}.parquet").parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(values if isinstance(values, pa.Table) else pa.table({"a": values}), path)
    return folder


def durations(unit, *values):
    return pa.array(values, pa.duration(unit))


@pytest.mark.parametrize(
    "files",
    [
        [durations("s", 1, None), durations("ms", 1), durations("ns", 5000), [None]],
        [durations("s", 1), ["text"]],
        [pa.array([{"x": [-1000]}, None], pa.struct({"x": pa.list_(pa.duration("ns"))}))],
        [pa.array([[("k", 2)]], pa.map_(pa.string(), pa.duration("s")))],
        [pa.table({"a": [None], "b": [[]], "c": [{"x": None, "y": 1}]})],
        {"v=1.5/a": [1], "v=2/a": [2]},
        {"v=1.10/a": [1], "v=1.1/a": [2]},
        {"v=1.0/a": [1], "v=1/a": [2]},
    ],
)
def test_the_types_and_values_of_a_load(db, tmp_path, files):
    db.load("loaded", folder := write(tmp_path / "source", files))
    db.sql(f"CREATE EXTERNAL TABLE e FROM '{folder}'")
    external, loaded = (db.sql(f"FROM {name} ORDER BY ALL") for name in ("e", "loaded"))
    assert (external.types, external.fetchall()) == (loaded.types, loaded.fetchall())


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([durations("ns", 1)], "has nanoseconds"),
        ([durations("s", 1), [1]], "INTERVAL, which cannot hold"),
        ([[[{"x": LONG}]], [[{"x": 0.5, "y": 1}]]], f"cannot hold the value .*{LONG}"),
        ({"a=5/x": [1], "a=6.5/y": pa.table({"b": [1]})}, "cannot hold the value '6.5'"),
        ([pa.array([1], ZONED), [dt.date(2024, 1, 1)]], "time zone in some files"),
        ([pa.array([1], ZONED), ["text"]], "time zone in some files"),
        ([pa.array([[1]], pa.list_(ZONED)), [[dt.datetime(2024, 1, 1)]]], "time zone in some"),
    ],
)
def test_no_value_is_changed_to_fit(db, tmp_path, files, message):
    with pytest.raises(skipstone.Error, match=message):
        db.sql(f"CREATE EXTERNAL TABLE e FROM '{write(tmp_path / 's', files)}'; FROM e").fetchall()
    with pytest.raises(skipstone.Error, match=message):
        db.load("t", tmp_path / "s")


def test_integers_of_128_bits_do_not_load_as_bytes(db, tmp_path):
    pl.DataFrame({"a": pl.Series([2**100], dtype=pl.Int128)}).write_parquet(tmp_path / "a.parquet")
    with pytest.raises(skipstone.NotSupportedError, match="128 bits"):
        db.load("t", tmp_path / "a.parquet")


@pytest.mark.thorough
def test_durations_under_indexes(db, tmp_path):
    folder = write(tmp_path / "source", [durations("s", 1, 7200)])
    db.sql(f"CREATE EXTERNAL TABLE e FROM '{folder}'; CREATE INDEX i ON e (a)")
    pl.DataFrame({"a": [dt.timedelta(days=2)]}).write_parquet(folder / "polars.parquet")
    for statement in ("SET use_indexes = false", "SET use_indexes = 'always'", "REFRESH TABLE e"):
        db.sql(statement)
        found = db.sql("SELECT count(*), max(a) FROM e WHERE a > INTERVAL 1 HOUR").fetchone()
        assert found == (2, dt.timedelta(days=2))
    assert db.check() == []


def test_a_delta_tables_schema_outranks_a_files_arrow_metadata(db, tmp_path):
    write_deltalake(path := tmp_path / "delta", pa.table({"a": [1]}))
    pq.write_table(pa.table({"a": durations("s", 1)}), next(path.glob("*.parquet")))
    assert db.sql(f"CREATE EXTERNAL TABLE e FROM '{path}'; FROM e").fetchall() == [(1,)]
