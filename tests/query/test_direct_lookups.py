"""Small lookups bypass DuckDB once that pays, and only for the shapes that are certain."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
from direct import decode_at_once, is_direct, read_by_pages

import skipstone

ROWS = "SELECT i AS id, i % 100 AS c, md5(i::TEXT) AS s, i / 4 AS d FROM range(30000) AS r(i)"

BOTH_WAYS = pytest.mark.parametrize("filled", [decode_at_once, read_by_pages], indirect=True)


@pytest.fixture
def filled(twins, monkeypatch, request):
    getattr(request, "param", decode_at_once)(monkeypatch)
    twins.duck.execute(f"CREATE TABLE t AS {ROWS}")
    twins.db.sql(f"""CREATE TABLE t (PRIMARY KEY (id)) WITH (file_rows = 2048) AS {ROWS};
                     CREATE INDEX by_c ON t (c, id DESC)""")
    return twins


def again(twins, sql, params=None):
    """Run a query twice, check the second result, and return it."""
    twins.db.sql(sql, params)
    return twins.check(sql, params, ordered="ORDER BY" in sql, modes=["true"])[0]


@pytest.mark.parametrize(
    "query",
    [
        "FROM t WHERE id = 7",
        "FROM t WHERE id = -1",
        "FROM t WHERE s = 'new'",
        "FROM t WHERE id = 7::BIGINT LIMIT 1",
        "SELECT c FROM t WHERE c = 5 LIMIT 3 OFFSET 200",
        "SELECT count(*), count(*) AS n FROM t",
        "SELECT t.* FROM t WHERE d < 10 ORDER BY d DESC LIMIT 3",
        "SELECT x.s AS text, c FROM main.t AS x WHERE 7 = x.id",
        "FROM t WHERE id IN (29999, 5, 5, 12000) AND s <> ''",
        "FROM t WHERE id >= 2000 AND id < 2100 AND d > 510",
        "FROM t WHERE id > 2040 ORDER BY id LIMIT 20",
        "FROM t WHERE id < 20000 ORDER BY id DESC LIMIT 5 OFFSET 3000",
        "FROM t WHERE c = 5 AND id < 9000 ORDER BY id DESC LIMIT 3",
        "FROM t WHERE c IN (5, 6) ORDER BY s LIMIT 3",
        "SELECT count(*), count(s), sum(id), min(s), max(id) FROM t WHERE c = 5",
        "SELECT count(*), sum(id), min(s) FROM t WHERE c = 500",
        "SELECT s, id FROM t WHERE id < 7 ORDER BY 1",
        "SELECT count(*) FROM t WHERE id < 700 GROUP BY c",
        "SELECT c, s FROM t WHERE id BETWEEN 2000 AND 2100 GROUP BY ALL",
        "SELECT sum(id), c AS k, min(s) FROM t WHERE c < 9 GROUP BY 2 ORDER BY k DESC LIMIT 5",
        "SELECT c, count(s) FROM t WHERE c = 500 GROUP BY c ORDER BY 1",
        "SELECT a.c, count(*) FROM t a JOIN t b USING (c) WHERE a.id IN (5, 6) GROUP BY a.c",
        "SELECT b.* FROM t AS a JOIN t AS b ON b.c = a.c WHERE a.id = 207",
        "FROM t AS a JOIN t AS b USING (c) WHERE b.id IN (5, 105, 6) AND a.id < 400",
        "FROM t AS a, t AS b WHERE a.c = b.id AND a.id < 3 ORDER BY b.s DESC LIMIT 2",
        "SELECT count(*), max(b.s) FROM t AS a JOIN t AS b ON b.id = a.c WHERE a.id = -5",
    ],
)
@BOTH_WAYS
def test_these_are_direct(filled, query):
    assert is_direct(again(filled, query))
    filled.run("DELETE FROM t WHERE id % 7 = 0; INSERT INTO t VALUES (-1, 5, 'new', 0)")
    assert is_direct(again(filled, query))
    assert "a direct lookup" in filled.db.sql(f"EXPLAIN {query}").to_text()


@pytest.mark.parametrize(
    "query",
    [
        "FROM t WHERE d > 10",
        "FROM t WHERE s <> 'x'",
        "SELECT count(s) FROM t",
        "FROM t WHERE id = 7 OR c = 5",
        "FROM t WHERE id = 7 AND s LIKE '%a'",
        "FROM t WHERE id = 7e0",
        "FROM t WHERE id = '7'",
        "SELECT id + 1 FROM t WHERE id = 7",
        "SELECT * EXCLUDE (s) FROM t WHERE id = 7",
        "SELECT DISTINCT c FROM t WHERE id < 700",
        "SELECT sum(d) FROM t WHERE id < 7",
        "SELECT count(DISTINCT c) FROM t WHERE id < 700",
        "SELECT count(*) FILTER (c > 5) FROM t WHERE id < 700",
        "SELECT count(*) FROM t WHERE id < 700 GROUP BY d",
        "SELECT count(*) FROM t WHERE id < 700 GROUP BY ROLLUP (c)",
        "SELECT c % 2 AS c, count(*) FROM t WHERE id < 700 GROUP BY 1",
        "SELECT c, count(*) AS n FROM t WHERE id < 700 GROUP BY c ORDER BY n, c",
        "SELECT count(*) FROM t WHERE id < 700 HAVING count(*) < 5",
        "FROM t WHERE id < 700 ORDER BY id LIMIT 1%",
        "WITH t AS (SELECT 7 AS id) FROM t WHERE id = 7",
        "FROM t AS a LEFT JOIN t AS b ON b.id = a.c WHERE a.id = 7",
        "FROM t AS a JOIN t AS b ON b.id = a.c AND b.s = a.s WHERE a.id = 7",
        "FROM t AS a JOIN t AS b ON b.id = a.d WHERE a.id = 8",
        "FROM t AS a JOIN t AS b ON a.id = a.c WHERE a.id = 7 AND b.id = 8",
        "FROM t WHERE id = c AND id < 9",
        "FROM (FROM t ORDER BY id LIMIT 3) WHERE id = 7",
    ],
)
def test_these_go_through_duckdb(filled, query):
    assert not is_direct(again(filled, query))
    assert "d > 10" in query or "a direct lookup" not in filled.db.sql(f"EXPLAIN {query}").to_text()


@pytest.mark.parametrize("setting", ["direct_lookups = false", "default_collation = 'nocase'"])
def test_a_setting_turns_them_off(filled, setting):
    filled.db.sql(f"SET {setting}")
    assert not is_direct(again(filled, "FROM t WHERE id = 7"))


def test_duckdb_decides_whether_parameters_are_valid(filled):
    query = "FROM t WHERE id = ?"
    assert is_direct(again(filled, query, [7]))
    for params in ([7, 8], [], ["seven"], {"id": 7}):
        with pytest.raises(skipstone.Error):
            filled.db.sql(query, params)


@pytest.mark.parametrize("test", ["IN ?", "= ANY (?)"])
def test_a_list_as_one_parameter(filled, test):
    for ids in ([7, 29_000, 7, -4], []):
        assert is_direct(again(filled, f"FROM t WHERE id {test}", [ids]))
    for ids in ([7, None], [7, 8.5], None):
        assert not is_direct(again(filled, f"FROM t WHERE id {test}", [ids]))


def test_a_result_has_every_form(filled):
    query = "FROM t WHERE id < 30 ORDER BY s"
    usual, direct = filled.db.sql(query), filled.db.sql(query)
    assert is_direct(direct) and not is_direct(usual)
    assert [direct.fetchone(), *direct.fetchmany(2), *direct] == usual.fetchall()
    assert direct.df().equals(usual.df()) and direct.pl().equals(usual.pl())
    assert direct.to_arrow_reader().read_all() == usual.to_arrow_table()
    assert (direct.to_text(), direct.scans) == (usual.to_text(), usual.scans)
    assert direct.to_arrow_table().get_total_buffer_size() < 2000  # and not whole blocks


def test_the_first_rows_are_found_beyond_deleted_blocks(filled):
    filled.db.sql("ALTER TABLE t SET (write_only = true)")
    filled.run("DELETE FROM t WHERE id BETWEEN 100 AND 9000")
    again(filled, "FROM t WHERE id > 95 ORDER BY id LIMIT 20")


@BOTH_WAYS
def test_a_clone_has_its_own_added_column(filled):
    db = filled.db
    db.sql("CREATE TABLE u CLONE t; ALTER TABLE t ADD x INT DEFAULT 1; ALTER TABLE u ADD x TEXT")
    for table, value in 2 * [("t", 1), ("u", None)]:
        assert (result := db.sql(f"SELECT x FROM {table} WHERE id = 7")).fetchall() == [(value,)]
    assert is_direct(result)


def test_a_transaction_reads_its_snapshot_and_its_own_rows(filled):
    db, query = filled.db, "SELECT id, s FROM t WHERE id IN (1, 2, 3) ORDER BY id"
    before = again(filled, query).fetchall()
    db.sql("BEGIN; UPDATE t SET s = 'own' WHERE id = 1")
    other = threading.Thread(target=db.sql, args=["DELETE FROM t WHERE id = 2"])
    other.start()
    other.join()
    assert is_direct(result := db.sql(query)) and result.fetchall() == [(1, "own"), *before[1:]]
    db.sql("ROLLBACK")
    assert db.sql(query).fetchall() == [before[0], before[2]]


@BOTH_WAYS
def test_threads_share_the_blocks(filled):
    def look_up(id_):
        return filled.db.sql("SELECT id, c FROM t WHERE id = ?", [id_]).fetchall()

    ids = range(0, 30000, 37)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(look_up, ids)) == [[(each, each % 100)] for each in ids]


@BOTH_WAYS
@pytest.mark.plain_folder
def test_a_damaged_block_is_not_decoded(filled, lake, caplog):
    query = "SELECT s FROM t WHERE id = ?"
    path = Path(next(row[3] for row in filled.db.sql("SHOW FILES FROM t") if row[0] == "t"))
    right = filled.duck.execute(query, [7]).fetchall()
    path.write_bytes(path.read_bytes().replace(right[0][0][8:20].encode(), b"x" * 12))
    with skipstone.connect(lake) as db:
        db.sql(query, [20_000])
        assert db.sql(query, [7]).fetchall() == right and db.check()
    assert "Another layout was read" in caplog.text


def cached(db):
    return {name: size for name, size, *_ in db.sql("SHOW CACHES")}.get("blocks", 0)


def test_blocks_are_decoded_only_as_lookups_pay_for_them(db):
    rows = "SELECT i AS id, md5(i::TEXT) AS s FROM range(1000000) AS r(i)"
    db.sql(f"CREATE TABLE t (PRIMARY KEY (id)) AS {rows}")
    ids = (n * 387_433 % 1_000_000 for n in count())

    def look_up(times):
        return [is_direct(db.sql("FROM t WHERE id = ?", [next(ids)])) for _ in range(times)]

    db.sql("SET memory_limit = '100MB'")  # the table does not fit
    assert all(look_up(60)[20:]) and cached(db) == 0
    db.sql("SET memory_limit = '2GB'")
    assert all(look_up(1000)[1:]) and cached(db) > 40_000_000
    db.sql("SET memory_limit = '100MB'")
    assert cached(db) <= 20_000_000


@pytest.mark.plain_folder
def test_lookups_do_not_import_pandas(filled, lake):
    program = f"""if True:
        import sys, skipstone
        db = skipstone.connect({str(lake)!r})
        for n in range(60):
            db.sql(f"FROM t WHERE c = {{n}} ORDER BY s LIMIT 3").to_arrow_table()
            db.sql(f"SELECT count(*), sum(id) FROM t WHERE id IN ({{n}}, 9000)").fetchall()
        sys.exit("pandas" in sys.modules or "thrift" not in sys.modules)"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_fields_of_a_struct_are_not_taken_for_the_table(twins, monkeypatch):
    decode_at_once(monkeypatch)
    twins.run("CREATE TABLE t (id INT PRIMARY KEY, s STRUCT(a INT, b INT))")
    twins.run("INSERT INTO t VALUES (1, (2, 3))")
    assert not is_direct(again(twins, "SELECT s.* FROM t WHERE id = 1"))
    assert is_direct(again(twins, "SELECT S.* FROM t AS s WHERE id = 1"))


