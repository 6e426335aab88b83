"""A write fails if and only if it would break a constraint, whichever were drawn.

The model is DuckDB with no constraints, in which queries tell whether each one holds.
"""

import random
from collections import Counter

import pytest
from direct import decode_at_once
from oracle import comparable, plain_duckdb
from seeds import seeds
from simulation import shrink_limits

import skipstone
from skipstone import ConflictError, IntegrityError

_TWICE = (
    "FROM (SELECT {0} FROM c WHERE row({0}) IS NOT NULL AND {1} GROUP BY ALL HAVING count(*) > 1)"
)
_NOT_IN = "FROM c WHERE {0} IS NOT NULL AND NOT EXISTS (FROM {1} AS o WHERE o.{2} = c.{0})"
# The statement that adds each constraint, and the query of the rows that break it.
RULES = {
    "ALTER TABLE c ADD UNIQUE (u)": _TWICE.format("u", "u NOTNULL"),
    "ALTER TABLE c ADD UNIQUE (s, p)": _TWICE.format("s, p", "s NOTNULL AND p NOTNULL"),
    "CREATE UNIQUE INDEX i ON c (lower(s), u)": _TWICE.format("lower(s), u", "s || u NOTNULL"),
    "ALTER TABLE c ADD CHECK (u + p < 50)": "FROM c WHERE u + p >= 50",
    "ALTER TABLE c ADD FOREIGN KEY (p) REFERENCES p": _NOT_IN.format("p", "p", "k"),
    "ALTER TABLE c ADD FOREIGN KEY (s) REFERENCES p (s)": _NOT_IN.format("s", "p", "s"),
}
TABLES = (
    "CREATE TABLE p (k INT PRIMARY KEY, s TEXT{}); CREATE TABLE c (k INT{}, u INT, s TEXT, p INT){}"
)
LAYOUTS = [(" PRIMARY KEY", ""), ("", ""), ("", " PARTITIONED BY (p)"), ("", " CLUSTER BY (u)")]
NAMES = "abcdABCDefgh"


def some_write(rng, number):
    def value(text):
        return "NULL" if rng.random() < 0.2 else text

    def row(at):
        s, p = repr(rng.choice(NAMES)), rng.randrange(12)
        return f"({number * 10 + at}, {value(rng.randrange(45))}, {value(s)}, {value(p)})"

    k, n = rng.randrange(12), rng.randrange(45)
    insert = f"INSERT INTO c VALUES {', '.join(map(row, range(rng.choice([1, 1, 1, 2, 6]))))}"
    return rng.choice([
        *[insert] * 6,
        *[f"INSERT OR IGNORE INTO p VALUES ({k}, '{NAMES[k]}')"] * 2,
        f"UPDATE c SET u = {n} WHERE k % 7 = {k}",
        f"UPDATE c SET u = u + 1, p = {k} WHERE u > {n}",
        f"UPDATE p SET s = s WHERE k < {k}",
        f"DELETE FROM c WHERE p = {k} OR u = {n}",
        f"DELETE FROM p WHERE k = {k}",
    ])  # fmt: skip


@pytest.mark.parametrize("seed", seeds(4))
def test_writes_keep_the_constraints(db, lake, monkeypatch, seed):
    rng, duck, held, outcomes = random.Random(seed), plain_duckdb(), [], Counter()
    shrink_limits(monkeypatch, entry_rows=4)
    if seed % 2:
        decode_at_once(monkeypatch)
    key, clause = LAYOUTS[seed // 2 % len(LAYOUTS)]
    parents = f"; INSERT INTO p SELECT i, '{NAMES}'[i + 1] FROM range(12) r(i)"
    db.sql(TABLES.format(" UNIQUE", key, clause) + parents)
    duck.execute(TABLES.format("", "", "") + parents)
    unused = rng.sample(sorted(RULES), 4)

    def run(connection, sql):
        """Run a write on both, and check that the lake refuses it just if the model is broken."""
        rules = [*held, sql] if sql in RULES else held
        duck.execute("BEGIN" if sql in RULES else f"BEGIN; {sql}")
        if is_valid := not any(duck.execute(RULES[each]).fetchall() for each in rules):
            connection.sql(sql)
            held[:] = rules
        else:
            with pytest.raises(IntegrityError):
                connection.sql(sql)
        duck.execute("COMMIT" if is_valid else "ROLLBACK")
        outcomes[is_valid] += 1

    with skipstone.connect(lake) as other:
        for number in range(0, 160, 2):
            if unused and number % 6 == 0:
                run(db, unused.pop())
            elif rng.random() < 0.8:
                run(rng.choice([db, other]), some_write(rng, number))
            else:
                late = some_write(rng, number)
                is_blind = late.startswith("INSERT INTO")  # so it means the same in either order
                try:
                    db.sql(f"BEGIN; {late if is_blind else ''}")
                except IntegrityError:
                    db.rollback()
                    continue
                run(other, some_write(rng, number + 1))
                duck.execute(f"BEGIN; {late if is_blind else ''}")
                if any(duck.execute(RULES[each]).fetchall() for each in held):
                    with pytest.raises(ConflictError):
                        db.commit()
                    duck.execute("ROLLBACK")
                else:
                    db.commit()
                    duck.execute("COMMIT")
    for table in "pc":
        found, expected = (each.execute(f"FROM {table}").fetchall() for each in (db, duck))
        assert comparable(found, False, None) == comparable(expected, False, None)
    assert min(outcomes[True], outcomes[False]) > 0
    assert db.check() == []
