"""Each private entry point of DuckDB's client that Skipstone uses. Run this first on a new DuckDB.

Every query depends on these. A failure here names the entry point that has changed, where the rest
of the suite would fail everywhere at once.
"""

import json

import duckdb
import pyarrow as pa
import pytest

from skipstone.engine import private_api
from skipstone.engine.cursor import registrations_in

_PIVOT = "PIVOT (SELECT 'a' AS k, 1 AS v) ON k USING sum(v)"


@pytest.fixture
def cursor():
    config = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with duckdb.connect(config=config) as connection:
        yield connection.cursor()


def rows_of(cursor, sql, params=None):
    return private_api.submit(cursor, sql, params, "rows").fetchall()


def test_submit_returns_rows_in_each_form(cursor):
    assert rows_of(cursor, "SELECT ? + 1", [1]) == rows_of(cursor, "SELECT $a", {"a": 2}) == [(2,)]
    sql, expected = "SELECT range AS n FROM range(2)", {"n": [0, 1]}
    assert private_api.submit(cursor, sql, None, "arrow").arrow_table().to_pydict() == expected
    stream = private_api.submit(cursor, sql, None, "stream")
    assert [(name, type_.id) for name, type_, *_ in stream.description] == [("n", "bigint")]
    assert stream.arrow_reader().read_all().to_pydict() == expected


def test_a_stream_returns_before_its_last_row(cursor):
    stream = private_api.submit(cursor, "FROM range(1_000_000_000_000)", None, "stream")
    stream.close()


def test_a_result_gives_a_data_frame_and_a_text_table(cursor):
    assert private_api.submit(cursor, "SELECT 42 AS n", None, "rows").df()["n"].tolist() == [42]
    result = private_api.submit(cursor, "SELECT 42 AS n", None, "rows")
    assert "42" in result.to_box(max_width=80, max_rows=10)


def test_batches_have_the_requested_size(cursor):
    reader = private_api.batch_reader(cursor, "FROM range(10_000)", None, 4096)
    assert [batch.num_rows for batch in reader] == [4096, 4096, 1808]


def test_bind_gives_the_columns_without_running_the_statement(cursor):
    columns = private_api.bind(cursor, "SELECT ? AS a, error('ran')::INTEGER AS b", ["x"])
    assert [(name, type_.id) for name, type_ in columns] == [("a", "varchar"), ("b", "integer")]
    assert private_api.bind(cursor, _PIVOT, None) is None


def test_signature_gives_the_types_that_parameters_must_have(cursor):
    columns, parameters = private_api.signature(
        cursor, "SELECT 1 AS a WHERE DATE '2020-1-1' = $Day"
    )
    assert [(name, type_.id) for name, type_ in columns] == [("a", "integer")]
    assert {name: type_.id for name, type_ in parameters.items()} == {"day": "date"}


def test_a_registered_result_is_readable_on_any_cursor_while_its_handle_lives(cursor):
    handle = private_api.register_result(
        cursor, private_api.submit(cursor, "SELECT 7", None, "rows")
    )
    sql = f'FROM "{handle.name}"'
    assert rows_of(cursor, sql) == rows_of(cursor.cursor(), sql) == [(7,)]
    del handle
    with pytest.raises(duckdb.Error, match="released"):
        rows_of(cursor, sql)


def test_a_registered_arrow_table_is_readable_by_its_name(cursor):
    handle = private_api.register_object(cursor, pa.table({"n": [1, 2]}))
    assert rows_of(cursor, f'FROM "{handle.name}"') == [(1,), (2,)]
    assert registrations_in(f'FROM "{handle.name}"') == {f'"{handle.name}"'}


def test_a_sized_stream_tells_the_optimizer_its_row_count(cursor):
    stream = private_api.SizedArrowStream(pa.table({"n": [1, 2]}), 12_345)
    handle = private_api.register_object(cursor, stream)
    assert rows_of(cursor, f'FROM "{handle.name}"') == [(1,), (2,)]
    [(_, plan)] = rows_of(cursor, f'EXPLAIN (FORMAT json) FROM "{handle.name}"')
    assert int(json.loads(plan)[0]["extra_info"]["Estimated Cardinality"]) == 12_345


def test_a_type_shows_its_collation_and_its_children(cursor):
    sql = "SELECT 'a' COLLATE nocase, 'a', {'x': [1]}, union_value(n := 1)"
    types = [private_api.sql_type(type_) for _, type_ in private_api.bind(cursor, sql, None)]
    collated, text, struct, union = types
    assert (collated.collation, text.collation) == ("nocase", "")
    assert [each.id for each in struct.walk()] == ["struct", "list", "integer"]
    assert [name for name, _ in union.children] == ["n"]
