"""External tables follow Delta's partition values, and notice files rewritten in place."""

import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import convert_to_deltalake, write_deltalake

import skipstone


def edit_log(path, kind, edit):
    log = path / "_delta_log" / f"{0:020}.json"
    actions = list(map(json.loads, log.read_text().splitlines()))
    for action in (each[kind] for each in actions if kind in each):
        edit(action)
    log.write_text("\n".join(map(json.dumps, actions)))


def test_binary_partitions_of_delta(db, tmp_path):
    tags = [b"ab", b"\xff\0", rb"\u0041", None]
    data = pa.table({"id": range(4), "tag": tags})
    write_deltalake(path := tmp_path / "delta", data, partition_by=["tag"])
    db.sql(f"CREATE EXTERNAL TABLE e FROM '{path}'")
    assert db.sql("SELECT list(tag ORDER BY id) FROM e").fetchone() == (tags,)
    edit_log(path, "add", lambda add: add.update(partitionValues={"tag": "é\1"}))  # as Spark does
    assert db.sql("SELECT DISTINCT tag FROM e").fetchall() == [("é\1".encode(),)]


def test_the_log_outranks_a_files_own_partition_column(db, tmp_path):
    write_deltalake(path := tmp_path / "d", pa.table({"id": [1], "p": ["log"]}), partition_by=["p"])
    pq.write_table(pa.table({"id": [1], "p": ["file"]}), next(path.rglob("*.parquet")))
    db.sql(f"CREATE EXTERNAL TABLE e FROM '{path}'")
    assert db.sql("FROM e WHERE p = 'log'").fetchall() == [(1, "log")]


@pytest.mark.parametrize(
    "feature", ["variantType", "variantType-preview", "variantType variantShredding"]
)
def test_the_variant_feature_matters_only_with_such_a_column(db, tmp_path, feature):
    settings = {"delta.enableDeletionVectors": "true"}
    write_deltalake(path := tmp_path / "d", pa.table({"variant": [[1]]}), configuration=settings)
    for kind in ("readerFeatures", "writerFeatures"):
        edit_log(
            path, "protocol", lambda protocol, kind=kind: protocol[kind].extend(feature.split())
        )
    assert db.sql(f"CREATE EXTERNAL TABLE e FROM '{path}'; FROM e").fetchall() == [([1],)]
    edit_log(
        path,
        "metaData",
        lambda m: m.update(schemaString=m["schemaString"].replace("long", "variant")),
    )
    with pytest.raises(skipstone.NotSupportedError, match="holds the type variant"):
        db.sql("FROM e")


def put(path, values):
    """Write a Parquet file, always with the same size and modification time."""
    pq.write_table(pa.table({"a": values}), path, compression="none")
    os.utime(path, (1e9, 1e9))


@pytest.mark.parametrize("other_refreshes", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_rewrite_that_keeps_size_and_time(db, lake, tmp_path, other_refreshes):
    put(path := tmp_path / "a[1].parquet", [1, 2, 3])
    db.sql(f"CREATE EXTERNAL TABLE e FROM '{path}'; CREATE INDEX i ON e (a)")
    db.sql("CREATE MATERIALIZED VIEW total AS SELECT sum(a) FROM e")
    put(path, [7, 8, 9])
    if other_refreshes:
        with skipstone.connect(lake) as other:
            other.sql("REFRESH TABLE e")
    for statement in ("SET use_indexes = false", "SET use_indexes = 'always'", "REFRESH TABLE e"):
        db.sql(statement)
        assert db.sql("FROM e WHERE a IN (2, 8)").fetchall() == [(8,)]
        assert db.sql("FROM total").fetchall() == [(24,)]


def test_a_delta_table_that_is_made_anew_with_the_same_file_names(db, tmp_path):
    for values in ([1, 2, 3], [7, 8, 9]):
        shutil.rmtree(folder := tmp_path / "delta", ignore_errors=True)
        folder.mkdir()
        put(folder / "part-0.parquet", values)
        convert_to_deltalake(folder)
        db.sql(f"CREATE EXTERNAL TABLE IF NOT EXISTS e FROM '{folder}'")
        db.sql("CREATE INDEX IF NOT EXISTS i ON e (a)")
        assert db.sql("FROM e WHERE a IN (2, 8)").fetchall() == [(values[1],)]
    (folder / "part-0.parquet").chmod(0o640)  # which is no change of the table
    assert db.sql("FROM e").fetchall() == [(7,), (8,), (9,)]


def test_a_rewritten_csv_file_leaves_the_footer_cache_on(db, tmp_path):
    for value in (1, 2):
        (path := tmp_path / "a.csv").write_text(f"a\n{value}\n")
        os.utime(path, (1e9, 1e9))
        assert db.sql(f"FROM '{path}'").fetchall() == [(value,)]
    assert db.sql("SELECT current_setting('parquet_metadata_cache')").fetchone() == (True,)


def test_a_copied_lake_and_a_restored_source(tmp_path):
    (source := tmp_path / "source").mkdir()
    put(source / "a.parquet", [1, 2, 3])
    with skipstone.connect(tmp_path / "one") as db:
        db.sql(f"CREATE EXTERNAL TABLE e FROM '{source}'; CREATE INDEX i ON e (a)")
    with skipstone.connect(shutil.copytree(tmp_path / "one", tmp_path / "two")) as db:
        assert db.sql("REFRESH TABLE e").fetchall() == [("e", 3, 0, 0)]
        shutil.copytree(source.rename(tmp_path / "backup"), source)
        assert db.sql("FROM e WHERE a = 2").fetchall() == [(2,)]
        assert db.check() == []
        assert db.sql("REFRESH TABLE e").fetchall() == [("e", 3, 1, 1)]


@pytest.mark.thorough
def test_a_servers_user_sees_such_a_rewrite(account, tmp_path):
    (source := tmp_path / "source").mkdir()
    put(path := source / "a.parquet", [1, 2, 3])
    account.owner.sql(f"CREATE EXTERNAL TABLE e FROM '{source}'")
    user = account.connect()
    assert user.sql("FROM e WHERE a = 2").fetchall() == [(2,)]
    put(path, [7, 8, 9])
    assert user.sql("FROM e WHERE a = 8").fetchall() == [(8,)]


@pytest.mark.thorough
def test_a_servers_user_reads_one_file_a_pattern_and_a_shallow_clone(account, tmp_path):
    for name, value in {"one/a[1]": 1, "one/b": 2, "many/k=1/a": 3, "many/k=1/b": 4}.items():
        (path := tmp_path / f"{name}.parquet").parent.mkdir(parents=True, exist_ok=True)
        put(path, [value])
    (tmp_path / "link.parquet").symlink_to(path)
    write_deltalake(clone := tmp_path / "clone", pa.table({"a": [0]}))
    (tmp_path / "origin").mkdir()
    put(origin := tmp_path / "origin" / "a.parquet", [5])
    edit_log(clone, "add", lambda add: add.update(path=origin.as_uri()))
    for location, value in {
        "one/a[1].parquet": 1, "one/b.parquet": 2, "many/*/a.parquet": 3, "link.parquet": 4,
        "clone": 5,
    }.items():  # fmt: skip
        account.owner.sql(f"CREATE OR REPLACE EXTERNAL TABLE e FROM '{tmp_path}/{location}'")
        user = account.connect()
        assert user.sql("SELECT a FROM e").fetchall() == [(value,)]
        with pytest.raises(skipstone.AccessError):
            user.sql(f"FROM read_parquet('{tmp_path}/one/b.parquet')")
