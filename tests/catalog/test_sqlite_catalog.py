"""A catalog in SQLite keeps its commits, whatever happens to its files, or says what is lost."""

import fcntl
import json
import os
import random
import re
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest
from seeds import seeds

import skipstone
from skipstone import CorruptionError, OperationalError
from skipstone.catalog.db import schema
from skipstone.catalog.db.sqlite import host_claim
from skipstone.common import system

pytestmark = [
    pytest.mark.plain_folder,
    pytest.mark.skipif(not hasattr(fcntl, "F_OFD_SETLK"), reason="needs Linux's locks"),
]

COMMITS = 12


def count(lake):
    with skipstone.connect(lake) as db:
        return db.sql("SELECT count(*) FROM t").fetchone()[0]


def in_sqlites_shell(lake, sql):
    """Run SQL on the catalog from another process, which opens and closes it."""
    script = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).execute(sys.argv[2])"
    subprocess.run([sys.executable, "-S", "-c", script, lake / "skipstone.db", sql], check=True)


def test_a_program_may_copy_its_own_lake(db, lake, tmp_path):
    db.sql("CREATE TABLE t (n INT)")
    for n in range(1, 4):
        shutil.copytree(lake, tmp_path / f"before{n}")
        in_sqlites_shell(lake, "SELECT * FROM lake")
        db.sql("INSERT INTO t VALUES (?)", [n])
    shutil.copytree(lake, tmp_path / "after")
    copies = ["before1", "before2", "before3", "after"]
    assert [count(tmp_path / each) for each in copies] == [0, 1, 2, 3]


def test_a_read_that_has_lost_sqlites_locks_keeps_its_version(db, lake):
    db.sql("CREATE TABLE t (n INT)")
    database = db._backend.connection_state.lake.catalog.database
    with skipstone.connect(lake) as writer, database.reading() as connection:
        assert connection.has_tables()
        writer.sql("INSERT INTO t VALUES (1)")
        (lake / "skipstone.db-shm").read_bytes()
        in_sqlites_shell(lake, "PRAGMA wal_checkpoint")
        assert connection.run(schema.log.select()) == []


def test_the_last_connection_leaves_only_the_catalog(lake):
    with skipstone.connect(lake) as one, skipstone.connect(lake):
        one.sql("CREATE TABLE t (n INT)")
    script = f"import skipstone; (db := skipstone.connect({str(lake)!r})).sql('FROM t')"
    subprocess.run([sys.executable, "-c", script], check=True)  # it does not close
    assert sorted(os.listdir(lake)) == ["skipstone.db", "skipstone.db-reserve", "skipstone.json"]


@pytest.mark.parametrize(
    "endings", [["-wal"], ["-shm"], ["-wal", "-shm"], [""], ["", "-wal", "-shm"]]
)
def test_no_commit_goes_to_a_file_that_was_deleted(db, lake, tmp_path, endings):
    db.sql("CREATE TABLE t (n INT); INSERT INTO t VALUES (1)")
    with closing(sqlite3.connect(lake / "skipstone.db")) as catalog:
        catalog.execute("VACUUM INTO ?", [str(tmp_path / "backup")])
    for ending in endings:
        (lake / f"skipstone.db{ending}").unlink()
    if "" in endings:
        shutil.copy(tmp_path / "backup", lake / "skipstone.db")
    with pytest.raises(OperationalError, match="replaced or deleted while it was open"):
        db.sql("INSERT INTO t VALUES (2)")
    if len(endings) == 3:  # a proper restore, whose new log the old connection must leave alone
        with skipstone.connect(lake) as new:
            new.sql("INSERT INTO t VALUES (3)")
            db.close()
            assert count(lake) == 2


def test_a_new_connection_does_not_start_a_second_wal_index(db, lake):
    (lake / "skipstone.db-shm").unlink()
    with pytest.raises(OperationalError, match="Close every connection"):
        skipstone.connect(lake)


class Crashed:
    """The files of a catalog whose writer was killed.

    `ends` has the offset in SQLite's write-ahead log at which each commit's frames end.
    """

    def __init__(self, lake):
        self.lake, self.log = lake, lake / "skipstone.db-wal"
        with skipstone.connect(lake) as db:
            db.sql("CREATE TABLE t (n INT)")
        with skipstone.connect(lake) as db:
            self.ends, self.indexes = [], []
            for n in range(COMMITS):
                db.sql("INSERT INTO t VALUES (?)", [n])
                self.ends.append(self.log.stat().st_size)
                self.indexes.append((lake / "skipstone.db-shm").read_bytes())
            self.database, self.frames = (lake / "skipstone.db").read_bytes(), self.log.read_bytes()

    def put_back(self, frames, index):
        (self.lake / "skipstone.db").write_bytes(self.database)
        self.log.write_bytes(frames)
        (self.lake / "skipstone.db-shm").write_bytes(index)

    def flipped(self, at, bit=0):
        frames = bytearray(self.frames)
        frames[at] ^= 1 << bit
        return frames


