"""An Iceberg table is read at the state that its catalog or hint names, with its deletes."""

import datetime as dt
import json
import shutil
import threading
import traceback
import uuid
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from iceberg_writer import commit_deletes, delete_file, vectors
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.typedef import Record
from servers import CREDENTIALS
from test_external import INDEXES, agree, rows

import skipstone

FROM_CATALOG = "EXTERNAL TABLE e FROM 'n.t' FORMAT iceberg WITH (catalog = 'c')"


@pytest.fixture
def configure(monkeypatch):
    def configure(settings):
        for name, value in settings.items():
            name = name.upper().replace(".", "__").replace("-", "_")
            monkeypatch.setenv(f"PYICEBERG_CATALOG__C__{name}", value)

    return configure


@pytest.fixture
def catalog(tmp_path, configure):
    configure({"uri": (uri := f"sqlite:///{tmp_path}/c.db")})
    with SqlCatalog("c", uri=uri, warehouse=(tmp_path / "source").as_uri()) as catalog:
        catalog.create_namespace("n")
        yield catalog


@pytest.fixture
def table(catalog):
    table = catalog.create_table("n.t", rows(0, 1).schema)
    table.append(rows(0, 10))
    return table


def count(db):
    return db.sql("SELECT count(*) FROM e").fetchone()[0]


def metadata_folder(table):
    return Path(table.metadata_location.removeprefix("file://")).parent


def data_files(table):
    paths = [task.file.file_path for task in table.scan().plan_files()]
    return sorted(paths, key=lambda path: pq.read_table(path)["id"][0].as_py())


def test_each_statement_sees_what_the_catalog_has_committed(db, catalog, table, tmp_path):
    db.sql(f"CREATE {FROM_CATALOG}")
    table.transaction().set_properties(
        {"write.metadata.path": f"{tmp_path}/m"}
    ).commit_transaction()
    table.append(rows(10, 5))
    committed = table.metadata_location
    assert count(db) == 15
    table.append(rows(15, 5))
    catalog.drop_table("n.t")
    with pytest.raises(skipstone.OperationalError, match="no such table"):
        count(db)
    catalog.register_table("n.t", committed)
    assert count(db) == 15


def test_both_forms_of_the_hint(db, table):
    folder, first = metadata_folder(table), Path(table.metadata_location).name
    table.append(rows(10, 5))
    shutil.copy(folder / first, folder / "v1.metadata.json")
    shutil.copy(folder / Path(table.metadata_location).name, folder / "v2.metadata.json")
    hints = {"1\n": 10, "2": 15, first: 10, "v2": 15, first.removesuffix(".metadata.json"): 10}
    for hint, expected in hints.items():
        (folder / "version-hint.text").write_text(hint)
        db.sql(f"CREATE EXTERNAL TABLE IF NOT EXISTS e FROM '{table.location()}'")
        assert count(db) == expected
    (folder / "version-hint.text").write_text("3")
    with pytest.raises(skipstone.OperationalError, match=r"v3\.metadata\.json.*missing"):
        count(db)


@pytest.mark.thorough
def test_a_folder_without_a_hint_is_refused_until_it_is_redefined(twins, table, caplog):
    db, hint = twins.db, metadata_folder(table) / "version-hint.text"
    hint.write_text(Path(table.metadata_location).name)
    db.sql(f"CREATE EXTERNAL TABLE e FROM '{table.location()}'; {INDEXES}")
    hint.unlink()
    create = f"CREATE EXTERNAL TABLE f FROM '{table.location()}'"
    for statement in ("FROM e", "FROM sums", "REFRESH TABLE e", "OPTIMIZE e", create):
        with pytest.raises(skipstone.OperationalError, match=r"WITH \(catalog = "):
            db.sql(statement)
    db.sql("CREATE TABLE t AS SELECT 1; OPTIMIZE; CHECKPOINT; VACUUM; SHOW TABLES; SHOW LAYOUTS")
    db.compact()
    assert 'Skipped table "e"' in caplog.text
    assert db.check() == []
    db.sql(f"CREATE OR REPLACE {FROM_CATALOG}")
    assert [row[-1] for row in db.sql("SHOW INDEXES ON e")] == [1, 1, 1]
    agree(twins, rows(0, 10))


def test_bad_options(db, catalog):
    for clause, message in {
        "WITH (catalog = 'other')": 'no catalog "other".*It has: c',
        "WITH (catalog = 'c', token = 'x')": 'no option "token"',
        "WITH (catalog = 'sqlite:///c.db')": "by its name",
        "FORMAT delta WITH (catalog = 'c')": "only for FORMAT iceberg",
        "FORMAT iceberg": r"add WITH \(catalog",
    }.items():
        with pytest.raises(skipstone.Error, match=message):
            db.sql(f"CREATE EXTERNAL TABLE e FROM 'n.t' {clause}")


