"""Every way of loading stores or refuses a value alike, and inferred types fit later values."""

import csv
import datetime as dt
import json
from contextlib import nullcontext
from decimal import Decimal
from functools import partial
from pathlib import PurePosixPath
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from random_lakes import VALUES as EVERY_TYPE
from random_lakes import cast
from server_process import add_users

import skipstone

DAY = "2024-03-05"
# A column's type, a text, and what is stored, as text. None is a refusal.
VALUES = [
    ("TIMESTAMP", f"{DAY} 09:15:00 PM", f"{DAY} 21:15:00"),
    ("TIMESTAMP", f"{DAY} 09:15:00 EST", None),
    ("INTEGER", "6.75", None),
    ("TIMESTAMP", f"{DAY} 12:15 am", f"{DAY} 00:15:00"),
    ("TIMESTAMP", f"{DAY} 13:15:00 AM", None),
    ("TIMESTAMP", f"{DAY} 09:15:00 sharp", None),
    ("TIMESTAMP", f"{DAY} 09:15:00 -0800", None),
    ("TIMESTAMP", f"{DAY}T09:15:00Z", f"{DAY} 09:15:00"),
    ("TIMESTAMP", "9000-01-01 00:00:00.0000001", None),
    ("TIMESTAMP_S", f"{DAY} 09:15:00.5", None),
    ("TIMESTAMP_NS", f"{DAY} 09:15:00.1234567891", None),
    ("TIMESTAMPTZ", f"{DAY} 09:15:00 -0800", f"{DAY} 17:15:00+00"),
    ("TIMESTAMPTZ", f"{DAY} 09:15:00 PM Europe/Paris", f"{DAY} 20:15:00+00"),
    ("TIMESTAMPTZ", f"{DAY} 09:15:00 BST", None),
    ("TIMESTAMPTZ_NS", f"{DAY} 09:15:00.123456789Z", f"{DAY} 09:15:00.123456789+00"),
    ("DATE", f"{DAY} 00:00:00", DAY),
    ("DATE", f"{DAY} 00:00:00 JST", None),
    ("TIME", "9:15 PM", "21:15:00"),
    ("TIME", "09:15:00+02", None),
    ("TIMETZ", "09:15:00 +02", "09:15:00+02"),
    ("TIMETZ", "09:15:00.1234567+02", None),
    ("INTERVAL", "1 day 01:00:00", "1 day 01:00:00"),
    ("INTERVAL", "1.5 hours ago", "-01:30:00"),
    ("INTERVAL", "01:00:00 1 day", None),
    ("INTERVAL", "0 days 00:00:01.000000001", None),
    ("INTERVAL", "90", None),
    ("DECIMAL(4,2)", "1.005", None),
    ("DECIMAL(20,2)", "1.005", None),
    ("FLOAT", "1e40", None),
]
# The type around a value, that value in Python and in CSV, and the SQL that takes it out again.
NESTINGS = {
    "plain": ("{}", lambda v: v, "{}", "v"),
    "list": ("{}[]", lambda v: [v], "['{}']", "v[1]"),
    "struct": ("STRUCT(a {}[])", lambda v: {"a": [v]}, "{{'a': ['{}']}}", "v.a[1]"),
    "map": ("MAP(VARCHAR, {})", lambda v: {"k": v}, "{{k='{}'}}", "v['k']"),
}
thorough = pytest.mark.thorough


