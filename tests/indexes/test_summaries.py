"""Summaries skip files and blocks, keep up with writes, and never change an answer."""

import re
import sys
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from many_files_table import files_read
from oracle import plain_duckdb
from random_lakes import VALUES, cast

import skipstone
from skipstone.index import registry

TEXT = "c4ca4238a0b923820dcc509a6f75849b"  # md5('1')
SCATTERED = "SELECT i AS id, (i * 7919 % {0})::INTEGER AS k, 'x' || k AS s FROM range({0}) r(i)"


@contextmanager
def indexes(db, *definitions):
    for at, definition in enumerate(definitions):
        db.sql(f"CREATE INDEX i{at} ON t USING {definition}")
    try:
        yield
    finally:
        for at in range(len(definitions)):
            db.sql(f"DROP INDEX i{at}")


def explained(db, query):
    return db.sql(f"EXPLAIN {query}").fetchall()[0][1]


def coverage(db):
    return [row[-1] for row in db.sql("SHOW INDEX ON t").fetchall()]


@pytest.fixture
def scattered(twins):
    twins.duck.execute(f"CREATE TABLE t AS {SCATTERED.format(20000)}")
    twins.db.sql(f"CREATE TABLE t WITH (file_rows = 1024) AS {SCATTERED.format(20000)}")
    return twins


@pytest.mark.parametrize(
    ("definitions", "conditions"),
    [
        (
            ["bloom (mixed_text)", "bloom (mixed)"],
            [
                f"mixed_text = '{TEXT}'",
                "mixed_text = md5('77') OR mixed = 5",
                "mixed IN (5, 99999)",
                "mixed = 5.0 OR id < 10",
                "coalesce(mixed, 0) = 17",
            ],
        ),
        (
            ["bloom (mixed, mixed_email)"],
            [
                "mixed IN (3, 4) AND mixed_email = 'User4@Example.org'",
                "(mixed, mixed_email) IN ((4, 'User4@Example.org'), (5, 'x'))",
            ],
        ),
        (
            ["bloom (mixed) WITH (fpp = 0.000001)"],
            [f"mixed IN (7, {', '.join(str(n) for n in range(-3000, 0))})"],
        ),
        (
            ["ngram (mixed_text)", "ngram (mixed_email)"],
            [
                f"mixed_text LIKE '%{TEXT[9:21]}%'",
                f"mixed_text ILIKE '%{TEXT[2:12].upper()}_{TEXT[13:20]}%'",
                f"contains(mixed_text, '{TEXT[15:]}')",
                f"ends_with(mixed_text, '{TEXT[20:]}')",
                f"mixed_text = '{TEXT}'",
                "lower(mixed_email) LIKE '%user54321@%'",
            ],
        ),
        (
            ["compact (mixed, mixed_text)"],
            ["mixed = 5", "mixed BETWEEN 70000 AND 70001", f"mixed_text LIKE '{TEXT[:6]}%'"],
        ),
        (
            ["bitmap (mixed % 317)", "bitmap (mixed // 317)"],
            [
                "mixed % 317 = 5 AND mixed // 317 = 9",
                "(mixed % 317 = 5 OR mixed % 317 = 6) AND mixed // 317 = 9",
                "mixed % 317 = 5 AND mixed // 317 = 9 OR mixed % 317 = 1 AND mixed // 317 < 1",
            ],
        ),
    ],
)
def test_a_summary_skips_files(many_files, definitions, conditions):
    with indexes(many_files.db, *definitions):
        for condition in conditions:
            query = f"SELECT id FROM t WHERE {condition}"
            assert 1 <= files_read(many_files, query) <= 5, condition
            assert re.search(r"summary +i[01] .*removed [1-9]", explained(many_files.db, query))


def test_a_bloom_takes_under_two_bytes_a_value(many_files):
    with indexes(many_files.db, "bloom (mixed_text)"):
        assert many_files.db.sql("SHOW INDEX ON t").fetchall()[0][-2] < 2 * 100000


@pytest.mark.thorough
def test_a_summary_that_would_not_pay_is_not_probed(many_files):
    with indexes(many_files.db, "ngram (mixed_email)", "sorted (mixed_text)", "bloom (mixed_text)"):
        common = explained(many_files.db, "FROM t WHERE mixed_email LIKE '%Example%'")
        served = explained(many_files.db, f"FROM t WHERE mixed_text = '{TEXT}'")
    assert "i0 (ngram): asked of only" in common
    assert "i2 (bloom): not asked" in served


@pytest.mark.parametrize("kind", ["compact", "bitmap"])
def test_blocks_inside_a_file_are_skipped(twins, kind):
    rows = "SELECT i AS id, (i * 7919 % 400000)::INTEGER AS k FROM range(400000) r(i)"
    twins.run(f"CREATE TABLE t AS SELECT id, if(k = 9, 1, 2 * (k % 2)) AS k FROM ({rows})")
    twins.db.sql(f"CREATE INDEX i ON t USING {kind} (k)")
    twins.run("DELETE FROM t WHERE id % 1000 = 1")
    [scan] = twins.scans("SELECT id FROM t WHERE k = 1")
    assert (scan.files_total, scan.blocks_total, scan.blocks_read) == (1, 4, 1)
    assert "file_row_number" in twins.db.sql("EXPLAIN FROM t WHERE k = 1").fetchall()[1][1]


