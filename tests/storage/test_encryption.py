"""An encrypted lake shows nothing without its key, notices changes, and can change its keys."""

import itertools
import os
import stat
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
from oracle import Twins

import skipstone
from skipstone.maintain import rekey
from skipstone.store.crypto.encryption import DecryptingReader
from skipstone.store.staged_store import StagedStore

DIGEST = "SELECT count(*), sum(hash(i, s)) FROM "


@pytest.fixture
def db(lake, root_key):
    with skipstone.connect(lake, key=root_key) as db:
        db.sql("""CREATE TABLE t WITH (file_rows = 10000) AS
                  SELECT i, md5(i::VARCHAR) AS s FROM range(20000) r(i)""")
        yield db


def contents(lake):
    return {path: path.read_bytes() for path in lake.rglob("*") if path.is_file()}


def keys(db, state):
    return {row[2] for row in db.sql("SHOW KEYS") if row[3] == state}


def keygen(path):
    command = [sys.executable, "-m", "skipstone", "keygen", path]
    return subprocess.run(command, capture_output=True, text=True)


def test_keygen_is_for_the_owner_and_replaces_nothing(tmp_path):
    path = tmp_path / "new.key"
    assert keygen(path).returncode == 0
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    key, again = path.read_bytes(), keygen(path)
    assert (again.returncode, "exists" in again.stderr, path.read_bytes()) == (1, True, key)


def test_a_wrong_key_is_refused_and_nothing_is_written(db, lake, root_key, tmp_path, save):
    db.close()
    before, secret = contents(lake), Path(root_key[5:]).read_text().strip()
    for key, message in [
        (None, "is encrypted. Give its key"),
        (f"file:{save('A' * 43 + '=', 'other.key')}", "not this lake's root key"),
        (f"file:{save('password', 'short.key')}", "not a key file"),
        (f"file:{tmp_path}/absent.key", "absent.key"),
        (secret, "file:PATH"),
        ("", "file:PATH"),
    ]:
        with pytest.raises(skipstone.Error, match=message) as caught:
            skipstone.connect(lake, key=key)
        assert secret not in "".join(traceback.format_exception(caught.value))
    assert contents(lake) == before
    as_windows_saves_it = save(f"\ufeff{secret}\r\n", "windows.key")
    skipstone.connect(lake, key=f"file:{as_windows_saves_it}").close()


def test_an_unencrypted_lake_takes_no_key(tmp_path, root_key):
    with skipstone.connect(tmp_path / "plain") as db:
        for sql in ("SHOW KEYS", "ROTATE KEYS", "REKEY"):
            with pytest.raises(skipstone.ProgrammingError, match="not encrypted"):
                db.sql(sql)
    with pytest.raises(skipstone.AccessError, match="not encrypted"):
        skipstone.connect(tmp_path / "plain", key=root_key)


def test_publishing_is_refused(db):
    with pytest.raises(skipstone.NotSupportedError, match="encrypted"):
        db.sql("PUBLISH TABLE t AS ICEBERG")


