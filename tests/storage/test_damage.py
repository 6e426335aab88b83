"""No damaged byte reaches an answer, other layouts stand in, and a repair mends the rest."""

import logging
import random
import shutil
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from moving_clock import HOUR, MovingClock
from oracle import Twins
from seeds import seeds
from simulation import shrink_limits

import skipstone
from skipstone import CorruptionError
from skipstone.table.writer import cube_writer

pytestmark = pytest.mark.plain_folder

ROWS = "SELECT i AS id, i * 7919 % 1000 AS c, md5(i::VARCHAR) AS s FROM range({}, {}) r(i)"
DIGEST = "SELECT count(*), sum(hash(id, c, s)) FROM t"
WITH_INDEXES = ("true", "'always'")
TOTALS = "SELECT c % 10 AS g, count(*) AS n, sum(id) AS total FROM t GROUP BY ALL"


def flipped(data, at, bit=0):
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def damage(path, column=2, block=0):
    """Flip a bit inside one column chunk."""
    chunk = pq.read_metadata(path).row_group(block).column(column)
    at = (chunk.dictionary_page_offset or chunk.data_page_offset) + chunk.total_compressed_size // 7
    Path(path).write_bytes(flipped(Path(path).read_bytes(), at))


def files(db, layout, table="t"):
    return [row[3] for row in db.sql(f"SHOW FILES FROM {table}") if row[0] == layout]


def answers(db, query):
    return sorted(db.sql(query).fetchall())


def fill_with_every_kind_of_file(db, clock, monkeypatch):
    """Fill the lake, and return queries that together read all of it, with their right answers."""
    shrink_limits(monkeypatch, entry_rows=100)
    twins, past = Twins(db), {}
    twins.run("CREATE TABLE t (id BIGINT PRIMARY KEY, c BIGINT, s VARCHAR)")
    with monkeypatch.context() as patch:
        patch.setattr(cube_writer, "_INLINE_MANIFEST_BYTES", 0)
        twins.run(f"INSERT INTO t {ROWS.format(0, 6000)}")
    db.sql(f"""CREATE INDEX by_c ON t (c); CREATE INDEX of_s ON t USING bloom (s);
               CREATE MATERIALIZED VIEW m AS {TOTALS}""")
    for step in range(7):
        past[f"{DIGEST} AT (VERSION => {db.version})"] = twins.duck.sql(DIGEST).fetchall()
        if step == 4:
            clock.advance(2 * HOUR)
            db.sql("VACUUM")
        rows = ROWS.format(step * 40, step * 40 + 90).replace("i * 7919", f"i * {step}")
        twins.run(f"INSERT OR REPLACE INTO t {rows}; DELETE FROM t WHERE id = {5000 + step}")
    by_text = "SELECT id FROM t WHERE s = md5('4321')"
    queries = [DIGEST, TOTALS, by_text, "FROM t WHERE id = 77", f"{DIGEST} WHERE c < 500"]
    return past | {query: sorted(twins.duck.sql(query).fetchall()) for query in queries}


@pytest.mark.parametrize(
    ("flips", "is_encrypted"),
    [
        (40, False),
        pytest.param(1000, False, marks=pytest.mark.thorough),
        pytest.param(100, True, marks=pytest.mark.thorough),
    ],
)
@pytest.mark.parametrize("seed", seeds(1))
def test_no_flipped_bit_gives_a_wrong_answer(
    lake, tmp_path, monkeypatch, root_key, seed, flips, is_encrypted
):
    rng, outcomes = random.Random(seed), Counter()
    options = {"threads": 1, "key": root_key if is_encrypted else None}
    with skipstone.connect(lake, **options) as db:
        right = fill_with_every_kind_of_file(db, MovingClock(monkeypatch), monkeypatch)
    patterns = ("*.parquet", "manifest.arrows", "log.arrows", "summary.bin", "*.db", "*.json")
    kinds = {pattern: sorted(lake.rglob(pattern)) for pattern in patterns}
    assert all(kinds.values())
    for _ in range(flips):
        kind = rng.choices(patterns, [8, 1, 1, 1, 8, 0.3])[0]
        good = (path := rng.choice(kinds[kind])).read_bytes()
        at = rng.randrange(len(good))
        while kind == "*.db" and not any(good[at : at + 16]):  # most of a page may be unused
            at = rng.randrange(len(good))
        path.write_bytes(flipped(good, at, bit := rng.randrange(8)))
        try:
            with skipstone.connect(lake, read_only=True, **options) as db:
                db.sql("SET use_indexes = " + rng.choice(["true", "false", "'always'"]))
                for query, rows in right.items():
                    try:
                        assert answers(db, query) == rows, (path, at, bit, query)
                        outcomes["right"] += 1
                    except skipstone.Error as error:
                        outcomes[
                            "damage" if isinstance(error, CorruptionError) else str(error)
                        ] += 1
        except skipstone.Error:
            outcomes["not opened"] += 1
        path.write_bytes(good)
    print(outcomes)
    assert outcomes["damage"] and outcomes["right"]