def test_a_cube_whose_values_repeat_is_ruled_out_at_once(db, monkeypatch):
    db.sql(
        "CREATE TABLE t WITH (file_rows = 2048) AS SELECT range % 500 * 2 AS k FROM range(40960)"
    )
    db.sql("CREATE INDEX i ON t USING compact (k); SET use_indexes = 'always'")
    handler, probed = registry.handler_of("compact"), []
    probe = handler.probe
    monkeypatch.setattr(
        handler, "probe", lambda *a: (own := probe(*a)) and (lambda s: probed.append(1) or own(s))
    )
    assert db.sql("FROM t WHERE k = 501").scans[0].files_read == 0
    assert probed == [1]


def test_every_type_is_found(twins):
    types = [type_ for type_ in VALUES if type_ != "TIMETZ"]
    twins.run(f"CREATE TABLE t ({', '.join(f'c{at} {t}' for at, t in enumerate(types))})")
    rows = (", ".join(cast(VALUES[t][n % len(VALUES[t])], t) for t in types) for n in range(8))
    twins.run(f"INSERT INTO t VALUES {', '.join(f'({row})' for row in rows)}")
    for at, type_ in enumerate(types):
        kind = ("bloom", "compact", "bitmap")[at % 3]
        twins.db.sql(f"CREATE INDEX i{at} ON t USING {kind} (c{at})")
        for text in VALUES[type_][:8:3]:
            query = f"SELECT count(c{at}) FROM t WHERE c{at} = {cast(text, type_)}"
            twins.check(query, modes=["'always'"])
    assert twins.db.check() == []


def test_ngrams_fold_letter_case_as_duckdb_does():
    letters = "SELECT chr(i::INTEGER) AS c FROM range(1, 1114112) r(i) WHERE i >> 11 <> 27"
    found = plain_duckdb().sql(f"SELECT c, lower(c) AS low FROM ({letters})").to_arrow_table()
    assert pc.utf8_lower(found["c"]) == pc.utf8_lower(found["low"])


def test_summaries_follow_writes_and_merges(scattered):
    db = scattered.db
    db.sql("CREATE INDEX a ON t USING bloom (s); CREATE INDEX b ON t USING compact (k)")
    for batch in range(6):
        rows = f"SELECT -range, range * 6 + {batch}, 'y' || range FROM range(1500)"
        scattered.run(f"INSERT INTO t {rows}; DELETE FROM t WHERE id % 50 = {batch}")
        assert coverage(db) == [1.0, 1.0]
        for condition in ("s = 'x77'", "k = 19999", "s = 'y5' AND k = 30"):
            assert files_read(scattered, f"SELECT id FROM t WHERE {condition}") <= 3
    scattered.run("INSERT INTO t VALUES (0, 0, 'logged'); CHECKPOINT")
    assert coverage(db) == [1.0, 1.0]
    db.sql("ALTER TABLE t SET (write_only = true)")
    scattered.run("INSERT INTO t SELECT 0, range, 'x77' FROM range(3000)")
    assert coverage(db)[0] < 1
    scattered.check("SELECT count(id) FROM t WHERE s = 'x77'")
    db.compact()
    assert coverage(db) == [1.0, 1.0]
    db.sql("OPTIMIZE; VACUUM RETAIN 0 SECONDS")
    assert coverage(db) == [1.0, 1.0]
    assert db.check() == []


def test_summaries_through_history(scattered, lake):
    db, query = scattered.db, "SELECT id FROM {} WHERE s = 'x77'"
    db.sql("CREATE INDEX i ON t USING bloom (s)")
    then, answer = db.version, db.sql(query.format("t")).fetchall()
    db.sql(
        "CREATE TABLE twin CLONE t; TRUNCATE t; INSERT INTO t SELECT 0, 0, 'x77' FROM range(3000)"
    )
    assert coverage(db) == [1.0]
    db.sql(f"RESTORE TABLE t TO VERSION {then}; DROP TABLE twin; VACUUM; UNDROP TABLE twin")
    for table in ("t", "twin", f"t AT (VERSION => {then})"):
        result = db.sql(query.format(table))
        assert (result.fetchall(), result.scans[0].files_read) == (answer, 1)
    db.sql("DROP INDEX i ON t; DROP INDEX i ON twin; VACUUM")
    assert not list(lake.glob("data/*/summary.bin"))
    db.sql(f"CREATE TABLE old CLONE t AT (VERSION => {then})")
    for table in ("old", f"t AT (VERSION => {then})"):
        assert db.sql(query.format(table)).fetchall() == answer


