"""Tables give DuckDB's answers when all features are used together, under injected failures.

A run mixes primary keys, partitions, indexes, views, constraints, schema changes and clones. With
SKIPSTONE_BACKEND=s3,key the lake is also in S3 and encrypted.
"""

import itertools
import random
from collections import Counter
from contextlib import nullcontext

import pytest
import random_features as draw
from conftest import BACKEND
from oracle import MODES, comparable, plain_duckdb
from seeds import USING_DEFAULT_SEEDS, seeds
from simulation import FALLIBLE, INJECTED, failing, shrink_limits

import skipstone
from skipstone import IntegrityError, OperationalError
from skipstone.catalog.catalog import Catalog
from skipstone.catalog.db.connection import UnknownOutcomeError

NAMES = "orders", "twin"
_MERGED = {
    "first-row": "old.{0}",
    "partial-update": "coalesce(new.{0}, old.{0})",
    "aggregation": "coalesce(new.{0}, old.{0})",
}
_SUM = "coalesce(old.n + new.n, old.n, new.n)"


class Run:
    """One random sequence of statements, on a lake and on a model in DuckDB.

    `past` has, for each table, the names of DuckDB's copies of it, by retained version.
    """

    def __init__(self, lake, rng, monkeypatch):
        self.lake, self.rng, self.duck = lake, rng, plain_duckdb()
        self.trace, self.counts, self.numbers = [], Counter(), itertools.count()
        self.failure_rate, self.engine = 0, rng.choice(draw.ENGINES)
        self.has_unique = False
        for owner, name, kind in [
            *((*each, OperationalError) for each in FALLIBLE),
            (Catalog, "commit", UnknownOutcomeError),
        ]:
            monkeypatch.setattr(owner, name, failing(getattr(owner, name), kind, self.fails))
        self.db, self.other = self.connect(), self.connect()
        self.both(draw.GROUPS)
        self.both(draw.NUMBERS)
        self.run(self.db, draw.create(rng, self.engine), "orders")
        self.duck.execute(f"CREATE TABLE orders ({draw.COLUMNS})")
        self.past = {"orders": {}}

    def connect(self):
        return skipstone.connect(self.lake, threads=1)

    def fails(self):
        return self.failure_rate and self.rng.random() < self.failure_rate

    def run(self, db, sql, table=""):
        self.trace.append(("db" if db is self.db else "other", sql := sql.replace("@", table)))
        return db.sql(sql)

    def both(self, sql, table="", db=None):
        self.run(db or self.db, sql, table)
        self.duck.execute(sql.replace("@", table))

    def attempt(self, action):
        """Run the action with storage failures injected, and return whether it ran to its end."""
        self.failure_rate = 0.01
        try:
            action()
        except OperationalError as error:
            assert INJECTED in str(error), error
            self.counts["failures"] += 1
            return False
        finally:
            self.failure_rate = 0
        return True

    def extras(self, table):
        return [name for name in self.duck.table(table).columns if name.startswith("x")]

    def copy(self, table):
        """Copy a table of the model, with its defaults, and return the copy's name."""
        name = f"copy_{next(self.numbers)}"
        self.put(name, table)
        return name

    def put(self, table, source):
        described = self.duck.execute(f"DESCRIBE {source}").fetchall()
        columns = (f"{row[0]} {row[1]} DEFAULT {row[4] or 'NULL'}" for row in described)
        self.duck.execute(f"CREATE OR REPLACE TABLE {table} ({', '.join(columns)})")
        self.duck.execute(f"INSERT INTO {table} FROM {source}")

    def step(self):
        actions = {
            self.write: 10, self.transaction: 3, self.race: 2, self.index: 4, self.view: 3,
            self.alter: 2, self.maintain: 4, self.clone: 1, self.restore: 1, self.erase: 0.5,
            self.reconnect: 1, self.constrain: 2,
        }  # fmt: skip
        table = self.rng.choice(sorted(self.past))
        self.rng.choices(list(actions), actions.values())[0](table)
        self.past[table][self.db.version] = self.copy(table)
        for _ in range(3):
            self.ask(self.rng.choice([self.db, self.other]), table)
        version, copy = self.rng.choice(list(self.past[table].items()))
        sql = f"FROM @ WHERE {draw.condition(self.rng, self.extras(copy))}"
        self.compare(self.db, sql, f"{table} AT (VERSION => {version})", copy)

    def ask(self, db, table):
        sql = draw.query(self.rng, self.extras(table))
        self.compare(db, sql, table, table)
        if views := self.views(db, table):
            name = self.rng.choice(views)
            self.compare(db, "FROM @", name, f"({draw.VIEWS[int(name[-1])].replace('@', table)})")

    def compare(self, db, sql, ours, theirs):
        db.sql(f"SET use_indexes = {self.rng.choice([*MODES, MODES[-1]])}")
        result, expected = self.run(db, sql, ours), self.duck.sql(sql.replace("@", theirs))
        assert (result.columns, result.types) == (expected.columns, list(map(str, expected.types)))
        rows = (comparable(each.fetchall(), False, None) for each in (result, expected))
        assert next(rows) == next(rows)
        self.counts.update(scan.source.partition("_")[0] for scan in result.scans)
        db.sql("RESET use_indexes")

    def views(self, db, table):
        names = (row[0] for row in db.sql("SHOW MATERIALIZED VIEWS"))
        return sorted(name for name in names if name.startswith(f"view_{table}"))

    def upsert(self, db, table, rows):
        uses_sql = self.rng.random() < 0.5
        if self.engine == "deduplicate" and self.extras(table):
            uses_sql = True  # `write` would keep the values of the columns that it omits
        if not self.engine and self.has_unique:
            uses_sql = False  # as in DuckDB, OR REPLACE needs a table with one key
        if uses_sql:
            verb = "INSERT" if self.engine else "INSERT OR REPLACE"
            self.run(db, f"{verb} INTO @ BY NAME {rows}", table)
        else:
            self.trace.append(("write", table, rows))
            db.write(table, self.duck.sql(rows).to_arrow_table(), mode="upsert")

    def model_upsert(self, table, rows):
        """Upsert into the model. An omitted column keeps its value, unless the row is replaced."""
        new, given = self.duck.sql(rows), _MERGED.get(self.engine, "new.{0}")
        merged = {name: given.format(name) for name in new.columns}
        merged |= {"n": _SUM} if self.engine == "aggregation" else {}
        if self.engine == "deduplicate":
            merged |= dict.fromkeys(self.extras(table), "DEFAULT")
        self.duck.execute(f"""
            MERGE INTO {table} old USING ({rows}) new ON old.k = new.k
            WHEN MATCHED THEN UPDATE SET {", ".join(f"{c} = {v}" for c, v in merged.items())}
            WHEN NOT MATCHED THEN INSERT BY NAME""")

    def some_write(self, table):
        """Return a random write: its table, and functions that do it in the lake and the model."""
        choice = self.rng.random()
        if choice < 0.6:
            rows = draw.batch(self.rng)
            return (
                table,
                lambda db: self.upsert(db, table, rows),
                lambda: self.model_upsert(table, rows),
            )
        sql = draw.change(self.rng, self.extras(table))
        if choice > 0.9:
            table, sql = "groups", draw.change_of_groups(self.rng)
        sql = sql.replace("@", table)
        return table, lambda db: self.run(db, sql), lambda: self.duck.execute(sql)

    def write(self, table):
        """Do a random write. After a failure, either all of it is stored or none."""
        table, ours, theirs = self.some_write(table)
        before, db = self.copy(table), self.rng.choice([self.db, self.other])
        theirs()
        if not self.attempt(lambda: ours(db)):
            found = comparable(db.sql(f"FROM {table}").fetchall(), False, None)
            if found != comparable(self.duck.table(table).fetchall(), False, None):
                self.put(table, before)
            self.compare(db, "FROM @", table, table)

    def surely_write(self, db, table):
        _, ours, theirs = self.some_write(table)
        ours(db)
        theirs()

    def transaction(self, table):
        self.both("BEGIN")
        for _ in range(self.rng.randint(1, 3)):
            self.surely_write(self.db, table)
            if self.rng.random() < 0.4:
                self.maintain(table)
            self.ask(self.db, table)
            if self.rng.random() < 0.4:  # a write that the model never sees
                self.run(self.db, "SAVEPOINT here")
                self.some_write(table)[1](self.db)
                self.run(self.db, f"FROM {table} WHERE k = 7; ROLLBACK TO here")
        self.both(self.rng.choice(["COMMIT", "COMMIT", "ROLLBACK"]))

    def race(self, table):
        """Check that a transaction that has not read the table is rebased on others' commits."""
        self.run(self.db, "BEGIN")
        self.upsert(self.db, table, rows := draw.batch(self.rng))
        self.surely_write(self.other, table)
        self.rng.choice([self.maintain, self.index, self.view])(table)
        self.run(self.db, "COMMIT")
        self.model_upsert(table, rows)

    def index(self, table):
        at = self.rng.randrange(len(draw.INDEXES))
        sql = f"CREATE INDEX index_{at} ON @ {draw.INDEXES[at]}"
        if any(row[0] == f"index_{at}" for row in self.other.sql(f"SHOW INDEX ON {table}")):
            sql = self.rng.choice(
                [f"DROP INDEX index_{at} ON @", f"ALTER INDEX index_{at} ON @ REBUILD"]
            )
        self.attempt(lambda: self.run(self.other, sql, table))

    def view(self, table):
        at = self.rng.randrange(len(draw.VIEWS))
        name = f"MATERIALIZED VIEW view_{table}_{at}"
        sql = f"CREATE {name} AS {draw.VIEWS[at]}"
        if f"view_{table}_{at}" in self.views(self.other, table):
            sql = self.rng.choice([f"DROP {name}", f"REFRESH {name}", f"REFRESH {name} FULL"])
        self.attempt(lambda: self.run(self.other, sql, table))

    def alter(self, table):
        self.both(draw.alteration(self.rng, self.extras(table)), table)
        self.run(self.db, f"ALTER TABLE @ SET (write_only = {self.rng.random() < 0.3})", table)

    def constrain(self, table):
        """Keep a constraint for some writes. Just those that would break it must be refused."""
        definition, breaking = draw.constraint(self.rng)
        add = f"ALTER TABLE @ ADD CONSTRAINT rule {definition}"
        breaking = breaking.replace("@", table)
        if self.duck.execute(breaking).fetchall():
            with pytest.raises(IntegrityError):
                self.run(self.db, add, table)
            self.both("DELETE FROM @ WHERE k % 20 > 0 OR n = 77", table)
            if self.duck.execute(breaking).fetchall():
                return
        self.run(self.db, add, table)
        self.has_unique = definition.startswith("UNIQUE")
        for _ in range(4):
            self.rng.choice([self.maintain, self.index, self.view])(table)
            written, ours, theirs = self.some_write(table)
            before, db = self.copy(written), self.rng.choice([self.db, self.other])
            theirs()
            is_refused = bool(self.duck.execute(breaking).fetchall())
            with pytest.raises(IntegrityError) if is_refused else nullcontext():
                ours(db)
            if is_refused:
                self.put(written, before)
            self.counts["refused" if is_refused else "allowed"] += 1
        self.run(self.db, "ALTER TABLE @ DROP CONSTRAINT rule", table)
        self.has_unique = False

    def maintain(self, table):
        may_rekey = "key" in BACKEND and not self.db.in_transaction
        sql = self.rng.choice([*draw.MAINTENANCE, *(draw.KEY_ROTATIONS * may_rekey), "compact"])
        if sql == "compact":
            self.attempt(lambda: self.other.compact(strategy=self.rng.choice(["minor", "eager"])))
        else:
            self.other.sql(f"FROM {table} WHERE n = 1").fetchall()  # for the advisor
            self.attempt(lambda: self.run(self.other, sql, table))

    def clone(self, table):
        [name] = set(NAMES) - {table}
        if name in self.past:
            self.run(self.db, "DROP TABLE @ CASCADE", name)
            if self.rng.random() < 0.4:
                self.run(self.db, "UNDROP TABLE @", name)
                return
        version, copy = self.some_version(table)
        self.run(self.db, f"CREATE TABLE {name} CLONE @ AT (VERSION => {version})", table)
        self.put(name, copy)
        self.past[name] = {}

    def restore(self, table):
        version, copy = self.some_version(table)
        self.run(self.db, f"RESTORE TABLE @ TO VERSION {version}", table)
        self.put(table, copy)

    def some_version(self, table):
        self.past[table][self.db.version] = self.copy(table)
        return self.rng.choice(list(self.past[table].items()))

    def erase(self, table):
        self.attempt(lambda: self.run(self.other, "VACUUM RETAIN 0 SECONDS"))
        self.past = {name: {} for name in self.past}
        assert self.db.check() == []

    def reconnect(self, table):
        self.db.close()
        self.db = self.connect()


@pytest.mark.parametrize("seed", seeds(3))
def test_all_features_together(lake, monkeypatch, seed):
    shrink_limits(monkeypatch, entry_rows=4, as_if_huge=seed % 3 == 2)
    run = Run(lake, random.Random(seed), monkeypatch)
    try:
        for _ in range(60):
            run.step()
        for table, copies in run.past.items():
            for version, copy in copies.items():
                run.compare(run.db, "FROM @", f"{table} AT (VERSION => {version})", copy)
        assert run.db.check() == []
    finally:
        print(*run.trace[-40:], run.engine, run.counts, sep="\n")
        run.db.close()
        run.other.close()
    if USING_DEFAULT_SEEDS:
        assert min(run.counts["index"], run.counts["view"]) >= 5
