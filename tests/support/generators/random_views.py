"""Random materialized views, queries and changes for test_views_property.py.

The schema is small: the fact table f joins the dimension d, which joins e. A query may also join
d a second time, as s.
"""

from dataclasses import dataclass

TABLES = {
    "f": "id INTEGER, k INTEGER, g VARCHAR, h SMALLINT, ts TIMESTAMP, day DATE, n BIGINT,"
    " price DECIMAL(9, 2), x DOUBLE, c VARCHAR COLLATE NOCASE",
    "d": "dk INTEGER, label VARCHAR, r INTEGER, weight INTEGER",
    "e": "er INTEGER, area VARCHAR",
}
_JOINS = {"d": "k = dk", "e": "r = er", "s": "h = sk"}
_SOURCES = {"s": "d AS s(sk, tag, sr, mass)"}
_UNITS = ["minute", "hour", "day", "week", "month", "quarter", "year"]
_KEYS = {
    "f": ["g", "h", "k", "day", "h % 2", "upper(g)", "x", "c", "n > 3", "year(day)", "ts::DATE",
          *(f"date_trunc('{unit}', ts)" for unit in _UNITS[1:6]), "date_trunc('month', day)",
          "time_bucket(INTERVAL 6 HOUR, ts)", "time_bucket(INTERVAL '2 months', day)"],
    "d": ["label", "r", "dk"],
    "e": ["area"],
    "s": ["tag", "sr"],
}  # fmt: skip
_VALUES = {"f": ["n", "price", "x", "h", "n * price", "n + 1", "price * (1 - h)"], "d": ["weight"],
           "s": ["mass"]}  # fmt: skip
_COARSER = [
    *(f"date_trunc('{unit}', {{}})" for unit in _UNITS), "year({})", "month({})", "hour({})",
    "{}::DATE", "strftime({}, '%Y-%m')", "strftime({}, '%d %H')", "extract(dow FROM {})",
    "yearweek({})", "time_bucket(INTERVAL 12 HOUR, {})", "time_bucket(INTERVAL 14 DAY, {})",
    "time_bucket(INTERVAL 6 MONTH, {})", "last_day({})",
]  # fmt: skip
_MOMENTS = [
    "2024-01-01",
    "2024-03-01",
    "2024-04-01",
    "2024-03-04",
    "2024-03-05",
    "2024-03-05 06:00",
]


def rows_for(rng, table, count):
    """Return an INSERT of random rows. Its floats are quarters, so their sums are exact."""
    seed = rng.randrange(10**6)

    def drawn(name, size, value="{}"):
        number = f"(hash(i, {seed}, '{name}') % {size})::INTEGER"
        return f"CASE WHEN hash(i, {seed}, '{name}', 0) % 9 > 0 THEN {value.format(number)} END"

    items = {
        "f": [
            f"{seed} + i", drawn("k", 8), drawn("g", 4, "['a', 'b', 'A', ''][{} + 1]"),
            drawn("h", 5), drawn("ts", 6000, "TIMESTAMP '2023-12-20' + to_minutes({} * 40)"),
            drawn("day", 40, "DATE '2023-12-25' + {} * 3"), drawn("n", 12, "{} - 3"),
            drawn("price", 900, "{} / 100"), drawn("x", 9, "({} - 4) / 4"),
            drawn("c", 3, "['p', 'P', 'q'][{} + 1]"),
        ],
        "d": [drawn("dk", 7), drawn("l", 3, "'l' || {}"), drawn("r", 4), drawn("w", 10)],
        "e": [drawn("er", 4), drawn("a", 2, "'area ' || {}")],
    }[table]  # fmt: skip
    return f"INSERT INTO {table} SELECT {', '.join(items)} FROM range({count}) r(i)"


def change(rng):
    table = rng.choice("fffde")
    key = {"f": "id", "d": "weight", "e": "er"}[table]
    some = f"{key} % {rng.choice([2, 7, 40])} = {rng.randrange(2)}"
    if table == "f":
        some = rng.choice([some, some, f"h = {rng.randrange(5)} AND k = {rng.randrange(8)}"])
    setting = {"f": "n = n + 1, g = 'b'", "d": "label = 'l9', r = 1", "e": "area = 'far'"}[table]
    return rng.choice([
        rows_for(rng, table, rng.choice([1, 5, 90] if table == "f" else [1, 2])),
        rows_for(rng, table, 2),
        f"DELETE FROM {table} WHERE {some}",
        f"UPDATE {table} SET {setting} WHERE {some}",
    ])  # fmt: skip