def test_a_lookup_decodes_few_pages_or_none(twins, monkeypatch):
    read_by_pages(monkeypatch)
    twins.run("""CREATE TABLE t (id INT PRIMARY KEY, k INT, body TEXT, gone TIMESTAMP);
                 INSERT INTO t SELECT i, i % 9, repeat(md5(i::TEXT), 20), NULL
                 FROM range(40000) AS r(i)""")
    for rest in ("id = 7", "id > 7 LIMIT 5", "id > 7 AND k = 2 LIMIT 5 OFFSET 9"):
        assert is_direct(again(twins, f"FROM t WHERE {rest}")), rest
    many = ", ".join(map(str, range(0, 40000, 2000)))
    for rest in ("id < 16000 ORDER BY k, id LIMIT 5", f"id IN ({many})"):
        assert not is_direct(again(twins, f"FROM t WHERE {rest}")), rest


def test_pages_give_no_more_rows_than_were_asked_for(twins, monkeypatch):
    read_by_pages(monkeypatch)
    rows = "SELECT i AS id, i % 2048 AS k, md5(i::TEXT) AS v, -i AS w FROM range(20000) AS r(i)"
    twins.duck.execute(f"CREATE TABLE t AS {rows}")
    twins.db.sql(f"CREATE TABLE t (PRIMARY KEY (id)) WITH (file_rows = 2048) AS {rows}")
    assert is_direct(again(twins, "FROM t WHERE id BETWEEN 1 AND 13007 AND k IN (1005, 1006)"))


