"""Values pass through PostgreSQL's protocol unchanged, in both formats and both directions."""

import asyncio
import datetime as dt
import io
from contextlib import closing
from decimal import Decimal
from uuid import UUID

import asyncpg
import psycopg
import pytest
from server_process import Account

TEXTS = [
    "",
    "a,b",
    'say "hi"',
    "tab\there",
    "two\nlines\r",
    "back\\slash",
    "\\N",
    "NULL",
    "é{}",
    "\\.",
]
# For each type, values that come back as they went in.
VALUES = {
    "BOOLEAN": [True, False],
    "TINYINT": [-128, 0],
    "INTEGER": [-(2**31), 7],
    "UINTEGER": [2**32 - 1],
    "BIGINT": [2**63 - 1, -1],
    "UBIGINT": [2**64 - 1],
    "HUGEINT": [-(10**37), 0, 10_000],
    "DECIMAL(3, 3)": [Decimal("-0.500"), Decimal("0.001")],
    "DECIMAL(38, 9)": [Decimal("-12345678901234567890123456789.000000001"), Decimal("0E-9")],
    "FLOAT": [1.5, float("-inf")],
    "DOUBLE": [0.1, 1e300, 1e16, float("inf"), -2.5e-7],
    "VARCHAR": TEXTS,
    "ENUM('low', 'high')": ["high"],
    "BLOB": [b"", b"\0\xff\\x'"],
    "UUID": [UUID("ffeeddcc-bbaa-9988-7766-554433221100")],
    "DATE": [dt.date(1, 1, 2), dt.date(1999, 12, 31), dt.date(2024, 2, 29)],
    "TIME": [dt.time(0, 0), dt.time(23, 59, 59, 999_990)],
    "TIMETZ": [dt.time(1, 2, 3, tzinfo=dt.timezone(-dt.timedelta(hours=3, minutes=30)))],
    "TIMESTAMP": [dt.datetime(1969, 7, 20, 20, 17), dt.datetime(2024, 1, 1, 0, 0, 10, 500)],
    "TIMESTAMP_NS": [dt.datetime(2024, 1, 1, 0, 0, 0, 123_456)],
    "TIMESTAMPTZ": [dt.datetime(2024, 7, 1, 12, 0, 0, 250_000, dt.UTC)],
    "INTERVAL": [dt.timedelta(3, 4, 5), dt.timedelta(-2), dt.timedelta(0)],
    "INTEGER[]": [[], [1, None, -3]],
    "DECIMAL(9, 2)[]": [[Decimal("1.50"), None]],
    "VARCHAR[]": [[*TEXTS, None, " x "]],
    "BLOB[]": [[b"\0\\", None]],
    "DATE[]": [[dt.date(2024, 1, 1)]],
}
# SQL, and what arrives for it.
AS_OTHER_TYPES = {
    "{a: 1, b: ['x', NULL]}": {"a": 1, "b": ["x", None]},
    "MAP {'k': 1.5}": {"k": 1.5},
    "[[1], [], NULL]": [[1], [], None],
    "'{\"a\": null}'::JSON": {"a": None},
    "1::VARIANT": 1,
    "'101'::BIT": "101",
    "INTERVAL '1 year 2 months 3 days'": dt.timedelta(365 + 63),
    "[1, 2]::INT[2]": [1, 2],
    "NULL": None,
    "NULL::STRUCT(a INT)": None,
}


@pytest.fixture(scope="module")
def account(server):
    with closing(Account(server)) as account:
        yield account


@pytest.fixture(scope="module")
def pg(account):
    return account.psycopg(options="-c timezone=Asia/Kolkata", prepare_threshold=None)


@pytest.mark.parametrize("type_", VALUES)
def test_values_come_back_as_they_went(account, pg, type_):
    values = [*VALUES[type_], None]
    pg.execute(f"CREATE OR REPLACE TABLE t (n INT, v {type_})")
    for mark in ("%t", "%b"):
        pg.cursor().executemany(f"INSERT INTO t VALUES (%s, {mark})", enumerate(values))
    with pg.cursor().copy("COPY t FROM STDIN") as copy:
        list(map(copy.write_row, enumerate(values)))
    for format in ("text", "csv", "binary"):
        with pg.cursor().copy(
            f"COPY (FROM t LIMIT {len(values)}) TO STDOUT (FORMAT {format})"
        ) as out:
            data = b"".join(out)
        with pg.cursor().copy(f"COPY t FROM STDIN (FORMAT {format})") as copy:
            copy.write(data)
    assert account.owner.sql("SELECT count(*) FROM (SELECT DISTINCT * FROM t)").fetchone() == (
        len(values),
    )
    for binary in (False, True):
        few = pg.execute("SELECT v FROM t ORDER BY n", binary=binary)
        many = pg.execute("SELECT v FROM t, range(400) ORDER BY range, n", binary=binary)
        assert [v for (v,) in few.fetchall()] == [v for v in values for _ in range(6)]
        encoded = [few.pgresult.get_value(at, 0) for at in range(few.rowcount)]
        assert [many.pgresult.get_value(at, 0) for at in range(few.rowcount)] == encoded