@pytest.fixture
def crashed(lake):
    return Crashed(lake)


@pytest.mark.parametrize("seed", seeds(3))
def test_a_flipped_bit_in_the_wal_is_reported(crashed, lake, seed):
    rng, last_frame = random.Random(seed), crashed.ends[-1] - 4096 - 24
    headers = [*range(0, 56, 4), *range(last_frame, last_frame + 24, 4)]
    places = [at + rng.randrange(4) for at in headers] + rng.sample(range(crashed.ends[-1]), 10)
    for at in places:
        crashed.put_back(frames := crashed.flipped(at, rng.randrange(8)), crashed.indexes[-1])
        with pytest.raises(CorruptionError, match=r"skipstone\.db-wal.* is damaged"):
            skipstone.connect(lake, read_only=at % 2 == 0)
        assert crashed.log.read_bytes() == frames


def test_the_advice_for_a_damaged_wal_keeps_the_earlier_commits(crashed, lake):
    crashed.put_back(crashed.flipped(crashed.ends[4] + 100), index=b"")  # as after a loss of power
    with pytest.raises(CorruptionError) as caught:
        skipstone.connect(lake)
    size, index = re.search(r'to (\d+) bytes, delete "(.*?)"', str(caught.value)).groups()
    os.truncate(crashed.log, int(size))
    os.unlink(index)
    assert count(lake) == 5


def test_a_wal_that_is_truncated_zeroed_or_missing_is_reported(crashed, lake):
    kept = crashed.frames[: crashed.ends[-2]]
    for frames in (crashed.frames[:-100], kept.ljust(len(crashed.frames), b"\0"), None):
        crashed.put_back(frames or b"", crashed.indexes[-1])
        if frames is None:
            crashed.log.unlink()
        with pytest.raises(CorruptionError, match=r"skipstone\.db-wal"):
            skipstone.connect(lake)


def test_a_commit_that_was_cut_short_is_no_damage(crashed, lake):
    for frames, index in [
        (crashed.frames[:-100], crashed.indexes[-2]),
        (crashed.flipped(crashed.ends[-2] + 100), crashed.indexes[3]),  # written out of order
        (crashed.frames[: crashed.ends[-2]], crashed.indexes[-1]),  # copied before its index
    ]:
        crashed.put_back(frames, index)
        assert count(lake) == COMMITS - 1


@pytest.fixture
def killed(lake):
    """The write-ahead log of a catalog whose writer was killed, with its index left as it was."""
    script = f"""import os, skipstone
db = skipstone.connect({str(lake)!r})
db.sql("CREATE TABLE t (n INT)")
for n in range({COMMITS}):
    print(os.path.getsize({str(lake / "skipstone.db-wal")!r}), flush=True)
    db.sql("INSERT INTO t VALUES (?)", [n])
os._exit(0)"""
    ends = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    try:
        os.getxattr(lake / "skipstone.db-shm", "user.skipstone.origin")
    except OSError:
        pytest.skip("the file system has no extended attributes")
    return lake / "skipstone.db-wal", list(map(int, ends.split()))


def test_a_wal_that_was_not_moved_must_have_all_that_its_index_records(killed, lake, tmp_path):
    (log, ends), another = killed, Crashed(tmp_path / "another").frames
    skipstone.connect(lake, read_only=True).close()  # which must leave the evidence
    frames = log.read_bytes()
    for wrong in (another, *(frames[:size] for size in (0, 32, ends[3], ends[-1]))):
        log.write_bytes(wrong)
        with pytest.raises(CorruptionError, match=r"skipstone\.db-wal"):
            skipstone.connect(lake)
    log.write_bytes(frames)
    assert count(lake) == COMMITS


def test_the_frames_of_writers_that_were_killed_in_a_commit_are_no_damage(killed, lake):
    log, ends = killed
    frames = log.read_bytes()
    log.write_bytes(frames + frames[ends[1] : ends[4]])
    assert count(lake) == COMMITS


def test_a_program_may_keep_a_connection_of_its_own_to_the_catalog(lake, tmp_path):
    """SQLite shares one index among all of a process's connections."""
    with skipstone.connect(lake) as db:
        db.sql("CREATE TABLE t (n INT)")
        own = sqlite3.connect(lake / "skipstone.db")
        own.execute("SELECT * FROM lake").fetchall()
    with closing(own):
        in_sqlites_shell(lake, "SELECT * FROM lake")
        with skipstone.connect(lake) as db:
            db.sql("INSERT INTO t VALUES (1)")
            shutil.copytree(lake, tmp_path / "copy")
    assert count(tmp_path / "copy") == count(lake) == 1
    wait_until_closed(lake)


def test_closing_keeps_the_snapshot_of_the_programs_own_sqlite_connection(db, lake):
    db.sql("CREATE TABLE t (n INT)")
    with closing(sqlite3.connect(lake / "skipstone.db")) as own:
        own.execute("BEGIN").execute("SELECT * FROM lake").fetchall()
        skipstone.connect(lake).close()
        db.sql("INSERT INTO t VALUES (1)")
        in_sqlites_shell(lake, "PRAGMA wal_checkpoint")
        assert own.execute("SELECT count(*) FROM log").fetchall() == [(0,)]


