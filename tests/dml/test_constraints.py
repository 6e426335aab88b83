"""CHECK, UNIQUE and FOREIGN KEY hold on every way of writing, and between transactions."""

import subprocess
import sys

import pyarrow as pa
import pytest
from direct import decode_at_once

import skipstone
from skipstone import ConflictError, IntegrityError, NotSupportedError, ProgrammingError
from skipstone.engine.cursor import EngineCursor

SHOP = """
    CREATE TABLE teams (id INT PRIMARY KEY, name VARCHAR UNIQUE);
    CREATE TABLE staff (
        id INT PRIMARY KEY, email VARCHAR UNIQUE, age INT CHECK (age >= 0),
        team INT REFERENCES teams
    );
    INSERT INTO teams VALUES (1, 'red'), (2, 'blue');
    INSERT INTO staff VALUES (1, 'a', 30, 1), (2, NULL, NULL, NULL);
"""
FAULTS = {
    "unique": {"id": 3, "email": "a", "age": 1, "team": 1},
    "CHECK": {"id": 3, "email": "c", "age": -1, "team": 1},
    "foreign key": {"id": 3, "email": "c", "age": 1, "team": 9},
}
ROW = "($id, $email, $age, $team)"


def rows(db, sql):
    return sorted(db.sql(sql).fetchall(), key=repr)


def as_csv(row):
    return ",".join(row) + "\n" + ",".join(map(str, row.values())) + "\n"


@pytest.mark.parametrize("rule", FAULTS)
def test_every_way_of_writing_is_checked(db, save, rule):
    db.sql(SHOP)
    row, before = FAULTS[rule], rows(db, "FROM staff")
    many = f"SELECT i, NULL, NULL, NULL FROM range(9, 40000) r(i) UNION ALL VALUES {ROW}"
    writes = [
        lambda: db.sql(f"INSERT INTO staff VALUES {ROW}", row),
        lambda: db.sql("INSERT INTO staff VALUES (?, ?, ?, ?)", list(row.values())),
        lambda: db.sql(f"INSERT INTO staff {many}", row),
        lambda: db.sql(f"INSERT OR REPLACE INTO staff VALUES {ROW}", row),
        lambda: db.sql(f"INSERT OVERWRITE TABLE staff VALUES (1, 'a', 0, 1), {ROW}", row),
        lambda: db.sql(f"UPDATE staff SET (id, email, age, team) = {ROW} WHERE id = 2", row),
        lambda: db.sql(
            f"MERGE INTO staff USING (VALUES {ROW}) ON false WHEN NOT MATCHED THEN INSERT", row
        ),
        lambda: db.executemany(f"INSERT INTO staff VALUES {ROW}", [row]),
        lambda: db.write("staff", [row]),
        lambda: db.write("staff", pa.Table.from_pylist([row]), mode="upsert"),
        lambda: db.load("staff", save(as_csv(row))),
    ]
    for write in writes:
        with pytest.raises(IntegrityError, match=rule):
            write()
    assert rows(db, "FROM staff") == before


def test_a_key_stays_while_rows_refer_to_it(db):
    db.sql(SHOP)
    for sql in (
        "DELETE FROM teams WHERE id = 1",
        "UPDATE teams SET id = 5 WHERE id = 1",
        "TRUNCATE teams",
        "INSERT OVERWRITE TABLE teams VALUES (2, 'blue')",
        "RESTORE TABLE teams TO VERSION 1",
    ):
        with pytest.raises(IntegrityError, match="id: 1"):
            db.sql(sql)
    for sql in (
        "DROP TABLE teams CASCADE",
        "ALTER TABLE teams DROP PRIMARY KEY",
        "CREATE OR REPLACE TABLE teams AS FROM teams",
    ):
        with pytest.raises(ProgrammingError, match="staff_team_id_fkey"):
            db.sql(sql)
    db.sql("""UPDATE teams SET name = 'green' WHERE id = 1; DELETE FROM teams WHERE id = 2;
        ALTER TABLE teams RENAME id TO code; ALTER TABLE teams ALTER code TYPE BIGINT;
        ALTER TABLE teams RENAME TO groups; INSERT INTO staff VALUES (3, 'c', 1, 1)""")
    db.sql("CREATE TABLE copy CLONE staff; DROP TABLE staff; DROP TABLE groups; UNDROP TABLE staff")
    db.sql("INSERT INTO staff VALUES (4, 'd', 1, 9)")
    with pytest.raises(IntegrityError, match="unique"):
        db.sql("INSERT INTO copy VALUES (4, 'a', 1, 9)")


