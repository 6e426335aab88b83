"""A subquery gives right answers where DuckDB's syntax tree has it more often than the text."""

JOIN = "(SELECT count(*) AS n FROM t a, t b WHERE a.id = b.id AND b.id < 3)"
CORRELATED = "(SELECT max(a.id) FROM t a WHERE a.id = t.id + 1)"
PLACES = [
    "SELECT CASE {} WHEN 1 THEN 1 WHEN 3 THEN 2 END FROM t",
    "SELECT id FROM t WHERE id < 9 AND CASE {} WHEN 1 THEN true WHEN 3 THEN id < 5 END",
    "SELECT CASE CASE {} WHEN 1 THEN 1 WHEN 3 THEN 2 END WHEN 1 THEN 0 WHEN 2 THEN id END FROM t",
    "SELECT count(*) OVER w AS n, max(id) OVER w FROM t WHERE id < 9 WINDOW w AS (ORDER BY {})",
    "SELECT count(*) FROM t GROUP BY GROUPING SETS (({}), ())",
]


def test_a_subquery_that_duckdb_copies(twins):
    twins.run("CREATE TABLE t AS SELECT i AS id FROM range(100) r(i)")
    twins.db.sql(f"CHECKPOINT; CREATE MATERIALIZED VIEW m AS {JOIN[1:-1]}")
    for place in PLACES:
        for subquery in (JOIN, JOIN.replace("count(*)", "sum(a.id)"), CORRELATED):
            twins.check(place.format(subquery))
