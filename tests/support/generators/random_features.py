"""Random statements for test_all_features.py, on a table of orders that has every feature.

In the SQL, `@` stands for the table's name. An argument `extras` has the names of the columns that
ALTER TABLE has added.
"""

COLUMNS = (
    "k INT, tag VARCHAR, zone VARCHAR, day DATE, g INT, n INT, price DECIMAL(9, 2), note VARCHAR"
)
GROUPS = "CREATE TABLE groups AS SELECT i::INT AS id, 'g' || i % 3 AS label FROM range(8) r(i)"
NUMBERS = """CREATE TABLE numbers (value INT PRIMARY KEY);
    INSERT INTO numbers FROM range(1000) r(i) WHERE i <> 77"""
ENGINES = (None, "deduplicate", "first-row", "partial-update", "aggregation")
KEYS = 600

INDEXES = (
    "(n)", "(day DESC, n)", "(price) INCLUDE (k, g, n)", "(lower(note))", "(g) INCLUDE (price)",
    "USING zorder (n, day)", "USING kdtree (g, price)", "USING bloom (k)", "USING bloom (note)",
    "USING ngram (note)", "USING compact (n)", "USING bitmap (g, zone)",
)  # fmt: skip
VIEWS = (
    "SELECT zone, g, count(*) AS c, sum(price) AS p, sum(n) AS s FROM @ GROUP BY ALL",
    "SELECT day, min(n) AS low, max(price) AS high, count(note) AS c FROM @ GROUP BY ALL",
    "SELECT label, zone, sum(price) AS p FROM @ JOIN groups ON g = id GROUP BY ALL",
    "SELECT k, n, note, price FROM @ WHERE g < 3",
    "SELECT g, count(DISTINCT zone) AS zones FROM @ GROUP BY ALL",
)
MAINTENANCE = (
    "CHECKPOINT", "CHECKPOINT", "OPTIMIZE", "OPTIMIZE @", "VACUUM", "ADVISE @ BUDGET '9x' APPLY",
    "CACHE TABLE @", "CACHE TABLE @",
)  # fmt: skip
KEY_ROTATIONS = "ROTATE KEYS", "ROTATE KEYS; REKEY", "ROTATE KEYS FOR @; REKEY @"


def create(rng, engine):
    key = rng.choice(["k", "k", "tag", "k, tag"])
    partitions = rng.choice(["zone", "zone", "year(day)", "g"])
    properties = [f"file_rows = {rng.choice([90, 500_000, 500_000])}"]
    properties += [f"merge_engine = '{engine}'"] * bool(engine)
    properties += ["'fields.n.aggregate-function' = 'sum'"] * (engine == "aggregation")
    return f"""CREATE TABLE @ ({COLUMNS}, PRIMARY KEY ({key}))
        {f"PARTITIONED BY ({partitions})" * (rng.random() < 0.7)} WITH ({", ".join(properties)})"""


def batch(rng):
    """Return a query for random rows with distinct primary keys, without the added columns."""
    count, salt = rng.choice([1, 3, 20, 60, 300]), rng.randrange(10**6)
    values = {
        "zone": "['north', 'a/b', ''][1 + # % 3]",
        "day": "DATE '2023-12-20' + # % 30",
        "g": "# % 9",
        "n": "# % 200",
        "price": "(# % 5000 / 100)::DECIMAL(9, 2)",
        "note": "['Tea ', 'jam ', 'RYE '][1 + # % 3] || # % 70",
    }
    items = (
        f"CASE WHEN hash(i, {salt}, '{name}') % 9 > 0 THEN {value} END AS {name}".replace(
            "#", f"(hash(i, {salt}, {at}) % 100000)::INT"
        )
        for at, (name, value) in enumerate(values.items())
    )
    keys = f"FROM range({KEYS}) r(i) ORDER BY hash(i, {salt}) LIMIT {count}"
    return f"SELECT i::INT AS k, 'key ' || i AS tag, {', '.join(items)} FROM ({keys})"


