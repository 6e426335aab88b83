"""A file loads whole and unchanged, or not at all."""

import datetime as dt
import gzip
import math
import subprocess
import sys
from unittest.mock import ANY

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import skipstone

CLEAN = 'id,city,price,day\n1,Oslo,2.5,2024-01-31\n2,"Bonn, DE",10,2024-02-01\n'
ROWS = [(1, "Oslo", 2.5, dt.date(2024, 1, 31)), (2, "Bonn, DE", 10.0, dt.date(2024, 2, 1))]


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
        CLEAN.replace("\n", "\r\n", 2),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n,,,\n"),
        CLEAN.replace("\n", "\n  \n") + "\x1a",
        CLEAN.replace("\n", ",,\n"),
        *(
            CLEAN.replace("2024-01-31", first).replace("2024-02-01", second)
            for first, second in [
                ("31/01/2024", "01/02/2024"),
                ("1/31/2024", "2/1/2024"),
                ("31.1.2024", "1.2.2024"),
                ("2024/01/31", "2024-2-1"),
                ("31-JAN-2024", "1 February 2024"),
                ('"Jan 31, 2024"', "2024-02-01"),
            ]
        ),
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
        (["1", '""'], "VARCHAR", ""),
        (["TRUE", "NA", "false"], "BOOLEAN", False),
        (["2024-01-31", "2024-02-30"], "VARCHAR", "2024-02-30"),
        (["2024-01-31", "2024-02-01T10:30:00"], "TIMESTAMP", dt.datetime(2024, 2, 1, 10, 30)),
        (["2024-01-31", "2024-02-01 10:30:00.000000001"], "TIMESTAMP_NS", ANY),
        (['"1,234"'], "VARCHAR", "1,234"),
        (['"1,234"', "7", '"12,345.5"'], "DOUBLE", 12345.5),
        (['"1,5"', "1.234"], "VARCHAR", "1.234"),
        (["0.5", "99999999999999.99"], "VARCHAR", "99999999999999.99"),
        (["0.5", "0.10000000000000001", "0.30000000000000004"], "DOUBLE", 0.1 * 3),
        (["10.100.200.100"], "VARCHAR", "10.100.200.100"),
        (["1.2.10", "1.12.3"], "VARCHAR", "1.12.3"),
        (["31/01/2024", "01/31/2024", "45/45/2024"], "VARCHAR", "45/45/2024"),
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
        ("id,qty\n1,6\n#2\n3,6\n", r'rows.csv", line 3: .* lacks column "qty": #2$'),
        ("id,qty\n1,6,7\n", "line 2: It has 3 fields"),
        ('id,qty\n1,6\n2,"6\n3,6\n', "line 3: A quote is never closed"),
        ("id,day\n1,31/01/24\n", "year of two digits.*--date-format '%d/%m/%y'"),
        ("id,day\n1,01/02/2024\n", "'01/02/2024' is ambiguous.*--date-format"),
        ("id;qty\n1;1.000\n", "thousands or fractions.*--decimal-separator"),
        ("id,qty\n".encode("utf-16-le"), "--encoding"),
        ("id,extra\n1,6\n", 'no column "extra".*--add-columns'),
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
    with pytest.raises(skipstone.DataError, match="may be a header or a row"):
        db.sql(f"COPY t (b) FROM '{save('red' + chr(10) + 'green')}'")


