"""What Skipstone writes loads back the same."""

import gzip

import duckdb
import pytest
from random_lakes import NESTED, VALUES, cast

import skipstone

AS_TEXT = "SELECT CAST(COLUMNS(*) AS VARCHAR) FROM {}"
TEXTS = "('a\"b,\nc'), (''), (NULL), ('NA'), (' x '), ('#é\r\n'), ('\\N'), ('007'), (chr(27))"


def make_tables(db, types):
    """Make `t`, with a column of the given texts for each type and a row of NULLs, and `back`."""
    columns = (
        f"unnest([{', '.join(cast(value, type_) for value in values)}]) AS c{at}"
        for at, (type_, values) in enumerate(types.items())
    )
    db.sql(
        f"CREATE OR REPLACE TABLE t AS SELECT {', '.join(columns)}; INSERT INTO t DEFAULT VALUES"
    )
    db.sql("CREATE OR REPLACE TABLE back AS FROM t LIMIT 0")


def check_back(db):
    assert db.sql(AS_TEXT.format("back")).fetchall() == db.sql(AS_TEXT.format("t")).fetchall()


def _save(db, how, path):
    if how == "copy":
        db.sql(f"COPY t TO '{path}'")
    else:
        db.sql("FROM t").to_file(path, path.suffix[1:])


@pytest.mark.parametrize(
    ("how", "ending"),
    [
        *(("copy", ending) for ending in ("csv", "tsv", "csv.gz", "json", "parquet")),
        *(("result", ending) for ending in ("csv", "tsv", "json", "jsonl")),
    ],
)
def test_an_export_loads_back_into_a_new_table(db, tmp_path, how, ending):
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
def test_every_type_loads_back_into_a_table_with_the_same_columns(db, tmp_path, ending):
    types = VALUES | NESTED | {"JSON": ["1", '"a"', '{"a":[null]}']}
    if ending == "parquet":  # which refuses the others
        types |= {"HUGEINT": ["9" * 38], "UHUGEINT": ["9" * 38], "INTERVAL": ["1 day"]}
    make_tables(db, types)
    db.sql(f"COPY t TO '{tmp_path}/t.{ending}'; COPY back TO '{tmp_path}/none.{ending}'")
    db.sql(f"COPY back FROM '{tmp_path}/none.{ending}'; COPY back FROM '{tmp_path}/*.{ending}'")
    check_back(db)


@pytest.mark.parametrize("value", ["INTERVAL '1 microsecond'", f"{2**127 - 1}::HUGEINT"])
def test_parquet_refuses_what_it_would_change(db, tmp_path, value):
    with pytest.raises(skipstone.DataError):
        db.sql(f"COPY (SELECT {value}) TO '{tmp_path}/t.parquet'")


def _text(path):
    data = path.read_bytes()
    return (gzip.decompress(data) if path.suffix == ".gz" else data).decode()


def test_tsv_has_tabs(db, tmp_path):
    query, tabs = "SELECT 1 AS a, 'x,y' AS b", "a\tb\n1\tx,y\n"
    for name, options, params, expected in [
        ("a.tsv", "", [], tabs),
        ("b.TSV", "CSV HEADER", [], tabs),
        ("c.tsv.gz", "(HEADER ?)", [True], tabs),
        ("d.txt", "(FORMAT tsv, NULL 'sep')", [], tabs),
        ("e.tsv", "(SEP ?)", ["|"], "a|b\n1|x,y\n"),
        ("f.tsv", "DELIMITER '|'", [], "a|b\n1|x,y\n"),
        ("g.txt", "(FORMAT tsv, DELIMITER '|')", [], "a|b\n1|x,y\n"),
    ]:
        db.sql(f"COPY ({query}) TO ? {options}", [str(tmp_path / name), *params])
        assert _text(tmp_path / name) == expected, name
    db.sql(query).to_file(tmp_path / "h.tsv")
    assert _text(tmp_path / "h.tsv") == tabs
    db.sql(f"COPY ({query}, 2 AS k) TO '{tmp_path}/parts' (FORMAT tsv, PARTITION_BY k)")
    assert _text(tmp_path / "parts/k=2/data_0.tsv") == tabs


@pytest.mark.parametrize("options", [None, "", r"(DELIMITER '\t')", r"DELIMITER E'\t'"])
def test_lines_of_a_value_do_not_pass_for_rows_of_tsv(db, tmp_path, options):
    db.sql("CREATE TABLE t (n INT, s TEXT); CREATE TABLE back AS FROM t")
    db.sql("INSERT INTO t VALUES (1, ?), (NULL, ?), (4, NULL)", ["a\n2\tb", "c\r\n3\td"])
    path = tmp_path / "t.tsv"
    db.sql("FROM t").to_file(path) if options is None else db.sql(f"COPY t TO '{path}' {options}")
    db.sql(f"COPY back FROM '{path}'")
    check_back(db)


@pytest.mark.parametrize(
    "options",
    [
        "DATEFORMAT '%d/%m/%Y', TIMESTAMP_FORMAT '%Y %H', ARRAY ?",
        "PARTITION_BY (K, d), ARRAY ?",
        "PARTITION_BY k, WRITE_PARTITION_COLUMNS ?, DATEFORMAT '%d'",
        "PER_THREAD_OUTPUT ?, COMPRESSION gzip, FILENAME_PATTERN 'x_{i}'",
    ],
)
def test_json_keeps_digits_with_any_option(db, tmp_path, options):
    """DuckDB's own files are the model, for a number that it does not round."""
    query = """
        SELECT 1 AS k, DATE '2024-01-02' AS d, {'at': [d::TIMESTAMP_NS], 'j': j} AS s, j AS json,
            MAP {d: j} AS m, union_value(a := j) AS u, (k, j) AS pair, n::VARIANT AS v
        FROM (SELECT NUMBER AS n, '[NUMBER]'::JSON AS j)
    """
    long, files = "0.12345678901234567890123", []
    for each, number in ((db.sql, long), (duckdb.connect().execute, "0.75")):
        (folder := tmp_path / number).mkdir()
        copy = f"COPY ({query}) TO '{folder}/out' (FORMAT json, {options})"
        each(copy.replace("NUMBER", number), [True])
        files.append({p.relative_to(folder): _text(p) for p in folder.rglob("*") if p.is_file()})
    assert files[0] == {name: text.replace("0.75", long) for name, text in files[1].items()}


def test_json_takes_no_option_of_csv(db, tmp_path):
    with pytest.raises(skipstone.ProgrammingError, match="header"):
        db.sql(f"COPY (SELECT '1'::JSON) TO '{tmp_path}/t.json' (HEADER)")


@pytest.mark.parametrize(
    "value", ["[{}]", "[{}]::INTERVAL[1]", "{{'x': {}, 'n': 1::HUGEINT}}", "MAP {{1: {}}}"]
)
def test_a_nested_interval_is_not_cut_for_parquet(db, tmp_path, value):
    path = tmp_path / "a.parquet"
    db.sql(f"COPY (SELECT {value.format('INTERVAL 2 MILLISECONDS')} AS v) TO '{path}'")
    assert "00:00:00.002" in db.sql(f"SELECT v::VARCHAR FROM '{path}'").fetchone()[0]
    with pytest.raises(skipstone.DataError, match="whole milliseconds"):
        db.sql(f"COPY (SELECT {value.format('INTERVAL 1500 MICROSECONDS')} AS v) TO '{path}'")
