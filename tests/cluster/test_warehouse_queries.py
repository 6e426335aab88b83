"""Every form of query gives DuckDB's answer on workers, however its rows are exchanged."""

import datetime as dt

import pyarrow as pa
import pytest
from oracle import Twins
from shared_workers import EXCHANGE_MODES, force_exchange_mode, report

import skipstone

THOROUGH = pytest.mark.thorough
FACTS = """
SELECT i AS id, CASE WHEN i % 11 > 0 THEN i % 37 END AS k, CAST(i % 5 AS INTEGER) AS g,
  CASE WHEN i % 13 > 0 THEN 'name ' || i % 101 END AS s, CAST(i % 997 / 8 AS DECIMAL(9, 3)) AS d,
  ['0', '-0.0', 'nan', '0.5', NULL][i % 5 + 1]::DOUBLE AS f, range(i % 3) AS l,
  DATE '2024-01-01' + CAST(i % 400 AS INT) AS day, {'a': i % 4, 'b': 'x' || i % 3} AS st,
  to_hours(i % 3 * 24) + to_days(i % 2) AS span, CAST(i AS HUGEINT) << 100 AS huge
FROM range(3000) t(i)"""
SIDES = """
SELECT CASE WHEN i % 7 > 0 THEN i END AS k, 'side ' || i AS label, i % 3 AS w
FROM range(20, 60) t(i)"""


def statements(text):
    return [each.strip() for each in text.split(";")[:-1]]