@pytest.mark.parametrize("sql", AS_OTHER_TYPES)
def test_what_postgres_has_no_type_for(pg, sql):
    for binary in (False, True):
        assert pg.execute(f"SELECT {sql}", binary=binary).fetchone() == (AS_OTHER_TYPES[sql],)


def test_values_beyond_python_are_spelled_as_postgres_does(pg):
    sql = """SELECT 'infinity'::DATE, '-infinity'::TIMESTAMP, DATE '0044-03-15 (BC)', 'nan'::DOUBLE,
        TIMESTAMP '12345-01-01 01:00:00', TIME '24:00:00', INTERVAL '14 months'"""
    text, binary = (pg.execute(sql, binary=each).pgresult for each in (False, True))
    expected = b"infinity|-infinity|0044-03-15 BC|NaN|12345-01-01 01:00:00|24:00:00|1 year 2 mons"
    assert b"|".join(text.get_value(0, at) for at in range(7)) == expected
    for format, sent in enumerate((text, binary)):
        values, oids = [sent.get_value(0, at) for at in range(7)], list(map(sent.ftype, range(7)))
        echo = b"SELECT $1, $2, $3, $4, $5, $6, $7"
        back = pg.pgconn.exec_params(echo, values, oids, [format] * 7)
        assert b"|".join(back.get_value(0, at) for at in range(7)) == expected, back.error_message


def test_asyncpg_sends_and_reads_all_in_binary(account):
    async def converse():
        login = account.server.pg_login(f"{account.name}/boss")
        db = await asyncpg.connect(**login, ssl="require")
        columns = ", ".join(f"c{at} {type_}" for at, type_ in enumerate(VALUES))
        row = tuple(each[0] for each in VALUES.values())
        await db.execute(f"CREATE TABLE wide ({columns})")
        marks = ", ".join(f"${at + 1}" for at in range(len(row)))
        assert await db.execute(f"INSERT INTO wide VALUES ({marks})", *row) == "INSERT 0 1"
        assert await db.copy_records_to_table("wide", records=[row]) == "COPY 1"
        found = await db.fetch("FROM wide WHERE c2 = ANY($1::INT[]) LIMIT $2", [row[2]], 5)
        assert list(map(tuple, found)) == [row, row]
        assert await db.fetchval("SELECT $1", "text") == "text"
        assert dict(await db.fetchrow("PIVOT wide ON c0 USING count(*) GROUP BY c1")) == {
            "c1": -128,
            "true": 2,
        }
        await db.execute("ALTER TABLE wide ALTER c2 TYPE DOUBLE")  # so it prepares again
        assert (await db.fetch("FROM wide WHERE c2 = ANY($1::INT[]) LIMIT $2", [row[2]], 1))[0][
            "c2"
        ]
        async with db.transaction():
            numbers = [n async for (n,) in db.cursor("FROM range(5000)", prefetch=999)]
        assert numbers == list(range(5000))
        await db.copy_from_query(
            "SELECT 1 AS a", output=(out := io.BytesIO()), format="csv", header=True
        )
        assert out.getvalue() == b"a\n1\n"
        await db.reset()
        await db.close()

    asyncio.run(converse())


