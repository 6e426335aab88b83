"""A forked child can use a connection of its own, and can do no harm to its parent's."""

import gc
import json
import multiprocessing
import subprocess
import sys
import threading
from functools import partial

import pytest

import skipstone
from skipstone import InterfaceError

pytestmark = [
    pytest.mark.plain_folder,
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]

forking = multiprocessing.get_context("fork")


def start(work, *arguments):
    child = forking.Process(target=work, args=arguments, daemon=True)
    child.start()
    return child


def finish(child):
    child.join(60)
    status = child.exitcode
    child.kill()
    assert status == 0


@pytest.fixture(params=["plain", pytest.param("postgres,key", marks=pytest.mark.thorough)])
def options(request, lake, root_key):
    if request.param == "plain":
        return {"location": str(lake)}
    catalog = request.getfixturevalue("postgres").new_url()
    return {"location": str(lake), "catalog": catalog, "key": root_key}


def test_a_childs_commits_outlive_its_parents_connection(options):
    has_written, is_closed = forking.Event(), forking.Event()

    def write():
        own = skipstone.connect(**options)
        for n in range(5):
            own.sql("INSERT INTO t FROM range(?)", [3000 if n % 2 else 1])
            has_written.set()
            is_closed.wait()

    with skipstone.connect(**options) as db:
        db.sql("CREATE TABLE t AS FROM range(3000); FROM t")
        child = start(write)
        assert has_written.wait(60)
        db.sql("INSERT INTO t VALUES (0)")
    is_closed.set()
    finish(child)
    with skipstone.connect(**options) as db:
        assert (db.sql("SELECT count(*) FROM t").fetchone(), db.check()) == ((9004,), [])


def test_forks_beside_threads_that_keep_writing(db, lake):
    db.sql("CREATE TABLE t (n INT)")
    is_done, written = threading.Event(), []

    def keep_writing():
        while not is_done.is_set():
            written.append(db.sql("INSERT INTO t VALUES (0)").rowcount)

    def write():
        with skipstone.connect(lake) as own:
            own.sql("INSERT INTO t VALUES (1)")

    threads = [threading.Thread(target=keep_writing) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(3):
            finish(start(write))
    finally:
        is_done.set()
        for thread in threads:
            thread.join()
    assert db.sql("SELECT count(*), sum(n) FROM t").fetchone() == (len(written) + 3, 3)


def use_what_was_inherited(db, cursor, results):
    uses = [
        lambda: db.sql("SELECT 1"), lambda: db.write("t", [{"n": 1}]), lambda: db.version,
        db.commit, db.rollback, db.check, db.compact, db.cursor, db.interrupt,
        lambda: cursor.execute("SELECT 1"), *(each.fetchall for each in results),
    ]  # fmt: skip
    for use in uses:
        with pytest.raises(InterfaceError, match="fork"):
            use()
    cursor.close()
    db.close()


@pytest.mark.parametrize("is_remote", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_an_inherited_connection_raises_at_once(request, is_remote):
    db = (
        request.getfixturevalue("account").connect() if is_remote else request.getfixturevalue("db")
    )
    cursor = db.cursor().execute("CREATE TABLE t (n INT); BEGIN; INSERT INTO t FROM range(5000)")
    results = [db.sql("SELECT INTERVAL 1 DAY"), db.sql("FROM range(20000000)")]
    finish(start(use_what_was_inherited, db, cursor, results))
    cursor.execute("COMMIT")
    assert db.sql("SELECT count(*) FROM t").fetchone() == (5000,)
    assert results[1].to_arrow_table().num_rows == 20_000_000


def test_a_child_may_drop_whatever_closed_connections_have_left(lake):
    def collect():
        results.clear()
        gc.collect()

    gc.disable()
    try:
        with skipstone.connect(lake) as db:
            db.sql("CREATE TABLE t AS SELECT 1 AS n; UPDATE t SET n = 2; FROM t")
        with skipstone.connect(lake) as db:
            results = [db.sql("FROM t"), db.sql("FROM range(20000000)").to_arrow_reader()]
        del db
        finish(start(collect))
    finally:
        gc.enable()


ENDING_CHILD = """
import json, os, sys, threading, skipstone

def begin_and_wait():
    db.sql("BEGIN; INSERT INTO t FROM range(5000)")
    has_begun.set(), may_commit.wait(), db.commit()

has_begun, may_commit = threading.Event(), threading.Event()
with skipstone.connect(**json.loads(sys.argv[1]), memory_limit="32MB", threads=2) as db:
    db.sql("CREATE TABLE t (n INT); CREATE TEMP TABLE spilled AS FROM range(8000000) r(n)")
    (thread := threading.Thread(target=begin_and_wait)).start()
    has_begun.wait()
    with db.transaction():
        db.sql("INSERT INTO t FROM range(5000)")
        if os.fork() == 0:
            sys.exit()
        status = os.wait()[1]
    may_commit.set(), thread.join()
    totals = "SELECT (SELECT count(*) FROM t), sum(n) FROM spilled"
    print(status, *db.sql(totals).fetchone(), db.check())
"""


def test_a_child_that_ends_leaves_its_parents_files(options):
    """It unwinds the parent's `with` blocks, runs its exit handlers, and destroys its objects."""
    command = [sys.executable, "-W", "ignore", "-c", ENDING_CHILD, json.dumps(options)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == (f"0 10000 {sum(range(8000000))} []\n", "")


@pytest.mark.thorough
def test_a_client_that_would_hang_in_a_fork_raises(moto, account, tmp_path):
    def refused(connect):
        with pytest.raises(skipstone.OperationalError, match="spawn"):
            connect()

    place = f"s3://{moto.new_bucket()}/lake"
    options = {"catalog": f"sqlite:///{tmp_path}/lake.db", "storage_options": moto.options()}
    for connect in (partial(skipstone.connect, place, **options), account.connect):
        with connect():
            finish(start(refused, connect))


def test_a_child_that_was_forked_within_a_commit_says_so(db, lake):
    """Only code that runs in the committing thread can do that, such as a signal handler."""
    may_end = forking.Event()

    def connect():
        with pytest.raises(skipstone.OperationalError, match="forked during a transaction"):
            skipstone.connect(lake)
        may_end.wait()

    with db._backend.connection_state.lake.catalog.database.writing():
        child = start(connect)
    db.sql("CREATE TABLE t (n INT)")
    may_end.set()
    finish(child)