BLOCK = (32 << 10) + 16
DAMAGES = {
    "changed": lambda data, other: data[:70000] + bytes([data[70000] ^ 1]) + data[70001:],
    "changed at its end": lambda data, other: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "cut": lambda data, other: data[:-BLOCK],
    "emptied": lambda data, other: b"",
    "swapped": lambda data, other: other,
    "reordered": lambda data, _: data[BLOCK : 2 * BLOCK] + data[:BLOCK] + data[2 * BLOCK :],
    "spliced": lambda data, other: other[:BLOCK] + data[BLOCK:],
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_file_that_is_not_as_it_was_written(db, lake, root_key, damage):
    db.sql("CREATE TABLE u AS SELECT md5(i::VARCHAR) AS s FROM range(9000) r(i)")
    db.sql("CREATE TABLE twin AS SELECT md5(i::VARCHAR) AS s FROM range(9000) r(i)")
    path, other = (Path(db.sql(f"SHOW FILES FROM {name}").fetchone()[3]) for name in ("u", "twin"))
    path.write_bytes(DAMAGES[damage](path.read_bytes(), other.read_bytes()))
    with skipstone.connect(lake, key=root_key) as db:
        with pytest.raises(skipstone.CorruptionError, match=path.parent.name):
            db.sql("FROM u").fetchall()
        assert str(path) in str(db.check())
        assert len(db.sql("FROM twin").fetchall()) == 9000


def test_rekey_covers_history_and_clones_and_destroys_the_old_keys(db, lake, root_key):
    db.sql("""CREATE INDEX by_s ON t (s); CREATE INDEX b ON t (s) AS 'bloom';
              CREATE TABLE c CLONE t;
              CREATE MATERIALIZED VIEW v AS SELECT i % 3 AS g, count(*) AS n FROM t GROUP BY 1;
              DELETE FROM t WHERE i < 5; INSERT INTO t VALUES (-1, 'x'); OPTIMIZE t;
              CREATE TABLE gone AS FROM t; DROP TABLE gone; INSERT INTO c VALUES (-2, 'y')""")
    queries = [DIGEST + each for each in ("t", "c", "t AT (VERSION => 1)", "t WHERE s > 'f'")]
    expected = [db.sql(query).fetchall() for query in queries]
    old, before, version = keys(db, "active"), contents(lake / "data"), db.version
    db.sql("ROTATE KEYS")
    assert (keys(db, "retired"), contents(lake / "data")) == (old, before)
    with skipstone.connect(lake, key=root_key) as other:
        other.sql(queries[0])
        assert db.sql("REKEY").fetchone()[0] == len(before)
        assert (keys(db, "retired"), keys(db, "active") & old) == (set(), set())
        assert all(data[:64] != before[path][:64] for path, data in contents(lake / "data").items())
        for each in (db, other, cold := skipstone.connect(lake, key=root_key)):
            assert [each.sql(query).fetchall() for query in queries] == expected
        assert (db.sql("REKEY").fetchone()[0], db.version) == (0, version)
        assert cold.sql(f"UNDROP TABLE gone; {DIGEST} gone").fetchall() == expected[0]
        assert cold.check() == []
        cold.close()


def test_the_keys_of_one_table(db):
    files = len(db.sql("SHOW FILES FROM t").fetchall())
    db.sql("CREATE TABLE c CLONE t; CREATE TABLE u AS FROM t; ROTATE KEYS FOR t")
    assert [row[1] for row in db.sql("SHOW KEYS") if row[3] == "retired"] == ["t"]
    assert db.sql("REKEY t").fetchone()[::2] == (files, 1)
    db.sql("DROP TABLE t; VACUUM RETAIN 0 SECONDS")
    assert db.sql(DIGEST + "c").fetchall() == db.sql(DIGEST + "u").fetchall()
    assert db.check() == []


def test_rekey_goes_on_where_it_stopped(db, lake, root_key, monkeypatch):
    expected = db.sql(DIGEST + "t").fetchall()
    stop_a_rekey(db, monkeypatch, "ROTATE KEYS; REKEY")
    with skipstone.connect(lake, key=root_key) as other:
        assert other.sql(DIGEST + "t").fetchall() == expected
        assert other.sql("REKEY").fetchone()[0] == len(contents(lake / "data")) - 1
        assert (keys(other, "retired"), other.check()) == (set(), [])


def stop_a_rekey(db, monkeypatch, sql):
    reencrypt, done = StagedStore.reencrypt, []

    def once(store, *arguments):
        if done:
            raise KeyboardInterrupt
        done.append(reencrypt(store, *arguments))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StagedStore, "reencrypt", once)
        db.sql(sql)


@pytest.mark.parametrize(
    ("stopped", "then", "table"),
    [
        ("DROP TABLE t; VACUUM RETAIN 0 SECONDS; ROTATE KEYS; REKEY", "VACUUM", "c"),
        ("REKEY c", "DROP TABLE c; VACUUM RETAIN 0 SECONDS", "t"),
        ("REKEY c", "ROTATE KEYS FOR c; REKEY", "t"),
        ("ROTATE KEYS; REKEY", "ROTATE KEYS; REKEY; VACUUM", "t"),
    ],
)
def test_a_stopped_rekey_keeps_its_key(db, lake, root_key, monkeypatch, stopped, then, table):
    expected = db.sql(f"CREATE TABLE c CLONE t; {DIGEST} t").fetchall()
    stop_a_rekey(db, monkeypatch, stopped)
    db.sql(then)
    later = time.time_ns() + 7200 * 10**9
    for sql in ("SELECT 1", "ROTATE KEYS; REKEY"):
        with skipstone.connect(lake, key=root_key) as cold:
            assert cold.sql(f"{sql}; {DIGEST} {table}").fetchall() == expected
        monkeypatch.setattr(time, "time_ns", lambda: later)
    assert (keys(db, "retired"), db.check()) == (set(), [])