def test_a_statement_is_checked_at_its_end(db):
    db.sql("""CREATE TABLE t (n INT UNIQUE, above INT REFERENCES t (n));
        INSERT INTO t VALUES (2, 1), (1, NULL); UPDATE t SET n = n + 1, above = above + 1""")
    assert rows(db, "FROM t") == [(2, None), (3, 2)]
    db.sql("DELETE FROM t")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("INSERT INTO staff VALUES (3, 'c', 1, 1)", "INSERT INTO staff VALUES (4, 'c', 1, 1)"),
        ("INSERT INTO staff VALUES (3, 'c', 1, 2)", "DELETE FROM teams WHERE id = 2"),
        ("INSERT INTO staff VALUES (3, 'c', 30, 1)", "ALTER TABLE staff ADD UNIQUE (age)"),
        (
            "INSERT INTO staff VALUES (3, 'A', 1, 1)",
            "CREATE UNIQUE INDEX i ON staff (lower(email))",
        ),
        ("INSERT INTO staff VALUES (3, 'c', 99, 1)", "ALTER TABLE staff ADD CHECK (age < 90)"),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_transactions_cannot_break_one_together(db, lake, first, second, order):
    db.sql(SHOP)
    ours, theirs = (first, second)[::order]
    db.sql(f"BEGIN; {ours}")
    with skipstone.connect(lake) as other:
        other.sql(theirs)
    with pytest.raises(ConflictError):
        db.sql("COMMIT")


RACER = """
import random, sys, skipstone
rng, done = random.Random(sys.argv[2]), 0
with skipstone.connect(sys.argv[1]) as db:
    for _ in range(120):
        k, t = rng.randrange(10**9), rng.randrange(4)
        try:
            db.sql(rng.choice([
                f"INSERT INTO staff VALUES ({k}, 'e{k % 12}', 1, {t})",
                f"DELETE FROM staff WHERE team = {t}",
                f"DELETE FROM teams WHERE id = {t}",
                f"INSERT OR IGNORE INTO teams VALUES ({t}, 'n{t}')",
            ]))
            done += 1
        except (skipstone.IntegrityError, skipstone.ConflictError):
            pass
        assert not db.sql('''SELECT 1 FROM staff ANTI JOIN teams ON team = teams.id WHERE team >= 0
            UNION ALL SELECT 1 FROM staff GROUP BY email HAVING count(email) > 1''').fetchall()
assert 30 < done < 120
"""


@pytest.mark.plain_folder
def test_racing_processes_never_break_one(db, lake):
    db.sql(SHOP)
    racers = [subprocess.Popen([sys.executable, "-c", RACER, lake, seed]) for seed in "ab"]
    assert [each.wait() for each in racers] == [0, 0]


