"""Lakes that earlier versions wrote still open. fixtures/make_lakes.py says what is in them."""

import json
import sqlite3
import tarfile
import time
import zlib
from collections import Counter
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlalchemy as sa
from catalog_edits import editing
from format_reader import Reader, read_key_file
from moving_clock import DAY, MovingClock
from server_process import Server

import skipstone
from skipstone.catalog.admin import passwords
from skipstone.catalog.db.connection import CatalogConnection
from skipstone.catalog.db.schema import FORMAT_VERSION
from skipstone.maintain.vacuum.auto_vacuum import AutoVacuum
from skipstone.store.backend.base import StorageBackend

pytestmark = pytest.mark.plain_folder

FIXTURES = Path(__file__).parents[1] / "fixtures"
NAMES = sorted(path.name.removesuffix(".tar.xz") for path in FIXTURES.glob("format-*.tar.xz"))


class Unpacked:
    """A stored lake from tests/fixtures, unpacked, with the answers that it must give."""

    def __init__(self, name, folder):
        with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        self.answers = json.loads((folder / "answers.json").read_text())
        self.is_current = name.startswith(f"format-{FORMAT_VERSION}-")
        self.lake, self.key = folder / "lake", next(folder.glob("*.key"), None)
        if not self.key:
            relocate(self.lake, f"{self.answers['made_in']}/outside", str(folder / "outside"))

    def connect(self, account, **options):
        key = self.key and f"file:{self.key}"
        db = skipstone.connect(self.lake, account=account, key=key, threads=1, **options)
        db.sql("SET TimeZone = 'UTC'")
        return db

    def compare(self, db, answer):
        result = db.sql(self.answers["as_text"].format(answer["sql"]))
        assert bag(result.fetchall()) == bag(answer["rows"]), answer["sql"]
        return result


def relocate(lake, old, new):
    """Points the absolute paths of an external table and of a LOCATION at the unpacked files.

    No statement does that, and a test cannot put the files back where they were made.
    """
    with editing(lake / "skipstone.db") as catalog:
        for table, column in ("definitions", "body"), ("summaries", "id"), ("folders", "id"):
            catalog.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", [old, new])
        found = "SELECT id, manifest FROM folders WHERE instr(manifest, ?)"
        for id_, manifest in catalog.execute(found, [old.encode()]).fetchall():
            rows, sink = pa.ipc.open_stream(manifest).read_all(), pa.BufferOutputStream()
            [row] = rows.to_pylist()
            row["file_paths"] = [path.replace(old, new) for path in row["file_paths"]]
            with pa.ipc.new_stream(sink, rows.schema) as stream:
                stream.write(pa.Table.from_pylist([row], rows.schema))
            moved = sink.getvalue().to_pybytes()
            moved += zlib.crc32(moved).to_bytes(4, "little") * ("file_tails" in row)
            catalog.execute("UPDATE folders SET manifest = ? WHERE id = ?", [moved, id_])


def bag(rows):
    return Counter(map(tuple, rows))


