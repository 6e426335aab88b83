"""`skipstone check` finds each kind of damage, and says where it is."""

import subprocess
import sys
from pathlib import Path

import pytest
from catalog_edits import editing

import skipstone
from skipstone.table.writer import cube_writer

pytestmark = pytest.mark.plain_folder


@pytest.fixture
def db(db):
    db.sql(
        "CREATE TABLE t AS SELECT i AS id, i * 7 % 1000 AS a, 's' || i AS s FROM range(1000) r(i)"
    )
    db.sql("CREATE INDEX by_a ON t (a); UPDATE t SET s = NULL WHERE id < 9")
    return db


def check(lake):
    command = [sys.executable, "-m", "skipstone", "check", str(lake)]
    return subprocess.run(command, capture_output=True, text=True)


def flip_a_bit(path):
    data = bytearray(Path(path).read_bytes())
    data[len(data) // 3] ^= 1
    Path(path).write_bytes(data)


def test_the_command(db, lake, tmp_path):
    intact = check(lake)
    assert (intact.returncode, intact.stdout) == (0, "")
    path = db.sql("SHOW FILES FROM t").fetchall()[-1][3]
    flip_a_bit(path)
    damaged = check(lake)
    assert damaged.returncode == 1
    assert all(text in damaged.stdout for text in (path, "checksum", "REBUILD"))
    assert check(tmp_path / "absent").returncode == 1
    assert not (tmp_path / "absent").exists()


def test_a_merge_does_not_hide_damage(db):
    path = db.sql("SHOW FILES FROM t").fetchone()[3]
    db.sql("DROP INDEX by_a")
    flip_a_bit(path)
    with pytest.raises(skipstone.CorruptionError, match=path):
        db.sql("OPTIMIZE")
    db.sql("TRUNCATE t")
    [problem] = db.check()
    assert "earlier version" in problem and path in problem


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("""UPDATE cubes SET extents = replace(extents, '"2":[0,999', '"2":[0,998')""", "bounds"),
        ("UPDATE log SET body = other_value(body)", "log entry"),
        ("UPDATE log SET first_row = first_row + 1, end_row = end_row + 1", "gap"),
        ("UPDATE deaths SET body = x'00'", "deleted rows"),
        ("UPDATE folders SET manifest = x'00'", "manifest"),
    ],
)
def test_a_damaged_catalog(db, lake, damage, message):
    with editing(lake / "skipstone.db") as catalog:
        catalog.create_function("other_value", 1, lambda body: body.replace(b"8\0\0", b"9\0\0"))
        catalog.execute(damage)
    with skipstone.connect(lake) as fresh:
        assert message in fresh.check()[0]


def test_a_copy_that_differs_from_its_table(db, monkeypatch):
    write = cube_writer.CubeWriter.write

    def wrongly(self, cursor, source, **options):
        write(
            self, cursor, f"SELECT * REPLACE (replace(s, '77', '') AS s) FROM ({source})", **options
        )

    db.sql("CHECKPOINT")
    monkeypatch.setattr(cube_writer.CubeWriter, "write", wrongly)
    db.sql("ALTER INDEX by_a REBUILD")
    [problem] = db.check()
    assert '"by_a"' in problem and "differ" in problem
