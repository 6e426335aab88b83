"""A file loads whole and unchanged, or not at all."""

import datetime as dt
import gzip
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import skipstone

CLEAN = 'id,city,price,day\n1,Oslo,2.5,2024-01-31\n2,"Bonn, DE",10,2024-02-01\n'
ROWS = [(1, "Oslo", 2.5, dt.date(2024, 1, 31)), (2, "Bonn, DE", 10.0, dt.date(2024, 2, 1))]


@pytest.fixture
def save(tmp_path):
    def save(text, name="rows.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n"),
        "Sales report\n\n" + CLEAN,
        "Sales report,,,\n,,,\n" + CLEAN,
        "sep=,\n" + CLEAN,
        CLEAN.replace("id,city", " id , city"),
        "id;city;price;day\n1;Oslo;2,5;2024-01-31\n2;Bonn, DE;10;2024-02-01\n",
        "id\tcity\tprice\tday\n1\tOslo\t2.5\t2024-01-31\n2\tBonn, DE\t10\t2024-02-01\n",
    ],
)
def test_a_file_as_people_save_it(db, save, text):
    db.load("t", save(text))
    db.load("t", save(text))
    result = db.sql("FROM t")
    assert (result.columns, result.fetchall()) == (["id", "city", "price", "day"], ROWS * 2)


def test_every_way_in_shares_the_loader(db, save):
    path = save(gzip.compress(b"land,delay\nNA,NA\nFR,12\n"), "it's [1].csv.gz")
    quoted = "'" + str(path).replace("'", "''") + "'"
    db.sql(f"CREATE TABLE t AS FROM {quoted}; COPY t FROM {quoted}")
    db.load("t", path)
    assert db.sql("FROM t").fetchall() == [("NA", None), ("FR", 12)] * 3
    assert db.sql(f"SELECT sum(delay) FROM {quoted}").fetchall() == [(12,)]


@pytest.mark.parametrize(
    ("values", "type_", "last"),
    [
        (["6"] * 30000 + ["6.75"], "DOUBLE", 6.75),
        (["6"] * 30000 + ["six"], "VARCHAR", "six"),
        (["10001", "00501"], "VARCHAR", "00501"),
        (["1", "9223372036854775807"], "BIGINT", 2**63 - 1),
        (["1", "92233720368547758070"], "VARCHAR", "92233720368547758070"),
        (["0.5", "9007199254740993"], "VARCHAR", "9007199254740993"),
        (["0.5", "0.12345678901234567890"], "VARCHAR", "0.12345678901234567890"),
        (["a", '""'], "VARCHAR", ""),
        (["TRUE", "NA", "false"], "BOOLEAN", False),
        (["2024-01-31", "2024-02-30"], "VARCHAR", "2024-02-30"),
        (["2024-01-31", "2024-02-01T10:30:00"], "TIMESTAMP", dt.datetime(2024, 2, 1, 10, 30)),
        (["01/02/2024"], "VARCHAR", "01/02/2024"),
        (['"1,234"'], "VARCHAR", "1,234"),
    ],
)
def test_types_are_decided_on_the_whole_file(db, save, values, type_, last):
    db.load("t", save("n,v\n" + "".join(f"{n},{value}\n" for n, value in enumerate(values))))
    result = db.sql("SELECT v FROM t ORDER BY n DESC LIMIT 1")
    assert (result.types, result.fetchall()) == ([type_], [(last,)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,qty\n1,6\n2,6.75\n", r"\"qty\" is INTEGER.*'6\.75'"),
        ("id,qty\n1,six\n", r"\"qty\" is INTEGER.*'six'"),
        ("id,day\n1,2024-01-01 10:00:00\n", '"day" is DATE'),
        ("id,qty\n1,6\n#2\n3,6\n", r"Line: 3(.|\n)*rows.csv\".$"),
        ("id,qty\r\n1,6\r\n2,6\n3,6\n", "mixes kinds of line end"),
        ("id,day\n1,01/02/24\n", "starts with its year"),
        ("id,extra\n1,6\n", 'no column "extra"'),
        ("id,qty\n1,caf\xe9\n".encode("latin-1"), "--encoding"),
        ("", "is empty"),
    ],
)
def test_a_file_that_does_not_fit_loads_nothing(db, save, text, message):
    db.sql("CREATE TABLE t (id INT, qty INT, day DATE)")
    with pytest.raises(skipstone.Error, match=message):
        db.load("t", save("id\n5\n", "good.csv"), save(text))
    assert db.sql("FROM t").fetchall() == []


