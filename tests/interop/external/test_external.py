"""An external table, which others write, is indexed in place, and no answer is ever stale."""

import datetime as dt
import json
import math
import os
import random
import shutil
import struct
import sys
import uuid
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyroaring import BitMap64

import skipstone

INDEXES = """
    CREATE INDEX by_k ON e (k);
    CREATE INDEX by_s ON e USING bloom (s);
    CREATE INDEX by_m ON e USING bitmap (m);
    CREATE MATERIALIZED VIEW sums AS SELECT p, count(*) AS n, sum(k) AS k FROM e GROUP BY p;
    CREATE MATERIALIZED VIEW top AS SELECT id FROM e ORDER BY k DESC, id LIMIT 3
"""
QUERIES = [
    "FROM e WHERE k = 77",
    "SELECT id FROM e WHERE k BETWEEN 10 AND 30 AND p = 'p1'",
    "FROM e WHERE s = 's4242' OR s = 's9'",
    "SELECT count(*) FROM e WHERE m = 3",
    "SELECT count(*), min(id), max(k), max(s) FROM e",
    "SELECT p, count(*), sum(k) FROM e GROUP BY p",
    "SELECT id FROM e ORDER BY id DESC LIMIT 5",
    "SELECT count(*) FROM e WHERE p IS NULL",
    "SELECT (SELECT count(*) FROM e AS a JOIN e AS b ON a.id = b.k WHERE b.m = 1)",
    "SELECT max FROM (SUMMARIZE e) WHERE column_name = 'id'",
    "FROM top",
]


def rows(first, count):
    ids = range(first, first + count)
    return pa.table(
        {
            "id": ids,
            "k": [id_ * 7919 % 1000 for id_ in ids],
            "m": [id_ % 7 for id_ in ids],
            "s": [f"s{id_}" for id_ in ids],
            "p": [["p0", "p1", "a b/%", None][id_ % 4] for id_ in ids],
        }
    )


def agree(twins, expected, queries=QUERIES):
    twins.duck.register("expected", expected)
    twins.duck.execute("CREATE OR REPLACE TABLE e AS FROM expected")
    if queries is QUERIES:
        twins.duck.execute(
            "CREATE OR REPLACE VIEW top AS SELECT id FROM e ORDER BY k DESC, id LIMIT 3"
        )
    for query in queries:
        twins.check(query)


