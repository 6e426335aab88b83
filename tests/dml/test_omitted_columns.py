"""An upsert keeps the columns that it omits.

test_merge_engines_property.py tries this at random.
"""

import pyarrow as pa
import pytest

import skipstone

FEED = """
    CREATE TABLE t (id INT PRIMARY KEY, lsn INT, name TEXT NOT NULL, bio TEXT DEFAULT 'none')
        WITH (sequence_field = 'lsn', file_rows = {});
    INSERT INTO t VALUES (1, 10, 'Ann', 'long'), (2, 10, 'Bob', 'longer')
"""


def rows_of(db):
    return db.sql("FROM t ORDER BY id").fetchall()


@pytest.mark.parametrize("file_rows", [1, 1000])
def test_each_event_of_a_feed_omits_its_own_columns(db, file_rows):
    db.sql(FEED.format(file_rows))
    events = [
        {"id": 1, "lsn": 13},
        {"id": 1, "lsn": 12, "name": "Anna"},
        {"id": 1, "lsn": 9, "bio": "stale"},
        {"id": 2, "lsn": 11, "bio": None},
        {"id": 2, "lsn": 12},
        {"id": 3, "lsn": 11, "name": "Cy"},
        {"ID": 3, "LSN": 12},
    ]
    for _ in range(2):
        assert db.write("t", events, mode="upsert").rowcount == 7
        assert rows_of(db) == [(1, 13, "Anna", "long"), (2, 12, "Bob", None), (3, 12, "Cy", "none")]
    with pytest.raises(skipstone.IntegrityError, match=r"t\.name"):
        db.write("t", [{"id": 1, "lsn": 20, "name": "x"}, {"id": 4, "lsn": 20}], mode="upsert")
    assert db.check() == []


def test_an_omitted_column_has_what_another_writer_has_committed_meanwhile(db, lake):
    db.sql(FEED.format(1000))
    with db.transaction(), skipstone.connect(lake) as other:
        db.write("t", [{"id": 1, "lsn": 30}, {"id": 2, "lsn": 30, "bio": "ours"}], mode="upsert")
        theirs = pa.table({"id": [1, 2], "lsn": [20, 40], "bio": ["theirs"] * 2})
        other.write("t", theirs, mode="upsert")
    assert rows_of(db) == [(1, 30, "Ann", "theirs"), (2, 40, "Bob", "theirs")]


def test_a_remote_upsert_keeps_omitted_columns(account):
    with account.connect("boss") as db:
        db.sql(FEED.format(1000))
        db.write("t", [{"id": 1, "lsn": 11}, {"id": 2, "lsn": 11, "bio": "new"}], mode="upsert")
        db.write("t", pa.table({"id": [1], "lsn": [12], "name": ["Anna"]}), mode="upsert")
        assert rows_of(db) == [(1, 12, "Anna", "long"), (2, 11, "Bob", "new")]


def test_a_plain_insert_gives_a_whole_row_and_or_replace_only_its_columns(db):
    db.sql(FEED.format(1000))
    db.sql("INSERT INTO t (id, lsn, name) VALUES (1, 11, 'Anna')")
    db.sql("INSERT OR REPLACE INTO t (id, lsn) VALUES (2, 11)")
    assert rows_of(db) == [(1, 11, "Anna", "none"), (2, 11, "Bob", "longer")]
