"""A program that moves money between two tables until it is killed.

`python bank_writer.py LAKE` forks a writer for each number on standard input, and prints "pid N".
Forking lets a new writer start without importing anything. A writer prints "done ID" for each
transfer that has committed. Between transfers it also forks, copies the lake's folder, runs
maintenance, and opens and closes other connections.

BANK_WRITER_OPTIONS may hold further arguments for `connect`, as JSON. In it, `{number}` stands for
the writer's number. Tests drive this program through bank_harness.py.
"""

import gc
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute

import skipstone
from skipstone.maintain.compaction import policy
from skipstone.write import row_writer as new_rows

ACCOUNTS, START = 20, 1000
SUMMED = """PRIMARY KEY (id) PARTITIONED BY (branch)
            WITH (merge_engine = 'aggregation', 'fields.n.aggregate-function' = 'sum')"""


def open_bank(db):
    """Create the tables. `checking` is changed by UPDATE, and `savings` by summing upserts."""
    rows = f"SELECT i AS id, {START} AS n, i % 2 AS branch, '' AS memo FROM range({ACCOUNTS}) r(i)"
    for table, arrangement in {"checking": "", "savings": SUMMED}.items():
        db.sql(f"CREATE TABLE {table} {arrangement} AS {rows}")
        db.sql(f"CREATE INDEX by_n ON {table} (n)")
    db.sql("CREATE TABLE transfers (id BIGINT, source INT, target INT, amount INT)")


def transfer(db, rng, id_):
    """Make one random transfer, and report it once it has committed. A conflict skips it."""
    source, target, amount = rng.randrange(ACCOUNTS), rng.randrange(ACCOUNTS), rng.randint(1, 9)
    with suppress(skipstone.ConflictError):
        with db.transaction():
            db.sql("UPDATE checking SET n = n - ? WHERE id = ?", [amount, source])
            memo = "x" * rng.choice([0, new_rows.ENTRY_BYTES])  # a large log entry is a file
            db.sql("INSERT INTO savings VALUES (?, ?, NULL, ?)", [target, amount, memo])
            db.sql("INSERT INTO transfers VALUES (?, ?, ?, ?)", [id_, source, target, amount])
        os.write(1, b"done %d\n" % id_)


def copy_folder(lake, options):
    with tempfile.TemporaryDirectory(dir=os.path.dirname(lake)) as backup, suppress(shutil.Error):
        shutil.copytree(lake, backup, dirs_exist_ok=True)


def fork(lake, options):
    """Fork a child that makes a transfer on its own connection, and then exits normally."""
    if (child := os.fork()) == 0:
        with skipstone.connect(lake, **options) as own:
            transfer(own, random.Random(), -random.getrandbits(62))
        gc.collect()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0


def read_on_another_connection(lake, options):
    with skipstone.connect(lake, **options) as other, suppress(skipstone.ConflictError):
        assert other.sql("SELECT count(*) FROM checking").fetchone() == (ACCOUNTS,)


def keep_reading_the_catalog(lake):
    """Open and close the catalog's files forever.

    Each close drops the process's POSIX locks on that file, also within a transaction.
    """
    while True:
        for path in Path(lake).glob("skipstone.db*"):
            with suppress(FileNotFoundError):
                path.open("rb").close()
        time.sleep(0.002)


def work(lake, number):
    """Run one writer. Its transfers have the ids from `number` million on."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    rng = random.Random(number)
    # A short log, so that many kills fall into a flush or a merge.
    policy.THRESHOLDS = policy.CompactionThresholds(log_entries=8)
    given = os.environ.get("BANK_WRITER_OPTIONS", "{}").replace("{number}", str(number))
    db = skipstone.connect(lake, **(options := json.loads(given) | {"threads": 1}))
    threading.Thread(target=keep_reading_the_catalog, args=[lake], daemon=True).start()
    for id_ in range(number * 10**6, (number + 1) * 10**6):
        transfer(db, rng, id_)
        if rng.random() < 0.2 and os.path.isdir(lake):
            rng.choice([copy_folder, fork, read_on_another_connection])(lake, options)
        if rng.random() < 0.03:
            with suppress(skipstone.ConflictError):
                db.sql(rng.choice(["OPTIMIZE", "VACUUM RETAIN 0 SECONDS"]))


if __name__ == "__main__":
    pyarrow.compute.sum(pa.array([0]))  # its first call imports more
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if pid := os.fork():
            os.write(1, b"pid %d\n" % pid)
        else:
            work(sys.argv[1], int(line))