SPLIT = statements("""
SELECT count(*), count(k), sum(d), avg(d), min(s), max(day), sum(huge), bool_and(g < 9),
  bit_xor(id) FROM t;
SELECT count(*), sum(d), count_if(g = 1), stddev(id), first(s), approx_count_distinct(k) FROM t
  WHERE s = 'name 1x';
SELECT g, count(*) FILTER (k > 9), stddev(id), corr(id, k), approx_count_distinct(s), avg(span)
  FROM t GROUP BY g;
SELECT k, first(id), last(id), any_value(s), first(id) FILTER (id > 1500), arg_max(s, id),
  arg_min(id, g) FROM t GROUP BY k;
SELECT k, list(id), string_agg(s, '|'), median(d), quantile_cont(id, 0.3), max(id, 2) FROM t
  GROUP BY k;
SELECT list(id ORDER BY s, id), median(id) FROM t WHERE id % 50 = 0;
SELECT g, count(DISTINCT k), count(DISTINCT s), sum(id) FROM t GROUP BY g HAVING sum(id) >
  899000;
SELECT g, k % 2, grouping(g), count(*), sum(d) FROM t GROUP BY ROLLUP (g, k % 2);
SELECT g, count(*), median(id) FROM t GROUP BY CUBE (g);
SELECT g, count(*) FROM t WHERE s = 'name 1x' GROUP BY ROLLUP (g);
SELECT abs(f), st, l, count(*) FROM t GROUP BY f, st, l;
SELECT epoch(span), count(*) FROM t GROUP BY span;
SELECT n, count(*) FROM (SELECT k, count(*) AS n FROM t GROUP BY k) GROUP BY n;
SELECT k, max(n) FROM (SELECT k, s, count(*) AS n FROM t GROUP BY k, s) GROUP BY k;
SELECT DISTINCT g, k AS filename FROM t;
SELECT DISTINCT ON (k) k, id FROM t;
SELECT DISTINCT ON (k) k, id FROM t ORDER BY k, d DESC, id;
SELECT id, label FROM t JOIN u USING (k);
SELECT id, label FROM t LEFT JOIN u ON t.k = u.k AND w > g;
SELECT id, label FROM u LEFT JOIN t ON t.k = u.k AND w > g;
SELECT id, label FROM t FULL JOIN u ON t.k = u.k;
SELECT u.k, count(*) FROM t FULL JOIN u ON t.k = u.k GROUP BY u.k;
SELECT u.k, count(*) FROM t LEFT JOIN u ON t.k = u.k GROUP BY u.k;
SELECT t.k, count(*) FROM u LEFT JOIN t ON t.k = u.k GROUP BY t.k;
SELECT u.k, count(*) FROM t JOIN u ON t.k = u.k GROUP BY u.k;
SELECT id, label FROM t FULL JOIN u ON t.id + 50 < u.k;
SELECT id, label FROM u LEFT JOIN t ON t.id + 50 < u.k;
SELECT id, label FROM t JOIN u ON t.k IS NOT DISTINCT FROM u.k WHERE id < 300;
SELECT id, label FROM t JOIN u ON t.g = u.k - 20 OR t.id = u.k;
SELECT a.id, b.id FROM t a JOIN t b ON a.f = b.f AND a.k = b.k AND a.s = b.s AND a.id < b.id +
  1;
SELECT a.id, b.id, c.id FROM t a JOIN t b ON a.id = b.id + 1 JOIN t c ON c.id = a.id AND c.g =
  a.g;
SELECT count(*) FROM t a, t b, u WHERE a.id < 20 AND b.g = 1;
SELECT id, label FROM t ASOF JOIN u ON t.g = u.w AND t.id >= u.k;
SELECT id, label FROM t ASOF LEFT JOIN u ON t.id <= u.k;
SELECT id FROM t WHERE k IN (SELECT k FROM u);
SELECT id FROM t WHERE k NOT IN (SELECT k FROM u WHERE k > 0);
SELECT id, k IN (SELECT k FROM u), k > ALL (SELECT w FROM u), (k, g) IN (SELECT (k, w) FROM u)
  FROM t;
SELECT label, k IN (SELECT k FROM t), k IN (SELECT k FROM t WHERE s = 'name 1x') FROM u;
SELECT label FROM u WHERE EXISTS (FROM t WHERE t.k = u.k AND t.g <> u.w);
SELECT label FROM u WHERE NOT EXISTS (FROM t WHERE t.k = u.k);
SELECT id, EXISTS (FROM u WHERE u.k = t.k) FROM t;
SELECT label, (SELECT count(*) FROM t WHERE t.k = u.k), (SELECT s FROM t WHERE t.id = u.k) FROM
  u;
SELECT id FROM t WHERE d > (SELECT avg(d) FROM t i WHERE i.k = t.k) AND id > (SELECT max(k) FROM
  u);
SELECT label, top FROM u, (SELECT id AS top FROM t WHERE t.k = u.k ORDER BY id DESC LIMIT 2);
SELECT id, x FROM t, unnest(l) AS own(x);
SELECT id, unnest(l), st.b FROM t WHERE g = 2;
SELECT id, n FROM t JOIN (VALUES (1, 'one'), (2, 'two')) AS v(g, n) USING (g) JOIN range(9) r(k)
  USING (k);
SELECT id, rank() OVER (PARTITION BY k ORDER BY d), sum(d) OVER (PARTITION BY k, g) FROM t;
SELECT id, lag(s) OVER (ORDER BY id), count(*) OVER (PARTITION BY g) FROM t;
SELECT id, k FROM t QUALIFY row_number() OVER (PARTITION BY k ORDER BY id DESC) <= 2;
SELECT k FROM t UNION SELECT w FROM u;
SELECT k FROM t EXCEPT SELECT k FROM u;
SELECT k, g FROM t INTERSECT ALL SELECT k, w FROM u;
SELECT k FROM t EXCEPT ALL SELECT k FROM u;
SELECT k, count(*) FROM (SELECT k FROM t UNION ALL SELECT 7 UNION ALL SELECT t.k FROM t JOIN u
  USING (k)) GROUP BY k;
WITH c AS MATERIALIZED (SELECT k, sum(d) AS n FROM t GROUP BY k) FROM c a JOIN c b ON a.k = b.k
  + 1;
WITH c AS (SELECT k, g FROM t WHERE id < 900) SELECT count(*) FROM c a JOIN c b USING (k) JOIN c
  USING (k);
SELECT id, list_transform(l, lambda x: x + id), '"r1.c0"  r2.c1 '' ' AS "a ""b" FROM t WHERE id
  % 99 = 0;
""")
IN_ORDER = statements("""
FROM t;
SELECT id FROM t WHERE g = 3 LIMIT 7 OFFSET 400;
SELECT id FROM t WHERE id > 2990 OR s = 'name 1x' LIMIT 50;
SELECT id FROM t OFFSET 2990;
SELECT id, row_number() OVER () FROM t WHERE g = 1;
SELECT id FROM t WHERE g = 1 UNION ALL SELECT 5 UNION ALL SELECT k FROM u;
SELECT id, s FROM t ORDER BY s DESC NULLS FIRST, id LIMIT 20 OFFSET 3;
SELECT s FROM t ORDER BY f, id;
SELECT k, sum(d) FROM t GROUP BY k ORDER BY 2 DESC LIMIT 5;
SELECT k, g, count(*) FROM t GROUP BY k, g ORDER BY g DESC, k;
SELECT k FROM t UNION ALL SELECT k FROM u ORDER BY 1 DESC LIMIT 30;
SELECT k FROM t EXCEPT SELECT w FROM u ORDER BY 1;
""")
UNSPLIT = statements("""
SELECT count(*) FROM (FROM t USING SAMPLE 10 ROWS);
SELECT count(*) FROM t WHERE random() < 2 AND g = 1;
SELECT count(DISTINCT upper(s) COLLATE nocase) FROM t;
SELECT id FROM t WHERE g = 1 LIMIT 2%;
SELECT id, label FROM t POSITIONAL JOIN u;
WITH RECURSIVE r(n) AS (SELECT 1 UNION SELECT k + 1 FROM r JOIN t ON k = n) FROM r;
SELECT current_setting('threads') > 0, count(*) FROM t WHERE g = 1;
""")