def test_copy_matches_by_name_or_else_by_position(db, save):
    db.sql("CREATE TABLE t (a INT, b VARCHAR, c INT DEFAULT 9)")
    db.sql(f"COPY t FROM '{save('B,a' + chr(10) + 'x,1')}'")
    db.sql(f"COPY t FROM '{save('2|y|0')}' (DELIMITER '|')")
    db.sql(f"COPY t (b, a) FROM '{save('p,q' + chr(10) + '-,3')}' WITH (HEADER, NULL '-')")
    db.sql("COPY t FROM ? WITH CSV HEADER DELIMITER ';'", [save("a;b\n4;z")])
    assert db.sql("FROM t").fetchall() == [(1, "x", 9), (2, "y", 0), (3, None, 9), (4, "z", 9)]
    with pytest.raises(skipstone.DataError, match="whether it is a header"):
        db.sql(f"COPY t (b) FROM '{save('red' + chr(10) + 'green')}'")


@pytest.mark.parametrize(
    ("type_", "kept", "changed"),
    [
        ("DECIMAL(18, 2)", ["1.50000", "1e2", "-.5"], "1234567890123456.785"),
        ("BIGINT", ["7.0", "1e3", " 5 "], "9007199254740993.5"),
        ("DOUBLE", ["0.1", "9007199254740992", "nan"], "9007199254740993"),
        ("TIMESTAMP", ["2020-01-01", "2020-01-01T10:00:00Z"], "2020-01-01 10:00:00+05"),
        ("TIMESTAMP", ["2020-01-01 10:00:00.123456000"], "2020-01-01 10:00:00.1234567"),
        ("TIMESTAMPTZ", ["2020-01-01 10:00:00+05"], "01/02/24"),
        ("TIME", ["9:30", "10:00:00.5"], "2020-01-01 10:00:00"),
    ],
)
def test_a_value_that_its_column_would_change(db, save, type_, kept, changed):
    db.sql(f"CREATE TABLE t (v {type_})")
    assert db.load("t", save("\n".join(["v", *kept]))).rowcount == len(kept)
    with pytest.raises(skipstone.DataError, match="cannot hold"):
        db.load("t", save(f"v\n{changed}"))


def test_a_row_is_not_taken_for_a_title(db, save):
    db.sql("CREATE TABLE t (a VARCHAR, b VARCHAR, c VARCHAR); CREATE TABLE one (tags VARCHAR)")
    assert db.load("t", save("x,,\ny,p,q\nz,r,s\n"), header=False).rowcount == 3
    assert db.load("t", save(",,\n1,2,3\n4,5,6\n")).rowcount == 3
    assert db.load("one", save("tags\na;b\nc;d\n")).rowcount == 2
    assert db.load("new", save("id,,\nx,y,z\nu,v,w\n")).rowcount == 2


def test_a_file_means_the_same_in_every_statement(db, save):
    file = f"'{save('zip,n' + chr(10) + '01234,NA' + chr(10) + '02345,5')}'"
    db.sql("CREATE TEMP MACRO one() AS 1; CREATE TEMP TABLE copied (n INT)")
    db.sql(f"CREATE VIEW v AS SELECT sum(n) FROM {file}; INSERT INTO copied SELECT n FROM {file}")
    for query in (
        "FROM v",
        "SELECT sum(n) FROM copied",
        f"SELECT sum(n) * one() FROM range(1), {file}",
        f"SELECT (SELECT sum(n) FROM {file})",
        f"SELECT max::INT FROM (SUMMARIZE {file}) WHERE column_name = 'n'",
    ):
        assert db.sql(query).fetchall() == [(5,)], query
    assert [row[1] for row in db.sql(f"DESCRIBE {file}")] == ["VARCHAR", "BIGINT"]
    assert db.sql("SHOW TABLES").fetchall() == [("copied",), ("v",)]


def test_options(db, save):
    db.sql("CREATE TABLE t (s VARCHAR, day DATE)")
    path = save("made today, by hand\ns,day\ncaf\xe9,31/01/2024\n".encode("latin-1"))
    db.load("t", path, skip=1, encoding="latin-1", date_format="%d/%m/%Y")
    assert db.sql("FROM t").fetchall() == [("café", dt.date(2024, 1, 31))]


@pytest.mark.parametrize("ending", ["csv", "tsv", "json", "parquet"])
def test_what_copy_writes_loads_back(db, tmp_path, ending):
    db.sql("CREATE TABLE t AS FROM (VALUES (1, 'a\"b,\nc'), (2, ''), (3, NULL)) v(id, s)")
    assert db.sql(f"COPY t TO '{tmp_path}/all.{ending}'").rowcount == 3
    db.sql(f"COPY (FROM t WHERE id > ?) TO '{tmp_path}/none.{ending}'", [2])
    db.load("back", f"{tmp_path}/*.{ending}")
    assert db.sql("FROM back").fetchall() == [*db.sql("FROM t"), (3, None)]


def test_parquet_from_other_writers(db, tmp_path):
    path = tmp_path / "x=1" / "rows.parquet"
    path.parent.mkdir()
    pq.write_table(pa.table({"x": [7.5, math.nan]}), path)
    db.sql(f"CREATE TABLE t AS FROM '{path}' WHERE x > 900")
    assert db.sql("SELECT x::VARCHAR FROM t").fetchall() == [("nan",)]