@dataclass
class Select:
    """A query block, which `sql` spells in one of many equivalent ways.

    Attributes:
        tables: The joined tables, a letter each: "f", "fd", "fde" or "fds".
        keys: The grouping expressions, or all the selected ones if the query does not group.
        aggregates: The aggregate calls. None if the query does not group.
        may_roll_up: Whether it may be spelled with grouping sets, and with a window.
    """

    tables: str
    keys: list
    aggregates: list | None
    filters: list
    having: str = ""
    may_roll_up: bool = False

    def sql(self, rng):
        names = rng.sample(self.tables, len(self.tables))
        conditions = [_JOINS[each] for each in self.tables[1:]]
        conditions = [rng.choice([c, " = ".join(c.split(" = ")[::-1])]) for c in conditions]
        source = ", ".join(_SOURCES.get(n) or rng.choice([n, f"{n} AS {n}{n}"]) for n in names)
        if rng.random() < 0.5:
            source = "f" + "".join(
                f" JOIN {_SOURCES.get(name, name)} ON {conditions.pop(0)}"
                for name in self.tables[1:]
            )
        conditions = rng.sample([*conditions, *self.filters], len(conditions) + len(self.filters))
        items = [*self.keys, *(self.aggregates or ())]
        items = [
            f"{each} AS o{at}" if rng.random() < 0.7 else each for at, each in enumerate(items)
        ]
        rolls_up = self.may_roll_up and self.aggregates and self.keys and rng.random() < 0.2
        if rolls_up:
            window = rng.choice([f"PARTITION BY {self.keys[0]}", "ORDER BY count(*) DESC", ""])
            items += [f"sum(count(*)) OVER ({window}) AS w", f"grouping({self.keys[-1]}) AS level"]
        text = f"SELECT {', '.join(items)} FROM {source}"
        text += f" WHERE {' AND '.join(conditions)}" if conditions else ""
        if rolls_up:
            text += f" GROUP BY {rng.choice(['ROLLUP', 'CUBE'])} ({', '.join(self.keys)})"
        elif self.aggregates is not None and self.keys:
            places = ", ".join(str(at + 1) for at in range(len(self.keys)))
            text += f" GROUP BY {rng.choice(['ALL', places, ', '.join(self.keys)])}"
        return text + (f" HAVING {self.having}" if self.having else "")


def _filter(rng, tables):
    number = rng.randrange(5)
    return rng.choice([
        f"h {rng.choice(['>', '>=', '<', '<=', '<>', '='])} {number}", f"h IN (1, {number}, 3)",
        f"h BETWEEN 1 AND {number}", "g IS NOT NULL", "g = 'a'", "(g = 'a' OR h > 2)", "n > 0",
        f"k < {number + 3}", "price >= 2.5", "g LIKE 'a%'", "NOT (h = 2)", "c = 'p'", "x > 0",
        *(["label <> 'l0'", "weight > n"] if "d" in tables else ()),
    ])  # fmt: skip


def view(rng):
    tables = rng.choice(["f", "f", "f", "fd", "fd", "fde", "fds"])
    keys = [key for table in tables for key in _KEYS[table]]
    values = [value for table in tables for value in _VALUES.get(table, ())]
    filters = [_filter(rng, tables) for _ in range(rng.choice([0, 0, 1, 2]))]
    if rng.random() < 0.2:
        columns = dict.fromkeys([*rng.sample(keys, 3), *rng.sample(values, 2)])
        return Select(tables, list(columns), None, filters)
    functions = rng.choice([["sum", "count", "avg"], ["sum", "avg", "min", "max"]])
    aggregates = [f"{rng.choice(functions)}({each})" for each in rng.sample(values, 3)]
    aggregates += rng.sample(["count(*)", "sum(n) FILTER (h > 1)", "max(g)"], rng.randrange(2))
    having = rng.choice(["", "", "", "count(*) > 1"])
    return Select(tables, rng.sample(keys, rng.randrange(4)), aggregates, filters, having)


def _coarser(rng, key):
    """Return the grouping key, or an expression that may have fewer groups than it."""
    time = next((each for each in ("ts", "day") if key == each or f" {each})" in key), None)
    time = "ts" if key == "ts::DATE" else time
    if time and rng.random() < 0.7:
        return rng.choice([each for each in _COARSER if time == "ts" or "HOUR" not in each]).format(
            time
        )
    return f"({key}) IS NULL" if rng.random() < 0.15 else key


