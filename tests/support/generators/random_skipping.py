"""Random expressions, joins, limits and summaries for test_skipping_property.py.

Most columns rise from row to row, so files differ in their statistics and can be pruned.
"""

import duckdb
from random_lakes import ZONES, quoted

# Each column's type, and its value for the number n. Most rise with n, across a clock change.
COLUMNS = {
    "i": ("INTEGER", "n - 100"),
    "u": ("UBIGINT", "n * 50000000000000000::UBIGINT"),
    "h": ("HUGEINT", "(n - 150) * 1000000000000000000000"),
    "d": ("DECIMAL(9,2)", "(n - 60) * 0.37"),
    "w": ("DECIMAL(30,4)", "(80 - n) * 1234567.8901"),
    "f": ("DOUBLE", "if(n = 7, 'nan', if(n = 299, 'inf', (n - 200) / 3))"),
    "r": ("FLOAT", "n * 0.1"),
    "day": ("DATE", "if(n = 0, '-infinity', DATE '2023-12-01' + (n * 3)::INTEGER)"),
    "ts": ("TIMESTAMP", "TIMESTAMP '2024-01-27' + INTERVAL (n * 29) MINUTE"),
    "gap": ("TIMESTAMP_NS", "TIMESTAMP '2024-03-09 12:00:00' + INTERVAL (n * 7) MINUTE"),
    "tz": ("TIMESTAMPTZ", "TIMESTAMPTZ '2024-10-27 00:00:00+00' + INTERVAL (n * 41) MINUTE"),
    "fall": ("TIMESTAMPTZ", "TIMESTAMPTZ '2024-11-03 02:00:00+00' + INTERVAL (n * 2) MINUTE"),
    "s": (
        "VARCHAR",
        "chr(65 + (n // 6)::INTEGER) || md5(n::VARCHAR)[:6] || if(n % 3 = 0, 'İÉß', 'x')",
    ),
    "c": ("VARCHAR COLLATE NOCASE", "if(n % 2 = 0, 'Key', 'kEY') || n // 2 * 37"),
    "k": ("SMALLINT", "n * 89 % 300"),
    "m": ("BIGINT", "n * 37 % 300"),
    "b": ("UTINYINT", "n * 11 % 47"),
    "p": ("STRUCT(a INTEGER, q STRUCT(t VARCHAR))", "{a: n, q: {t: printf('%03d', n)}}"),
    "v": (
        "VARIANT",
        "json_object('a', if(n % 97 = 0, to_json(n / 2), to_json(n)), 't', 'v' || n)::JSON",
    ),
}
NUMBERS = ["i", "u", "h", "d", "w", "f", "r", "k", "p.a", "v.a::INTEGER", "v.a::DOUBLE"]
TIMES = ["day", "ts", "gap", "tz", "fall"]
TEXTS = ["s", "s", "c", "p.q.t", "v.t::VARCHAR"]
# For each kind of argument: templates of calls on it, each with the kind of its result.
CALLS = {
    "number": [
        *((f"({form})", "number") for form in ["{} + 7", "3 - {}", "- {}", "{} * -2.5", "{} / 8"]),
        *((form, "number") for form in ["({} // 9)", "floor({})", "ceil({})", "round({}, -1)"]),
        *((f"TRY_CAST({{}} AS {t})", "number") for t in ["TINYINT", "FLOAT", "DECIMAL(12,1)"]),
        *((form, "number") for form in ["abs({})", "({} % 50)", "(500 / {})", "({} * 0)"]),
        ("coalesce({}, 33)", "number"),
        ("coalesce({}, i, 0.5)", "number"),
        ("CASE WHEN k < 150 THEN {} WHEN i > 90 THEN 1 ELSE -i END", "number"),
        ("CASE WHEN {} < 20 THEN 'low' WHEN s < 'X' THEN s END", "text"),
        ("({})::VARCHAR", "text"),
    ],
    "time": [
        *((f"date_trunc('{u}', {{}})", "time") for u in ["hour", "day", "week", "month"]),
        *((f"({{}} + INTERVAL '{n}')", "time") for n in ["1 month", "-7 days", "90 minutes"]),
        *((f"({{}})::{type_}", "time") for type_ in ["DATE", "TIMESTAMP", "TIMESTAMPTZ"]),
        *((f"{f}({{}})", "number") for f in ["year", "month", "day", "hour", "minute", "epoch"]),
        *((f"strftime({{}}, '{f}')", "text") for f in ["%Y-%m-%d %H:%M", "%Y%m", "%d/%m", "%x"]),
        ("date_diff('hour', TIMESTAMP '2024-02-01', {})", "number"),
        ("date_diff('month', {}, DATE '2024-06-01')", "number"),
        ("time_bucket(INTERVAL 5 HOUR, {})", "time"),
        ("({} AT TIME ZONE 'America/New_York')", "time"),
        ("coalesce({}, ts)", "time"),
        ("({})::VARCHAR", "text"),
    ],
    "text": [
        *((form, "text") for form in ["left({}, 1)", "({})[:2]", "substr({}, 1, 3)", "lower({})"]),
        *((form, "text") for form in ["substr({}, 2)", "('z' || {})", "({} || '!')"]),
        ("coalesce({}, 'M')", "text"),
    ],
}
INDEXES = [
    "bloom (k)", "bloom (s)", "bloom (c)", "bloom (k, i)", "ngram (s)", "ngram (c)", "compact (m)",
    "compact (f, m)", "bitmap (b)", "bitmap (k % 50)", "bitmap (b, tz)", "bloom (lower(s))",
    "sorted (lower(s))", "sorted (k)", "sorted (k % 50 DESC, i)", "zorder (abs(i), k)",
]  # fmt: skip
JOINS = ["INNER", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI"]


def definition():
    return ", ".join(["id INTEGER", *(f"{name} {type_}" for name, (type_, _) in COLUMNS.items())])


def insertion(rng, table, first, end):
    """Return an INSERT of the rows with ids from `first` up to `end`, with random NULLs."""
    values = (
        f"CASE WHEN (n + {rng.randrange(90)}) % {rng.choice([7, 90, 400])} > 0 THEN {value} END"
        for _, value in COLUMNS.values()
    )
    return f"INSERT INTO {table} SELECT n, {', '.join(values)} FROM range({first}, {end}) r(n)"


def settings(rng):
    yield f"SET TimeZone = '{rng.choice(ZONES)}'"
    yield f"SET default_collation = '{rng.choice(['', '', '', '', 'nocase'])}'"


class RandomSql:
    """Draws conditions and queries on the tables t and u.

    A constant is a value that its expression has in some row, so that conditions match rows. It is
    looked up in `duck`, the plain DuckDB that has the same tables.
    """

    def __init__(self, rng, duck):
        self.rng, self.duck = rng, duck

    def operand(self, depth):
        """Return a column inside `depth` random calls, and its kind: number, time or text."""
        rng = self.rng
        kind = rng.choice(["number", "time", "text"])
        operand = rng.choice({"number": NUMBERS, "time": TIMES, "text": TEXTS}[kind])
        for _ in range(depth):
            form, kind = rng.choice(CALLS[kind])
            operand = form.format(operand)
        return operand, kind

    def value(self, operand):
        """Return a literal of the expression's value in a random row. None for NULL or an error."""
        row = f"FROM t WHERE id >= {self.rng.randrange(280)} ORDER BY id LIMIT 1"
        found = f"SELECT typeof(x), x::VARCHAR FROM (SELECT {operand} AS x FROM ({row}))"
        try:
            type_, text = self.duck.execute(found).fetchall()[0]
        except duckdb.Error:
            return None
        return text and (quoted(text) if type_ == "VARCHAR" else f"{quoted(text)}::{type_}")

    def condition(self, operand, kind):
        """Return a random condition on the expression."""
        rng, value = self.rng, self.value(operand) or "NULL"
        form = rng.random()
        if kind == "text" and form < 0.3 and value != "NULL":
            part = value[1:-1][rng.choice([0, 1, 3]) :][: rng.choice([2, 5, 9])]
            part = rng.choice([part, part, part.upper()])
            return rng.choice(
                [
                    f"{operand} LIKE '%{part}%'",
                    f"{operand} ILIKE '%{part}%'",
                    f"contains({operand}, '{part}')",
                ]
            )
        if form < 0.37:
            return f"{operand} IS {rng.choice(['', 'NOT '])}NULL"
        if form < 0.5:
            return f"{operand} IN ({value}, {self.value(operand) or 'NULL'})"
        return f"{operand} {rng.choice(['=', '=', '=', '<', '<=', '>', '>=', '<>'])} {value}"

    def expression(self):
        """Return a condition on a column inside one to three calls."""
        return self.condition(*self.operand(self.rng.choice([1, 1, 2, 3])))

    def field(self):
        """Return a condition on a field of a STRUCT or a VARIANT."""
        operand = self.rng.choice(["p.a", "p.q.t", "v.a::INTEGER", "v.t::VARCHAR"])
        return self.condition(operand, "number")

    def indexed(self, index):
        """Return a condition on the keys of an index from `INDEXES`."""
        keys = index.partition("(")[2][:-1].replace(" DESC", "").split(", ")
        if index.startswith("ngram"):
            part = (self.value(keys[0]) or "''")[2:-1][:6]
            return f"{keys[0]} {self.rng.choice(['LIKE', 'ILIKE'])} '%{part}%'"
        if index.startswith("bloom") or self.rng.random() < 0.5:
            return " AND ".join(f"{key} = {self.value(key) or 'NULL'}" for key in keys)
        return self.rng.choice([" AND ", " OR "]).join(
            self.condition(key, "number") for key in keys
        )

    def combined(self, one):
        """Return the condition, perhaps with another one after AND or OR."""
        other = self.condition(*self.operand(self.rng.choice([0, 1])))
        return self.rng.choice([one, one, f"({one}) AND {other}", f"({one}) OR {other}"])

    def join(self):
        """Return a query that joins t with the smaller u, or has u in a subquery."""
        rng = self.rng
        key = rng.choice([*COLUMNS][:-2])
        other = rng.choice(
            [key, key, key, {"i": "k", "d": "i", "s": "c", "ts": "tz"}.get(key, key)]
        )
        ours = rng.choice([f"t.{key}"] * 3 + [f"coalesce(t.{key}, t.{other})"])
        small = f"(FROM u WHERE {self.condition(*self.operand(rng.choice([0, 1])))})"
        few = f"u.id % {rng.choice([7, 25])} = 0"
        if rng.random() < 0.4:
            within = rng.choice(
                [
                    f"{ours} IN (SELECT {other} FROM {small})",
                    f"EXISTS (FROM u WHERE u.{other} = {ours} AND {few})",
                    f"{ours} >= (SELECT max({other}) FROM {small})",
                    f"(SELECT count(*) FROM u WHERE u.{other} = {ours} AND {few}) = 0",
                ]
            )
            return f"SELECT t.id FROM t WHERE {rng.choice(['', '', 'NOT '])}({within})"
        join = rng.choice(JOINS)
        sides = ["t", f"{small} u"][:: rng.choice([1, -1])]
        on = f"{ours} {rng.choice(['=', '=', '=', 'IS NOT DISTINCT FROM'])} u.{other}"
        on = rng.choice([f"ON {on}", f"ON {on} AND {few}", f"USING ({key})"])
        if join in ("SEMI", "ANTI"):
            return f"SELECT id FROM {sides[0]} {join} JOIN {sides[1]} {on}"
        where = rng.choice(["true", few, "u.id IS NULL", "t.id < 99", f"coalesce({few}, true)"])
        return f"SELECT t.id, u.id FROM {sides[0]} {join} JOIN {sides[1]} {on} WHERE {where}"

    def top_k(self):
        """Return a query with ORDER BY and LIMIT."""
        rng = self.rng
        operand, where = self.operand(rng.choice([0, 0, 1]))[0], rng.choice(["true", "id % 3 > 0"])
        order = (
            f"{operand} {rng.choice(['ASC', 'DESC'])} NULLS {rng.choice(['LAST', 'LAST', 'FIRST'])}"
        )
        where = "" if where == "true" else f"WHERE {where}"
        limit = f"LIMIT {rng.choice([1, 4, 30])} OFFSET {rng.choice([0, 0, 9])}"
        return f"SELECT id FROM t {where} ORDER BY {order}, id {limit}"

    def extremes(self):
        """Return a query of minima and maxima, which statistics may be able to answer."""
        rng = self.rng
        ends = [
            f"{rng.choice(['min', 'max'])}({rng.choice(NUMBERS + TIMES)})::VARCHAR" for _ in "ab"
        ]
        where = rng.choice(["", "", f"WHERE {self.expression()}"])
        return f"SELECT {', '.join(ends[: rng.choice([1, 2])])} FROM t {where}"