@pytest.fixture
def twins(twins):
    twins.run(f"CREATE TABLE t AS {ROWS.format(0, 50_000)}")
    return twins


def test_a_lookup_verifies_only_what_it_reads(db, lake):
    db.sql(f"CREATE TABLE t AS {ROWS.format(0, 300_000)}")
    [path] = files(db, "t")
    damage(path, block=1)
    assert answers(db, "SELECT c, s[:4] FROM t WHERE id = 1") == [(919, "c4ca")]
    assert answers(db, "SELECT count(c) FROM t WHERE c < 1") == [(300,)]
    with pytest.raises(CorruptionError, match=path):
        db.sql("SELECT s FROM t WHERE id = 200000")


def test_a_file_that_changes_after_a_scan_is_verified_again(twins):
    twins.run("DELETE FROM t WHERE id = 5")
    twins.check(DIGEST)
    damage(path := files(twins.db, "t")[0])
    with pytest.raises(CorruptionError, match=path):
        twins.db.sql(DIGEST)


def test_a_block_that_was_skipped_cannot_add_a_row(db):
    db.sql("CREATE TABLE t AS SELECT i AS id, hash(i) AS h FROM range(300000) r(i)")
    db.sql("CREATE INDEX of_h ON t USING compact (h); SET use_indexes = 'always'")
    [path] = files(db, "t")
    before = set(pq.read_table(path)["h"].to_pylist())
    damage(path, column=1, block=1)
    changed = min(set(pq.read_table(path)["h"].to_pylist()) - before)
    [(present,)] = db.sql("SELECT hash(5::BIGINT)")
    with suppress(CorruptionError):
        assert answers(db, f"SELECT id FROM t WHERE h IN ({changed}, {present})") == [(5,)]


@pytest.mark.parametrize("layout", ["t", "by_c", "m"])
def test_another_layout_answers_and_a_repair_mends(twins, lake, caplog, layout):
    db = twins.db
    db.sql(f"CREATE INDEX by_c ON t (c); CREATE MATERIALIZED VIEW m AS {TOTALS}")
    version, then = db.version, answers(db, DIGEST)
    twins.run("DELETE FROM t WHERE id % 100 = 0")
    db.sql("REFRESH MATERIALIZED VIEW m; CREATE TABLE twin CLONE t; DROP INDEX by_c ON twin")
    for path in files(db, layout, "m" if layout == "m" else "t"):
        damage(path)
    with skipstone.connect(lake) as twins.db, caplog.at_level(logging.WARNING):
        for query in (DIGEST, f"{DIGEST} WHERE c = 5", TOTALS, "FROM t ORDER BY id LIMIT 3"):
            twins.check(query, modes=WITH_INDEXES)
        twins.check(DIGEST, modes=["false"])
        twins.db.sql("SET VARIABLE longest = (SELECT max(s) FROM t)")
        twins.check("SELECT column_name, min, max, count FROM (SUMMARIZE t)")
        assert "Another layout was read" in caplog.text
        assert twins.db.check() and twins.db.check(repair=True) == []
        twins.db.sql("SET use_indexes = false")
        twins.check(DIGEST)
        assert answers(twins.db, DIGEST.replace("FROM t", "FROM twin")) == answers(db, DIGEST)
        assert answers(twins.db, f"{DIGEST} AT (VERSION => {version})") == then


