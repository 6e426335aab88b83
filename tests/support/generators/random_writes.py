"""Random writes for simulation.py.

Each function in `CHANGES` takes a random generator, the model, and the table's state in the model.
It returns SQL, in which `@` stands for the table, and the state after that SQL.
"""

from reference_model import NEW_UID

KEYS = 60


def condition(rng):
    low = rng.randrange(KEYS)
    return rng.choice([
        f"k = {low}", f"n = {low}", f"k BETWEEN {low} AND {low + 9}", f"n > {low} AND k < {low}",
        "s IS NULL", f"s = 's{low % 9}' OR k = {low}", "true",
    ])  # fmt: skip


def some_rows(rng):
    salt, count = rng.randrange(999), rng.choice([0, 3, 10, 50, 200])
    return f"""SELECT (hash(i, {salt}) % {KEYS})::INT AS k, ((i + {salt}) % {KEYS})::INT AS n,
               nullif('s' || i % 9, 's0') AS s FROM range({count}) r(i)"""


def create(rng, model, state):
    clustered = rng.choice(["", "CLUSTER BY (k)", "CLUSTER BY (k, n)"])
    clustered += rng.choice(["", "", " PARTITIONED BY (s)"])
    size, rows = rng.choice([30, 100_000, 100_000]), some_rows(rng)
    sql = f"CREATE OR REPLACE TABLE @ {clustered} WITH (file_rows = {size}) AS {rows}"
    return sql, model.created(rows, replaces=state)


def insert(rng, model, state):
    one_row = f"VALUES ({rng.randrange(KEYS)}, {rng.randrange(KEYS)}, 's{rng.randrange(9)}')"
    rows = rng.choice([one_row, some_rows(rng)])
    in_model = f"INSERT INTO @ (uid, k, n, s) SELECT {NEW_UID}, * FROM ({rows})"
    return f"INSERT INTO @ (k, n, s) {rows}", model.edited(state, in_model)


def update(rng, model, state):
    sql = f"UPDATE @ SET n = (n + {rng.randrange(KEYS)}) % {KEYS}, s = nullif('s' || k, 's3')"
    where = f"WHERE {condition(rng)}"
    return f"{sql} {where}", model.edited(state, f"{sql}, uid = {NEW_UID} {where}")


def delete(rng, model, state):
    sql = f"DELETE FROM @ WHERE {condition(rng)}"
    return sql, model.edited(state, sql)


def merge(rng, model, state):
    low = rng.randrange(KEYS)
    sql = f"""MERGE INTO @ USING range({low}, {low + rng.choice([2, 20])}) r(i) ON k = i
              WHEN MATCHED AND n % 3 = 0 THEN DELETE WHEN MATCHED THEN UPDATE SET n = i{{}}
              WHEN NOT MATCHED THEN INSERT (k, n{{}}) VALUES (i, 1{{}})"""
    in_model = sql.format(f", uid = {NEW_UID}", ", uid", f", {NEW_UID}")
    return sql.format("", "", ""), model.edited(state, in_model)


def add_or_drop_column(rng, model, state):
    has_it = "x" in dict(model.columns(state))
    sql = "ALTER TABLE @ " + ("DROP x" if has_it else "ADD x INT DEFAULT 7")
    return sql, model.edited(state, sql)


def start_afresh(rng, model, state):
    """Return a statement that begins a new generation of the table."""
    type_ = rng.choice(["INT", "BIGINT", "HUGEINT"])
    sql = rng.choice([f"ALTER TABLE @ ALTER n TYPE {type_}", "TRUNCATE @"])
    return sql, model.renewed(model.edited(state, sql))


def change_index(rng, model, state):
    index, keys = rng.choice([("i", "(k)"), ("j", "(n DESC)"), ("z", "USING zorder (k, n)")])
    if rng.random() < 0.25:
        return f"DROP INDEX IF EXISTS {index} ON @", state
    return f"CREATE INDEX IF NOT EXISTS {index} ON @ {keys}", state


def drop(rng, model, state):
    return "DROP TABLE @", None


# Repeated by how often each is drawn.
CHANGES = [
    *[insert] * 9,
    *[update, delete, merge, change_index] * 4,
    *(add_or_drop_column, start_afresh, create, drop),
]