def condition(rng, extras=()):
    k, n, day = rng.randrange(KEYS), rng.randrange(200), f"DATE '2023-12-20' + {rng.randrange(30)}"
    simple = [
        f"k = {k}", f"k BETWEEN {k} AND {k + 40}", f"tag = 'key {k}'", f"n = {n}",
        f"n BETWEEN {n} AND {n + 15}", f"n IN ({n}, {k}, 7)", "n IS NULL", f"g = {n % 9}",
        f"day = {day}", f"day > {day}", f"month(day) = {rng.choice([1, 12])}", "zone = 'a/b'",
        "zone IS NULL", f"price < {n / 9:.2f}", f"lower(note) = 'tea {n % 70}'",
        f"note = 'jam {n % 70}'", f"note LIKE '%YE {n % 7}%'",
        f"g IN (SELECT id FROM groups WHERE label = 'g{n % 3}')",
        *(f"{name} {rng.choice(['= 7', '< 5', 'IS NULL'])}" for name in extras),
    ]  # fmt: skip
    return rng.choice([" AND ", " OR "]).join(rng.sample(simple, rng.choice([1, 1, 2])))


def change(rng, extras):
    """Return a random UPDATE, DELETE or MERGE."""
    where = condition(rng, extras)
    return rng.choice([
        f"DELETE FROM @ WHERE ({where}) AND k % 3 = {rng.randrange(3)}",
        f"UPDATE @ SET n = n % 100 + 1, price = 1.5 WHERE {where}",
        f"UPDATE @ SET zone = 'moved', g = k % 9, day = DATE '2024-01-02' WHERE {where}",
        f"""MERGE INTO @ USING ({batch(rng)}) new ON @.k = new.k
            WHEN MATCHED AND new.g = 1 THEN DELETE
            WHEN MATCHED THEN UPDATE SET note = new.note
            WHEN NOT MATCHED THEN INSERT BY NAME""",
        *(f"UPDATE @ SET {name} = k % 9 WHERE {where}" for name in extras[:1]),
    ])  # fmt: skip


def change_of_groups(rng):
    id_ = rng.randrange(9)
    return rng.choice([
        f"UPDATE groups SET label = 'g{rng.randrange(3)}' WHERE id = {id_}",
        f"DELETE FROM groups WHERE id = {id_}",
        f"INSERT INTO groups VALUES ({id_}, 'g1')",
    ])  # fmt: skip


def constraint(rng):
    """Return a random constraint, and a query of the rows that would break it."""
    if rng.random() < 0.3:
        condition = f"n <> {rng.randrange(200)} OR g > {rng.randrange(9)}"
        return f"CHECK ({condition})", f"FROM @ WHERE NOT ({condition})"
    if rng.random() < 0.3:
        orphans = "FROM @ WHERE n NOT IN (FROM numbers)"
        return "FOREIGN KEY (n) REFERENCES numbers (value)", orphans
    key = ", ".join(rng.choice([["n", "note"], ["day", "n"], ["g", "n", "zone"], ["note"]]))
    whole = f"SELECT {key} FROM @ WHERE {key.replace(',', ' IS NOT NULL AND')} IS NOT NULL"
    return f"UNIQUE ({key})", f"SELECT 1 FROM ({whole}) GROUP BY {key} HAVING count(*) > 1"


def alteration(rng, extras):
    new = rng.choice([f"x{at}" for at in range(len(extras) + 1) if f"x{at}" not in extras])
    options = [
        f"ADD COLUMN {new} INT {rng.choice(['', 'DEFAULT 7'])}",
        f"ALTER price TYPE DECIMAL({rng.choice([9, 12, 20])}, 2)",
    ]
    for name in extras:
        options += [f"DROP {name}", f"RENAME {name} TO {new}", f"ALTER {name} TYPE BIGINT"]
    return f"ALTER TABLE @ {rng.choice(options)}"


def query(rng, extras):
    where, some = condition(rng, extras), f"g {rng.choice('<=>')} {rng.randrange(9)}"
    return rng.choice([
        f"FROM @ WHERE {where}",
        f"FROM @ WHERE {where}",
        f"SELECT k, g, n FROM @ WHERE {where}",
        f"SELECT count(*) AS c FROM @ WHERE {rng.choice([where, 'true'])}",
        f"SELECT min(n), max(day) FROM @ WHERE {rng.choice([where, 'true'])}",
        f"SELECT k, n FROM @ WHERE {where} ORDER BY n DESC, k LIMIT 5",
        f"SELECT zone, count(*), sum(price), sum(n) FROM @ WHERE {some} GROUP BY ALL",
        "SELECT month(day), min(n), max(price), count(note) FROM @ GROUP BY ALL",
        "SELECT label, sum(price) FROM @ JOIN groups ON g = id GROUP BY ALL",
        f"SELECT k, label FROM @ JOIN groups ON g = id WHERE label = 'g1' AND ({where})",
        f"SELECT k, note FROM @ WHERE g = 2 AND n > {rng.randrange(200)}",
    ])  # fmt: skip
