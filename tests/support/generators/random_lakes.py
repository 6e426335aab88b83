"""Random tables, indexes and queries, and awkward values of every type.

test_queries_property.py uses the generators. Other tests use `VALUES` and `NESTED` to cover every
type.
"""

import datetime as dt
import uuid
from decimal import Decimal

INTEGERS = {
    "TINYINT": (-(2**7), 2**7 - 1),
    "SMALLINT": (-(2**15), 2**15 - 1),
    "INTEGER": (-(2**31), 2**31 - 1),
    "BIGINT": (-(2**63), 2**63 - 1),
    "HUGEINT": (-(2**127), 2**127 - 1),
    "UTINYINT": (0, 2**8 - 1),
    "USMALLINT": (0, 2**16 - 1),
    "UINTEGER": (0, 2**32 - 1),
    "UBIGINT": (0, 2**64 - 1),
    "UHUGEINT": (0, 2**128 - 1),
}
FLOATS = ["nan", "inf", "-inf", "0", "-0.0", "0.1", "0.3", "-2.5", "7", "16777217", "1e30", "1e-30"]
DAYS = ["1969-12-31", "1970-01-01", "2024-02-29", "2024-03-01", "2024-03-31", "2024-11-03"]
FAR_DAYS = ["infinity", "-infinity", "0001-01-01", "9999-12-31", "0044-03-15 (BC)"]
CLOCKS = ["00:00:00", "01:30:00", "12:00:00.5", "23:59:59.999999"]
MOMENTS = [f"{day} {clock}" for day in DAYS for clock in CLOCKS]
TEXTS = ["", "a", "A", "ab", "abc", "ab%", "a_c", "b", "B", "it's", "é", "zz", "🦆", "5", "10"]


def _integers(low, high):
    near = [0, 1, 2, 3, 5, 8, 100, -1, -2, -7, 2**24 + 1, 2**53, 2**53 + 1, 2**63]
    return [str(n) for n in (low, low + 1, high - 1, high, *near) if low <= n <= high]


# For each type, the texts of the values that its columns hold.
VALUES = {
    **{name: _integers(*limits) for name, limits in INTEGERS.items()},
    "BOOLEAN": ["true", "false"],
    "FLOAT": [*FLOATS, "3.4028235e38"],
    "DOUBLE": [*FLOATS, "9007199254740993", "1.7976931348623157e308", "5e-324"],
    "DECIMAL(4,1)": ["-999.9", "-2.5", "0", "0.1", "0.3", "2", "2.5", "999.9"],
    "DECIMAL(18,0)": ["-5", "0", "3", "72057594037927935", "72057594037927937"],
    "DECIMAL(38,10)": ["-1.0000000001", "0", "0.1", "2.5", "9" * 28 + ".5", "-" + "9" * 28],
    "DECIMAL(38,30)": ["-1.5", "0", "0." + "0" * 29 + "1", "0.3", "0.6", "5"],
    "DATE": DAYS + FAR_DAYS,
    "TIMESTAMP": MOMENTS + FAR_DAYS,
    "TIMESTAMP_S": [*MOMENTS, "infinity"],
    "TIMESTAMP_MS": [*MOMENTS, "-infinity"],
    "TIMESTAMP_NS": [*MOMENTS, "2024-03-01 00:00:00.000000001", "infinity"],
    "TIMESTAMPTZ": [*MOMENTS, "2024-03-01 00:00:00+05:30", "1800-01-01", "infinity"],
    "TIME": [*CLOCKS, "24:00:00"],
    "TIME_NS": [*CLOCKS, "12:00:00.500000001"],
    "TIMETZ": ["12:00:00+02", "10:00:00+00", "00:00:00-15:59"],
    "INTERVAL": ["0 days", "1 day", "24 hours", "-1 month", "30 days", "1 microsecond"],
    "VARCHAR": [*TEXTS, "x" * 300, "x" * 300 + "y"],
    "VARCHAR COLLATE NOCASE": TEXTS,
    "BLOB": ["", r"\x00", r"\x00\x00", "a", r"a\x00", r"\x5C", r"\x80", r"\xFF", r"\xFF\xFF"],
    "UUID": [str(uuid.UUID(int=n)) for n in (0, 1, 2**127 - 1, 2**127, 2**128 - 1)],
    "ENUM('z', 'a', 'm')": ["z", "a", "m"],
    "BIT": ["0", "1", "0101"],
    "BIGNUM": ["-5", "0", "9", "10", "9" * 50],
    "JSON": ["1", '"a"', '{"a": 1}'],
}
NESTED = {
    "INTEGER[]": ["[]", "[1, NULL]", "[2]"],
    "HUGEINT[2]": ["[1, 2]", "[NULL, -5]"],
    "STRUCT(a INTERVAL, b VARCHAR)": ["{a: 1 day, b: x}", "{a: NULL, b: NULL}"],
    "MAP(VARCHAR, UHUGEINT)": ["{}", "{a=1}", "{a=2, b=NULL}"],
}
# The types by which a random table is never partitioned.
UNBOUNDED = ["TIMETZ", "INTERVAL", "VARCHAR COLLATE NOCASE", "BIT", "BIGNUM", "JSON"]
NUMBERS = [*INTEGERS, "FLOAT", "DOUBLE", *(name for name in VALUES if "DECIMAL" in name)]
TIMES = ["DATE", *(name for name in VALUES if name.startswith("TIMESTAMP"))]
ZONES = ["UTC", "America/New_York", "Pacific/Kiritimati", "Europe/Amsterdam"]