def _filter_on(rng, key, tables):
    if time := next((each for each in ("ts", "day") if each in key), None):
        first, last = sorted(rng.sample(_MOMENTS, 2))
        kind = rng.choice(["", "TIMESTAMP "])
        return rng.choice([
            f"{time} {rng.choice(['>=', '<', '>=', '<', '>', '<=', '='])} {kind}'{first}'",
            f"{time} >= '{first}' AND {time} < DATE '{last[:10]}'", f"year({time}) = 2024",
            f"{time} BETWEEN DATE '2024-01-01' AND DATE '2024-02-29'", f"{time} IS NULL",
        ])  # fmt: skip
    tests = {"g": "g <> 'b'", "label": "label = 'l1'", "c": "c::BLOB = 'P'", "x": "1 / x > 0"}
    if key in ("h", "k", "r", "dk"):
        return f"{rng.choice([key, 'dk' if key == 'k' and 'd' in tables else key])} > 1"
    return tests.get(key, f"({key}) IS NOT NULL")


def query(rng, near):
    """Return a query like the view `near`. The view can answer most, and just misses the rest."""
    tables, filters = near.tables, list(near.filters)
    keys = [_coarser(rng, key) for key in near.keys if rng.random() < 0.6]
    keys = [key for key in keys if key != "c"]  # its group may show either 'p' or 'P'
    if near.keys and rng.random() < 0.5:
        filters.append(_filter_on(rng, rng.choice(near.keys), tables))
    if (numbers := sorted({"h", "k", "r", "dk"}.intersection(near.keys))) and rng.random() < 0.3:
        test = rng.choice(["IN", "NOT IN", "< ANY", ">= ALL"])
        test, item = rng.choice([(test, "er"), (test, "er"), (">", "min(er)")])
        filters.append(f"{rng.choice(numbers)} {test} (SELECT {item} FROM e WHERE area <> 'far')")
    if filters and rng.random() < 0.2:
        filters[0] = _filter(rng, tables)
    if "k" in near.keys and tables == "f" and rng.random() < 0.5:
        tables, keys = "fd", [*keys, "label"]
    plain = [key for key in near.keys if key != "c"]
    aggregates = near.aggregates or [
        f"{rng.choice(['sum', 'avg', 'max'])}({near.keys[-1]}::DOUBLE)"
    ] * (near.keys[-1] in _VALUES["f"][:1])
    aggregates = [each.replace("avg", rng.choice(["avg", "sum", "count"])) for each in aggregates]
    if plain and near.aggregates:
        test = _filter_on(rng, rng.choice(plain), tables)
        function, _, value = aggregates[0][:-1].partition("(")
        aggregates.append(f"{function}(if({test}, {value}, {rng.choice(['NULL', 0])}))")
    aggregates += ["count(*)", "count(*) * 2 + 1", "count(1)"]
    aggregates += [f"{f}{key})" for key in plain for f in ("count(DISTINCT ", "min(")]
    aggregates += ["count(DISTINCT c)"] * ("c" in near.keys)
    aggregates += ["sum(n)"] * (rng.random() < 0.2)
    having = rng.choice(["", "", "count(*) > 2", f"{aggregates[0]} IS NOT NULL"])
    if near.aggregates is None and keys and rng.random() < 0.5:
        return Select(tables, keys, None, filters)
    return Select(
        tables, list(dict.fromkeys(keys)), rng.sample(aggregates, 2), filters, having, True
    )


def correlated(rng, near):
    """Return a query with a correlated subquery that is like the view `near`."""
    inner = query(rng, near)
    key = rng.choice([each for each in near.keys if each in ("h", "k", "r", "dk")] or ["h"])
    inner.filters.append(f"{key} {rng.choice(['=', '<'])} {rng.choice(['o', 'outside.o + 1'])}")
    total = Select(inner.tables, [], (inner.aggregates or ["count(*)"])[:1], inner.filters)
    rows = Select(inner.tables, [key], None, inner.filters).sql(rng)
    item = rng.choice([f"({total.sql(rng)})", f"EXISTS ({rows})", f"2 IN ({rows})"])
    return f"SELECT o, {item} AS found FROM (VALUES (0), (2), (9), (NULL)) outside(o)"


def wrapped(rng, text):
    """Return the query, perhaps inside a larger one."""
    return rng.choice([
        text, text, text, f"{text} ORDER BY ALL LIMIT 5", f"WITH w AS ({text}) FROM w",
        f"SELECT count(*), max(#1) FROM ({text})", f"{text} UNION ALL {text}",
        f"FROM ({text}) s(first) WHERE first IS NOT NULL", f"SELECT EXISTS ({text}) AS found",
    ])  # fmt: skip