def test_a_write_reads_around_damage(twins):
    twins.db.sql("CREATE INDEX by_c ON t (c)")
    damage(files(twins.db, "t")[0])
    with twins.db.transaction():
        twins.run("CREATE TABLE u AS FROM t; UPDATE t SET c = 1 WHERE id = 7")
    twins.check("SELECT sum(hash(id, c, s)) FROM u")
    twins.check(DIGEST, modes=WITH_INDEXES)


def test_a_repair_joins_the_whole_blocks_of_two_damaged_layouts(db):
    db.sql(f"CREATE TABLE t AS {ROWS.format(0, 300_000)}; CREATE INDEX down ON t (id DESC)")
    right = answers(db, DIGEST)
    damage(files(db, "t")[0])
    damage(files(db, "down")[0])
    with pytest.raises(CorruptionError):
        db.sql(DIGEST)
    assert db.check(repair=True) == [] and answers(db, DIGEST) == right


def test_a_repair_says_what_it_could_not_mend(twins, lake):
    twins.db.sql("CREATE INDEX narrow ON t (c) INCLUDE (id)")
    damage(path := files(twins.db, "t")[0])
    command = [sys.executable, "-m", "skipstone", "check", str(lake), "--repair"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and path in done.stdout
    assert 'Could not repair table "t"' in done.stderr
    twins.check("SELECT sum(id) FROM t WHERE c = 5")


@pytest.mark.parametrize(
    "statement",
    [
        "CREATE MATERIALIZED VIEW m AS SELECT c, max(s) FROM t GROUP BY c",
        "CREATE INDEX i ON t (s)",
        "CREATE INDEX i ON t USING bloom (s)",
        "CREATE TABLE u AS SELECT s FROM t",
        "UPDATE t SET c = 3 WHERE id = 25000",
        "ALTER TABLE t ALTER c TYPE VARCHAR",
    ],
)
def test_damage_is_not_stored_under_a_new_checksum(twins, statement):
    damage(path := files(twins.db, "t")[0])
    with pytest.raises(CorruptionError, match=path):
        twins.db.sql(statement)


def test_damage_in_s3_is_found_as_it_is_read(s3_lake, caplog):
    with s3_lake.connect() as db:
        db.sql(f"CREATE TABLE t AS {ROWS.format(0, 50_000)}; CREATE INDEX by_c ON t (c)")
        right, key = answers(db, DIGEST), files(db, "t")[0].split("/", 3)[3]
    good = s3_lake.get(key)
    s3_lake.put(key, flipped(good, len(good) // 2))
    with s3_lake.connect_cold() as db:
        with pytest.raises(CorruptionError, match=key):
            db.sql(f"{DIGEST} USING SAMPLE 100% (bernoulli)")  # for which no copy will do
        s3_lake.put(key, good)  # the cache still has the damaged page
        assert answers(db, DIGEST) == right
    s3_lake.put(key, flipped(good, len(good) // 2))
    with s3_lake.connect_cold() as db:
        assert answers(db, DIGEST) == right and "Another layout was read" in caplog.text
        assert db.check(repair=True) == []


@pytest.mark.parametrize(
    "loss",
    [
        "DELETE FROM deaths",
        "DELETE FROM log",
        "UPDATE deaths SET removed = added",
        "UPDATE cubes SET rows = rows - 1",
    ],
)
def test_a_lost_or_changed_row_of_the_catalog_is_noticed(twins, lake, tmp_path, loss):
    twins.run("INSERT INTO t VALUES (-1, 0, ''); DELETE FROM t WHERE id = 5")
    version = twins.db.version
    twins.db.close()
    shutil.copytree(lake, earlier := tmp_path / "earlier")
    with skipstone.connect(earlier) as db:
        db.sql("TRUNCATE t")
    for folder, query in [(lake, DIGEST), (earlier, f"{DIGEST} AT (VERSION => {version})")]:
        with closing(sqlite3.connect(folder / "skipstone.db")) as catalog, catalog:
            catalog.execute(loss)
        with skipstone.connect(folder) as db, pytest.raises(CorruptionError, match="catalog"):
            db.sql(query)


def test_a_letter_of_the_catalogs_schema_in_another_case_does_no_harm(twins, lake):
    twins.db.close()
    path = lake / "skipstone.db"
    path.write_bytes(path.read_bytes().replace(b"row_checksum", b"Row_checksum"))
    with skipstone.connect(lake) as twins.db:
        twins.check(DIGEST)