def quoted(text):
    return "'" + text.replace("'", "''") + "'"


def cast(text, type_):
    return f"CAST({quoted(text)} AS {type_.removesuffix(' COLLATE NOCASE')})"


class RandomTable:
    """Generates the statements for a table with `id` and a column c0, c1... of each type.

    Args:
        copies: How often each drawn row is inserted, under ids of its own.

    Attributes:
        keys: The columns that can be sort keys or index keys.
        favourites: The indexed columns, on which queries filter more often.
    """

    def __init__(self, rng, name, types, copies=1):
        self.copies = copies
        self.rng, self.name = rng, name
        self.types = {f"c{i}": type_ for i, type_ in enumerate(types)}
        self.keys = [column for column, type_ in self.types.items() if type_ in VALUES]
        self.favourites = []
        self.rows = 0

    def columns(self):
        return ", ".join(["id INTEGER", *(f"{name} {type_}" for name, type_ in self.types.items())])

    def options(self, seed):
        """Return the clauses that follow the columns in CREATE TABLE."""
        keys = self.rng.sample(self.keys, self.rng.choice([0, 0, 1, 2]))
        cluster = f"CLUSTER BY ({', '.join(keys)})" if keys else ""
        if seed % 4 == 1:
            cluster = "PRIMARY KEY (id)"
        bounded = [key for key in self.keys if self.types[key] not in UNBOUNDED]
        if seed % 3 == 1 and bounded:
            cluster += f" PARTITIONED BY ({bounded[seed % len(bounded)]})"
        return f"{cluster} WITH (file_rows = {self.rng.choice([4, 7, 12]) * self.copies})"

    def insert(self):
        """Return an INSERT whose rows use few values, so that files differ in their statistics."""
        rng = self.rng
        pools = []
        for type_ in self.types.values():
            texts = (VALUES | NESTED)[type_]
            pool = [cast(text, type_) for text in rng.choices(texts, k=rng.choice([1, 3, 9]))]
            pools.append(rng.choice([pool, pool, [*pool, "NULL"], [*pool, "NULL"], ["NULL"]]))
        rows = []
        for _ in range(rng.randint(1, 24)):
            self.rows += 1
            rows.append(f"({self.rows}, {', '.join(map(rng.choice, pools))})")
        if self.copies == 1:
            return f"INSERT INTO {self.name} VALUES {', '.join(rows)}"
        drawn = f"(VALUES {', '.join(rows)}) v(id), range({self.copies}) r(n)"
        columns = f"v.* REPLACE (id * {self.copies} + n AS id)"
        return f"INSERT INTO {self.name} SELECT {columns} FROM {drawn} ORDER BY id"

    def index(self, name):
        rng = self.rng
        kind = rng.choice(["sorted", "sorted", "zorder", "kdtree"])
        keys = rng.sample(self.keys, rng.choice([1, 1, 2, 3]))
        self.favourites += keys
        listed = ", ".join(key + rng.choice(["", "", " DESC"]) for key in keys)
        include = f"INCLUDE (id, {rng.choice(self.keys)})" if rng.random() < 0.25 else ""
        return f"CREATE INDEX {name} ON {self.name} USING {kind} ({listed}) {include}"