@pytest.mark.parametrize(
    ("options", "data", "sqlstate"),
    [
        ("", "1\tx\n2\n", "22P04"),
        ("", "1\tx\n2.5\ty\n", "22P02"),
        ("", "1\tx\n\\N\ty\n", "23502"),
        ("", b"1\t\xff\n", "22P04"),
        ("CSV", '1,x\n2,"never closed\n3,z\n', "22P04"),
        ("BINARY", b"PGCOPY\n\xff\r\n\0" + bytes(8) + b"\0\2\x7f\xff\xff\xff", "22P04"),
    ],
)
def test_a_bad_copy_stores_nothing(pg, options, data, sqlstate):
    pg.execute("CREATE OR REPLACE TABLE c (n INT NOT NULL, s TEXT)")
    with (
        pytest.raises(psycopg.Error) as caught,
        pg.cursor().copy(f"COPY c FROM STDIN {options}") as copy,
    ):
        copy.write(data)
    assert caught.value.sqlstate == sqlstate
    assert pg.execute("FROM c").fetchall() == []


@pytest.mark.parametrize("kind", ["", "TEMP"])
def test_the_options_of_copy(pg, kind):
    pg.execute(f"CREATE OR REPLACE {kind} TABLE o (n INT DEFAULT 9, s TEXT)")
    for options, data in [
        ("(s) FROM STDIN", "\\101\\x42\\t\n\n\\.\n"),
        ("FROM STDIN (DELIMITER '|', NULL '-')", "-|a\\|b\\\\\r\n"),
        ("(s, n) FROM STDIN WITH CSV HEADER", 's,n\n"",1\n,2'),
    ]:
        with pg.cursor().copy(f"COPY o {options}") as copy:
            copy.write(data)
    rows = [(9, "AB\t"), (9, ""), (None, "a|b\\"), (1, ""), (2, None)]
    assert pg.execute("FROM o").fetchall() == rows
    with pg.cursor().copy("COPY o TO STDOUT (FORMAT csv, HEADER, DELIMITER '|')") as copy:
        assert b"".join(copy) == b'n|s\n9|AB\t\n9|""\n|"a|b\\"\n1|""\n2|\n'
    pg.execute("DROP TABLE o")


def test_bytes_as_psycopg2_quotes_them(account):
    query = r"SELECT '\x68656c6c6f'::bytea, '\x'::bytea, '\x68\x69'::bytea, '\x6869'"
    assert account.psycopg().execute(query).fetchone() == (b"hello", b"", b"hi", r"\x6869")


@pytest.mark.parametrize("format", ["text", "csv", "binary"])
def test_nested_values_come_back_from_json(account, format):
    db, text = account.psycopg(), 'café\n\t"\\'
    db.execute("CREATE OR REPLACE TABLE nested (s STRUCT(t TEXT), m MAP(TEXT, INT), l TEXT[][])")
    given = [psycopg.types.json.Json(each) for each in ({"t": text}, {text: 1}, [[text]])]
    db.execute("INSERT INTO nested VALUES (%s, %s, %s)", given)
    with db.cursor().copy(f"COPY nested TO STDOUT (FORMAT {format})") as copy:
        data = b"".join(copy)
    with db.cursor().copy(f"COPY nested FROM STDIN (FORMAT {format})") as copy:
        copy.write(data)
    assert account.owner.sql("FROM nested").fetchall() == [({"t": text}, {text: 1}, [[text]])] * 2


def test_a_parameter_takes_the_type_of_the_other_operand(account):
    async def converse():
        db = await asyncpg.connect(**account.server.pg_login(f"{account.name}/boss"), ssl="require")
        await db.execute("CREATE TABLE pay AS SELECT 1 AS id, 5.25 AS due, 'a' AS tag")
        await db.execute("UPDATE pay SET due = pay.due - $1 WHERE id = $2", Decimal("0.5"), 1)
        query = "SELECT due, $1 * id FROM pay WHERE id = ANY($2) AND tag <> ALL($3)"
        assert tuple(await db.fetchrow(query, 3, [1, 2], ["b"])) == (Decimal("4.75"), 3)
        assert await db.fetchval("SELECT id * $1::DOUBLE FROM pay", 1.5) == 1.5
        assert await db.fetchval("SELECT id FROM pay WHERE due = ANY($1)", [Decimal("4.75")]) == 1
        with pytest.raises(asyncpg.UndefinedFunctionError):  # an integer would lose the fraction
            await db.fetchval("SELECT due * id + $1 FROM pay", 0.5)
        assert dict(await db.fetchrow("SELECT * EXCLUDE (due) FROM pay")) == {"id": 1, "tag": "a"}
        await db.execute("ALTER TABLE pay RENAME tag TO label")
        assert dict(await db.fetchrow("SELECT * EXCLUDE (due) FROM pay")) == {"id": 1, "label": "a"}
        await db.close()

    asyncio.run(converse())