@pytest.fixture(scope="module")
def distributed(workers, tmp_path_factory):
    """Twins on workers, whose files have deleted rows and whose log has rows.

    It uses one thread, so that list() has a fixed order.
    """
    with skipstone.connect(tmp_path_factory.mktemp("distributed") / "lake", threads=1) as db:
        twins = Twins(db)
        twins.float_digits = 9
        for name, rows, size in (("t", FACTS, 500), ("u", SIDES, 15)):
            twins.duck.execute(f"CREATE TABLE {name} AS {rows}")
            db.sql(f"CREATE TABLE {name} WITH (file_rows = {size}) AS {rows}; CHECKPOINT")
        twins.run("DELETE FROM t WHERE id % 41 = 1")
        twins.run("INSERT INTO t (id, k, g, s) VALUES (5000, 22, 1, 'new'), (5001, NULL, 2, NULL)")
        workers.use(db)
        yield twins


@THOROUGH
@pytest.mark.parametrize("exchange_mode", EXCHANGE_MODES)
@pytest.mark.parametrize("query", SPLIT + IN_ORDER)
def test_a_distributed_query_gives_the_answer_of_one_process(
    distributed, monkeypatch, exchange_mode, query
):
    force_exchange_mode(monkeypatch, exchange_mode)
    distributed.check(query, ordered=query in IN_ORDER, modes=["true"])
    assert exchange_mode != "shuffled" or report(distributed.db, query).is_distributed


@pytest.mark.parametrize("query", UNSPLIT)
def test_a_query_that_cannot_be_distributed_still_scans_on_workers(distributed, query):
    distributed.check(query, modes=["true"])
    found = report(distributed.db, query)
    assert sum(found.files) and not found.is_distributed


def test_parameters_reach_the_workers(distributed):
    distributed.check(
        "SELECT count(*), ? FROM t WHERE s = ? OR day < ?", [1, "'", dt.date(2024, 2, 1)]
    )
    distributed.check(
        "SELECT $a, k FROM t WHERE list_contains($b, id) LIMIT $a", {"a": 2, "b": [3, 2000]}
    )