def tree(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.thorough
def test_a_delta_table_changes_under_its_indexes(twins, tmp_path, lake):
    db, path, rng = twins.db, tmp_path / "delta", random.Random(0)
    write_deltalake(path, rows(0, 20_000), partition_by=["p"])
    db.sql(f"CREATE EXTERNAL TABLE e FROM '{path}'; {INDEXES}")
    changes = [
        lambda table: write_deltalake(table, rows(rng.randrange(10**5, 10**9), 500), mode="append"),
        lambda table: table.delete("p = 'p0' AND k < 500"),
        lambda table: table.optimize.compact(),
        lambda table: table.update({"k": "k + 1"}, predicate="m = 3 AND p = 'p1'"),
        lambda table: table.delete("p IS NULL"),
        lambda table: write_deltalake(table, rows(7, 9000), mode="overwrite"),
    ]
    for number, change in enumerate([*changes[:3], *changes]):
        change(DeltaTable(path))
        DeltaTable(path).vacuum(0, dry_run=False, enforce_retention_duration=False)
        before, version = tree(path), db.version
        agree(twins, expected := pa.table(DeltaTable(path).scan()))
        assert db.version == version
        if number % 3 != 1:
            db.sql("REFRESH TABLE e; VACUUM RETAIN 0 SECONDS")
            agree(twins, expected)
            assert [row[-1] for row in db.sql("SHOW INDEXES ON e")] == [1, 1, 1]
            assert db.sql(QUERIES[5]).scans[0].source == "sums"
        assert db.check() == []
        assert tree(path) == before
    with skipstone.connect(lake, read_only=True) as twins.db:
        changes[0](DeltaTable(path))
        agree(twins, pa.table(DeltaTable(path).scan()))
    db.sql("DROP TABLE e CASCADE; VACUUM RETAIN 0 SECONDS")
    assert pa.table(DeltaTable(path).scan()).num_rows == 9500


def test_new_files_are_a_tail_and_the_advisor_sees_the_table(db, tmp_path):
    path = tmp_path / "delta"
    query = "SELECT i AS id, i * 7919 % 50021 AS k, md5(i::VARCHAR) AS s FROM range(600000) r(i)"
    write_deltalake(path, db.sql(query).to_arrow_table())
    db.sql(f"CREATE EXTERNAL TABLE e FROM 'file://{path}' FORMAT delta")
    for k in range(5):
        db.sql("FROM e WHERE k = ?", [k])
    write_deltalake(path, pa.table({"id": [-1], "k": [77], "s": [""]}), mode="append")
    assert "ON e (k)" in db.sql("ADVISE e BUDGET '3x' APPLY").fetchone()[0]
    write_deltalake(path, pa.table({"id": [-2], "k": [77], "s": [""]}), mode="append")
    result = db.sql("SELECT id FROM e WHERE k = 77")
    assert sorted(result.fetchall())[:2] == [(-2,), (-1,)]
    assert (result.scans[0].source, result.scans[0].files_read) == ("by_k", 2)
    assert db.sql("REFRESH TABLE e").fetchall() == [("e", 600002, 1, 0)]


@pytest.mark.thorough
def test_a_folder_changes_in_every_way(twins, tmp_path):
    db, folder, files, rng = twins.db, tmp_path / "run=1" / "rows", {}, random.Random(1)

    def put(number, count):
        part = rng.choice(["p0", "p1", "__HIVE_DEFAULT_PARTITION__"])
        path = next((each for each in files if each.stem == str(number)), None)
        path = path or folder / f"p={part}" / f"{number}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        table = rows(rng.randrange(10**6), 100).slice(0, count).drop_columns("p")
        pq.write_table(table, path, row_group_size=40)
        value = None if "HIVE" in path.parent.name else path.parent.name[2:]
        files[path] = table.append_column("p", pa.array([value] * count, pa.string()))

    for number in range(150):
        put(number, rng.choice([0, 100, 100]))
    db.sql(f"CREATE EXTERNAL TABLE e FROM '{folder}'; {INDEXES}")
    for step in range(6):
        for number in rng.sample(range(200), 4):
            put(number, 100)  # some in the place of a file of as many rows
        for path in rng.sample(sorted(files), 3):
            path.unlink()
            del files[path]
        db.sql(["REFRESH TABLE e", "SELECT 1", "OPTIMIZE"][step % 3])
        agree(twins, pa.concat_tables(files.values()))
        assert db.check() == []
    for path in files:
        path.unlink()
    agree(twins, rows(0, 1).slice(0, 0))


def test_files_of_a_folder_differ_in_their_columns(twins, tmp_path):
    folder = tmp_path / "rows"
    folder.mkdir()
    first = {"id": pa.array([1], pa.int32()), "filename": ["f"], "file_row_number": [9]}
    pq.write_table(pa.table(first | {"s": [{"a": 1}]}), folder / "a.parquet")
    twins.db.sql(f"CREATE EXTERNAL TABLE e FROM '{folder}'; CREATE INDEX i ON e (id)")
    pq.write_table(pa.table({"s": [{"b": "x"}], "ID": [2**40], "new": [0.5]}), folder / "b.parquet")
    twins.duck.execute(f"CREATE TABLE e AS FROM read_parquet('{folder}/*', union_by_name = true)")
    for _ in range(2):
        for query in ("FROM e", "FROM e WHERE id > 1", "FROM e WHERE new IS NULL", "DESCRIBE e"):
            twins.check(query)
        twins.db.sql("REFRESH TABLE e")
    assert twins.check("FROM e WHERE id = 1")[-1].scans[0].source == "i"


def test_other_writers_statistics(twins, tmp_path):
    moments = [dt.datetime(2024, 1, 1, 0, 0, 0, 1000 * n) for n in range(4)]
    table = pa.table(
        {
            "x": [1.0, math.nan, -0.0, 2.0],
            "s": ["a" * 5000, "é", "z" * 600, None],
            "u": pa.array([1, 2**64 - 1, 2**63, 5], pa.uint64()),
            "ms": pa.array(moments, pa.timestamp("ms")),
            "d": pa.array([-1, 2, -300, 4], pa.int32()).cast(pa.decimal128(20, 2)),
        }
    )
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=2)
    twins.db.sql(f"CREATE EXTERNAL TABLE e FROM '{tmp_path}/rows.parquet'")
    table = table.set_column(3, "ms", table["ms"].cast(pa.timestamp("us")))
    conditions = [
        "x > 5", "x = 'nan'", "x <> 1", "x = 0", "s > 'zz'", "s = 'é'", "s IS NULL", "u > 9",
        "d < -2", "ms > '2024-01-01 00:00:00.0025'", "ms <= '2024-01-01 00:00:00.001'",
    ]  # fmt: skip
    extremes = [f"SELECT min({c}), max({c}) FROM e" for c in table.column_names]
    agree(twins, table, [*(f"FROM e WHERE {each}" for each in conditions), *extremes])
    for condition in ("x < -1", "u = 0", "d > 5", "ms > '2024-01-02'"):
        assert twins.scans(f"FROM e WHERE {condition}")[0].files_read == 0


