"""The wordings of DuckDB's errors that Skipstone relies on, provoked in the real engine.

That of ArrowCapacityError is left out, since it takes a column of over 2 GB.
"""

import pickle

import pyarrow as pa
import pytest

from skipstone import errors
from skipstone.client.protocol import error_kind
from skipstone.engine import error_translation as translation
from skipstone.engine.engine import Engine

_TOO_MUCH_MEMORY = "SELECT len(list(range)) FROM range(100_000_000)"


@pytest.fixture
def engine(tmp_path):
    return Engine(str(tmp_path / "spill"), 32_000_000, 1)


def error_of(engine, sql):
    with engine.cursor() as cursor, pytest.raises(errors.Error) as caught:
        cursor.run(sql)
    return caught.value


@pytest.mark.parametrize(
    ("sql", "kind", "public"),
    [
        ("SELECT 127::TINYINT + 1::TINYINT", translation.NumericOverflowError, "DataError"),
        (
            "SELECT sum(repeat('6', 38)::DECIMAL(38, 0)) FROM range(2)",
            translation.NumericOverflowError,
            "DataError",
        ),
        (_TOO_MUCH_MEMORY, translation.OutOfMemoryError, "OperationalError"),
        # A user's own value must not be taken for DuckDB's wording.
        ("SELECT 'Overflow'::INTEGER", errors.DataError, "DataError"),
        ("SELECT 'Out of Memory'::INTEGER", errors.DataError, "DataError"),
    ],
)
def test_an_error_has_its_class_and_clients_get_the_public_one(engine, sql, kind, public):
    error = error_of(engine, sql)
    assert type(error) is kind
    assert type(pickle.loads(pickle.dumps(error))) is kind  # as a worker sends it
    assert error_kind(error) == public


def test_running_out_of_memory_is_recognized_through_an_arrow_stream(engine):
    def batches():
        raise error_of(engine, _TOO_MUCH_MEMORY)
        yield

    stream = pa.RecordBatchReader.from_batches(pa.schema({"x": pa.int64()}), batches())
    with engine.cursor() as cursor:
        data = cursor.register(stream)
    assert type(error_of(engine, f"FROM {data.name}")) is translation.OutOfMemoryError


def test_a_json_value_that_is_too_long(engine, tmp_path):
    (path := tmp_path / "long.json").write_text('{"a": "' + "x" * 40_000_000 + '"}')
    error = error_of(Engine(str(tmp_path / "spill"), None, 1), f"FROM read_json_objects('{path}')")
    assert type(error) is translation.JsonValueTooLongError


def test_a_null_names_its_column(engine):
    with engine.cursor() as cursor:
        cursor.run("CREATE TABLE t (a INTEGER, b INTEGER NOT NULL)")
    assert error_of(engine, "INSERT INTO t VALUES (1, NULL)").column == "b"


def test_an_unknown_copy_format_is_named(engine, tmp_path):
    assert error_of(engine, f"COPY (SELECT 1) TO '{tmp_path}/out' (FORMAT TSV)").format == "tsv"


def test_a_misplaced_expression(engine):
    assert translation.is_misplaced_expression(error_of(engine, "SELECT 1 WHERE sum(1) > 0"))
    assert not translation.is_misplaced_expression(error_of(engine, 'SELECT "not allowed"'))


def test_a_missing_name(engine):
    assert translation.missing_name(error_of(engine, "FROM Sales")) == "sales"
    assert translation.missing_name(error_of(engine, "FROM shop.sales")) == "shop.sales"
    assert translation.missing_name(error_of(engine, "SELECT nothing")) is None


def test_a_suggested_column_is_left_out(engine):
    error = error_of(engine, "SELECT hidde FROM range(1) t(hidden)")
    assert "hidden" in translation.without_suggestion(error, "other")
    assert "hidden" not in translation.without_suggestion(error, "hidden")


@pytest.mark.parametrize("digit", ["6", "9"])  # DuckDB words these two overflows differently
def test_an_upsert_names_the_column_whose_sum_overflows(db, digit):
    db.sql(
        "CREATE TABLE t (k INTEGER PRIMARY KEY, total DECIMAL(38, 0)) "
        "WITH ('merge-engine' = 'aggregation', 'fields.total.aggregate-function' = 'sum')"
    )
    with pytest.raises(errors.DataError, match='The sum of column "total" overflows'):
        db.sql(f"INSERT INTO t SELECT 1, repeat('{digit}', 38)::DECIMAL(38, 0) FROM range(2)")