class RandomQuery:
    """One random query over the tables t and u, as `sql` and its `params`."""

    def __init__(self, rng, t, u):
        self.rng, self.params = rng, {}
        self.sql = self._query(t, u)
        if t.copies > 1:
            self.sql = f"SELECT count(*), sum(hash(q)) FROM ({self.sql}) q"

    def _query(self, t, u):
        rng = self.rng
        form = rng.random()
        if form < 0.55:
            shown = rng.choice(["id", "id", "count(*)", "id, CAST(COLUMNS(*) AS VARCHAR)"])
            return f"SELECT {shown} FROM t WHERE {self._condition([('', t)])}"
        if form < 0.8:
            both = [("t.", t), ("u.", u)]
            join = rng.choice(["INNER", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI"])
            on = f"t.id % 9 = u.id % 9 AND {self._condition(both, 1)}"
            if join in ("SEMI", "ANTI"):
                return f"SELECT t.id FROM t {join} JOIN u ON {on} WHERE {self._condition(both[:1])}"
            on = rng.choice([on, "t.id = u.id + 3"])
            return f"SELECT t.id, u.id FROM t {join} JOIN u ON {on} WHERE {self._condition(both)}"
        inner = rng.choice(
            [
                f"SELECT * FROM t WHERE {self._condition([('', t)], 1)}",
                "SELECT * FROM t ORDER BY id DESC LIMIT 15",
                "SELECT * REPLACE (row_number() OVER (ORDER BY id DESC) AS id) FROM t",
                "SELECT *, 1 AS n FROM t QUALIFY row_number() OVER (ORDER BY id) % 2 = 0",
                "SELECT DISTINCT ON (id // 4) * FROM t ORDER BY id",
                "SELECT t.* FROM u LEFT JOIN t ON t.id = u.id + 5",
                "FROM t WHERE id % 2 = 0 UNION ALL FROM t WHERE id % 3 = 0",
            ]
        )
        self.params = {name: value for name, value in self.params.items() if f"${name} " in inner}
        where = self._condition([("", t)])
        if rng.random() < 0.5:
            return f"SELECT id FROM ({inner}) WHERE {where}"
        again = rng.choice(["", "UNION ALL SELECT -id FROM q"])
        return f"WITH q AS ({inner}) SELECT id FROM q WHERE {where} {again}"

    def _condition(self, tables, depth=2):
        rng = self.rng
        form = rng.random()
        if depth and form < 0.3:
            word = rng.choice(["AND", "OR"])
            left, right = (self._condition(tables, depth - 1) for _ in range(2))
            return f"({left} {word} {right})"
        if depth and form < 0.42:
            return f"NOT ({self._condition(tables, depth - 1)})"
        prefix, table = rng.choice(tables)
        name = rng.choice(table.favourites * 2 + list(table.types))
        return self._comparison(prefix + name, table.types[name])

    def _comparison(self, column, type_):
        rng = self.rng
        maybe_not = rng.choice(["", "", "NOT "])
        form = rng.random()
        if form < 0.1:
            return f"{column} IS {maybe_not}NULL"
        if form < 0.4 and type_.startswith("VARCHAR"):
            pattern = rng.choice(TEXTS) + rng.choice(["%", "%", "", "_", "%c"])
            if form < 0.15:
                return f"{maybe_not}starts_with({column}, {quoted(rng.choice(TEXTS))})"
            return f"{column} {maybe_not}LIKE {quoted(pattern)}"
        if form < 0.3 and type_ == "BOOLEAN":
            return f"({maybe_not}{column})"
        form = rng.random()
        if form < 0.15:
            return (
                f"{column} {maybe_not}BETWEEN {self._constant(type_)} AND {self._constant(type_)}"
            )
        if form < 0.3:
            items = ", ".join(self._constant(type_) for _ in range(rng.randint(1, 4)))
            return f"{column} {maybe_not}IN ({items})"
        operator = rng.choice(
            ["=", "=", "<>", "<", "<=", ">", ">=", f"IS {maybe_not}DISTINCT FROM"]
        )
        sides = [column, self._constant(type_)]
        return f" {operator} ".join(sides[:: rng.choice([1, 1, -1])])

    def _constant(self, type_):
        """Return a literal, cast, sum or parameter of the column's type or a related one."""
        rng = self.rng
        if rng.random() < 0.04:
            return "NULL"
        family = next((each for each in (NUMBERS, TIMES) if type_ in each), None)
        if family and rng.random() < 0.3:
            type_ = rng.choice(family)
        text = rng.choice((VALUES | NESTED)[type_])
        form = rng.random()
        if form < 0.2 and type_ in VALUES:
            return quoted(text)
        if form < 0.35 and (value := _python_value(text, type_)) is not None:
            self.params[name := f"p{len(self.params)}"] = value
            return f"${name} "
        if form < 0.7 and family is NUMBERS and text[-1].isdigit():
            return text + (rng.choice(["", "", ".5"]) if text.lstrip("-").isdigit() else "")
        if form < 0.6 and type_ in ("DATE", "TIMESTAMP"):
            return f"{type_} {quoted(text)}" + rng.choice(["", " + INTERVAL 1 DAY"])
        if form < 0.75 and family is NUMBERS:
            return f"({cast(text, type_)} - 1)"
        return cast(text, type_)


def _python_value(text, type_):
    """Return the value as a parameter would have it, or None for a nested type."""
    if type_ in INTEGERS:
        return int(text)
    if type_ in ("FLOAT", "DOUBLE"):
        return float(text)
    if type_.startswith("DECIMAL"):
        return Decimal(text)
    if text in DAYS:
        return dt.date.fromisoformat(text)
    if text in MOMENTS:
        moment = dt.datetime.fromisoformat(text)
        return moment.replace(tzinfo=dt.UTC) if type_ == "TIMESTAMPTZ" else moment
    return uuid.UUID(text) if type_ == "UUID" else text if type_ in VALUES else None
