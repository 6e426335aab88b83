"""Queries are recorded in a history, from which the advisor proposes indexes and views."""

import datetime as dt
import sqlite3
import subprocess
import sys
import time

import pytest
from oracle import Twins
from work_as_time import time_by_work

import skipstone
from skipstone.read.reporting import query_log

ROWS = """SELECT i AS id,
    (hash(i, 1) % 50000)::INTEGER AS customer, (hash(i, 2) % 20)::INTEGER AS shop,
    TIMESTAMP '2025-01-01' + to_minutes((hash(i, 3) % 200000)::INTEGER) AS "order time",
    (hash(i, 4) % 1000)::INTEGER AS x, (hash(i, 5) % 1000)::INTEGER AS y,
    (hash(i, 6) % 9000 / 100)::DECIMAL(6, 2) AS total, md5(i::VARCHAR) AS token,
    'note ' || i % 50 || if(i % 50000 = 7, ' zebra' || i, '') AS note FROM range(200000) r(i)"""
LOOKUP = "SELECT id, total FROM t WHERE customer = {}"
BY_SHOP = (
    """SELECT shop, sum(total), count(*) FROM t WHERE "order time" < '2025-02-1{}' GROUP BY 1"""
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("advisor") / "t.parquet"
    with skipstone.connect(path.parent / "lake") as db:
        db.sql(f"COPY ({ROWS}) TO '{path}'")
    return path


@pytest.fixture
def shop(db, source, monkeypatch):
    """Twins with a table to advise on."""
    time_by_work(monkeypatch)
    twins = Twins(db)
    twins.duck.execute(f"CREATE TABLE t AS FROM '{source}'")
    db.sql(f"CREATE TABLE t WITH (file_rows = 25000) AS FROM '{source}'")
    return twins


def run(db, form, values=(1, 2, 3)):
    for value in values:
        db.sql(form.format(value)).fetchall()


def advice(db, clauses=""):
    return [row[0] for row in db.sql(f"ADVISE {clauses}")]


def sizes(db):
    views = {row[0]: row[4] for row in db.sql("SHOW MATERIALIZED VIEWS")}
    return views | {row[0]: row[-2] for row in db.sql("SHOW INDEX ON t")}


def history(db):
    return {row[0]: row[1] for row in db.sql("SHOW QUERIES")}


def test_fingerprints_are_counted_across_processes_without_a_write_per_query(db, lake):
    db.sql("CREATE TABLE t AS SELECT range AS id FROM range(9)")
    with sqlite3.connect(lake / "skipstone.db") as writer:
        writer.execute("BEGIN IMMEDIATE")
        run(db, "SELECT id  FROM t WHERE id IN ({}, 7, 8)")
        assert history(db) == {"SELECT id FROM t WHERE id IN (?, ...)": 3}
    program = "import skipstone, sys; db = skipstone.connect(sys.argv[1]); db.sql(sys.argv[2])"
    query = "SELECT id FROM t WHERE id IN (1, 2, 3, 4)"
    subprocess.run([sys.executable, "-c", program, lake, query], check=True)
    version = db.version
    db.sql("EXPLAIN FROM t; SELECT 1; SET query_history = false; FROM t")
    [row] = db.sql("SHOW QUERIES").fetchall()
    assert (row[1], row[5], db.version) == (4, "t", version) and row[2] > row[3] > 0 and row[4] > 0
    db.sql("VACUUM RETAIN 0 SECONDS")
    assert history(db) == {}


def test_an_idle_connection_stores_its_history_by_itself(db, lake, monkeypatch):
    monkeypatch.setattr(query_log, "_DELAY_SECONDS", 0.01)
    db.sql("CREATE TABLE t (a INTEGER); UPDATE t SET a = 1 WHERE a = 2")
    with skipstone.connect(lake, read_only=True) as other:
        deadline = time.monotonic() + 30
        while not history(other) and time.monotonic() < deadline:
            time.sleep(0.01)
        other.sql("FROM t")
        assert history(other) == {"UPDATE t SET a = ? WHERE a = ?": 1, "FROM t": 1}
    assert len(history(db)) == 1


def test_the_history_is_bounded(db):
    db.sql("CREATE TABLE t (a INTEGER); FROM t; FROM t")
    for numbers in (range(300), range(300, 520)):
        run(db, "SELECT a AS a{} FROM t", numbers)
        fingerprints = history(db)
    assert len(fingerprints) == 500 and {"SELECT a AS a519 FROM t", "FROM t"} <= fingerprints.keys()


@pytest.mark.parametrize(
    ("form", "clauses", "wanted"),
    [
        (LOOKUP, "", "ON t (customer) INCLUDE (id, total)"),
        ("FROM t WHERE customer = {}", "t", "ON t (customer)"),
        ("SELECT id FROM t WHERE upper(token) = upper(md5('{}'))", "",
         "ON t ((upper(token))) INCLUDE (id)"),
        ("FROM t WHERE reverse(token) = reverse(md5('{}'))", "BUDGET '1.2x'",
         "USING bloom ((reverse(token)))"),
        ("FROM t WHERE customer = {} ORDER BY total DESC, id LIMIT 2", "",
         "ON t (customer, total)"),
        ("SELECT id FROM t WHERE x < 24{0} AND y < 24{0} AND customer < 1200{0}", "",
         "USING kdtree (customer, x, y) INCLUDE (id)"),
        ("FROM t WHERE token = md5('{}')", "BUDGET '1.2x'", "USING bloom (token)"),
        ("FROM t WHERE note LIKE '%zebra{}%'", "BUDGET '1MB'", "USING ngram (note)"),
        (BY_SHOP, "", """SELECT date_trunc('day', "order time") AS "order time_bucket", shop"""),
        ("SELECT count(DISTINCT shop), max(x) FROM t WHERE id % 4 = {}", "",
         "SELECT id % 4 AS id, shop"),
        ("SELECT sum(x) FROM t WHERE token < 'c' AND total > 1 AND shop = {}", "BUDGET '100 kB'",
         "WHERE token < 'c' AND total > 1 GROUP BY ALL"),
    ],
)  # fmt: skip
@pytest.mark.thorough
def test_the_proposed_index_serves_values_that_the_advisor_never_saw(shop, form, clauses, wanted):
    run(shop.db, form)
    [(statement, size, helped, speedup)] = shop.db.sql(f"ADVISE {clauses} APPLY").fetchall()
    [(name, built)] = sizes(shop.db).items()
    assert wanted in statement and 0.5 <= size / built <= 2 and helped == 3 and speedup >= 1.5
    [scan] = shop.scans(form.format(7))
    assert scan.source == name or scan.files_read <= 2
    assert advice(shop.db, clauses) == []


def test_joins_and_parameters(shop):
    shop.run("""CREATE SCHEMA s; CREATE TABLE s.people AS
                SELECT i::INTEGER customer, 'p' || i AS name, i % 3 kind FROM range(5000) r(i)""")
    shop.run("USE s")
    one = "SELECT id FROM main.t JOIN people USING (customer) WHERE name = ?"
    all_ = """SELECT kind, avg(x) FROM people p, main.t WHERE p.customer = t.customer
              AND "order time" >= ? GROUP BY kind"""
    for n in (1, 2):
        shop.db.sql(one, [f"p{n}"]), shop.db.sql(all_, [dt.date(2025, 2, n)])
    shop.db.sql("USE main; ADVISE APPLY; USE s")
    assert shop.scans(one, ["p99"])[0].source == "by_customer"
    assert {scan.source for scan in shop.scans(all_, [dt.date(2025, 3, 3)])} == {
        "t_by_order_time_bucket_kind"
    }


def test_the_budget_goes_to_what_saves_most_and_counts_what_is_there(shop):
    db = shop.db
    run(db, "FROM t WHERE customer = {}", range(20))
    run(db, "FROM t WHERE x = {}", range(2))
    table = sum(row[-1] for row in db.sql("SHOW FILES FROM t"))
    assert len(advice(db, "BUDGET '9x'")) == 2 and advice(db, "BUDGET '1x'") == []
    db.sql("ADVISE BUDGET '2.5x' APPLY")
    assert "by_customer" in sizes(db) and table + sum(sizes(db).values()) <= 2.5 * table
    assert advice(db, "BUDGET '2.5x'") == []


def test_many_writes_outweigh_few_reads(shop, monkeypatch):
    monkeypatch.setattr("skipstone.maintain.advisor.index_candidates._SECONDS_A_COPIED_BYTE", 1e-3)
    run(shop.db, LOOKUP, [1])
    assert any("(customer) INCLUDE" in each for each in advice(shop.db))
    shop.db.sql("INSERT INTO t FROM t LIMIT 50000")
    assert not any("INCLUDE" in each for each in advice(shop.db))


def test_the_advisor_names_what_is_unused_and_drops_only_its_own(shop):
    db = shop.db
    db.sql(
        "CREATE INDEX mine ON t (y) INCLUDE (x); CREATE MATERIALIZED VIEW v AS SELECT max(y) FROM t"
    )
    db.sql("CREATE INDEX for_updates ON t (token) INCLUDE (token)")
    run(db, LOOKUP)
    db.sql("ADVISE APPLY; VACUUM RETAIN 0 SECONDS; DELETE FROM t WHERE token = md5('5')")
    assert [each.partition(" --")[0] for each in advice(db, "APPLY")] == [
        "DROP INDEX mine ON t",
        "DROP INDEX by_customer ON t",
        "DROP MATERIALIZED VIEW v",
    ]
    assert set(sizes(db)) == {"mine", "for_updates", "v"}


def test_what_is_in_use_stays_whatever_the_last_runs_were(shop):
    db, form = shop.db, "SELECT median(total) FROM t WHERE x BETWEEN 5 AND {}"
    run(db, form, (6, 7, 8))
    run(db, BY_SHOP)
    db.sql("ADVISE APPLY; CREATE VIEW report AS FROM t_by_order_time_bucket_shop")
    db.sql("VACUUM RETAIN 0 SECONDS")
    run(db, form, [9, *range(1000, 1040)])
    assert advice(db) == []


def test_the_advisors_views_give_way_to_the_users_changes(shop):
    for change in ("RENAME TO u; ALTER TABLE u RENAME TO t", "ALTER total TYPE VARCHAR"):
        run(shop.db, BY_SHOP)
        assert len(advice(shop.db, "APPLY BUDGET '1MB'")) == 1
        shop.db.sql(f"ALTER TABLE t {change}")
        assert sizes(shop.db) == {}


def test_literals_that_repeat_in_a_cycle_are_not_taken_for_constant(shop):
    run(shop.db, "SELECT shop, sum(total) FROM t WHERE id > {} GROUP BY 1", [0, 5, 10, 15] * 25)
    assert not any("WHERE" in each for each in advice(shop.db))


def test_sizes_where_values_repeat_with_their_key_or_have_a_long_tail(shop):
    db = shop.db
    db.sql("""CREATE TABLE wide AS SELECT hash(i) % 40000 AS k, repeat(md5(k::VARCHAR), 2) address,
              if(i % 10 < 8, hash(i) % 20000, hash(i)) AS tail FROM range(1000000) r(i)""")
    run(db, "SELECT address FROM wide WHERE k = {}")
    run(db, "SELECT count(*) FROM wide WHERE tail = {}")
    expected = sorted(row[1] for row in db.sql("ADVISE wide BUDGET '1GB' APPLY"))
    built = [row[-2] for row in db.sql("SHOW INDEX ON wide")] + list(sizes(db).values())
    assert len(built) == 2 and all(
        0.5 <= a / b <= 2 for a, b in zip(expected, sorted(built), strict=True)
    )


@pytest.mark.parametrize(
    "query",
    [
        "SELECT sum(token[1:3]::INTEGER) FROM t WHERE token SIMILAR TO '[0-9]{3}.*' AND shop = 1",
        "SELECT sum(x::VARCHAR::INTEGER), max(note[6:]::INTEGER) FROM t WHERE note = 'note 4'",
        "WITH RECURSIVE r(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM r"
        " WHERE n <> (SELECT count(DISTINCT shop) - 5 FROM t)) FROM r",
    ],
)
def test_no_view_is_proposed_that_unguards_a_cast_or_runs_forever(shop, query):
    shop.db.sql(query).fetchall()
    assert not any("VIEW" in each for each in advice(shop.db))


def test_queries_that_no_longer_run_are_passed_over(shop):
    shop.db.sql("CREATE TABLE gone AS FROM t LIMIT 5; FROM gone WHERE x = 1; DROP TABLE gone")
    shop.db.sql("CREATE TEMP TABLE own AS SELECT 1 AS x; FROM t JOIN own USING (x)")
    shop.db.sql("FROM t WHERE y = 1; ALTER TABLE t DROP COLUMN y")
    assert advice(shop.db) == []


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("ADVISE", "no query history"),
        ("FROM t; ADVISE u", 'no query history of "u"'),
        ("ADVISE nothing", "does not exist"),
        ("ADVISE BUDGET 'lots'", "such as '3x' or '20GB'"),
        ("ADVISE BUDGET", "such as '3x' or '20GB'"),
        ("ADVISE BUDGET 3", "such as '3x' or '20GB'"),
        ("ADVISE BUDGET '0.5x'", "at least '1x'"),
        ("FROM t; BEGIN; ADVISE APPLY", "inside a transaction"),
    ],
)
def test_bad_statements(db, statement, message):
    db.sql("CREATE TABLE t (a INTEGER); CREATE TABLE u (a INTEGER)")
    with pytest.raises(skipstone.Error, match=message):
        db.sql(statement)