@pytest.mark.thorough
def test_a_rest_catalog_and_its_token(db, table, configure, tmp_path):
    tokens = ["Bearer the-secret-token"]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = 200, {"defaults": {}, "overrides": {}}
            if (given := self.headers["Authorization"]) not in tokens:
                status, body = 401, {"error": {"message": given, "type": given, "code": 401}}
            elif "/tables/" in self.path:
                metadata = json.loads(table.metadata.model_dump_json())
                body = {"metadata-location": table.metadata_location, "metadata": metadata}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        configure({"uri": f"http://127.0.0.1:{server.server_port}", "token": "the-secret-token"})
        db.sql(f"CREATE {FROM_CATALOG}")
        table.append(rows(10, 5))
        assert count(db) == 15
        tokens[:] = ["Bearer renewed"]
        with pytest.raises(skipstone.OperationalError, match="Unauthorized") as failure:
            count(db)
        assert "secret" not in "".join(traceback.format_exception(failure.value))
        configure({"token": "renewed"})
        assert count(db) == 15
        server.shutdown()
    assert not any(b"secret-token" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


@pytest.mark.thorough
@pytest.mark.parametrize("silent_at", ["/config", "/tables/", "/tokens"])
def test_a_rest_catalog_that_does_not_answer(db, table, configure, silent_at):
    is_silent, is_asked, has_hung_up = threading.Event(), threading.Event(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if is_silent.is_set() and silent_at in self.path:
                is_asked.set()
                self.rfile.read()
                return has_hung_up.set()
            body = {"defaults": {}, "overrides": {}, "access_token": "a", "token_type": "bearer"}
            body["metadata"] = json.loads(table.metadata.model_dump_json())
            self.send_response(200)
            self.end_headers()
            body["metadata-location"] = table.metadata_location
            return self.wfile.write(json.dumps(body).encode())

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        uri = f"http://127.0.0.1:{server.server_port}"
        configure({"uri": uri, "credential": "a:b", "oauth2-server-uri": f"{uri}/tokens"})
        is_silent.set()
        for timeout, message in [("0", "number of seconds"), ("0.3", "did not answer")]:
            configure({"timeout": timeout})
            with pytest.raises(skipstone.OperationalError, match=message):
                db.sql(f"CREATE {FROM_CATALOG}")
        assert has_hung_up.wait(30)
        configure({"timeout": "600"})
        is_asked.clear()
        threading.Thread(target=lambda: is_asked.wait() and db.interrupt(), daemon=True).start()
        with pytest.raises(skipstone.OperationalError, match="Interrupted"):
            db.sql(f"CREATE {FROM_CATALOG}")
        is_silent.clear()
        db.sql(f"CREATE {FROM_CATALOG}")
        assert count(db) == 10
        server.shutdown()


@pytest.mark.thorough
def test_glue_with_files_in_s3(moto, configure, tmp_path):
    from pyiceberg.catalog.glue import GlueCatalog

    keys = {name.replace("_", "-"): value for name, value in CREDENTIALS.items()}
    keys |= {"endpoint": moto.url, "region": "us-east-1"}
    glue, s3 = (
        {f"{kind}.{name}": value for name, value in keys.items()} for kind in ("glue", "s3")
    )
    catalog = GlueCatalog("c", warehouse=f"s3://{moto.new_bucket()}", **glue, **s3)
    catalog.create_namespace("n")
    table = catalog.create_table("n.t", rows(0, 1).schema)
    configure({"type": "glue", **glue, **s3})
    for number, statement in enumerate([f"CREATE {FROM_CATALOG}", "REFRESH TABLE e", "SELECT 1"]):
        table.append(rows(number * 10, 10))
        with skipstone.connect(tmp_path / "lake", storage_options=moto.options()) as db:
            db.sql(statement)
        with skipstone.connect(tmp_path / "lake", storage_options=moto.options()) as db:
            assert db.sql("SELECT sum(id) FROM e").fetchone() == (sum(range(number * 10 + 10)),)


@pytest.mark.thorough
def test_version_1_and_its_upgrade(db, catalog, tmp_path):
    table = catalog.create_table("n.t", rows(0, 1).schema, properties={"format-version": "1"})
    table.append(rows(0, 3))
    db.sql(f"CREATE {FROM_CATALOG}")
    table.transaction().upgrade_table_version(2).commit_transaction()
    table.append(rows(3, 2))
    assert count(db) == 5
    commit_deletes(
        table, [delete_file(tmp_path, dict.fromkeys(data_files(table), (1,)))], version=2
    )
    db.sql(f"CREATE OR REPLACE EXTERNAL TABLE e FROM '{table.location()}'")
    assert db.sql("SELECT id FROM e ORDER BY id").fetchall() == [(0,), (2,), (3,)]


@pytest.mark.thorough
def test_deletes_come_and_go_under_indexes(twins, table, tmp_path):
    table.append(rows(10, 990))
    a, b = data_files(table)
    commit_deletes(table, [])
    twins.db.sql(f"CREATE EXTERNAL TABLE e FROM '{table.location()}'; {INDEXES}")
    twins.db.sql("SET use_indexes = 'always'")
    first, second = delete_file(tmp_path, {a: [0, 9], b: [5]}), delete_file(tmp_path, {a: [0, 3]})
    both = vectors(tmp_path, {a: [1, 2], b: range(500)})
    for files, options, gone in [
        ([first], {}, {0, 9, 15}),
        ([first, second], {}, {0, 3, 9, 15}),
        ([first], {"number": 1}, {0, 9}),  # older than the second data file
        ([first, both[0]], {}, {1, 2, 15}),  # the Puffin file's other vector is not live
        (both, {}, {1, 2, *range(10, 510)}),
        (both, {"version": 2}, {1, 2, *range(10, 510)}),  # with no offsets in the manifest
        (vectors(tmp_path, {a: range(10), "/gone.parquet": [1]}), {}, set(range(10))),
        ([], {}, set()),
    ]:
        commit_deletes(table, files, **options)
        expected = rows(0, 1000).take([at for at in range(1000) if at not in gone])
        agree(twins, expected)
        if gone in ({0, 3, 9, 15}, {1, 2, 15}, set()):
            twins.db.sql("REFRESH TABLE e")
            agree(twins, expected)
            assert twins.db.check() == []


@pytest.mark.thorough
def test_deletes_that_cannot_be_applied(db, table, tmp_path):
    [path] = data_files(table)
    [damaged] = vectors(tmp_path, {path: [1]})
    for file, message in [
        (delete_file(tmp_path, {path: [1]}, content=2), "equality deletes"),
        (delete_file(tmp_path, {path: [10]}), "position 10 of .* has 10 rows"),
        (damaged | {"content_offset": 5}, "is damaged"),
    ]:
        commit_deletes(table, [file])
        with pytest.raises(skipstone.Error, match=message):
            db.sql(f"CREATE EXTERNAL TABLE e FROM '{table.location()}'")


@pytest.mark.thorough
def test_partition_values_come_from_the_manifest(db, catalog):
    moment = dt.datetime(1969, 1, 2, 3, 4, 5, 6)
    row = {
        "b": b"\xff\0\\x", "s": "it's", "d": Decimal("0.00000001"), "day": moment.date(),
        "at": moment, "zoned": moment.replace(tzinfo=dt.UTC), "t": moment.time(), "f": 0.1,
        "yes": False, "empty": b"",
    }  # fmt: skip
    data = pa.Table.from_pylist([row | {"id": 1}, {"id": 2}])
    table = catalog.create_table("n.t", data.schema)
    table.append(data.slice(0, 1))  # before it has partitions
    with table.update_spec() as spec:
        for name in row:
            spec.add_identity(name)
    table.append(data)
    for task in (each for each in table.scan().plan_files() if each.file.spec_id):
        stored = pq.ParquetFile(path := task.file.file_path.removeprefix("file://")).read()
        blank = [stored[c.name] if c.name == "id" else pa.nulls(1, c.type) for c in stored.schema]
        pq.write_table(pa.table(blank, schema=stored.schema).drop_columns("f"), path)
    db.sql(f"CREATE {FROM_CATALOG}")
    assert (
        db.sql("FROM e ORDER BY id").to_arrow_table().to_pylist()
        == data.take([0, 0, 1]).to_pylist()
    )
    assert db.sql("SELECT count(*) FROM e WHERE b = ?", [row["b"]]).fetchone() == (2,)


@pytest.mark.thorough
def test_a_partition_by_uuid(db, catalog, tmp_path):
    key = uuid.UUID(int=2**127 + 5)
    data = pa.table({"key": pa.array([key.bytes], pa.uuid()), "id": [1]})
    table = catalog.create_table("n.t", data.schema)
    with table.update_spec() as spec:
        spec.add_identity("key")
    stored = pa.schema([pa.field("id", pa.int64(), metadata={"PARQUET:field_id": "2"})])
    pq.write_table(pa.table({"id": [1]}, stored), path := tmp_path / "a.parquet")
    file = DataFile.from_args(
        content=DataFileContent.DATA, file_path=str(path), file_format=FileFormat.PARQUET,
        partition=Record(key.bytes), record_count=1, file_size_in_bytes=path.stat().st_size,
    )  # fmt: skip
    file.spec_id = table.spec().spec_id
    with table.transaction() as change, change.update_snapshot().fast_append() as append:
        append.append_data_file(file)
    assert db.sql(f"CREATE {FROM_CATALOG}; FROM e").fetchall() == [(key, 1)]


@pytest.mark.thorough
def test_a_servers_user_reads_data_outside_the_location(account, table, tmp_path):
    (tmp_path / "added").mkdir()
    pq.write_table(rows(10, 5), added := tmp_path / "added" / "a.parquet")
    table.add_files([str(added)])
    account.owner.sql(f"CREATE EXTERNAL TABLE e FROM '{table.metadata_location}'")
    assert account.connect().sql("SELECT sum(id) FROM e").fetchone() == (sum(range(15)),)