@pytest.mark.parametrize("hours", [0, 2])
@pytest.mark.parametrize("file", [0, 1])
def test_a_paused_rekey_that_is_overtaken_harms_nothing(
    s3_lake, root_key, monkeypatch, hours, file
):
    reencrypt, files, time_ns = StagedStore.reencrypt, itertools.count(), time.time_ns

    def paused(store, path, size, key, at_last):
        def overtake():
            monkeypatch.setattr(StagedStore, "reencrypt", reencrypt)
            monkeypatch.setattr(time, "time_ns", lambda: time_ns() + hours * 3600 * 10**9)
            with s3_lake.connect_cold(key=root_key) as other:
                other.sql("ROTATE KEYS; REKEY; VACUUM")
            at_last()

        return reencrypt(store, path, size, key, overtake if next(files) == file else at_last)

    monkeypatch.setattr(rekey, "lease", lambda *_: nullcontext())  # as if it had run out
    with s3_lake.connect(key=root_key) as db:
        db.sql("CREATE TABLE t WITH (file_rows = 3000) AS SELECT i, 1 AS s FROM range(9000) r(i)")
        expected = db.sql(f"ROTATE KEYS; {DIGEST} t").fetchall()
        monkeypatch.setattr(StagedStore, "reencrypt", paused)
        db.sql("REKEY")
        assert StagedStore.reencrypt is reencrypt
    for sql in ("VACUUM", "REKEY"):
        with s3_lake.connect_cold(key=root_key) as cold:
            assert cold.sql(f"{sql}; {DIGEST} t").fetchall() == expected
            retired = keys(cold, "retired")
    assert retired == set()


def test_a_damaged_file_holds_up_no_other_table(db):
    db.sql("CREATE TABLE u AS FROM t; ROTATE KEYS")
    Path(db.sql("SHOW FILES FROM t").fetchone()[3]).write_bytes(b"x" * 500)
    with pytest.raises(skipstone.CorruptionError):
        db.sql("REKEY")
    assert {row[1] for row in db.sql("SHOW KEYS") if row[3] == "retired"} == {"default", "t"}


def test_the_history_of_queries_outlasts_a_rotation(db, lake, root_key):
    for _ in range(2):
        with skipstone.connect(lake, key=root_key) as other:
            other.sql("ROTATE KEYS; SELECT max(s) FROM t WHERE i = 5")
    shown = db.sql("SHOW QUERIES").to_arrow_table().to_pylist()
    assert [row["count"] for row in shown if "max(s)" in str(row).lower()] == [2]


def test_ctrl_c_inside_a_read_is_ctrl_c(db, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(DecryptingReader, "read", interrupted)
    with pytest.raises(KeyboardInterrupt):
        db.sql(DIGEST + "t WHERE i % 2 = 0")


def test_rekey_is_online(db, lake, root_key):
    def rekey_often():
        with skipstone.connect(lake, key=root_key) as other:
            for _ in range(15):
                other.sql("ROTATE KEYS; REKEY")

    twins = Twins(db)
    twins.run("CREATE TABLE u AS FROM range(3000) r(i)")
    with ThreadPoolExecutor(1) as pool:
        rekeying = pool.submit(rekey_often)
        while not rekeying.done():
            twins.run("INSERT INTO u VALUES (7); DELETE FROM u WHERE i = 7")
            twins.run("INSERT INTO u FROM range(3000)")
            with skipstone.connect(lake, key=root_key) as cold:
                query = "SELECT sum(hash(i)) FROM u"
                assert cold.sql(query).fetchall() == twins.duck.sql(query).fetchall()
        rekeying.result()
    assert db.check() == []


def test_maintenance_rotates_after_30_days(db, monkeypatch):
    first, now = keys(db, "active"), time.time_ns()
    for days, retired in ((29, set()), (31, first)):
        monkeypatch.setattr(time, "time_ns", lambda days=days: now + days * 86400 * 10**9)
        db.sql("OPTIMIZE")
        assert keys(db, "retired") == retired
        assert round(max(row[-1] for row in db.sql("SHOW KEYS"))) == days


def test_the_root_key_moves_to_kms_and_no_data_is_touched(db, lake, root_key, moto):
    kms, other = (f"aws-kms:{moto.kms.create_key()['KeyMetadata']['Arn']}" for _ in range(2))
    options = {"storage_options": moto.options() | {"kms_endpoint": moto.url}}
    before, expected = contents(lake / "data"), db.sql(DIGEST + "t").fetchall()
    with skipstone.connect(lake, key=root_key, **options) as admin:
        with pytest.raises(skipstone.AccessError, match="NotFoundException"):
            admin.sql("ROTATE ROOT KEY TO 'aws-kms:alias/absent'")
        admin.sql(f"ROTATE ROOT KEY TO '{kms}'")
    with pytest.raises(skipstone.AccessError, match="root key"):
        db.sql("ROTATE KEYS")
    for wrong in (root_key, other):
        with pytest.raises(skipstone.AccessError):
            skipstone.connect(lake, key=wrong, **options)
    with skipstone.connect(lake, key=kms, **options) as db:
        assert (db.sql(DIGEST + "t").fetchall(), contents(lake / "data")) == (expected, before)


def test_the_command_line_takes_the_key(db, lake, root_key):
    command = [sys.executable, "-m", "skipstone", "sql", lake, "SELECT count(*) FROM t"]
    for arguments, variables in ((["--key", root_key], {}), ([], {"SKIPSTONE_KEY": root_key})):
        output = subprocess.check_output([*command, *arguments], env=os.environ | variables)
        assert b"20000" in output