def _commit(path, *actions):
    name = f"{DeltaTable(path).version() + 1:020}.json"
    (path / "_delta_log" / name).write_text("\n".join(map(json.dumps, actions)))


def _action(path, kind):
    lines = (path / "_delta_log" / f"{0:020}.json").read_text().splitlines()
    return next(each[kind] for each in map(json.loads, lines) if kind in each)


@pytest.mark.parametrize("mode", ["name", "id"])
def test_column_mapping(db, tmp_path, mode):
    path, moment = tmp_path / "delta", dt.datetime(2024, 1, 1, 10, tzinfo=dt.UTC)
    table = pa.table({"a": [1], "b": [2], "s": [{"x": [{"y": 3, "z": 4}]}], "at": [moment]})
    settings = {"delta.columnMapping.mode": mode}
    write_deltalake(path, table, partition_by=["at"], configuration=settings)
    db.sql(f"SET TimeZone = 'Asia/Tokyo'; CREATE EXTERNAL TABLE e FROM '{path}'")
    db.sql("CREATE INDEX i ON e (a); SET use_indexes = 'always'")
    assert db.sql("FROM e").fetchall() == [(1, 2, {"x": [{"y": 3, "z": 4}]}, moment)]
    metadata = _action(path, "metaData")
    for one, other in ("ab", "yz"):
        swapped = metadata["schemaString"].replace(f'"name":"{one}"', "?")
        swapped = swapped.replace(f'"name":"{other}"', f'"name":"{one}"')
        metadata["schemaString"] = swapped.replace("?", f'"name":"{other}"')
    _commit(path, {"metaData": metadata})
    assert db.sql("SELECT a, s.x[1].y FROM e WHERE a = 2").fetchall() == [(2, 4)]


def test_deletion_vectors(db, tmp_path):
    path = tmp_path / "delta"
    write_deltalake(path, rows(0, 9), configuration={"delta.enableDeletionVectors": "true"})
    db.sql(f"CREATE EXTERNAL TABLE e FROM '{path}'; CREATE INDEX i ON e (id)")
    add = _action(path, "add")
    for deleted in ([1, 2], [1, 2, 5], [7]):
        body = struct.pack("<I", 1681511377) + BitMap64(deleted).serialize()
        file = path / f"deletion_vector_{uuid.uuid4()}.bin"
        file.write_bytes(b"\1" + struct.pack(f">I{len(body)}sI", len(body), body, zlib.crc32(body)))
        vector = {"storageType": "p", "pathOrInlineDv": file.as_uri(), "offset": 1}
        vector |= {"sizeInBytes": len(body), "cardinality": len(deleted)}
        _commit(path, {"remove": add}, {"add": (add := add | {"deletionVector": vector})})
        for statement in ("SET use_indexes = 'always'", "REFRESH TABLE e"):
            db.sql(statement)
            live = [id_ for id_ in range(9) if id_ not in deleted]
            assert db.sql("SELECT list(id ORDER BY id) FROM e WHERE id < 99").fetchone() == (live,)
            assert db.sql("SELECT count(*) FROM e").fetchone() == (len(live),)


def test_sparks_timestamps_and_a_table_written_anew(db, tmp_path):
    path, moment = tmp_path / "delta", dt.datetime(2024, 1, 1, 10, tzinfo=dt.UTC)
    write_deltalake(path, pa.table({"n": [1]}))
    db.sql(f"SET TimeZone = 'Asia/Tokyo'; CREATE EXTERNAL TABLE e FROM '{path}'")
    shutil.rmtree(path)
    with pytest.raises(skipstone.OperationalError, match="delta"):
        db.sql("FROM e")
    assert db.sql("SELECT 1 AS e FROM range(1)").fetchall() == [(1,)]
    write_deltalake(path, table := pa.table({"t": [moment]}))
    pq.write_table(table, next(path.glob("*.parquet")), use_deprecated_int96_timestamps=True)
    assert db.sql("FROM e WHERE t = ?", [moment]).fetchall() == [(moment,)]


