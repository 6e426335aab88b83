"""What Skipstone writes loads back the same."""

import pytest
from random_lakes import NESTED, VALUES, cast

import skipstone

AS_TEXT = "SELECT CAST(COLUMNS(*) AS VARCHAR) FROM {}"
TEXTS = "('a\"b,\nc'), (''), (NULL), ('NA'), (' x '), ('#é\r\n'), ('\\N'), ('007'), (chr(27))"


def _save(db, how, path):
    if how == "copy":
        db.sql(f"COPY t TO '{path}'")
    else:
        db.sql("FROM t").to_file(path, path.suffix[1:])


@pytest.mark.parametrize(
    ("how", "ending"),
    [
        *(("copy", ending) for ending in ("csv", "tsv", "csv.gz", "json", "parquet")),
        *(("result", ending) for ending in ("csv", "json", "jsonl")),
    ],
)
def test_into_a_new_table(db, tmp_path, how, ending):
    db.sql(f"""
        CREATE TABLE t AS
        SELECT 9007199254740993 AS id, s, 0.1::DOUBLE * 3 AS x, DATE '2024-01-02' AS "the day",
            TIMESTAMPTZ '2024-01-02 03:04:05.5+05' AS at, true AS ok
        FROM (VALUES {TEXTS}) v(s);
        INSERT INTO t DEFAULT VALUES
    """)
    _save(db, how, tmp_path / f"t.{ending}")
    db.load("back", tmp_path / f"t.{ending}")
    ours, theirs = db.sql("FROM t"), db.sql("FROM back")
    assert (theirs.columns, theirs.types) == (ours.columns, ours.types)
    assert theirs.fetchall() == ours.fetchall()


@pytest.mark.parametrize("ending", ["csv", "json", "parquet"])
def test_every_type_into_a_table_like_its_own(db, tmp_path, ending):
    types = VALUES | NESTED | {"JSON": ["1", '"a"', '{"a":[null]}']}
    if ending == "parquet":  # which refuses the others
        types |= {"HUGEINT": ["9" * 38], "UHUGEINT": ["9" * 38], "INTERVAL": ["1 day"]}
    columns = (
        f"unnest([{', '.join(cast(value, type_) for value in values)}]) AS c{at}"
        for at, (type_, values) in enumerate(types.items())
    )
    db.sql(f"CREATE TABLE t AS SELECT {', '.join(columns)}; CREATE TABLE back AS FROM t LIMIT 0")
    db.sql(f"COPY t TO '{tmp_path}/t.{ending}'; COPY back TO '{tmp_path}/none.{ending}'")
    db.sql(f"COPY back FROM '{tmp_path}/none.{ending}'; COPY back FROM '{tmp_path}/*.{ending}'")
    assert db.sql(AS_TEXT.format("back")).fetchall() == db.sql(AS_TEXT.format("t")).fetchall()


@pytest.mark.parametrize("value", ["INTERVAL '1 microsecond'", f"{2**127 - 1}::HUGEINT"])
def test_parquet_refuses_what_it_would_change(db, tmp_path, value):
    with pytest.raises(skipstone.DataError):
        db.sql(f"COPY (SELECT {value}) TO '{tmp_path}/t.parquet'")