@pytest.mark.parametrize(
    ("type_", "kept", "changed"),
    [
        ("DECIMAL(18, 2)", ["1.50000", "1e2", "-.5"], "1234567890123456.785"),
        ("BIGINT", ["7.0", "1e3", " 5 "], "9007199254740993.5"),
        ("DOUBLE", ["0.1", "9007199254740992", "nan"], "9007199254740993"),
        ("TIMESTAMP", ["2020-01-01", "2020-01-01T10:00:00Z"], "2020-01-01 10:00:00+05"),
        ("TIMESTAMP", ["2020-01-01 10:00:00.123456000"], "2020-01-01 10:00:00.1234567"),
        ("TIMESTAMPTZ", ["2020-01-01 10:00:00+05"], "24-1-2"),
        ("TIMESTAMPTZ", ["2020-01-01T10:00:00.123456000Z"], "2020-01-01T10:00:00.1234567Z"),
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
    assert db.load("t", save(",,\n1,2,3\n4,5,6\n"), keep_empty_rows=True).rowcount == 3
    assert db.load("one", save("tags\na;b\nc;d\n")).rowcount == 2
    assert db.load("new", save("id,,\nx,y,z\nu,v,w\n"), header=True).rowcount == 2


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


def test_the_order_of_day_and_month(db, save):
    both = "a,b\n01/02/2024,{} 2:30 PM\n"
    db.load("settled", save(both.format("1/13/2024")))
    assert db.sql("FROM settled").fetchall() == [
        (dt.date(2024, 1, 2), dt.datetime(2024, 1, 13, 14, 30))
    ]
    path = save(both.format("3/4/2024"))
    with pytest.raises(skipstone.DataError, match=r'column "a".*\'%d/%m/%Y\' or \'%m/%d/%Y\''):
        db.sql(f"FROM '{path}'")
    for _ in range(2):
        db.load("told", path, date_format="%d/%m/%Y")
    assert db.sql("FROM told").fetchall() == 2 * [
        (dt.date(2024, 2, 1), dt.datetime(2024, 4, 3, 14, 30))
    ]
    db.load("texts", path, all_varchar=True)
    assert db.sql("SELECT a FROM texts").fetchall() == [("01/02/2024",)]
    db.load("packed", save("n,day\n7,20240131\n"), date_format="%Y%m%d")
    assert db.sql("FROM packed").fetchall() == [(7, dt.date(2024, 1, 31))]


def test_decimal_marks(db, save, caplog):
    db.load("usual", save("a;b\n1,250;2\n"))
    assert db.sql("FROM usual").fetchall() == [(1.25, 2)]
    path = save("a;b\n1.250;2,5\n")
    db.load("unsure", path)
    assert db.sql("FROM unsure").fetchall() == [("1.250", 2.5)]
    assert "--decimal-separator" in caplog.text
    db.load("told", path, decimal_separator=",")
    assert db.sql("FROM told").fetchall() == [(1250, 2.5)]


@pytest.mark.parametrize(
    ("text", "columns", "first"),
    [
        ("land,2019,2020\nDE,1,2\n", ["land", "2019", "2020"], ("DE", 1, 2)),
        ("Sales report\nland,2019,2020\nDE,1,2\n", ["land", "2019", "2020"], ("DE", 1, 2)),
        ("Report\n\nid,name,\n1,a,\n2,b,\n", ["id", "name"], (1, "a")),
        ("Ware;Preis, EUR\nApfel;1,5\nBirne;2,5\n", ["Ware", "Preis, EUR"], ("Apfel", 1.5)),
        ("1,5;2,5\n3,5;4,5\n", ["column0", "column1"], (1.5, 2.5)),
        ("1,NA\n2,3\n3,4\n", ["column0", "column1"], (1, None)),
        ("tags\na|b\nc|d\n", ["tags"], ("a|b",)),
        ("n;x\n1.000;a\n1.234,5;b\n", ["n", "x"], (1000, "a")),
    ],
)
def test_layouts_that_are_easily_mistaken(db, save, text, columns, first):
    result = db.sql(f"FROM '{save(text)}'")
    assert (result.columns, result.fetchone()) == (columns, first)


def test_each_of_several_files_means_what_it_would_alone(db, save, tmp_path):
    db.sql("CREATE TABLE t (order_id INT, x DOUBLE DEFAULT 7)")
    db.load("t", save("order_id,x\n1,2\n", "a.csv"), save("Order ID\n3\n", "b.csv"))
    assert db.sql("FROM t").fetchall() == [(1, 2), (3, 7)]
    with pytest.raises(skipstone.DataError, match="thousands or fractions"):
        db.load("t", save("order_id,x\n1,1.250\n", "a.csv"), save("order_id;x\n1;1,5\n", "b.csv"))
    for name, values in {"a": pa.array([123456789]), "b": pa.array([0.5], pa.float32())}.items():
        pq.write_table(pa.table({"x": values}), save("", f"mixed/{name}.parquet"))
    db.sql(f"CREATE EXTERNAL TABLE e FROM '{tmp_path}/mixed'")
    for source in ("e", f"'{tmp_path}/mixed'"):
        with pytest.raises(skipstone.DataError, match="cannot hold the value '123456789'"):
            db.sql(f"FROM {source}").fetchall()


def test_nested_json_is_not_changed(db, save):
    text = '\ufeff[{"s": {"version": "1-2-3"}, "ids": [9007199254740993, 1.5]}, {"s": null}]'
    assert db.sql(f"FROM '{save(text, 'a.json')}'").fetchall() == [
        ({"version": "1-2-3"}, "[9007199254740993,1.5]"),
        (None, None),
    ]
    db.sql("CREATE TABLE t (s STRUCT(x INT, d DATE)[])")
    db.load("t", save('{"s": [{"x": 1, "d": "2024-01-01T00:00:00", "more": null}]}', "a.json"))
    for item in ('"x": 1.7', '"d": "2024-01-01 10:00:00"', '"x": 1, "more": 5'):
        with pytest.raises(skipstone.DataError, match="cannot hold"):
            db.load("t", save(f'{{"s": [{{{item}}}]}}', "a.json"))


def test_a_file_that_quotes_everything(db, save):
    db.load("t", save('"n","s"\n"1",""\n"",""\n"","a"\n'))
    assert db.sql("FROM t").fetchall() == [(1, ""), (None, "a")]


def test_new_columns(db, save):
    db.sql("CREATE TABLE t (order_id INT); INSERT INTO t VALUES (1)")
    with pytest.raises(skipstone.DataError):
        db.load("t", save("Order ID,day\nx,2024-01-31\n"), add_columns=True)
    assert db.sql("FROM t").columns == ["order_id"]
    version = db.version
    db.load("t", save("Order ID,day\n2,31/01/2024\n"), add_columns=True)
    assert db.version == version + 1
    db.sql("COPY t FROM ? (ADD_COLUMNS)", [save('{"order_id": 3, "tags": ["a"]}', "more.json")])
    assert db.sql("FROM t").fetchall() == [
        (1, None, None),
        (2, dt.date(2024, 1, 31), None),
        (3, None, ["a"]),
    ]


def test_a_temporary_table_has_the_same_loader(db, save):
    db.sql("CREATE TEMP TABLE t (n INT, other INT DEFAULT 9)")
    db.sql("COPY t FROM ?", [save("N\n1\nNA\n")])
    with pytest.raises(skipstone.DataError, match=r"line 2.*'6\.75'"):
        db.sql("COPY t FROM ?", [save("n\n6.75\n")])
    assert db.sql("FROM t").fetchall() == [(1, 9), (None, 9)]


def test_json_values_keep_what_they_say(db, save):
    lines = (
        '{"zip": "00501", "n": 1, "id": 0.5, "day": "31/01/2024", "mixed": 1,'
        ' "at": {"d": "01-02-2024"}}\n'
        '{"zip": "10001", "n": "NA", "id": 9007199254740993, "day": null, "mixed": "a"}\n'
    )
    db.load("t", save(lines, "rows.jsonl"))
    assert db.sql("FROM t").fetchall() == [
        ("00501", 1, "0.5", dt.date(2024, 1, 31), "1", {"d": "01-02-2024"}),
        ("10001", None, "9007199254740993", None, '"a"', None),
    ]
    db.load("cases", save('{"a": 1}\n{"A": 2}\n', "rows.jsonl"))
    assert db.sql("FROM cases").fetchall() == [(1,), (2,)]


def test_parquet_from_other_writers(db, tmp_path):
    path = tmp_path / "x=1" / "rows.parquet"
    path.parent.mkdir()
    pq.write_table(pa.table({"x": [7.5, math.nan]}), path)
    db.sql(f"CREATE TABLE t AS FROM '{path}' WHERE x > 900")
    assert db.sql("SELECT x::VARCHAR FROM t").fetchall() == [("nan",)]


@pytest.mark.plain_folder
def test_a_load_does_not_import_pandas(tmp_path, save):
    path = save("id,name\n" + "".join(f"{n},x{n}\n" for n in range(50_000)))
    program = f"""if True:
        import sys, skipstone
        skipstone.connect({str(tmp_path / "new")!r}).load("t", {str(path)!r})
        sys.exit("pandas" in sys.modules)"""
    subprocess.run([sys.executable, "-c", program], check=True)