@pytest.fixture(params=["local", pytest.param("server", marks=thorough)])
def either(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    is_local = request.param == "local"
    db = request.getfixturevalue("db") if is_local else request.getfixturevalue("account").connect()
    db.sql("SET timezone = 'UTC'")
    return db


def rows(db, query="FROM t"):
    return db.sql(query).fetchall()


def write_json(path, *objects):
    with open(path, "w") as file:
        file.writelines(json.dumps(each) + "\n" for each in objects)
    return path


def ways_in(db, value, cell, is_map):
    arrow = pa.table(
        {"v": pa.array([value], pa.map_(pa.string(), pa.string()) if is_map else None)}
    )
    pq.write_table(arrow, "v.parquet")
    with open("v.csv", "w", newline="") as file:
        csv.writer(file).writerows([["v"], [cell]])
    write_json("v.jsonl", {"v": value})
    return {
        "dicts": lambda: db.write("t", [{"v": value}]),
        "pandas": lambda: db.write("t", pd.DataFrame({"v": [value]})),
        "polars": lambda: db.write("t", pl.DataFrame({"v": [value]})),
        "arrow": lambda: db.write("t", arrow),
        **{end: lambda end=end: db.load("t", f"v.{end}") for end in ("csv", "jsonl", "parquet")},
    }


def check_values(db, nesting, values):
    around, wrap, cell, inner = NESTINGS[nesting]
    for type_, text, expected in values:
        db.sql(f"CREATE OR REPLACE TABLE t (v {around.format(type_)})")
        ways, refused = ways_in(db, wrap(text), cell.format(text), nesting == "map"), set()
        for way, send in ways.items():
            try:
                send()
            except skipstone.DataError:
                refused.add(way)
        assert refused == (set() if expected else set(ways)), (type_, text)
        stored = rows(db, f"SELECT {inner}::VARCHAR FROM t")
        assert stored == [(expected,)] * (len(ways) - len(refused)), (type_, text)


@thorough
@pytest.mark.parametrize("nesting", ["plain", "struct"])
def test_every_way_through_the_server_agrees(account, tmp_path, monkeypatch, nesting):
    """Also with the options that take other paths, and through ADBC."""
    monkeypatch.chdir(tmp_path)
    around, wrap, cell, inner = NESTINGS[nesting]
    db, cursor = account.connect(), account.adbc().cursor()
    db.sql("SET timezone = 'UTC'")
    cursor.execute("SET timezone = 'UTC'")
    for type_, text, expected in VALUES[::5] if nesting == "plain" else VALUES[:2]:
        db.sql(f"CREATE OR REPLACE TABLE t (v {around.format(type_)})")
        cursor.execute(f"CREATE OR REPLACE TEMP TABLE own (v {around.format(type_)})")
        ways = ways_in(db, wrap(text), cell.format(text), is_map=False)
        wider = pa.Table.from_pylist([{"v": wrap(text), "n": 1}])
        write_json("wider.jsonl", {"v": wrap(text), "m": 1})
        ways |= {
            "ingest": partial(cursor.adbc_ingest, "t", wider.select([0]), "append"),
            "temporary": partial(cursor.adbc_ingest, "own", wider.select([0]), "append"),
            "write more": partial(db.write, "t", wider, add_columns=True),
            "load more": partial(db.load, "t", "wider.jsonl", add_columns=True),
        }
        for send in ways.values():
            with (
                nullcontext() if expected else pytest.raises(Exception, match=r"cannot hold|is not")
            ):
                send()
        for end in ("csv", "jsonl", "parquet"):
            assert db.load("t", f"v.{end}", rejects=f"bad.{end}").rowcount == bool(expected)
        cursor.execute(f"SELECT {inner}::VARCHAR FROM (FROM t UNION ALL BY NAME FROM own)")
        assert cursor.fetchall() == [(expected,)] * (len(ways) + 3) * bool(expected), (type_, text)
    cursor.close()


@thorough
def test_an_ingested_column_of_nulls_takes_later_values(account):
    with account.adbc().cursor() as cursor:
        for name, options in (("a", {"mode": "replace"}), ("b", {"temporary": True})):
            cursor.adbc_ingest(name, pa.table({"n": [1], "s": [None]}), **options)
            assert cursor.adbc_ingest(name, pa.table({"n": [2], "s": ["x"]}), "append") == 1


def test_every_way_in_agrees(either):
    check_values(either, "plain", VALUES[:2])
    check_values(either, "map", VALUES[2:3])


@thorough
@pytest.mark.parametrize("nesting", NESTINGS)
def test_every_way_in_agrees_at_any_depth(either, nesting):
    check_values(either, nesting, VALUES[:2] + VALUES[-2:])


@thorough
def test_every_way_in_keeps_or_refuses(db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    db.sql("SET timezone = 'UTC'")
    check_values(db, "plain", VALUES[2:])


def test_a_union_takes_no_rounded_value(either):
    either.sql("CREATE TABLE t (v UNION(n DOUBLE, day DATE))")
    for data in ([{"v": 2**53 + 1}], pa.table({"v": [2**53 + 1]})):
        with pytest.raises(skipstone.DataError):
            either.write("t", data)
    either.write("t", [{"v": 1.5}, {"v": dt.date(2024, 3, 5)}, {"v": None}])
    assert rows(either) == [(1.5,), (dt.date(2024, 3, 5),), (None,)]


def json_column(text):
    return pa.table({"v": pa.array([text], pa.json_())})


LONG = "0.12345678901234567890123"


@pytest.mark.parametrize(
    ("type_", "data", "expected"),
    [
        ("UNION(a INT[], b TEXT)", json_column('{"a": [1.5]}'), None),
        ("VARIANT", [{"v": {"a": [Decimal(LONG)]}}], None),
        *(
            pytest.param(*each, marks=thorough)
            for each in [
                ("UNION(a INT, b TEXT)[]", json_column('[{"a": 1.5}]'), None),
                ("UNION(a INT, b TEXT)[]", json_column('[{"a": 1}, {"b": 1.50}]'), "[1, 1.50]"),
                ("UNION(a DECIMAL(38, 23), b TEXT)", json_column(f'{{"a": {LONG}}}'), LONG),
                ("UNION(a DOUBLE, b DECIMAL(38, 23))", [{"v": Decimal(LONG)}], LONG),
                ("UNION(a DOUBLE[], b TEXT)", pa.table({"v": [[2**53 + 1]]}), None),
                ("UNION(a DOUBLE, b TEXT)", pa.table({"v": [Decimal(2**53 + 1)]}), None),
                ("UNION(a TIME, b INT)", json_column('{"a": "9:15 PM"}'), "21:15:00"),
                ("DECIMAL(38, 23)[]", json_column(f"[{LONG}]"), f"[{LONG}]"),
                ("STRUCT(a DECIMAL(38, 23), b JSON)", json_column(f'{{"a": {LONG}}}'), None),
                ("VARIANT", [{"v": [2**64 + 1]}], None),
                ("VARIANT", json_column("[1e400]"), None),
                (
                    "VARIANT",
                    pa.table({"v": pa.StructArray.from_arrays(json_column(LONG)[0].chunks, ["a"])}),
                    None,
                ),
                (
                    "VARIANT",
                    [{"v": [2**63 - 1, 0.1 * 3, LONG]}],
                    f"[{2**63 - 1}, {0.1 * 3}, {LONG}]",
                ),
                ("DECIMAL(38, 30)[]", pa.table({"v": [[0.1]]}), f"[0.1{'0' * 29}]"),
            ]
        ),
    ],
)
def test_numbers_in_unions_and_variants(either, type_, data, expected):
    either.sql(f"CREATE TABLE t (v {type_})")
    with nullcontext() if expected else pytest.raises(skipstone.DataError, match="cannot hold"):
        either.write("t", data)
    assert rows(either, "SELECT v::VARCHAR FROM t") == [(expected,)] * bool(expected)


@pytest.mark.parametrize(
    "nesting", ["plain", *(pytest.param(s, marks=thorough) for s in ("struct", "map"))]
)
def test_a_column_without_a_zone_takes_only_utc(either, nesting):
    around, wrap, _, inner = NESTINGS[nesting]
    either.sql(f"SET timezone = 'Asia/Tokyo'; CREATE TABLE t (v {around.format('TIMESTAMP')})")
    clock = dt.datetime(2024, 3, 5, 9, 15)
    for zone in (ZoneInfo("Asia/Tokyo"), dt.UTC):
        data = [{"v": wrap(moment := clock.replace(tzinfo=zone))}]
        arrow = pa.Table.from_pylist(data)
        frames = [
            pd.DataFrame(data),
            arrow.to_pandas(types_mapper=pd.ArrowDtype),
            pl.from_arrow(arrow),
        ]
        for each in (ways := [data, [{"v": wrap(str(moment))}], arrow, arrow.to_reader(), *frames]):
            with nullcontext() if zone is dt.UTC else pytest.raises(skipstone.DataError):
                either.write("t", each)
    pq.write_table(arrow, "v.parquet")
    either.load("t", "v.parquet")
    assert rows(either, f"SELECT {inner} FROM t") == [(clock,)] * (len(ways) + 1)


def test_objects_get_the_types_that_arrow_lacks(either):
    clock = dt.time(1, 2, 3, 4, dt.timezone(dt.timedelta(hours=-3.5)))
    row = {
        "a": 2**64 - 1,
        "b": [-(2**127), 2**127 - 1],
        "c": 2**128 - 1,
        "d": -(2**200),
        "e": clock,
    }
    frame = pd.DataFrame([row, dict.fromkeys(row)], dtype=object)
    for table, data in (("dicts", frame.to_dict("records")), ("objects", frame)):
        either.write(table, data)
        result = either.sql(f"FROM {table}")
        assert result.types == ["HUGEINT", "HUGEINT[]", "UHUGEINT", "BIGNUM", "TIME WITH TIME ZONE"]
        assert result.df().to_dict("records") == [row | {"d": str(row["d"])}, dict.fromkeys(row)]
    for odd in (pd.Period("2024-03"), dt.time(1, tzinfo=ZoneInfo("Europe/Oslo"))):
        with pytest.raises(skipstone.Error, match=r"Period|fixed offset"):
            either.write("odd", pd.DataFrame({"v": [odd]}, dtype=object))


def test_records_have_the_missing_values_of_their_frame(either):
    frame = pd.DataFrame({"s": ["a", None], "x": [1.5, None], "n": [1, None]})
    frame["at"] = pd.to_datetime([DAY, None])
    either.sql('CREATE TABLE t (s VARCHAR, x DOUBLE, n INT, "at" TIMESTAMP)')
    for table in ("t", "new"):
        either.write(table, frame.to_dict("records"))
        assert rows(either, f"FROM {table}") == [
            ("a", 1.5, 1, dt.datetime(2024, 3, 5)),
            (None,) * 4,
        ]
    either.write("t", [{"x": float("nan")}])
    assert rows(either, "SELECT count(x) FROM t") == [(1,)]


def test_objects_keep_their_values(either):
    bodies, fine = [{"n": 1, "ok": True}, {"tag": "x"}], pd.Timestamp(f"{DAY} 00:00:00.123456789")
    either.sql("CREATE TABLE t (body JSON)")
    either.write("t", pd.DataFrame({"body": bodies}))
    assert [json.loads(text) for (text,) in rows(either)] == bodies
    either.write("fine", pd.DataFrame({"v": pd.Series([fine], dtype=object)}))
    either.write("fine", [{"v": fine}])
    assert rows(either, "SELECT v::VARCHAR FROM fine") == [(str(fine),)] * 2
    for mixed in ([2**53 + 1, 0.5], [1, "a"], [1.5, True]):
        with pytest.raises(skipstone.DataError, match='"v"'):
            either.write("mixed", pd.DataFrame({"v": pd.Series(mixed, dtype=object)}))
    either.write("vectors", pd.DataFrame({"v": [np.ones(2, "f4"), None]}))
    assert either.sql("FROM vectors").types == ["FLOAT[]"]


@thorough
@pytest.mark.parametrize("library", ["df", "pl"])
def test_a_result_can_be_written_back(either, library):
    values = [
        "MAP {1: [1.5, NULL]}", "MAP {'k': {'a': DATE '2024-03-05'}}", "'0101'::BIT", "[7, NULL]",
        "['a', NULL]::ENUM('a', 'b')[]",
        f"['{DAY} 01:02:03.123456789'::TIMESTAMP_NS, NULL]", f"['{DAY}'::TIMESTAMP_S]", "uuid()",
        "'a'::VARIANT", "[1, 2]::INT[2]", "['nan'::DOUBLE]", "'{\"a\":1}'::JSON", "[[1], []]",
    ]  # fmt: skip
    only_polars = ["'01:02:03+04'::TIMETZ", f"'{2**128 - 1}'::UHUGEINT"]
    values += ["1::UNION(a INT, b TEXT)"] if library == "df" else only_polars
    items = ", ".join(f"{each} AS c{at}" for at, each in enumerate(values))
    either.sql(f"CREATE TABLE s AS SELECT {items}; INSERT INTO s (c0) VALUES (NULL)")
    either.sql("CREATE TABLE t AS FROM s LIMIT 0")
    either.write("t", getattr(either.sql("FROM s"), library)())
    as_text = "SELECT COLUMNS(*)::VARCHAR FROM {} ORDER BY ALL"
    assert rows(either, as_text.format("t")) == rows(either, as_text.format("s"))


def test_df_has_floats_unless_they_would_change_a_value(db):
    frame = db.sql("""
        SELECT 1.23::DECIMAL(38, 18), 5::HUGEINT, 1234567890123456.78, 9007199254740993::HUGEINT
    """).df()
    assert [each.name for each in frame.dtypes] == ["float64", "float64", "object", "object"]
    assert frame.iloc[0].tolist() == [1.23, 5.0, Decimal("1234567890123456.78"), 2**53 + 1]


@thorough
@pytest.mark.parametrize("library", ["df", "pl"])
@pytest.mark.parametrize("around", ["{}", "[{}, NULL]", "{{'a': [{}]}}"])
def test_every_type_can_be_written_back(either, library, around):
    types = EVERY_TYPE | {"INTERVAL": ["30 days", "-1 day -01:00:00", "1 microsecond", "1 year"]}
    types |= {"DECIMAL(38,18)": ["1.23", "79.19"], "DECIMAL(18,4)": ["1234567890123.45"]}
    types |= {"TIMESTAMPTZ_NS": ["2024-03-05 00:00:00.000000001Z"]}
    del types["VARCHAR COLLATE NOCASE"]
    if library == "pl":  # which refuses months, and has no days in a duration
        del types["INTERVAL"]
    elif "a" not in around:  # DuckDB refuses an infinite date, and a lone NaN is a missing value
        types |= {name: types[name][1:6] for name in ("FLOAT", "DOUBLE", "DATE")}
    items = (
        f"unnest([{', '.join(around.format(cast(value, type_)) for value in values)}]) AS c{at}"
        for at, (type_, values) in enumerate(types.items())
    )
    either.sql(f"CREATE TABLE s AS SELECT {', '.join(items)}; CREATE TABLE t AS FROM s LIMIT 0")
    frame, as_text = getattr(either.sql("FROM s"), library)(), "SELECT COLUMNS(*)::VARCHAR FROM {}"
    either.write("t", frame)
    assert rows(either, as_text.format("t")) == rows(either, as_text.format("s"))
    either.write("new", frame)
    either.write("t", getattr(either.sql("FROM new"), library)(), "overwrite")
    assert rows(either, as_text.format("t")) == rows(either, as_text.format("s"))


def test_wide_integers_of_polars(either):
    wide = pl.Series([2**127 - 1], dtype=pl.Int128)
    either.write("t", pl.DataFrame({"n": wide, "all": wide.implode()}).lazy())
    assert rows(either) == [(2**127 - 1, [2**127 - 1])]


def test_durations_keep_their_unit(either):
    wait = dt.timedelta(seconds=90)
    for unit in ("s", "ns"):
        waits = pa.array([[wait]], pa.list_(pa.duration(unit)))
        pq.write_table(pa.table({"one": waits.flatten(), "all": waits}), f"{unit}.parquet")
    either.load("t", "s.parquet", "ns.parquet")
    assert rows(either) == [(wait, [wait])] * 2
    fine = pa.table({"all": pa.array([[1]], pa.list_(pa.duration("ns")))})
    pq.write_table(fine, "fine.parquet")
    for send in (
        lambda: either.load("t", "fine.parquet"),
        lambda: either.write("t", fine),
        lambda: either.write("t", pl.from_arrow(fine)),
    ):
        with pytest.raises(skipstone.DataError, match="nanoseconds"):
            send()


def test_an_inferred_type_leaves_room_for_later_values(either):
    first = {"id": 1, "note": None, "user": {"tags": [], "plan": None}}
    later = {"id": 2, "note": "late", "user": {"tags": ["a"], "plan": "pro"}}
    pq.write_table(pa.Table.from_pylist([first]), "1.parquet")
    either.load("a", write_json("1.jsonl", first))
    either.load("b", "1.parquet")
    either.write("c", [first])
    for table in "abc":
        either.write(table, [later])
        assert rows(either, f"FROM {table}") == [tuple(first.values()), tuple(later.values())]
    for price in ("1.5", "120000.125"):
        either.write("t", [{"prices": [Decimal(price)]}])
    assert rows(either) == [([Decimal("1.5")],), ([Decimal("120000.125")],)]


@pytest.mark.parametrize(
    "names", [["1", "1.0"], ["1.10"], ["true", "TRUE"], [DAY, f"{DAY} 00:00"], ["1", "NA", "null"]]
)
def test_distinct_partition_folders_give_distinct_values(tmp_path, names):
    for name in names:
        (folder := tmp_path / "in" / f"k={name}" / "n=7").mkdir(parents=True)
        pq.write_table(pa.table({"v": [1]}), folder / "a.parquet")
    with skipstone.connect(tmp_path / "lake") as db:
        db.load("t", tmp_path / "in")
        db.sql(f"CREATE EXTERNAL TABLE e FROM '{tmp_path}/in' FORMAT parquet")
        for table in "te":
            assert sorted(rows(db, f"SELECT k, n FROM {table}")) == [(k, 7) for k in sorted(names)]


def test_zoned_times_get_their_type(either, tmp_path):
    (tmp_path / "a.csv").write_text(f"a,b\n{DAY}T00:00:00.0698661 +01:00,{DAY} 01:00:00 -0800\n")
    either.load("t", "a.csv")
    expected = ("2024-03-04 23:00:00.0698661+00", f"{DAY} 09:00:00+00")
    assert rows(either, "SELECT a::VARCHAR, b::VARCHAR FROM t") == [expected]


def test_a_cell_that_spoils_a_columns_type_is_reported(either, tmp_path, caplog):
    lines = [f"{n}.5,{n},10001,{DAY},{n % 9 + 13}/01/2024,w{n}\n" for n in range(2100)]
    lines[1] = "#DIV/0!,1,00501,soon,31/02/2024,7\n"
    lines[-1] = f"1,(7),10001,{DAY},13/01/2024,w\n"
    (tmp_path / "a.csv").write_text("early,late,zip,day,spelled,word\n" + "".join(lines))
    either.load("t", "a.csv")
    shown = {each.split('"')[1]: each.split("'")[1] for each in caplog.messages}
    assert shown == {"early": "#DIV/0!", "late": "(7)", "day": "soon", "spelled": "31/02/2024"}


KEYED = (
    "CREATE TABLE t (id INT PRIMARY KEY, u STRUCT(a INT, l STRUCT(x INT)[])) PARTITIONED BY (id)"
)
WIDER = {"id": 2, "u": {"A": 2, "l": [{"x": 2, "y": "new"}]}, "n": 5}


@pytest.mark.parametrize(
    "way",
    [
        "upsert",
        "jsonl",
        *(
            pytest.param(each, marks=thorough)
            for each in (
                "append",
                "overwrite",
                "overwrite_partitions",
                "stream",
                "pandas",
                "parquet",
            )
        ),
    ],
)
def test_add_columns_in_one_commit(either, way):
    either.sql(f"{KEYED}; INSERT INTO t VALUES (1, {{'a': 1, 'l': [{{'x': 1}}]}})")

    def send(row, **options):
        arrow = pa.Table.from_pylist([row])
        if way in ("jsonl", "parquet"):
            pq.write_table(arrow, "a.parquet")
            write_json("a.jsonl", row)
            return either.load("t", f"a.{way}", **options)
        frames = {"stream": arrow.to_reader(), "pandas": pd.DataFrame([row])}
        return either.write(
            "t", frames.get(way, [row]), "append" if way in frames else way, **options
        )

    before, version = rows(either), either.version
    with pytest.raises(skipstone.Error):
        send(WIDER)
    with pytest.raises(skipstone.DataError):
        send(WIDER | {"id": 2.5}, add_columns=True)
    assert rows(either) == before
    send(WIDER, add_columns=True)
    old = [(1, {"a": 1, "l": [{"x": 1, "y": None}]}, None)] * (way != "overwrite")
    assert rows(either, "FROM t ORDER BY id") == [*old, (2, {"a": 2, "l": WIDER["u"]["l"]}, 5)]
    assert either.version == version + 1


@thorough
def test_only_the_owner_adds_columns(account):
    add_users(account.owner, "ann")
    ann = account.connect("ann")
    account.owner.sql("CREATE TABLE t (u STRUCT(a INT)); GRANT INSERT ON t TO ann")
    for row in ({"u": {"a": 1}, "n": 1}, {"u": {"a": 1, "b": 2}}):
        with pytest.raises(skipstone.AccessError):
            ann.write("t", [row], add_columns=True)
    ann.write("t", [{"u": {"a": 1}}], add_columns=True)
    assert rows(account.owner) == [({"a": 1},)]


@pytest.mark.parametrize("dicts", [[{}], [{f"key {n}": "x"} for n in range(300)]])
def test_dicts_that_share_no_keys_make_a_map(db, dicts):
    rows = [{"tags": each} for each in (*dicts, {"later": "y"})]
    db.write("t", rows[:-1])
    db.write("t", rows[-1:])
    assert db.sql("FROM t").fetchall() == [(row["tags"],) for row in rows]


def test_numpy_days_and_paths_among_objects(db):
    objects = {"day": [np.datetime64("2024-01-01"), None], "path": [PurePosixPath("a/b"), None]}
    db.write("t", pd.DataFrame({name: pd.Series(v, dtype=object) for name, v in objects.items()}))
    assert db.sql("FROM t").fetchall() == [(dt.date(2024, 1, 1), "a/b"), (None, None)]