def test_a_position_may_differ_between_runs_and_many_totals_are_left_to_duckdb(filled):
    for at in (1, 2, 1):
        assert is_direct(again(filled, f"SELECT s, id FROM t WHERE id < 7 ORDER BY {at}"))
    totals = "SELECT c, sum(id) FROM t WHERE id < ? GROUP BY c"
    assert is_direct(again(filled, totals, [20]))
    assert not is_direct(again(filled, totals, [700]))


def test_pages_are_found_among_nested_columns(twins, monkeypatch):
    read_by_pages(monkeypatch)
    twins.run("""CREATE TABLE t (s STRUCT(a INT, b INT[]), id INT PRIMARY KEY, l TEXT[], v TEXT);
                 INSERT INTO t SELECT (i, [i]), i, ['a'], 'v' || i FROM range(40000) AS r(i)""")
    assert is_direct(again(twins, "SELECT v FROM t WHERE id = 31234"))
    assert not is_direct(again(twins, "SELECT v, l FROM t WHERE id = 31234"))


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id % 3, sum(id) FROM t WHERE c = 5 GROUP BY 1",
        "SELECT upper(s) FROM t WHERE id IN (7, 20000, -1) AND s LIKE '%5%'",
        "SELECT b.id + 1 FROM t AS a JOIN t AS b ON b.c = a.c WHERE a.id = 207",
        "SELECT b.* FROM t AS a LEFT JOIN t AS b ON b.id = a.c WHERE a.id IN (-1, 207, 208)",
    ],
)
def test_other_small_queries_get_their_rows_from_the_same_blocks(filled, monkeypatch, query):
    filled.run("DELETE FROM t WHERE id % 8 = 0; INSERT INTO t VALUES (-1, 5, 'new5', 0)")
    filled.check(query)
    monkeypatch.delattr("skipstone.table.scan.scanner.read_verified_files")
    filled.check(query, modes=["true"])


