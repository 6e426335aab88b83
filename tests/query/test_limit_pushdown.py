"""LIMIT reads only the files that can matter, and aggregates use metadata where it is exact."""

import pytest
from many_files_table import files_read
from random_lakes import VALUES, cast


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id FROM t ORDER BY id DESC LIMIT 10",
        "SELECT id FROM t ORDER BY falling LIMIT 5 OFFSET 1500",
        "SELECT code, id FROM t ORDER BY 1 DESC LIMIT 3",
        "SELECT falling AS id FROM t ORDER BY id LIMIT 3",
        "SELECT id FROM t ORDER BY day DESC, id LIMIT 4",
        "SELECT id FROM t ORDER BY tz DESC LIMIT 2",
        "SELECT id FROM t ORDER BY -s.n LIMIT 2",
        "SELECT holes FROM t ORDER BY holes DESC LIMIT 2",
        "SELECT id FROM t ORDER BY mixed DESC LIMIT 3",
        "SELECT id FROM t WHERE id < 50000 AND mixed % 7 = 0 ORDER BY ts DESC LIMIT 10",
        "SELECT id FROM t WHERE mixed % 300 = 0 ORDER BY id LIMIT 8",
        "SELECT upper(c) FROM (SELECT code c, ratio r FROM t WHERE id % 2 = 0) ORDER BY r LIMIT 2",
        "SELECT id, now() IS NULL FROM t WHERE 1 = 1 ORDER BY id DESC LIMIT 2",
        "SELECT id FROM t LIMIT 10",
        "SELECT id FROM t LIMIT 10 OFFSET 2000",
        "SELECT id FROM t WHERE id > 30000 AND id % 2 = 0 LIMIT 10",
        "SELECT id FROM t LIMIT 0",
        "SELECT max(id + 1), min(s.n) FROM t",
        "SELECT max(ts) FROM t WHERE mixed % 5 = 0",
        "SELECT count(*) FROM t WHERE id BETWEEN 1500 AND 88500",
        "SELECT count(*) AS n FROM t WHERE year(day) > 1960 OR code < 'k000100'",
    ],
)
def test_a_limit_reads_few_files(many_files, query):
    assert files_read(many_files, query, ordered=True) <= 5


@pytest.mark.parametrize(
    "query",
    [
        "SELECT sum(id) FROM t LIMIT 1",
        "SELECT geomean(id + 1)::INTEGER FROM t LIMIT 1",
        "SELECT DISTINCT id // 20000 FROM t ORDER BY 1 LIMIT 3",
        "SELECT id // 20000 AS g FROM t GROUP BY ALL ORDER BY g LIMIT 3",
        "SELECT id, count(*) OVER () FROM t ORDER BY id LIMIT 1",
        "SELECT unnest(range(id // 99990)) AS n, id FROM t ORDER BY id LIMIT 2",
        "SELECT id FROM t ORDER BY holes NULLS FIRST, id DESC LIMIT 3",
        "SELECT * REPLACE (mixed AS id) FROM (SELECT id, mixed FROM t) ORDER BY id LIMIT 3",
        "SELECT id FROM t WHERE id IN (SELECT 90000 + 0 * random()::INTEGER) ORDER BY id LIMIT 1",
        "SELECT s.n FROM (SELECT s, falling AS n FROM t) ORDER BY n LIMIT 1",
        "SELECT (s).n FROM (SELECT s, falling AS n FROM t) ORDER BY n LIMIT 1",
        "SELECT s.* FROM (SELECT s, falling AS n FROM t) ORDER BY n LIMIT 1",
        "SELECT id FROM t WHERE mixed = 5 LIMIT 1",
        "SELECT id FROM t ORDER BY id DESC LIMIT 1.5%",
        "SELECT a.id FROM t a JOIN t b ON a.id = b.id + 90000 ORDER BY a.id LIMIT 1",
        "WITH c AS (SELECT id FROM t) (FROM c ORDER BY id LIMIT 1) UNION ALL SELECT sum(id) FROM c",
        "SELECT count(*) FROM t WHERE holes > 10",
        "SELECT count(*) FROM t WHERE id IN (5, NULL) OR id > 99000",
        "SELECT count(*), max(id) FROM t WHERE id < 60000",
        "SELECT count(*) FILTER (id < 5), count(holes), count(DISTINCT day) FROM t",
        "SELECT count(*) FROM t HAVING count(*) > 5",
        "SELECT (count(*)), count(*) + 1 FROM t",
        "SELECT max(id, 2) FROM t",
        "SELECT count(*) FROM t WHERE 1 = 0",
        "SELECT count(*) FROM t WHERE NULL OR id < 5000",
        "SELECT count(*) FROM t UNION ALL SELECT count(*) FROM t WHERE id < 5 ORDER BY count(*)",
        "SELECT s.* FROM t WHERE id = 5",
    ],
)
def test_limit_pushdown_loses_no_row(many_files, query):
    many_files.check(query, ordered="UNION" not in query, modes=["true", "'always'"])


