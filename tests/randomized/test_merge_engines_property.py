"""Every merge engine agrees with a model in Python, whenever rows are flushed or compacted."""

import random

import pyarrow as pa
import pytest
from merge_engine_model import FUNCTIONS, merge_writes, sequence_order
from seeds import seeds
from simulation import shrink_limits

import skipstone

ENGINES = ("deduplicate", "partial-update", "aggregation", "first-row")
KEYS = 40
TYPES = {"bool_and": "BOOLEAN", "bool_or": "BOOLEAN", "listagg": "VARCHAR"}
DEFAULTS = {"zone": "new"}


class Run:
    """One random sequence of writes to a table with a merge engine.

    `writes` has, for each primary key, the rows written since it was last deleted or updated.
    """

    def __init__(self, lake, rng, engine, sequence):
        self.lake, self.rng, self.engine, self.sequence = lake, rng, engine, sequence
        names = [name for name in FUNCTIONS if not (sequence and name == "listagg")]
        self.functions = {f"c_{name}": name for name in names} if engine == "aggregation" else {}
        self.types = {"k": "INT", "tag": "VARCHAR", "seq": "INT", "zone": "VARCHAR", "n": "INT"}
        self.types |= {column: TYPES.get(name, "INT") for column, name in self.functions.items()}
        self.writes, self.versions = {}, {}
        self.db, self.other = self.connect(), self.connect()
        properties = {"merge_engine": engine, "file_rows": rng.choice([25, 500_000, 500_000])}
        properties |= {"sequence_field": sequence} if sequence else {}
        properties |= {f"fields.{c}.aggregate-function": f for c, f in self.functions.items()}
        declared = self.types | {"zone": "VARCHAR DEFAULT 'new'"}
        self.db.sql(f"""
            CREATE TABLE t ({", ".join(f"{name} {type_}" for name, type_ in declared.items())},
                            PRIMARY KEY ({rng.choice(["k", "tag", "tag, k"])}))
            {rng.choice(["", "", "PARTITIONED BY (zone)"])}
            WITH ({", ".join(f"'{name}' = '{value}'" for name, value in properties.items())});
            CREATE INDEX by_n ON t (n)
        """)

    def connect(self):
        return skipstone.connect(self.lake, threads=1)

    def rows(self):
        return [self.merged_row(key) for key in sorted(self.writes)]

    def merged_row(self, key):
        writes = self.writes[key]
        row = dict.fromkeys(self.types) | merge_writes(
            writes, self.engine, self.sequence, self.functions
        )
        # A default fills a new row, and gives way to any value.
        return row | {c: v for c, v in DEFAULTS.items() if c not in writes[0] and row[c] is None}

    def step(self):
        actions = [self.insert, self.race, self.delete, self.update, self.maintain, self.reopen]
        self.rng.choices(actions, [10, 3, 2, 2, 3, 1])[0]()
        self.versions[self.db.version] = rows = self.rows()
        low = self.rng.randrange(KEYS)
        self.db.sql("SET use_indexes = " + self.rng.choice(["true", "'always'"]))
        assert self.read("t") == rows
        for name in ("k", "n"):
            wanted = [row for row in rows if row[name] is not None and low <= row[name] <= low + 2]
            assert self.read(f"t WHERE {name} BETWEEN {low} AND {low + 2}") == wanted

    def read(self, source):
        return self.db.sql(f"FROM {source} ORDER BY k").to_arrow_table().to_pylist()

    def insert(self):
        self.record(*self.send(self.db))

    def race(self):
        """Check that a transaction that has not read the table is rebased on others' writes."""
        self.db.sql("BEGIN")
        ours = [self.send(self.db) for _ in range(self.rng.randint(1, 3))]
        for _ in range(self.rng.randint(1, 2)):
            self.rng.choice(
                [self.delete, self.maintain, lambda: self.record(*self.send(self.other))]
            )()
        self.db.sql("COMMIT")
        for sent in ours:
            self.record(*sent)

    def delete(self):
        low = self.rng.randrange(KEYS)
        self.other.sql(f"DELETE FROM t WHERE k BETWEEN {low} AND {low + 7}")
        self.writes = {key: rows for key, rows in self.writes.items() if not low <= key <= low + 7}

    def update(self):
        self.db.sql(
            "UPDATE t SET n = k, zone = 'moved' WHERE k % 7 = ?", [rest := self.rng.randrange(7)]
        )
        for key in (key for key in self.writes if key % 7 == rest):
            self.writes[key] = [self.merged_row(key) | {"n": key, "zone": "moved"}]

    def maintain(self):
        if self.rng.random() < 0.3:
            self.other.compact(strategy=self.rng.choice(["minor", "eager"]))
        else:
            self.other.sql(self.rng.choice(["CHECKPOINT", "CHECKPOINT", "OPTIMIZE"]))

    def reopen(self):
        """Reconnect and change a type, which rewrites all rows and must keep each value's age."""
        self.db.close()
        self.db = self.connect()
        self.db.sql(f"ALTER TABLE t ALTER n TYPE {self.rng.choice(['INT', 'BIGINT'])}")

    def record(self, rows, is_upsert):
        """Add one write to the model. Its rows take effect in the order of their sequence."""
        if self.engine == "deduplicate":
            rows = sorted(rows, key=lambda row: sequence_order(row, self.sequence))
        blank = dict.fromkeys(self.types) | DEFAULTS
        for row in rows:
            key = row["k"]
            if self.engine == "deduplicate" and is_upsert and key in self.writes:
                row = self.merged_row(key) | row
            elif self.engine in ("deduplicate", "first-row"):
                row = blank | row
            else:
                passed_over = {"zone", "c_last_value"} if is_upsert else {"zone"}
                row = {name: None for name in blank if name not in passed_over} | row
            self.writes.setdefault(key, []).append(row)

    def send(self, db):
        """Write random rows. All may omit some columns, or in a list of dicts each its own."""
        rng, way = self.rng, self.rng.randrange(5)
        may_go = [name for name in self.types if name not in ("k", "tag", "seq")]
        omitted = [name for name in may_go if rng.random() < 0.5] if rng.random() < 0.6 else []
        rows = [
            {
                c: v
                for c, v in self.row().items()
                if c not in omitted or (way > 2 and rng.random() < 0.5)
            }
            for _ in range(rng.choice([1, 1, 3, 8, 60]))
        ]
        is_upsert = way >= 2 and rng.random() < 0.7
        if way == 0:
            marks = ", ".join([f"({', '.join('?' * len(rows[0]))})"] * len(rows))
            values = [v for row in rows for v in row.values()]
            db.sql(f"INSERT INTO t ({', '.join(rows[0])}) VALUES {marks}", values)
        elif way == 1:
            db.register("batch", pa.Table.from_pylist(rows))
            db.sql("INSERT INTO t BY NAME FROM batch")
        else:
            data = pa.Table.from_pylist(rows).to_reader() if way == 2 else rows
            db.write("t", data, mode="upsert" if is_upsert else "append")
        return rows, is_upsert

    def row(self):
        rng, key = self.rng, self.rng.randrange(KEYS)
        values = {"INT": range(KEYS), "VARCHAR": ["a", "b", "", "c/d"], "BOOLEAN": [True, False]}
        row = {
            name: rng.choice([-1, 1] if name == "c_product" else values[type_])
            if rng.random() < 0.7
            else None
            for name, type_ in self.types.items()
        }
        return row | {"k": key, "tag": f"key {key}", "seq": row["seq"] and row["seq"] // 4}


@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize("sequence", [None, pytest.param("seq", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("engine", ENGINES)
def test_against_the_model(lake, monkeypatch, engine, sequence, seed):
    shrink_limits(monkeypatch, entry_rows=2, as_if_huge=seed % 2)
    run = Run(lake, random.Random(f"{engine} {sequence} {seed}"), engine, sequence)
    try:
        for _ in range(40):
            run.step()
        for version, rows in list(run.versions.items())[::4]:
            assert run.read(f"t AT (VERSION => {version})") == rows
        assert run.db.check() == []
    finally:
        run.db.close()
        run.other.close()