def wait_until_closed(lake):
    for _ in range(3000):
        if not (lake / "skipstone.db-host").exists():
            return
        time.sleep(0.01)
    raise AssertionError(os.listdir(lake))


def write_and_crash(lake):
    script = "import os, sys, skipstone; (db := skipstone.connect(sys.argv[1])).sql(sys.argv[2])"
    command = [sys.executable, "-c", f"{script}; os._exit(0)", lake, "INSERT INTO t VALUES (1)"]
    subprocess.run(command, check=True)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_locks_stay_through_a_fork(db, lake):
    db.sql("CREATE TABLE t (n INT)")
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    with closing(sqlite3.connect(lake / "skipstone.db")) as own:
        own.execute("SELECT * FROM lake").fetchall()
        (lake / "skipstone.db").read_bytes()  # which drops its lock
        in_sqlites_shell(lake, "SELECT * FROM lake")
        write_and_crash(lake)
    assert db.sql("FROM t").fetchall() == [(1,)]


def test_a_stale_wal_index_of_the_programs_own_connection_is_not_used(lake):
    with skipstone.connect(lake) as db:
        db.sql("CREATE TABLE t (n INT)")
    with closing(sqlite3.connect(lake / "skipstone.db")) as own:
        own.execute("SELECT * FROM lake").fetchall()
        (lake / "skipstone.db").read_bytes()  # which drops its lock
        in_sqlites_shell(lake, "SELECT * FROM lake")
        write_and_crash(lake)
        with pytest.raises(OperationalError, match="connection of its own"):
            skipstone.connect(lake)
    wait_until_closed(lake)
    assert count(lake) == 1


def become(monkeypatch, name, boot, is_remote=True):
    """Make this process seem to run on the named host, with the lake on a network file system."""
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("", name, "", "", "")))
    monkeypatch.setattr(host_claim, "boot_id", lambda: boot)
    monkeypatch.setattr(host_claim, "is_on_a_network", lambda _: is_remote)


@pytest.mark.parametrize("remote", ["a", "b", "ab"])
def test_one_host_at_a_time_opens_a_catalog_on_a_network(lake, monkeypatch, remote):
    become(monkeypatch, "a", "1", "a" in remote)
    with skipstone.connect(lake) as db:
        db.sql("CREATE TABLE t AS SELECT 1")
        assert count(lake) == 1
        become(monkeypatch, "b", "2", "b" in remote)
        for read_only in (False, True):
            with pytest.raises(OperationalError, match=r"network file system.*PostgreSQL"):
                skipstone.connect(lake, read_only=read_only)
    skipstone.connect(lake, read_only=True).close()
    become(monkeypatch, "a", "1", "a" in remote)
    assert count(lake) == 1


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_host_that_has_crashed_gets_its_catalog_back(lake, tmp_path, monkeypatch, is_remote):
    """On a local disk so does any other, such as a new container."""
    become(monkeypatch, "a", "1", is_remote)
    with skipstone.connect(lake) as db:
        db.sql("CREATE TABLE t AS SELECT 1")
        shutil.copytree(lake, tmp_path / "left")
        become(monkeypatch, "a", "2")
        with pytest.raises(OperationalError, match='the host "a"'):  # it is only a namesake
            skipstone.connect(lake)
    become(monkeypatch, "a" if is_remote else "b", "2", is_remote)
    assert count(tmp_path / "left") == 1


def test_a_copy_of_an_open_lake_opens_on_any_host(db, lake, tmp_path, monkeypatch):
    db.sql("CREATE TABLE t AS SELECT 1")
    monkeypatch.setattr(host_claim, "_SAME_TIME_SECONDS", -1)  # as if it were copied later
    shutil.copytree(lake, tmp_path / "copy")
    become(monkeypatch, "b", "2")
    assert count(tmp_path / "copy") == 1
    with pytest.raises(OperationalError, match="network file system"):
        skipstone.connect(lake)


@pytest.mark.parametrize(("kind", "is_shared"), [("nfs4", 1), ("fuse.sshfs", 1), ("tmpfs", 0)])
def test_a_network_file_system_is_known_by_its_mount(lake, tmp_path, monkeypatch, kind, is_shared):
    minor = os.minor(tmp_path.stat().st_dev)
    (tmp_path / "mounts").write_text(
        f"24 1 0:{minor + 1} / /other rw - cifs //b/share rw\n"
        f"25 1 0:{minor} / /my\\040lakes rw shared:7 - {kind} a:/lakes rw\n"
    )
    monkeypatch.setattr(system, "_MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(os, "major", lambda _: 0)
    with skipstone.connect(lake) as db:
        assert json.loads((lake / "skipstone.db-host").read_text())["is_on_a_network"] == is_shared
        db.sql("CREATE TABLE t (n INT)")
    assert not (lake / "skipstone.db-host").exists()