@pytest.mark.parametrize(
    "query",
    [
        "SELECT count(*) FROM t",
        "SELECT count(*), max(id) FROM t LIMIT 1000",
        "SELECT count(*) FROM t WHERE true",
        "SELECT count(1), COUNT() AS n, 5 FROM t",
        "SELECT min(code), max(code), count(*), max(ts) - min(ts), min(price), max(holes) FROM t",
        "SELECT (SELECT count(*) FROM t) + 1",
        "FROM (SELECT max(n) FROM (SELECT id AS n FROM t))",
    ],
)
def test_an_answer_from_metadata_reads_no_file(many_files, query):
    assert files_read(many_files, query) == 0


def test_literals_and_settings_that_change_the_order(many_files):
    for position, count in [(1, 2), (2, 3), (1, 4000)]:
        many_files.check(
            f"SELECT id, falling FROM t ORDER BY {position} LIMIT {count}", ordered=True
        )
    assert files_read(many_files, "SELECT id FROM t ORDER BY id LIMIT ?", [7], ordered=True) == 1
    many_files.run("SET order_by_non_integer_literal = true")
    many_files.check("SELECT falling FROM t ORDER BY '1' LIMIT 2")
    for name, value in [("default_order", "desc"), ("default_null_order", "sqlite")]:
        many_files.run(f"SET {name} = '{value}'")
        many_files.check("SELECT id FROM t ORDER BY holes, id LIMIT 300", ordered=True)
        many_files.run(f"RESET {name}")


def test_a_top_k_query_reads_the_best_copy(many_files):
    many_files.db.sql("CREATE INDEX i ON t (mixed_text) INCLUDE (id)")
    [scan] = many_files.scans("SELECT id FROM t ORDER BY mixed_text LIMIT 200", ordered=True)
    many_files.db.sql("DROP INDEX i")
    assert (scan.source, scan.files_read) == ("i", 1)


def test_deleted_and_logged_rows_are_counted_correctly(twins):
    twins.duck.execute("CREATE TABLE t (id INTEGER)")
    twins.db.sql("CREATE TABLE t (id INTEGER) WITH (file_rows = 100, write_only = true)")
    for change in [
        "INSERT INTO t FROM range(3000)",
        "DELETE FROM t WHERE id > 2850 OR id < 120",
        "INSERT INTO t VALUES (5000), (NULL), (-1)",
        "DELETE FROM t WHERE id = 5000",
        "ALTER TABLE t ADD c INTEGER DEFAULT 4",
        "DELETE FROM t",
    ]:
        twins.run(change)
        twins.check("SELECT count(*), min(id), max(id) FROM t")
        twins.check("SELECT max(COLUMNS(*)) FROM t")
        twins.check("SELECT count(*) FROM t WHERE id > 50")
        twins.check("SELECT id FROM t ORDER BY id DESC LIMIT 60", ordered=True)
        twins.check("SELECT id FROM t LIMIT 90", ordered=True)


def test_extremes_of_every_type(twins):
    for at, (type_, texts) in enumerate(VALUES.items()):
        for part, values in enumerate([texts, texts[4:6] or texts[:1]]):
            rows = ", ".join(f"({cast(text, type_)})" for text in values)
            twins.run(
                f"CREATE TABLE t{at}_{part} (c {type_}); INSERT INTO t{at}_{part} VALUES {rows}"
            )
    twins.db.sql("CHECKPOINT")
    for at, type_ in enumerate(VALUES):
        same = (
            "lower" if "NOCASE" in type_ else "normalized_interval" if type_ == "INTERVAL" else ""
        )
        for part in (0, 1):
            ends = f"{same}(min(c))::VARCHAR, {same}(max(c))::VARCHAR"
            twins.check(f"SELECT {ends} FROM t{at}_{part}", modes=["'always'"])