@pytest.mark.parametrize(
    "type_", ["DATE", "TIMESTAMP", "TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMPTZ"]
)
def test_times_beyond_pythons(twins, monkeypatch, type_):
    decode_at_once(monkeypatch)
    twins.run(f"""CREATE TABLE t (id INT PRIMARY KEY, v {type_});
                  INSERT INTO t VALUES (1, 'infinity'), (2, '-infinity'), (3, '0044-03-15 (BC)')""")
    for query in ("FROM t WHERE id > 0", "SELECT min(v), max(v) FROM t WHERE id > 0"):
        usual = twins.db.sql(query).to_arrow_table()
        assert is_direct(result := again(twins, query)) and result.to_arrow_table() == usual


@pytest.mark.parametrize("operator", ["=", ">"])
def test_a_text_that_duckdb_refuses_is_refused(filled, operator):
    query = f"FROM t WHERE id = 1 AND s {operator} ?"
    assert is_direct(again(filled, query, ["a"]))
    with pytest.raises(skipstone.Error):
        filled.db.sql(query, ["\ud800"])


def test_a_cube_that_straddles_a_copys_watermark_gives_no_row_twice(filled):
    db = filled.db
    db.sql("ALTER TABLE t SET (write_only = true)")
    filled.run("INSERT INTO t VALUES (-1, 5, 'new', 0)")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "skipstone.model.state.layout.Layout.is_maintained", lambda own, *_: not own.index
        )
        db.sql("OPTIMIZE t")
    for query in ("FROM t WHERE c = 5", "FROM t WHERE c < 10"):
        assert is_direct(result := again(filled, query)) and result.scans[0].tail_files_read


def test_nested_values_with_and_without_nulls_are_joined(twins, monkeypatch):
    decode_at_once(monkeypatch)
    twins.run("CREATE TABLE t (id INT PRIMARY KEY, v STRUCT(a INT, b INT[]))")
    for row in ("(1, {'a': 1, 'b': [1]})", "(2, {'a': NULL, 'b': [NULL]})"):
        twins.run(f"INSERT INTO t VALUES {row}; CHECKPOINT")
    assert is_direct(again(twins, "FROM t WHERE id IN (1, 2)"))


def test_a_join_that_would_repeat_a_long_value_goes_through_duckdb(filled):
    filled.run("CREATE TABLE post (c BIGINT PRIMARY KEY, body TEXT)")
    filled.run("INSERT INTO post VALUES (1, 'short'), (2, repeat('x', 100000))")
    query = "SELECT body, id FROM post JOIN t USING (c) WHERE c = ? ORDER BY id LIMIT 2"
    assert [is_direct(again(filled, query, [c])) for c in (1, 2)] == [True, False]