def test_iceberg(twins, tmp_path):
    from pyiceberg.catalog.sql import SqlCatalog

    catalog = SqlCatalog("c", uri="sqlite:///:memory:", warehouse=tmp_path.as_uri())
    catalog.create_namespace("n")
    table = catalog.create_table("n.t", rows(0, 1).schema)
    with table.update_spec() as spec:
        spec.add_identity("p")
    twins.db.sql(f"CREATE EXTERNAL TABLE e FROM '{table.metadata_location}'; {INDEXES}")
    hint = tmp_path / "n/t/metadata/version-hint.text"
    hint.write_text(os.path.basename(table.metadata_location))
    twins.db.sql(f"CREATE OR REPLACE EXTERNAL TABLE e FROM '{table.location()}'")

    def swap_names():
        for old, new in ("kx", "mk", "xm"):
            with table.update_schema() as schema:
                schema.rename_column(old, new)

    for change in (lambda: table.append(rows(0, 5000)), lambda: table.delete("k < 99"), swap_names):
        change()
        hint.write_text(os.path.basename(table.metadata_location))
        agree(twins, table.scan().to_arrow())
        twins.db.sql("REFRESH TABLE e")
        agree(twins, table.scan().to_arrow())
    catalog.close()


def test_a_transaction_keeps_its_first_snapshot_of_the_source(db, tmp_path):
    write_deltalake(path := tmp_path / "delta", rows(0, 3))
    db.sql(f"BEGIN; CREATE EXTERNAL TABLE e FROM '{path}'; CREATE INDEX i ON e (k); COMMIT")
    write_deltalake(path, rows(3, 3), mode="append")
    with db.transaction():
        db.sql("CREATE TABLE t AS FROM e")
        write_deltalake(path, rows(6, 3), mode="append")
        db.sql("ALTER TABLE e RENAME TO f; CREATE INDEX j ON f (m); INSERT INTO t FROM f")
    assert db.sql("SELECT count(*), (SELECT count(*) FROM f) FROM t").fetchall() == [(12, 9)]


def test_a_file_that_is_replaced_under_a_transaction(db, tmp_path):
    pq.write_table(rows(0, 9), path := tmp_path / "rows.parquet")
    db.sql(f"CREATE EXTERNAL TABLE e FROM '{path}'; BEGIN; FROM e")
    pq.write_table(rows(100, 9), path)
    with pytest.raises(skipstone.ConflictError, match="was changed"):
        db.sql("SELECT sum(id) FROM e")


def test_refusals(db, tmp_path, save, monkeypatch):
    write_deltalake(path := tmp_path / "delta", rows(0, 3))
    db.sql(f"CREATE EXTERNAL TABLE e FROM '{path}'; CREATE TABLE t (n INT)")
    save("no parquet", "junk/a.parquet")
    os.mkdir(tmp_path / "empty")
    writes = [
        "INSERT INTO e (id) VALUES (1)", "INSERT OVERWRITE TABLE e FROM e", "UPDATE e SET k = 1",
        "DELETE FROM e", "TRUNCATE e", "ALTER TABLE e DROP COLUMN k", "FROM e AT (VERSION => 1)",
        f"COPY e FROM '{save('id,new' + chr(10) + '1,2')}' (ADD_COLUMNS)",
        "RESTORE TABLE e TO VERSION 1", "PUBLISH TABLE e AS ICEBERG",
    ]  # fmt: skip
    create = "CREATE EXTERNAL TABLE x FROM "
    for statement, message in {
        **dict.fromkeys(writes, "is external"),
        "REFRESH TABLE t": "not external",
        f"{create}'{path}' FORMAT parquet": "table of Delta",
        f"{create}'{path}' FORMAT orc": "parquet, delta or iceberg",
        f"{create}'{tmp_path}/absent'": "nothing at",
        f"{create}'{tmp_path}/empty'": "no Parquet file",
        f"{create}'{tmp_path}/junk'": r"a\.parquet",
        f"{create}'{tmp_path}/junk' FORMAT delta": "_delta_log",
        f"{create}'{tmp_path}'": "holds the lake",
    }.items():
        with pytest.raises(skipstone.Error, match=message):
            db.sql(statement)
    with pytest.raises(skipstone.NotSupportedError, match="is external"):
        db.write("e", rows(0, 1))
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(skipstone.NotSupportedError, match=r"skipstone\[delta\]"):
        db.sql(f"{create}'{path}'")