@pytest.mark.plain_folder
def test_one_row_is_checked_without_a_query(db, monkeypatch):
    decode_at_once(monkeypatch)
    db.sql("""CREATE TABLE p (id INT PRIMARY KEY); INSERT INTO p FROM range(50000);
        CREATE TABLE c (email VARCHAR UNIQUE, p INT REFERENCES p);
        INSERT INTO c SELECT 'e' || i, i FROM range(50000) r(i); OPTIMIZE""")
    db.sql("INSERT INTO c VALUES (?, ?)", ["first", 7])
    with monkeypatch.context() as patch:
        for name in ("run", "arrow"):
            patch.setattr(EngineCursor, name, lambda _, sql, *rest: pytest.fail(sql))
        db.sql("INSERT INTO c VALUES (?, ?)", ["second", 8])
    for row in (["e7", 1], ["second", 1], ["third", -1]):
        with pytest.raises(IntegrityError):
            db.sql("INSERT INTO c VALUES (?, ?)", row)


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO t VALUES (1, 'z', 0), (5, 'a', 0), (6, 'n', 0), (7, NULL, 0), (8, NULL, 0) "
        "ON CONFLICT DO NOTHING",
        "INSERT INTO t VALUES (5, 'a', 7), (6, 'n', 0) ON CONFLICT (code) DO NOTHING",
        "INSERT INTO t VALUES (5, 'a', 7), (6, 'n', 0) ON CONFLICT (code) "
        "DO UPDATE SET n = t.n + excluded.n",
        "INSERT INTO t VALUES (5, 'a', 7), (6, 'b', 0) ON CONFLICT (code) "
        "DO UPDATE SET n = excluded.n WHERE n = 1",
        "INSERT OR REPLACE INTO u VALUES ('a', 5), ('q', 6), (NULL, 7)",
        "INSERT OR IGNORE INTO u SELECT 'k' || i % 9000, 1 FROM range(20000) r(i)",
    ],
)
def test_on_conflict_takes_unique_keys(twins, sql):
    twins.run("""CREATE TABLE t (id INT PRIMARY KEY, code VARCHAR UNIQUE, n INT);
        CREATE TABLE u (code VARCHAR, n INT); CREATE UNIQUE INDEX one ON u (code);
        INSERT INTO t VALUES (1, 'a', 1), (2, 'b', 2); INSERT INTO u SELECT code, n FROM t""")
    assert twins.db.sql(sql).fetchall() == twins.duck.execute(sql).fetchall()
    twins.check("FROM t")
    twins.check("FROM u")


def test_what_is_not_enforced_is_only_listed(db):
    db.sql("""CREATE TABLE p (id INT, UNIQUE (id) NOT ENFORCED);
        CREATE TABLE c (p INT, FOREIGN KEY (p) REFERENCES p (id) NOT ENFORCED);
        INSERT INTO p VALUES (1), (1); INSERT INTO c VALUES (1), (2)""")
    assert rows(db, "SELECT c.p FROM c LEFT JOIN p ON c.p = p.id") == [(1,), (1,), (2,)]
    listed = "SELECT table_name, constraint_type FROM information_schema.table_constraints"
    assert rows(db, listed) == [("c", "FOREIGN KEY"), ("p", "UNIQUE")]


def test_constraints_are_added_and_dropped(db):
    db.sql("CREATE TABLE t AS FROM (VALUES (1, 1), (2, 1)) v(a, b)")
    for sql in ("ADD UNIQUE (b)", "ADD CHECK (a < 2)", "ADD PRIMARY KEY (b)"):
        with pytest.raises(IntegrityError):
            db.sql(f"ALTER TABLE t {sql}")
    db.sql("ALTER TABLE t ADD CONSTRAINT one UNIQUE (a); ALTER TABLE t ADD CHECK (b > 0)")
    for sql in ("DROP INDEX one", "ALTER TABLE t DROP a", "ALTER TABLE t ALTER a TYPE TEXT"):
        with pytest.raises(ProgrammingError, match="constraint"):
            db.sql(sql)
    db.sql("ALTER TABLE t DROP b; ALTER TABLE t DROP CONSTRAINT one; INSERT INTO t VALUES (1)")
    assert rows(db, "SHOW INDEXES") == []
    with pytest.raises(NotSupportedError, match="CASCADE"):
        db.sql("CREATE TABLE u (a INT PRIMARY KEY, b INT REFERENCES u ON DELETE CASCADE)")


@pytest.mark.parametrize("key", ["PRIMARY KEY", "UNIQUE"])
def test_equal_rows_of_one_key_count_once_in_do_update(twins, key):
    twins.run(f"CREATE TABLE t (k INT {key}, n INT, l INT[]); INSERT INTO t VALUES (1, 1, [])")
    upsert = "INSERT INTO t VALUES {} ON CONFLICT DO UPDATE SET n = excluded.n + 1"
    twins.run(upsert.format("(1, 5, [NULL]), (2, 7, NULL), (1, 5, [NULL]), (2, 7, NULL)"))
    with pytest.raises(IntegrityError, match='"k: 3" comes twice'):
        twins.db.sql(upsert.format("(3, 5, [1]), (1, 1, []), (3, 5, [2])"))
    with pytest.raises(IntegrityError, match='"k: 1" comes twice'):
        twins.db.sql(upsert.format("(1, 5, []), (1, 5, [])") + " + t.n")
    twins.check("FROM t")