@pytest.fixture(params=NAMES)
def old(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # By now its history would expire at the first write.
    monkeypatch.setattr(AutoVacuum, "after_write", lambda _: None)
    return Unpacked(request.param, tmp_path)


def test_an_old_lake_gives_its_answers_and_takes_writes(old, monkeypatch):
    for account, expected in old.answers["accounts"].items():
        with old.connect(account) as db:
            with monkeypatch.context() as patch:  # the history of queries expires by the clock
                patch.setattr(time, "time_ns", lambda: int(old.answers["made_at"] * 1e9))
                assert {row[0] for row in db.sql("SHOW QUERIES")} >= set(expected["shapes"])
            compare_definitions(db, expected)
            for answer in expected["past"] + expected["latest"]:
                old.compare(db, answer)

            db.sql("SET use_indexes = 'always'")
            for answer in (each for each in expected["latest"] if "source" in each):
                [scan, *_] = old.compare(db, answer).scans
                assert answer["source"] in (None, scan.source), answer["sql"]
            assert db.check() == []

            for sql in [*expected["writes"], "OPTIMIZE", "VACUUM RETAIN 0 SECONDS"]:
                db.sql(sql)
            for answer in expected["after_writes"]:
                old.compare(db, answer)


def test_a_refresh_stores_the_new_columns_of_an_old_external_table(tmp_path):
    old = Unpacked("format-1-plain", tmp_path)
    added = pa.table({"id": [10], "sensor": [3], "unit": ["K"]})
    pq.write_table(added, tmp_path / "outside" / "readings" / "added.parquet")
    with old.connect("default") as db:
        db.sql("REFRESH TABLE readings")
        assert [row[-1] for row in db.sql("SHOW INDEXES ON readings")] == [1]


def compare_definitions(db, expected):
    for answer in (each for each in expected["latest"] if "table" in each):
        described = db.sql(f"DESCRIBE {answer['table']}")
        assert [list(row[:2]) for row in described] == answer["columns"]
    for fact in expected["facts"]:
        result = db.sql(fact["sql"])
        places = [result.columns.index(name) for name in fact["columns"]]
        assert bag([row[at] for at in places] for row in result) == bag(fact["rows"]), fact["sql"]
    for sql, types in expected["arrow_types"].items():
        assert list(map(str, db.sql(sql).to_arrow_table().schema.types)) == types
    for refusal in expected["refusals"]:
        with pytest.raises(skipstone.Error, match=refusal["message"]):
            db.sql(refusal["sql"])


def format_versions(folder):
    """Return the format versions in the marker file and in the catalog."""
    with closing(sqlite3.connect(folder / "skipstone.db")) as catalog:
        [(version,)] = catalog.execute("SELECT format_version FROM lake")
    return json.loads((folder / "skipstone.json").read_text())["format_version"], version


def test_a_read_only_connection_reads_an_old_lake_as_it_is(old):
    before, expected = format_versions(old.lake), old.answers["accounts"]["default"]
    with old.connect("default", read_only=True) as reader:
        for answer in expected["past"] + expected["latest"]:
            old.compare(reader, answer)
        grants = reader.sql("SHOW GRANTS").fetchall()
        assert format_versions(old.lake) == before
        with old.connect("default") as writer:
            assert writer.sql("SHOW GRANTS").fetchall() == grants
        refusal = pytest.raises(skipstone.OperationalError, match="upgraded or restored the lake")
        with nullcontext() if old.is_current else refusal:
            reader.sql("SELECT 1")
    assert format_versions(old.lake) == (FORMAT_VERSION, FORMAT_VERSION)


@pytest.mark.parametrize("name", ["format-1-plain", "format-1-encrypted"])
def test_the_history_of_an_upgraded_lake_does_not_go_unasked(tmp_path, monkeypatch, name):
    old = Unpacked(name, tmp_path)
    MovingClock(monkeypatch).advance(30 * DAY)
    with old.connect("default") as db:
        db.sql("CREATE TABLE new (n INT)")
        db.compact()
        for answer in old.answers["accounts"]["default"]["past"]:
            old.compare(db, answer)


def test_a_file_of_format_1_is_verified_whole(tmp_path):
    old = Unpacked("format-1-plain", tmp_path)
    with old.connect("default", read_only=True) as db:
        path = Path(db.sql("SHOW FILES FROM swept").fetchone()[3])
        path.write_bytes(b"Q" + path.read_bytes()[1:])
        with pytest.raises(skipstone.CorruptionError, match=path.parent.name):
            db.sql("FROM swept")


def test_an_upgrade_that_is_cut_short_is_finished_later(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("the power is gone")

    old = Unpacked("format-1-plain", tmp_path)
    for owner, step, left in [
        (CatalogConnection, "create", (1, 1)),
        (StorageBackend, "replace_marker", (1, FORMAT_VERSION)),
    ]:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="power"):
            patch.setattr(owner, step, fail)
            old.connect("default")
        assert format_versions(old.lake) == left
    with old.connect("default") as db:
        assert db.check() == []
    assert format_versions(old.lake) == (FORMAT_VERSION, FORMAT_VERSION)


@pytest.mark.thorough
def test_an_old_catalog_in_postgres_is_read_and_upgraded(old, postgres):
    url, expected = postgres.new_url(), old.answers["accounts"]["default"]
    move_to_postgres(old.lake / "skipstone.db", url)
    for read_only in (True, False):
        with old.connect("default", catalog=url, read_only=read_only) as db:
            for answer in expected["past"] + expected["latest"]:
                old.compare(db, answer)
            compare_definitions(db, expected | {"refusals": []})
    with old.connect("default", catalog=url) as db:
        for sql in expected["writes"]:
            db.sql(sql)
        for answer in expected["after_writes"]:
            old.compare(db, answer)


def move_to_postgres(file, url):
    """Copy a SQLite catalog into PostgreSQL. Both kinds have the same tables."""
    url, tables = sa.make_url(url).set(drivername="postgresql+psycopg"), sa.MetaData()
    source = sa.create_engine(f"sqlite:///{file}", poolclass=sa.NullPool)
    target = sa.create_engine(url.difference_update_query(["schema"]), poolclass=sa.NullPool)
    with source.connect() as old, target.begin() as new:
        tables.reflect(old)
        new.exec_driver_sql("CREATE SCHEMA {0}; SET search_path = {0}".format(url.query["schema"]))
        for table in tables.sorted_tables:
            for column in table.columns:
                column.type = column.type.as_generic()
            table.create(new)
            if rows := old.execute(table.select()).mappings().all():
                new.execute(table.insert(), rows)
    file.unlink()


@pytest.mark.parametrize("is_upgraded", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_the_format_page_is_enough_to_read_an_old_lake(old, is_upgraded):
    for account in old.answers["accounts"] if is_upgraded else ():
        old.connect(account).close()
    with ExitStack() as stack:
        default = stack.enter_context(closing(Reader(old.lake, old.key and read_key_file(old.key))))
        for account, expected in old.answers["accounts"].items():
            reader = default
            if account != "default":
                reader = stack.enter_context(closing(default.account(account)))
            for answer in expected["past"] + expected["latest"]:
                if "table" in answer:
                    compare_layouts(reader, answer, old.answers["as_text"].format("FROM found"))
            for name, password in expected["passwords"].items():
                query = "SELECT password_hash FROM principals WHERE name = ?"
                [(stored,)] = reader.catalog.execute(query, [name])
                assert passwords.matches(stored, password)


@pytest.mark.thorough
def test_an_old_user_logs_in_and_has_the_same_privileges(old):
    with closing(Server(old.lake, *(["--key", f"file:{old.key}"] if old.key else []))) as server:
        for account, expected in old.answers["accounts"].items():
            for name, password in expected["passwords"].items():
                with server.connect(f"{account}/{name}", password=password) as db:
                    for answer in expected["allowed"]:
                        old.compare(db, answer)
                    for sql in expected["forbidden"]:
                        with pytest.raises(skipstone.AccessError):
                            db.sql(sql)


def compare_layouts(reader, answer, as_text):
    name, version = answer["table"], answer.get("version")
    name = name if "." in name else f"main.{name}"
    names = [column for column, _ in answer["columns"]]
    for copy in [None, *reader.copies(name, version)]:
        found = reader.rows(name, version, copy)
        assert copy or found.columns == names
        places = [names.index(column) for column in found.columns]
        wanted = bag([row[at] for at in places] for row in answer["rows"])
        assert bag(found.query("found", as_text).fetchall()) == wanted, (name, version, copy)
