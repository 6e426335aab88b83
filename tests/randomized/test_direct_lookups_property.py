"""Direct lookups give what DuckDB gives, on random keys, writes and queries."""

import random
import re
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import partial
from uuid import UUID

import duckdb
import pandas
import pytest
from direct import decode_at_once, is_direct, read_by_pages
from oracle import comparable
from seeds import USING_DEFAULT_SEEDS, seeds
from simulation import shrink_limits

import skipstone
from skipstone.engine.results import Rows

LONG = "x" * 600
TEXTS = ["", "a", "a ", "A", "ab", "é", "it's", "\U0001f600", "z", LONG, LONG + "a", LONG + "b"]
MOMENTS = [datetime(2024, 3, 31) + timedelta(minutes=45 * n) for n in range(8)]
MOMENTS += [datetime(1969, 12, 31, 23, 59, 59), datetime(1, 1, 1), datetime(9999, 12, 31)]
FLOATS = [-float("inf"), -1.5, -0.0, 0.0, 0.1, 1.0, 2.0**53, float("inf"), float("nan")]
# The values of each type that has sort keys.
KEYS = {
    "TINYINT": [-128, -1, 0, 1, 2, 3, 127],
    "INTEGER": list(range(-3, 40)),
    "BIGINT": [-(2**63), -1, 0, 5, 2**40, 2**62, 2**63 - 1],
    "UINTEGER": [0, 1, 2**31, 2**32 - 1],
    "UBIGINT": [0, 1, 2**63 - 1, 2**63, 2**64 - 1],
    "HUGEINT": [-(2**100), -1, 0, 1, 2**100],
    "DECIMAL(9,2)": [Decimal(n) / 4 for n in range(-6, 12)],
    "DECIMAL(28,3)": [Decimal(n * 10**20) / 8 for n in range(-6, 12)],
    "DOUBLE": FLOATS,
    "FLOAT": FLOATS,
    "BOOLEAN": [False, True],
    "VARCHAR": TEXTS + [f"user{n}" for n in range(20)],
    "BLOB": [b"", b"\0", b"\0\0", b"a", b"\xff", b"\xff" * 600, b"\xff" * 601],
    "UUID": [UUID(int=n * (2**128 - 1) // 15) for n in range(16)],
    "DATE": [each.date() for each in MOMENTS] + [date(2024, 2, 29)],
    "TIME": [time(0), time(1, 2, 3), time(23, 59, 59, 999_999)],
    "TIMESTAMP": [*MOMENTS, datetime(2024, 3, 31, 0, 0, 0, 5)],
    "TIMESTAMP_S": MOMENTS,
    "TIMESTAMP_NS": MOMENTS[:9],
    "TIMESTAMPTZ": [each.replace(tzinfo=UTC) for each in MOMENTS[:9]]
    + [MOMENTS[0].replace(tzinfo=timezone(timedelta(hours=5.5)))],
    "ENUM('b', 'a', 'c')": ["a", "b", "c"],
}
OTHERS = {
    "JSON": ['{"a": 1}', "[]"],
    "INTEGER[]": [[], [1, None], *[[2]] * 5],
    "TIMESTAMP[]": [[MOMENTS[0]]],
    "STRUCT(x INTEGER, Y VARCHAR)": [{"x": 1, "Y": None}, *[{"x": 1, "Y": "a"}] * 5],
    "MAP(VARCHAR, INTEGER)": ["{a=1}"],
    "INTERVAL": [timedelta(days=1)],
    "VARCHAR COLLATE nocase": ["a", "B"],
}
STRAYS = [None, 0, 4.5, Decimal("0.125"), 300, 2**70, "1", "300", "a", "2024-03-31", MOMENTS[1]]
STRAYS += ["2024-03-31 25:00:00", date(2024, 3, 31), True]
OPERATORS = ["=", "=", "=", "IN", "<", "<=", ">", ">=", "BETWEEN"]
SETTINGS = [
    "timezone = 'Europe/Berlin'",
    "timezone = 'Asia/Kathmandu'",
    "default_order = 'DESC'",
    "default_null_order = 'NULLS_FIRST'",
]


class Scenario:
    """A table `t` with random columns and layouts. Its column `n` numbers the rows."""

    def __init__(self, twins, rng):
        self.twins, self.rng, self.rows = twins, rng, 0
        types = rng.choices(list(KEYS), k=5) + rng.sample(list(OTHERS), rng.randrange(3))
        self.types = {f"c{at}": type_ for at, type_ in enumerate(types)}
        self.orders = [rng.sample(list(self.types)[:5], rng.randint(1, 3)) for _ in range(4)]
        self.has_key = rng.random() < 0.6
        columns = ", ".join(f"{name} {type_}" for name, type_ in self.types.items())
        key = f", PRIMARY KEY ({', '.join(self.orders[0])}, n)" if self.has_key else ""
        create = f"CREATE TABLE t (n INTEGER, {columns}{key})"
        own_order = "" if self.has_key else f"CLUSTER BY ({self.orders[0][0]})"
        twins.duck.execute(create.replace(key, ""))
        twins.db.sql(f"{create} {own_order} WITH (file_rows = 2048)")
        self.insert(150)
        if rng.random() < 0.3:  # enough for several blocks
            copies = "SELECT t.* REPLACE (n + 150 * i AS n) FROM t, range(1, 70) AS r(i)"
            twins.run(f"INSERT INTO t {copies}")
            self.rows *= 70
        for number, order in enumerate(self.orders[1:3]):  # the last order has no layout
            keys = ", ".join(name + rng.choice(["", "", " DESC"]) for name in order)
            twins.db.sql(f"CREATE INDEX i{number} ON t ({keys})")

    def value(self, name):
        if isinstance(name, list):
            return list(map(self.value, name))
        return self.rng.choice((KEYS | OTHERS)[self.types[name]])

    def insert(self, count):
        def cell(name):
            is_key = self.has_key and name in self.orders[0]
            return None if not is_key and self.rng.random() < 0.1 else self.value(name)

        casts = (f"?::{type_.partition(' COLLATE')[0]}" for type_ in self.types.values())
        row = f"(?, {', '.join(casts)})"
        numbers = range(self.rows, self.rows + count)
        values = [each for n in numbers for each in (n, *map(cell, self.types))]
        self.twins.run(f"INSERT INTO t VALUES {', '.join([row] * count)}", values)
        self.rows += count

    def change(self):
        rng, run = self.rng, self.twins.run
        match rng.randrange(8):
            case 0 | 1 | 2:
                self.insert(rng.choice([1, 5, 60]))
            case 3:
                run(f"DELETE FROM t WHERE n % {rng.randint(3, 40)} = 1")
            case 4:
                name = rng.choice([n for n in self.types if n not in self.orders[0]])
                run(f"UPDATE t SET {name} = ? WHERE n % 7 = 2", [self.value(name)])
            case 5:
                self.types[name := f"c{len(self.types)}"] = type_ = rng.choice(["UUID", "INTEGER"])
                default = rng.choice(["NULL", f"'{self.value(name)}'"])
                run(f"ALTER TABLE t ADD COLUMN {name} {type_} DEFAULT {default}")
            case 6:
                run(f"SET {rng.choice(SETTINGS)}")
            case 7 if not self.twins.db.in_transaction:
                self.twins.db.sql(rng.choice(["OPTIMIZE t", "CHECKPOINT"]))

    def change_by_key(self):
        """Run one write several times, on rows that a direct lookup can find."""
        rng = self.rng
        _, condition, columns = self.condition()
        name = rng.choice([each for each in self.types if each not in self.orders[0]])
        condition += f" AND n < {self.rows // 8}"
        less = f"{name} - ?" if self.types[name].startswith(("INTEGER", "DEC")) else "?"
        less = less if self.types[name] in KEYS else "?"
        sql, columns = rng.choice([
            (f"DELETE FROM t WHERE {condition} AND n > 9", columns),
            (f"UPDATE t SET {name} = ? WHERE {condition}", [name, *columns]),
            (f"UPDATE t AS x SET {name} = NULL WHERE {condition} RETURNING n, {name}", columns),
            (f"UPDATE t SET {name} = {less} WHERE {condition}", [name, *columns]),
            (f"UPDATE t SET {name} = if(n % 2 = 0, t.{name}, NULL) WHERE {condition}", columns),
        ])  # fmt: skip
        for _ in range(3):
            values = list(map(self.value, columns))
            if is_valid(self.twins, (f"FROM t WHERE {condition}", values[-condition.count("?") :])):
                expected = outcome(partial(self.twins.duck.execute, sql, values), False)
                assert outcome(partial(self.twins.db.sql, sql, values), False) == expected, sql
        runs = (self.twins.db.sql, self.twins.duck.execute)
        ours, theirs = (outcome(partial(run, "FROM t WHERE n + 0 < 1500"), False) for run in runs)
        assert ours and ours == theirs, sql

    def condition(self):
        """Return the sort columns that a filter searches, the filter, and each `?`'s column."""
        rng, order = self.rng, self.rng.choice(self.orders)
        keys = order[: rng.randint(1, len(order))]
        tests = [(name, rng.choice(["=", "=", "IN"])) for name in keys[:-1]]
        tests.append((keys[-1], rng.choice(OPERATORS)))
        others = [*OPERATORS, "<>", "NOT IN", "IS NULL", "IS NOT NULL"]
        tests += [
            (rng.choice(list(self.types)), rng.choice(others)) for _ in range(rng.randrange(3))
        ]
        holes = {"IN": "(?, ?, ?)", "NOT IN": "(?, ?)", "BETWEEN": "? AND ?"}
        parts = [f"{n} {op} {'' if 'NULL' in op else holes.get(op, '?')}" for n, op in tests]
        columns = [
            n for (n, _), part in zip(tests, parts, strict=True) for _ in range(part.count("?"))
        ]
        return keys, " AND ".join(parts), columns

    def query(self):
        """Return a query with `?` for its constants, their columns, and whether it is ordered."""
        rng, (keys, condition, columns) = self.rng, self.condition()
        rest = f"FROM t WHERE {condition}"
        some = rng.sample(list(self.types), 3)
        way = rng.choice(["", " ASC", " DESC", " DESC NULLS FIRST"])
        limit = rng.choice(["", " LIMIT 3", " LIMIT 40", " LIMIT 2 OFFSET 2", " LIMIT 0"])
        functions = rng.choices(["count", "min", "max", "sum"], k=2)
        calls = ", ".join(f"{f}({name})" for f, name in zip(functions, some, strict=False))
        few, joined = f"{rest} AND n < 150", rng.choice(self.orders)[0]
        pairs = f"FROM t JOIN t u USING ({joined}) WHERE " + re.sub("(?=c[0-9])", "t.", condition)
        pairs += f" AND t.n < {rng.choice([20, 150])}"
        return rng.choice([
            (f"SELECT t.n, u.* {pairs} AND u.n < 300", columns, False),
            (f"SELECT u.n, t.n {pairs} ORDER BY u.{some[0]}{way}, u.n, t.n{limit}", columns, True),
            (f"SELECT count(*), sum(u.n), max(t.{keys[0]}) {pairs}", columns, False),
            (f"FROM t WHERE {keys[0]} {rng.choice(['IN ?', '= ANY (?)'])}", [keys[:1] * 3], False),
            (rest, columns, False),
            (f"SELECT {keys[0]} {rest} AND {keys[0]} = ?{limit}", [*columns, keys[0]], False),
            (f"SELECT n, {some[0]} AS x, t.{some[1]}, n {rest}", columns, False),
            (f"SELECT n, {some[0]} {rest} ORDER BY {some[1]}{way}, n{limit}", columns, True),
            (f"SELECT {keys[-1]} {rest} ORDER BY {keys[-1]}{way}{limit}", columns, True),
            (f"SELECT count(*), {calls} {rest}", columns, False),
            (f"FROM t WHERE {keys[0]} = ?::{self.types[keys[0]]}", keys[:1], False),
            (f"SELECT {some[0]}, count(*), sum(n) {rest} GROUP BY 1", columns, False),
            (f"SELECT {calls}, {some[2]} {few} GROUP BY ALL ORDER BY 3{way}{limit}", columns, True),
            (f"SELECT count(*), {calls} {few} GROUP BY {keys[0]}, {some[2]}", columns, False),
            (f"SELECT count(*), sum(u.n) FROM ({few}) JOIN t u USING ({joined})", columns, False),
        ])  # fmt: skip


def outcome(run, is_ordered):
    """Return the names, types and rows of a query, or None if it fails."""
    try:
        result = run()
        rows = result.fetchall()
    except (skipstone.Error, duckdb.Error):
        return None
    # The sign of a zero may differ between rows that tie, and DuckDB's UPDATE may keep the old one.
    rows = [tuple(v + 0.0 if isinstance(v, float) else v for v in row) for row in rows]
    return [(c[0], str(c[1])) for c in result.description], comparable(rows, is_ordered, 12)


def with_literals(sql, values):
    def literal(value):
        if isinstance(value, list) and "IN ?" in sql.replace("= ANY (?)", "IN ?"):
            return f"[{', '.join(map(literal, value))}]"
        if value is None or isinstance(value, int | Decimal):
            return "NULL" if value is None else f"{value}"
        text = "".join(f"\\x{each:02X}" for each in value) if isinstance(value, bytes) else value
        text = f"{value.days} days" if isinstance(value, timedelta) else text
        return "'" + str(text).replace("'", "''") + "'"

    return sql.replace("?", "{}").format(*map(literal, values))


@pytest.mark.parametrize("seed", seeds(14, quick=1))
@pytest.mark.parametrize("set_up", [decode_at_once, read_by_pages])
def test_both_paths_agree_with_duckdb(twins, monkeypatch, set_up, seed):
    rng, db, direct = random.Random(seed), twins.db, 0
    shrink_limits(monkeypatch)
    set_up(monkeypatch)
    scenario = Scenario(twins, rng)
    for step in range(10):
        if step in (4, 7):
            twins.run("BEGIN" if step == 4 else "COMMIT")
        scenario.change()
        scenario.change_by_key()
        for sql, columns, is_ordered in (scenario.query() for _ in range(5)):
            has_literals = rng.random() < 0.4
            for attempt in range(4):
                may_stray = attempt == 3 and not db.in_transaction
                values = [
                    rng.choice(STRAYS) if may_stray and rng.random() < 0.5 else scenario.value(name)
                    for name in columns
                ]
                call = (with_literals(sql, values), None) if has_literals else (sql, values)
                if db.in_transaction and not is_valid(twins, call):
                    continue  # it would fail the transaction
                direct += check(twins, call, is_ordered)
    assert direct > 3 or not USING_DEFAULT_SEEDS


def is_valid(twins, call):
    return outcome(lambda: twins.duck.cursor().execute(*call), False) is not None


def check_frame(result):
    """Assert that a result's pandas frame is the one that DuckDB makes of its rows."""
    (ours, changed), expected = result._rows.data_frame(), Rows.data_frame(result._rows)
    assert changed == expected[1]
    pandas.testing.assert_frame_equal(ours, expected[0], check_exact=True)


def check(twins, call, is_ordered):
    """Assert that both paths agree with DuckDB. Return whether one was a direct lookup."""
    db, results = twins.db, []

    def run():
        results.append(db.sql(*call))
        return results[-1]

    db.sql("SET direct_lookups = false")
    usual = outcome(run, is_ordered)
    db.sql("RESET direct_lookups")
    direct = outcome(run, is_ordered)
    expected = outcome(lambda: twins.duck.execute(*call), is_ordered)
    # Whether DuckDB comes to a cast that fails depends on what it has skipped.
    if direct is None and expected is None:
        return False
    assert direct == usual, call
    assert usual == expected or None in (usual, expected), call
    if usual is None or not is_direct(results[1]):
        return False
    tables = [each.to_arrow_table() for each in results]
    assert tables[0].schema == tables[1].schema, call
    texts = [sorted(str(row).replace("-0.0", "0.0") for row in each.to_pylist()) for each in tables]
    assert texts[0] == texts[1], call
    check_frame(results[1])
    return True
