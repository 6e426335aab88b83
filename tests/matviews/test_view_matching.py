"""A materialized view answers the queries that it can, and EXPLAIN says why not the others."""

import datetime as dt

import pytest
from oracle import Twins

import skipstone
from skipstone import ProgrammingError

VIEWS = {
    "daily": "SELECT date_trunc('day', ts) AS day, shop, count(*) AS n, sum(price) AS total,"
    " avg(units) AS mean, min(price) AS least, max(note) AS last FROM sales GROUP BY ALL",
    "weekly": "SELECT date_trunc('week', ts) AS week, sum(tip) AS tips FROM sales GROUP BY 1",
    "large": "SELECT item, sum(units * price) AS worth FROM sales WHERE units > 5 GROUP BY item",
    "by_town": "SELECT town, s.shop, sum(id) AS ids FROM sales s JOIN shops p ON s.shop = p.shop"
    " JOIN towns USING (town) WHERE NOT closed GROUP BY ALL",
    "noted": "SELECT id, note, size FROM sales JOIN shops USING (shop) WHERE note LIKE 'n1%'",
    "routes": "SELECT a.town, b.town AS goal, sum(tip) AS tips, count(*) AS n FROM sales"
    " JOIN shops a ON sales.shop = a.shop JOIN shops b ON item = b.size GROUP BY ALL",
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with skipstone.connect(tmp_path_factory.mktemp("views") / "lake") as db:
        twins = Twins(db)
        twins.float_digits = 11  # the last digit of DuckDB's own mean depends on its plan
        twins.run("""
            CREATE TABLE sales AS SELECT i AS id, TIMESTAMP '2024-12-20' + to_minutes(i * 5) AS ts,
                (i % 7)::INTEGER AS shop, i % 11 AS item, nullif(i % 10, 3) AS units,
                (hash(i) % 9000 / 100)::DECIMAL(7, 2) AS price, i % 4 / 4 AS tip,
                'n' || i % 97 AS note FROM range(40000) r(i);
            CREATE TABLE shops AS
                SELECT i::INTEGER AS shop, 't' || i % 3 AS town, i * 10 AS size FROM range(6) r(i);
            CREATE TABLE towns AS SELECT 't' || i AS town, i = 2 AS closed FROM range(3) r(i);
            CREATE VIEW plain AS SELECT shop AS place, price AS cost FROM sales
        """)
        for name, query in VIEWS.items():
            db.sql(f"CREATE MATERIALIZED VIEW {name} AS {query}")
            twins.duck.execute(f"CREATE VIEW {name} AS {query}")
        yield twins


def sources(twins, query, params=None):
    is_ordered = "ORDER BY" in query and "OVER" not in query
    return {scan.source for scan in twins.scans(query, params, ordered=is_ordered)}


@pytest.mark.parametrize(
    ("view", "query"),
    [
        *((name, f"FROM {name}") for name in VIEWS),
        *VIEWS.items(),
        ("daily", "SELECT SHOP, Sum(s.PRICE), avg(units), avg(price) FROM sales s GROUP BY 1"),
        ("daily", "SELECT count(*), sum(price), min(price) FROM sales WHERE shop = 99"),
        ("daily", "SELECT count(DISTINCT shop), max(shop), count(units) FROM sales WHERE shop > 2"),
        ("daily", "SELECT DISTINCT shop % 2 FROM sales"),
        ("daily", "SELECT shop, grouping(shop), min(shop) FROM sales GROUP BY CUBE (shop)"),
        ("daily", "SELECT shop, count(shop) FROM sales WHERE shop > 9 GROUP BY ROLLUP (1)"),
        ("by_town", """SELECT town, s.shop, grouping(s.shop, town) g, sum(id), rank() OVER
            (PARTITION BY grouping(town) ORDER BY sum(id) DESC) FROM sales s JOIN shops p
            ON s.shop = p.shop JOIN towns USING (town) WHERE NOT closed
            GROUP BY GROUPING SETS ((town), (s.shop, town), (), (town)) HAVING g < 3 OR g = 3"""),
        ("daily", """SELECT shop, 100 * sum(price) / sum(sum(price)) OVER (), count(*) OVER (),
            lag(count(*), 2, 0) OVER w, sum(avg(units)) OVER (w ROWS UNBOUNDED PRECEDING)
            FROM sales GROUP BY shop HAVING shop <> 3 WINDOW w AS (ORDER BY shop DESC)"""),
        ("large", """SELECT item, last_value(sum(units * price)) OVER (ORDER BY item ROWS BETWEEN
            UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING) FROM sales WHERE units > 5 GROUP BY item
            ORDER BY row_number() OVER (ORDER BY item DESC) LIMIT 4"""),
        ("daily", """FROM (SELECT shop, rank() OVER (ORDER BY sum(price)) AS place FROM sales
            GROUP BY shop) WHERE shop = 4"""),
        ("daily", "SELECT year(ts), monthname(ts), sum(price) / count(*) FROM sales GROUP BY ALL"),
        ("daily", "SELECT date_trunc('week', ts), max(note) FROM sales GROUP BY 1 ORDER BY 1 DESC"),
        ("daily", "SELECT ts::DATE ts, count(*) c FROM sales GROUP BY 1 HAVING c < 9 ORDER BY 1"),
        ("daily", "SELECT sum(price) FROM sales WHERE ts >= '2025-01-03' AND ts < '2025-02-01'"),
        ("daily", "SELECT sum(price) FROM sales WHERE ts < current_date - 7 OR shop = 1"),
        ("daily", "SELECT shop FROM sales GROUP BY shop ORDER BY sum(price) DESC LIMIT 2 OFFSET 1"),
        ("daily", "FROM sales SELECT shop AS c3, sum(price) AS c2 GROUP BY c3 ORDER BY -shop"),
        ("daily", "WITH w AS (SELECT shop, count(*) n FROM sales GROUP BY 1) FROM w a, w b"),
        ("daily", "SELECT (SELECT sum(price) FROM sales), 5"),
        ("daily", "SELECT sum(price) FROM sales UNION ALL SELECT sum(units) FROM sales ORDER BY 1"),
        ("daily", "SELECT shop, count(shop) FROM sales GROUP BY 1"),
        ("daily", "SELECT shop FROM sales GROUP BY 1 UNION SELECT 99 ORDER BY shop LIMIT 2"),
        ("daily", "SELECT place, sum(cost) FROM plain GROUP BY place"),
        ("daily", "SELECT sum(main.sales.price) AS s FROM main.sales"),
        ("daily", """SELECT sum(CASE WHEN shop = 2 THEN price ELSE 0 END), avg(units) FILTER
            (shop > 3), min(if(year(ts) = 2025, price, NULL)), count(units) FILTER (shop = 99),
            sum(price) FILTER (shop = 99), sum(if(shop = 99, units, 0)) FROM sales"""),
        ("daily", "SELECT ts::DATE, shop, sum(price) FILTER (shop = 1) FROM sales GROUP BY ALL"),
        ("routes", """SELECT x.town, sum(tip) FROM shops x, shops y, sales
            WHERE y.shop = sales.shop AND x.size = item AND y.town = 't1' GROUP BY 1"""),
        ("routes", """SELECT goal, count(*) FROM (SELECT sales.shop, town AS goal FROM sales
            JOIN shops ON size = item) JOIN shops USING (shop) WHERE town <> goal GROUP BY 1"""),
        ("weekly", "SELECT yearweek(ts), sum(tip), avg(tip) FROM sales GROUP BY 1"),
        ("large", "SELECT sum(price * units) FROM sales WHERE 5 < units AND item IN (1, 2)"),
        ("large", "SELECT sum(units * price) FROM sales WHERE units >= 6"),
        ("by_town", "SELECT sum(id) FROM towns t, shops, sales WHERE NOT closed"
         " AND shops.shop = sales.shop AND t.town = shops.town GROUP BY t.town, shops.shop"),
        ("noted", "SELECT max(size), count(*) FROM shops NATURAL JOIN sales WHERE note = 'n12'"),
        ("noted", "SELECT id + 1 FROM sales JOIN shops USING (shop) WHERE note LIKE 'n15%'"),
        ("noted", "FROM (SELECT id, note FROM sales JOIN shops USING (shop)) WHERE note = 'n1'"),
    ],
)  # fmt: skip
def test_the_view_answers(store, view, query):
    assert sources(store, query) == {view}


@pytest.mark.parametrize(
    ("view", "query"),
    [
        ("daily", "FROM shops p WHERE size < (SELECT avg(price) FROM sales WHERE shop = p.shop)"),
        ("daily", "SELECT size, (SELECT count(*) FROM sales WHERE shop = size / 5) FROM shops"),
        ("daily", "SELECT (SELECT sum(price) FROM sales WHERE shop + size > 14) AS s FROM shops"),
        ("daily", "FROM shops WHERE NOT EXISTS (FROM sales WHERE sales.shop = shops.size)"),
        ("daily", "FROM shops WHERE EXISTS (SELECT id FROM sales WHERE shop > size)"),
        ("large", "FROM shops WHERE size NOT IN (SELECT item FROM sales WHERE units > 5)"),
        ("daily", "SELECT sum(price) FROM sales WHERE shop IN (SELECT size FROM shops)"),
        ("daily", "SELECT count() FROM sales WHERE (shop, 0) IN (SELECT shop, size FROM shops)"),
        ("daily", "SELECT count(*) FROM sales WHERE shop > ANY (SELECT size // 20 FROM shops)"),
        ("daily", """SELECT count(*) FROM sales WHERE shop > (SELECT min(shop) FROM shops)
            AND shop < (SELECT max(shop) FROM shops) AND EXISTS (FROM towns WHERE closed)"""),
        ("daily", """SELECT shop FROM sales GROUP BY 1
            HAVING sum(price) > (SELECT sum(price) / 7 FROM sales WHERE shop IN
                (SELECT shop FROM sales WHERE shop < 9))"""),
    ],
)  # fmt: skip
def test_a_view_serves_a_subquery_and_the_query_around_one(store, view, query):
    assert sources(store, query) - {"shops", "towns"} == {view}


def test_a_subquery_keeps_its_parameters_and_its_outer_columns(store):
    inner = "SELECT shop FROM shops WHERE size > ?"
    query = f"SELECT count(*) + ? AS n FROM sales WHERE shop IN ({inner}) AND shop < ?"
    assert sources(store, query, [1, 10, 5]) == {"daily", "shops"}
    hidden = "FROM range(9) r(c2) WHERE EXISTS (FROM sales WHERE shop = c2)"
    assert sources(store, hidden) == {"sales"}
    lateral = "SELECT count(*) FROM sales WHERE EXISTS (FROM shops WHERE size = sales.shop)"
    assert sources(store, lateral) == {"sales", "shops"}


def test_other_tables_can_be_joined_to_a_view(store):
    query = "SELECT town, max(size), sum(price) FROM sales JOIN shops USING (shop) GROUP BY 1"
    scans = [(scan.table, scan.source) for scan in store.scans(query)]
    assert scans == [("sales", "daily"), ("shops", "shops")]


@pytest.mark.parametrize(
    ("view", "reason", "query"),
    [
        ("daily", "does not group by item", "SELECT item, count(*) FROM sales GROUP BY 1"),
        ("daily", "does not keep sum(id)", "SELECT sum(id) FROM sales"),
        ("daily", "it groups, and the query does not", "SELECT shop FROM sales"),
        ("daily", "cuts through", "SELECT sum(price) FROM sales WHERE ts > '2025-01-03'"),
        ("daily", "cuts through", "SELECT sum(price) FROM sales WHERE ts = TIMESTAMP '2025-01-03'"),
        ("daily", "does not group by ts", "SELECT hour(ts), sum(price) FROM sales GROUP BY 1"),
        ("daily", "an aggregate other than", "SELECT shop, median(price) FROM sales GROUP BY 1"),
        ("daily", "grouping sets", "SELECT shop % 2, sum(price) FROM sales GROUP BY CUBE (1)"),
        ("daily", "window", "SELECT shop, sum(price) OVER (PARTITION BY shop) FROM sales"),
        ("daily", "window", "SELECT count(*) OVER (ROWS 1 PRECEDING) FROM sales GROUP BY shop"),
        ("daily", "does not keep count(DISTINCT price)", "SELECT count(DISTINCT price) FROM sales"),
        ("daily", "must stay", "SELECT sum(price) FROM sales UNION SELECT 9 ORDER BY sum(price)"),
        ("daily", "must stay", "SELECT shop x FROM sales GROUP BY 1 UNION SELECT 9 ORDER BY shop"),
        ("daily", "may vary", "SELECT to_json(struct_pack(shop)) FROM sales GROUP BY shop"),
        ("daily", "a CTE", "WITH c AS (FROM sales) SELECT shop, count(*) FROM c GROUP BY 1"),
        ("daily", "a subquery", "SELECT count(*) FROM sales WHERE shop IN (SELECT 1)"),
        ("weekly", "does not group by ts", "SELECT month(ts), sum(tip) FROM sales GROUP BY 1"),
        ("large", "not imply units > 5", "SELECT sum(units * price) FROM sales WHERE units > 4"),
        ("large", "not group by units", "SELECT sum(units * price) FROM sales WHERE units > 6"),
        ("large", "not imply", "SELECT sum(units * price) FROM sales WHERE units > 5 OR item = 1"),
        ("daily", "does not keep", "SELECT sum(if(shop = 1, price, 1)) FROM sales"),
        ("daily", "does not keep", "SELECT avg(if(shop = 1, units, 0)) FROM sales"),
        ("daily", "does not keep", "SELECT sum(price) FILTER (item = 1) FROM sales"),
        ("routes", "joins shops once more", "SELECT sum(tip) FROM sales JOIN shops USING (shop)"),
        ("by_town", "it joins shops", "SELECT sum(id) FROM sales"),
        ("by_town", "does not join by", "SELECT sum(id) FROM sales s, shops p, towns t"
         " WHERE s.item = p.shop AND p.town = t.town AND NOT closed"),
        ("noted", "not a plain inner", "SELECT id FROM sales LEFT JOIN shops USING (shop)"
         " WHERE note LIKE 'n1%'"),
    ],
)  # fmt: skip
def test_explain_says_why_not(store, view, reason, query):
    assert view not in sources(store, query)
    lines = store.db.sql(f"EXPLAIN {query}").fetchall()[0][1].splitlines()
    assert reason in next(x for x in lines if f" {view}: " in x)


def test_a_mean_is_rounded_as_duckdb_rounds_it(store):
    query = "SELECT ts::DATE, avg(price), avg(units) FROM sales GROUP BY 1 ORDER BY 1"
    result = store.db.sql(query)
    assert (result.scans[0].source, result.fetchall()) == (
        "daily",
        store.duck.sql(query).fetchall(),
    )


def test_matching_depends_on_the_literals_within_one_fingerprint(store):
    for limit, is_used in [(5, True), (4, False), (5, True)]:
        for query, params in [(f"units > {limit}", None), ("units > ?", [limit])]:
            found = sources(store, f"SELECT sum(units * price) FROM sales WHERE {query}", params)
            assert found == {"large" if is_used else "sales"}
    for unit, source in [("month", "daily"), ("hour", "sales"), ("year", "daily")]:
        query = f"SELECT date_trunc('{unit}', ts), sum(price) * {len(unit)} FROM sales GROUP BY 1"
        assert sources(store, query) == {source}


def test_parameters_keep_their_places(store):
    inner = "SELECT sum(units * price) * ? AS s FROM sales WHERE units > ? AND item <> ?"
    assert sources(store, f"SELECT ?, s, ? FROM ({inner}) WHERE s > ?", [1, 2, 3, 5, 4, 0]) == {
        "large"
    }
    named = "SELECT count(*) FROM sales WHERE ts >= $day AND shop < $n LIMIT $n"
    assert sources(store, named, {"day": dt.date(2025, 1, 5), "n": 3}) == {"daily"}


def test_a_wrong_query_keeps_its_own_error(store):
    with pytest.raises(skipstone.ProgrammingError, match=r'"shop" must appear in the GROUP BY'):
        store.db.sql("SELECT shop, sum(price) FROM sales")
    with pytest.raises(skipstone.Error, match="soon"):
        store.db.sql("SELECT sum(price) FROM sales WHERE ts >= 'soon'")


def test_use_indexes_false_reads_the_tables(store):
    for name in VIEWS:
        [result] = store.check(f"FROM {name}", modes=["false"])
        assert result.scans[0].source == "sales"


def test_a_view_does_not_hide_a_mistake_in_exists(db):
    db.sql("""CREATE TABLE f AS SELECT i % 5 AS k FROM range(500) r(i); SET use_indexes = 'always';
        CREATE TABLE p AS SELECT 1 AS id;
        CREATE MATERIALIZED VIEW m AS SELECT k, count(*) FROM f GROUP BY k""")
    query = "FROM p WHERE EXISTS (SELECT {} FROM f WHERE k = p.id)"
    assert "m" in {scan.source for scan in db.sql(query.format("k")).scans}
    with pytest.raises(ProgrammingError, match="year"):
        db.sql(query.format("year(k)"))