def test_the_workers_have_the_settings_of_the_connection(workers, twins):
    workers.use(twins.db)
    twins.run("CREATE TABLE t AS SELECT i, to_timestamp(i * 999) AS at FROM range(30000) t(i)")
    twins.run("SET TimeZone = 'Asia/Kolkata'; SET integer_division = true")
    twins.run("SET default_null_order = 'nulls_first'; SET default_order = 'desc'")
    query = (
        "SELECT nullif(\"at\"::DATE, '1970-01-02'), sum(i / 7) FROM t GROUP BY 1 ORDER BY 1 LIMIT 4"
    )
    twins.check(query, ordered=True)
    assert report(twins.db, query).is_distributed


def test_all_workers_see_the_same_current_time(distributed):
    query = "SELECT count(DISTINCT now() + to_seconds(id * 0)), max(now()) = now() FROM t"
    assert distributed.db.sql(query).fetchall() == [(1, True)]


def test_a_query_joins_temporary_tables_and_registered_frames(distributed, save):
    frame, path = pa.table({"k": [1, 2, 22]}), save("k,v\n1,a\n22,b\n")
    distributed.db.register("frame", frame)
    distributed.duck.register("frame", frame)
    distributed.run("CREATE TEMP TABLE own AS SELECT 22 AS k")
    for side in ("frame", "own", f"read_csv('{path}')"):
        distributed.check(query := f"SELECT k, count(*), k FROM t JOIN {side} USING (k) GROUP BY k")
        assert report(distributed.db, query).is_distributed
    distributed.check("SELECT k, count(*) FROM t JOIN temp.own USING (k) GROUP BY k")


@pytest.mark.parametrize("rows", [3, 20000])
def test_a_limit_holds_over_a_source_whose_size_is_a_guess(distributed, save, rows):
    frame, path = pa.table({"i": range(50000)}), save("i\n" + "1\n" * 50000)
    distributed.db.register("many", frame)
    distributed.duck.register("many", frame)
    for source in ("many", f"read_csv('{path}')", "(FROM many UNION ALL SELECT id FROM t)"):
        limited = f"(FROM {source} ORDER BY i LIMIT {rows}) UNION ALL (FROM {source} LIMIT {rows})"
        distributed.check(f"SELECT count(*) FROM ({limited}), t WHERE id = 7", modes=["true"])


def test_a_temporary_table_keeps_its_collation(distributed):
    distributed.run(
        "CREATE TEMP TABLE names (s VARCHAR COLLATE nocase); INSERT INTO names SELECT 'NAME 7'"
    )
    assert distributed.check("SELECT id FROM t JOIN names USING (s)")[0].fetchall()


def test_a_transaction_reads_its_own_writes(distributed):
    distributed.run(
        "BEGIN; DELETE FROM t WHERE g = 2; INSERT INTO t (id, g) SELECT *, 9 FROM range(20000)"
    )
    try:
        distributed.check("SELECT g, count(*), sum(id) FROM t GROUP BY g")
    finally:
        distributed.run("ROLLBACK")


@pytest.mark.parametrize(
    ("query", "error", "text"),
    [
        ("SELECT sum(CAST(s AS INT)) FROM t", skipstone.DataError, "Could not convert string"),
        ("SELECT (SELECT id FROM t WHERE t.k = u.k) FROM u", skipstone.DataError, "More than one"),
        ("SELECT nothing FROM t", skipstone.ProgrammingError, '"nothing" not found'),
    ],
)
def test_an_error_is_that_of_one_process(distributed, query, error, text):
    with pytest.raises(error, match=text):
        distributed.db.sql(query).fetchall()


def test_a_result_outlives_its_warehouse(workers, db, monkeypatch):
    monkeypatch.setattr("skipstone.cluster.scheduling.exchange._HELD_BYTES", 1 << 20)
    db.sql("CREATE TABLE t WITH (file_rows = 100000) AS FROM range(900000) t(i)")
    result = workers.use(db).sql("FROM t")
    db.close()
    assert result.to_arrow_table()["i"].to_pylist() == list(range(900_000))
