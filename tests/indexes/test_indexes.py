"""A copy gives right answers as it is built, falls behind, is extended, rebuilt and dropped."""

import numpy as np
import pytest

import skipstone


def append(twins, start, count):
    twins.run(f"INSERT INTO t SELECT i, i * 37 % 1000 FROM range({start}, {start + count}) r(i)")


def coverage(db):
    return {row[0]: row[-1] for row in db.sql("SHOW INDEX ON t")}


def cubes(db, layout):
    return len({cube for name, cube, *_ in db.sql("SHOW FILES FROM t") if name == layout})


@pytest.fixture
def indexed(twins):
    twins.run("CREATE TABLE t (id INT, a INT)")
    append(twins, 0, 50000)
    twins.db.sql("CREATE INDEX by_a ON t (a)")
    return twins


def test_creating_reports_the_bytes_added(indexed):
    db = indexed.db
    report = db.sql("CREATE INDEX z ON t USING zorder (a, id DESC)")
    files = [row for row in db.sql("SHOW FILES FROM t") if row[0] == "z"]
    size = sum(row[5] for row in files)
    assert report.columns == ["index", "kind", "rows", "files", "bytes"]
    assert report.fetchall() == [("z", "zorder", 50000, len(files), size)]
    shown = db.sql("SHOW FORMATTED INDEXES ON t")
    assert shown.columns == [
        "idx_name", "tab_name", "col_names", "idx_tab_name", "idx_type", "comment", "bytes",
        "coverage",
    ]  # fmt: skip
    assert shown.fetchall()[1] == ("z", "t", "a, id DESC", None, "zorder", None, size, 1.0)


def test_new_rows_are_found_at_once_from_the_tail(indexed):
    indexed.run("INSERT INTO t VALUES (-1, 5)")
    assert coverage(indexed.db)["by_a"] < 1
    [scan] = indexed.scans("SELECT id FROM t WHERE a = 5")
    assert (scan.source, scan.log_rows, scan.rows_total) == ("by_a", 1, 50001)
    indexed.db.sql("CHECKPOINT")
    [scan] = indexed.scans("SELECT id FROM t WHERE a = 5")
    assert (scan.source, scan.tail_files_read, scan.rows_total) == ("by_a", 1, 50001)
    assert indexed.scans("SELECT id FROM t WHERE a = 6")[0].tail_files_read == 0


def test_a_copy_catches_up_after_a_large_write(indexed):
    append(indexed, 50000, 10000)
    assert coverage(indexed.db) == {"by_a": 1.0}
    assert indexed.scans("SELECT id FROM t WHERE a = 5")[0].source == "by_a"


def test_many_small_writes_leave_few_cubes(indexed):
    for i in range(60):
        append(indexed, 50000 + i, 1)
        indexed.db.sql("CHECKPOINT")
    assert coverage(indexed.db)["by_a"] >= 50055 / 50060
    assert cubes(indexed.db, "t") <= 6
    assert cubes(indexed.db, "by_a") <= 6
    indexed.check("SELECT id FROM t WHERE a < 300")
    indexed.check("SELECT id FROM t", ordered=True, modes=["true"])


def test_write_only_leaves_maintenance_to_optimize(twins):
    twins.duck.execute("CREATE TABLE t (id INT, a INT)")
    twins.db.sql("CREATE TABLE t (id INT, a INT) TBLPROPERTIES ('write-only' = 'true')")
    twins.db.sql("CREATE INDEX by_a ON t (a)")
    for i in range(6):
        append(twins, i * 9000, 9000)
    assert (coverage(twins.db), cubes(twins.db, "t")) == ({"by_a": 0.0}, 6)
    twins.db.sql("OPTIMIZE t")
    assert (coverage(twins.db), cubes(twins.db, "t")) == ({"by_a": 1.0}, 1)
    twins.check("SELECT id FROM t WHERE a = 5")
    version = twins.db.version
    twins.db.sql("OPTIMIZE; CHECKPOINT")
    assert twins.db.version == version


def test_rebuild_and_drop(indexed):
    db = indexed.db
    append(indexed, 50000, 1)
    db.sql("ALTER INDEX by_a ON t REBUILD")
    assert (coverage(db), cubes(db, "by_a")) == ({"by_a": 1.0}, 1)
    db.sql("CREATE INDEX IF NOT EXISTS by_a ON t (id); DROP INDEX by_a; DROP INDEX IF EXISTS by_a")
    assert coverage(db) == {}
    assert indexed.scans("SELECT id FROM t WHERE a = 5")[0].source == "t"


def test_indexes_of_two_tables_may_share_a_name(indexed):
    db = indexed.db
    db.sql("CREATE TABLE u (a INT); CREATE INDEX by_a ON u (a)")
    with pytest.raises(skipstone.ProgrammingError, match="Add ON"):
        db.sql("DROP INDEX by_a")
    db.sql("DROP INDEX by_a ON u")
    assert [row[:2] for row in db.sql("SHOW INDEXES")] == [("by_a", "t")]


class ByDistance:
    kind = "by_distance"

    def check(self, spec):
        if "origin" not in spec.options:
            raise skipstone.ProgrammingError("It needs an origin.")

    def curve(self, spec, sample):
        return lambda keys: np.abs(keys[0].to_numpy() - spec.options["origin"]).astype(np.uint64)


def test_a_registered_kind_orders_a_copy(indexed):
    skipstone.register_index(ByDistance())
    db = indexed.db
    db.sql("DROP INDEX by_a")
    with pytest.raises(skipstone.ProgrammingError, match="needs an origin"):
        db.sql("CREATE INDEX near ON t USING by_distance (a)")
    db.sql("CREATE INDEX near ON t USING by_distance (a) WITH (origin = 1000)")
    [scan] = indexed.scans("SELECT id FROM t WHERE a = 999")
    assert (scan.source, scan.files_read) == ("near", 1)


def test_ctrl_c_in_a_handler_is_no_data_error(indexed, monkeypatch):
    def interrupted(keys):
        raise KeyboardInterrupt

    skipstone.register_index(ByDistance())
    monkeypatch.setattr(ByDistance, "curve", lambda *_: interrupted)
    with pytest.raises(KeyboardInterrupt):
        indexed.db.sql("CREATE INDEX near ON t USING by_distance (a) WITH (origin = 0)")
    assert list(coverage(indexed.db)) == ["by_a"]


def test_a_table_merged_across_a_copys_watermark(indexed, monkeypatch):
    """A process that lacks a copy's kind cannot extend it, and merges the table all the same."""
    from skipstone.index import registry

    append(indexed, 50000, 3000)
    with monkeypatch.context() as patch:
        patch.delitem(registry._COPIES, "sorted")
        indexed.db.sql("OPTIMIZE")
    assert cubes(indexed.db, "t") == 1
    always = indexed.check("SELECT id FROM t WHERE a = 5")[2].scans[0]
    assert (always.source, always.tail_files_read, always.rows_total) == ("by_a", 1, 53000)
    append(indexed, 53000, 9000)
    assert coverage(indexed.db) == {"by_a": 1.0}
    indexed.check("SELECT id FROM t WHERE a = 5")