def test_a_damaged_summary_changes_no_answer(scattered, lake, caplog):
    scattered.db.sql("CREATE INDEX i ON t USING bloom (s)")
    [path] = lake.glob("data/*/summary.bin")
    path.write_bytes(bytes(30000) + path.read_bytes()[30000:])
    scattered.check("SELECT id FROM t WHERE s = 'x77'")
    assert str(path) in caplog.text
    assert str(path) in scattered.db.check()[0]
    scattered.db.sql("ALTER INDEX i REBUILD")
    assert scattered.db.check() == []


@pytest.mark.parametrize("key", ["s", "k, s"])
def test_an_upsert_reads_only_the_files_that_a_bloom_allows(lake, key):
    with skipstone.connect(lake) as db:
        db.sql(f"""
            CREATE TABLE t (id BIGINT, k INTEGER, s VARCHAR, PRIMARY KEY ({key}))
                WITH (file_rows = 2048, write_only = true)
        """)
        for part in range(4):
            db.sql(f"INSERT INTO t FROM ({SCATTERED.format(16000)}) WHERE id % 4 = {part}")
        db.sql(f"CREATE INDEX i ON t USING bloom ({key})")
        [(k, s)] = db.sql("SELECT k, s FROM t WHERE id = 5").fetchall()
        files = db.sql("SHOW FILES FROM t").fetchall()
    holders = {row[1] for row in files if row[0] == "t" and _holds(row[3], s)}
    for path in (row[3] for row in files if row[0] == "t" and row[1] not in holders):
        Path(path).rename(f"{path}.away")
    with skipstone.connect(lake) as db:
        db.write("t", [{"id": -1, "k": k, "s": s}, {"id": -2, "k": 5, "s": "x5a"}], mode="upsert")
        assert db.sql("SELECT count(*) FROM t").fetchall() == [(16001,)]


def _holds(path, text):
    return plain_duckdb().execute("FROM read_parquet(?) WHERE s = ?", [path, text]).fetchall()


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("bloom (k) WITH (fpp = 1)", "fpp must be"),
        ("bloom (k) WITH (fpp = 'low')", "fpp must be"),
        ("bloom (k) WITH (fp = 0.1)", 'Did you mean "fpp"'),
        ("bloom (k) INCLUDE (id)", "no INCLUDE"),
        ("sorted (k, k DESC)", "twice"),
        ("bloom (z)", "TIME WITH TIME ZONE"),
        ("ngram (k)", "one VARCHAR"),
        ("ngram (s) WITH (n = 9)", "from 1 to 8"),
        ("blom (k)", 'Did you mean "bloom"'),
    ],
)
def test_a_summary_that_cannot_be_built(db, definition, message):
    db.sql("CREATE TABLE t (id INTEGER, k INTEGER, s VARCHAR, z TIMETZ)")
    with pytest.raises(skipstone.DatabaseError, match=message):
        db.sql(f"CREATE INDEX i ON t USING {definition}")


def test_a_faulty_handler_fails_no_write_and_loses_no_row(scattered, monkeypatch, caplog):
    scattered.db.sql("CREATE INDEX i ON t USING bloom (k)")
    handler = registry.handler_of("bloom")
    monkeypatch.setattr(handler, "summarize", lambda *_: int("x"))
    monkeypatch.setattr(handler, "probe", lambda *_: lambda summary: None)
    scattered.run("INSERT INTO t SELECT range, 5, 'y' FROM range(3000)")
    assert "ValueError" in caplog.text
    scattered.check("SELECT count(id) FROM t WHERE k = 5")


def test_the_manuals_plug_in_is_found_through_its_entry_point(twins, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/reference/plug-ins.md").read_text()
    (tmp_path / "gap_index.py").write_text(re.search("```python\n(.*?)```", page, re.DOTALL)[1])
    (info := tmp_path / "gap_index-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: gap-index\nVersion: 1.0\n")
    points = "[skipstone.indexes]\ngaps = gap_index:Gaps\nbroken = gap_index:Nothing\n"
    (info / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_SUMMARIES", {"bloom": registry.handler_of("bloom")})

    rows = pa.table({"k": [n if n % 1024 else 10**9 * (n % 2048 - 1) for n in range(102400)]})
    twins.db.register("rows", rows)
    twins.db.sql("CREATE TABLE t WITH (file_rows = 2048) AS FROM rows")
    query = "FROM t WHERE k BETWEEN 5001 AND 5003"
    assert twins.db.sql(query).scans[0].files_read == 50
    twins.db.sql("CREATE INDEX i ON t USING gaps (k) WITH (ranges = 4)")
    result = twins.db.sql(query)
    assert (result.fetchall(), result.scans[0].files_read) == ([(5001,), (5002,), (5003,)], 1)
    with pytest.raises(skipstone.InterfaceError, match="gap_index:Nothing"):
        twins.db.sql("CREATE INDEX j ON t USING broken (k)")

    # A process that lacks the kind reads and writes without it.
    del registry._SUMMARIES["gaps"], sys.modules["gap_index"]
    (info / "entry_points.txt").write_text("")
    twins.db.sql("INSERT INTO t SELECT 5002 FROM range(3000)")
    assert len(twins.db.sql(query).fetchall()) == 3003
