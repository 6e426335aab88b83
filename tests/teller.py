"""Moves money between two tables until it is killed, and prints each transfer that has committed.

`python teller.py LAKE` forks a teller for each number on standard input, and prints its process
id. So a new one starts without importing anything. TELLER_OPTIONS may have, as JSON, further
arguments for `connect`.
"""

import json
import os
import random
import signal
import sys
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute

import skipstone
from skipstone.maintain import policy
from skipstone.write import rows as new_rows

ACCOUNTS, START = 20, 1000
SUMMED = """PRIMARY KEY (id) PARTITIONED BY (branch)
            WITH (merge_engine = 'aggregation', 'fields.n.aggregate-function' = 'sum')"""


def open_bank(db):
    rows = f"SELECT i AS id, {START} AS n, i % 2 AS branch, '' AS memo FROM range({ACCOUNTS}) r(i)"
    for table, arrangement in {"checking": "", "savings": SUMMED}.items():
        db.sql(f"CREATE TABLE {table} {arrangement} AS {rows}")
        db.sql(f"CREATE INDEX by_n ON {table} (n)")
    db.sql("CREATE TABLE transfers (id BIGINT, source INT, target INT, amount INT)")


def work(lake, number):
    rng = random.Random(number)
    policy._LOG_ENTRIES = 8  # so that many kills fall into a flush or a merge
    options = os.environ.get("TELLER_OPTIONS", "{}").replace("{number}", str(number))
    db = skipstone.connect(lake, threads=1, **json.loads(options))
    for id_ in range(number * 10**6, (number + 1) * 10**6):
        source, target, amount = rng.randrange(ACCOUNTS), rng.randrange(ACCOUNTS), rng.randint(1, 9)
        with suppress(skipstone.ConflictError):
            with db.transaction():
                db.sql("UPDATE checking SET n = n - ? WHERE id = ?", [amount, source])
                memo = "x" * rng.choice([0, new_rows.ENTRY_BYTES])  # a large entry is a file
                db.sql("INSERT INTO savings VALUES (?, ?, NULL, ?)", [target, amount, memo])
                db.sql("INSERT INTO transfers VALUES (?, ?, ?, ?)", [id_, source, target, amount])
            os.write(1, b"done %d\n" % id_)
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
