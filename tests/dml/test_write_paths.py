"""Every way of writing, at every size, stores the same values as DuckDB does."""

import json
import random
from dataclasses import dataclass
from datetime import timedelta

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from oracle import plain_duckdb
from seeds import seeds

import skipstone
from skipstone.sql.codegen import storage_encoding
from skipstone.write import row_writer as new_rows

# For each type, the texts of some values. `None` is added to all.
SCALARS = {
    "BOOLEAN": ["true", "false"],
    "TINYINT": ["-128", "7"],
    "INTEGER": ["0", "-2147483648", "42"],
    "BIGINT": ["9223372036854775807", "-1"],
    "UBIGINT": ["18446744073709551615", "3"],
    "HUGEINT": ["-17014118346046923173168730371588410572", "5"],
    "UHUGEINT": ["340282366920938463463374607431768211455", "6"],
    "BIGNUM": ["123456789012345678901234567890123456789012", "-8"],
    "FLOAT": ["1.5", "-0.25"],
    "DOUBLE": ["0.1", "1e300", "-0.0", "nan", "-inf"],
    "DECIMAL(9,2)": ["1.50", "-1234567.89"],
    "DECIMAL(38,10)": ["1234567890123456789012345678.0123456789", "0"],
    "VARCHAR": ["", "it's", "Größe", "007", "null", "{a: [1]}"],
    "JSON": ['{"Key":[1,null]}', "[]", '"text"', "12"],
    "BLOB": ["", "a\\x00\\xFF"],
    "GEOMETRY": ["POINT (1 2)", "LINESTRING (0 0, 1 1)"],
    "BIT": ["0101", "1"],
    "UUID": ["80000000-0000-4000-8000-000000000001", "00000000-0000-4000-8000-0000000000ff"],
    "ENUM('low', 'LOW', 'high')": ["low", "LOW", "high"],
    "DATE": ["2024-02-29", "1900-01-01"],
    "TIME": ["23:59:59.999999", "00:00:00"],
    "TIMETZ": ["01:02:03+04:30"],
    "TIMESTAMP": ["2024-05-01 08:00:00.000001", "1969-12-31 23:59:59"],
    "TIMESTAMP_S": ["2024-05-01 08:00:01"],
    "TIMESTAMP_MS": ["2024-05-01 08:00:01.123"],
    "TIMESTAMP_NS": ["2024-05-01 08:00:00.123456789"],
    "TIMESTAMPTZ": ["2024-05-01 08:00:00.5+02"],
    "INTERVAL": ["03:00:01.000002", "00:00:00"],  # in a dict, a timedelta's days become hours
}
PLAIN = ["BOOLEAN", "INTEGER", "BIGINT", "DOUBLE", "DECIMAL(9,2)", "VARCHAR", "BLOB", "DATE"]
# The types that a kind of source cannot carry unchanged.
LOST = {
    "python": {"TIMESTAMP_NS", "GEOMETRY", "union"},
    "arrow": {"UHUGEINT", "BIGNUM", "BIT", "TIMETZ", "GEOMETRY", "union"},
    "json": {"BLOB", "BIT", "GEOMETRY", "union", "BIGNUM"},
}
LOST["parquet"] = LOST["pandas"] = LOST["arrow"] | {"INTERVAL"}
LOST["polars"] = LOST["parquet"] | {"map"}
FIELDS = ["city", "Zip", "LAT", "two words"]
SIZES = {"few values": 2, "inline entry": 9, "log file": 30, "cubes": 70}


def quoted(text):
    return "'" + text.replace("'", "''") + "'"


@dataclass
class Type:
    """A column's type, perhaps nested.

    `kind` is a scalar type's SQL, or list, array, map, struct or union. `parts` has the types
    inside it, by name.
    """

    kind: str
    parts: dict

    @staticmethod
    def random(rng, depth):
        if not depth or rng.random() < 0.2:
            return Type(rng.choice(rng.choice([PLAIN, list(SCALARS)])), {})
        kind = rng.choice(["list", "array", "map", "union", "struct", "struct", "struct"])
        names = rng.sample(FIELDS, 2) if kind in ("struct", "union") else ["item"]
        return Type(kind, {name: Type.random(rng, depth - 1) for name in names})

    def kinds(self):
        return {self.kind}.union(*(part.kinds() for part in self.parts.values()))

    def respelled(self, rng):
        """Return the type with its fields in other letter cases, and sometimes another order."""
        parts = list(self.parts.items())
        if self.kind == "struct" and rng.random() < 0.15:
            parts.reverse()
        cases = [str, str.upper, str.lower, str.title]
        return Type(self.kind, {rng.choice(cases)(n): part.respelled(rng) for n, part in parts})

    def sql(self):
        if self.kind in ("struct", "union"):
            fields = ", ".join(f'"{name}" {part.sql()}' for name, part in self.parts.items())
            return f"{self.kind}({fields})"
        form = {"list": "{}[]", "array": "{}[2]", "map": "MAP(VARCHAR, {})"}.get(self.kind)
        return form.format(*(part.sql() for part in self.parts.values())) if form else self.kind

    def value(self, rng):
        """Return SQL for a random value of exactly this type."""
        parts = list(self.parts.items())
        if rng.random() < 0.15:
            text = "NULL"
        elif self.kind == "struct":
            text = "{" + ", ".join(f"{quoted(n)}: {part.value(rng)}" for n, part in parts) + "}"
        elif self.kind == "union":
            name, part = rng.choice(parts)
            text = f'union_value("{name}" := {part.value(rng)})'
        elif parts:
            count = 2 if self.kind == "array" else rng.randrange(3)
            items = [parts[0][1].value(rng) for _ in range(count)]
            entries = ", ".join(f"'{key}': {item}" for key, item in zip("Kk", items, strict=False))
            text = f"MAP {{{entries}}}" if self.kind == "map" else f"[{', '.join(items)}]"
        else:
            text = quoted(rng.choice(SCALARS[self.kind]))
        return f"CAST({text} AS {self.sql()})"


class Run:
    """One table, in a lake and in DuckDB. Each write's rows are first put in DuckDB's `batch`."""

    def __init__(self, folder, rng):
        self.folder, self.rng, self.next_id, self.files = folder, rng, 0, 0
        self.duck, self.db = plain_duckdb(), skipstone.connect(folder / "lake", threads=1)
        depth = rng.choice([0, 1, 2, 2, 3])
        self.types = {name: Type.random(rng, depth) for name in ("a", "Bb")}
        self.is_keyed, self.is_partitioned = rng.random() < 0.6, rng.random() < 0.3
        create = f"CREATE TABLE t ({self.columns()})"
        self.duck.execute(create)
        self.db.sql(create + " PARTITIONED BY (zone)" * self.is_partitioned)
        self.db.sql("CREATE INDEX by_zone ON t (zone, id)")
        self.log = [create]

    def carries(self, source):
        return not any(type_.kinds() & LOST[source] for type_ in self.types.values())

    def both(self, sql):
        self.log.append(sql)
        self.duck.execute(sql)
        self.db.sql(sql)

    def check(self):
        texts = "SELECT id, CAST(COLUMNS(* EXCLUDE id) AS VARCHAR), typeof(a), typeof(Bb) FROM t"
        self.db.sql("SET use_indexes = " + self.rng.choice(["false", "'always'"]))
        query = f"{texts} ORDER BY id"
        assert self.db.sql(query).fetchall() == self.duck.sql(query).fetchall(), self.log

    def step(self):
        rng = self.rng
        in_transaction = rng.random() < 0.25
        self.db.sql("BEGIN" * in_transaction)
        for _ in range(1 + in_transaction):
            self.write(rng.choice(list(SIZES.values())))
            self.check()
        self.db.sql("COMMIT" * in_transaction)
        if rng.random() < 0.3:
            changes = [self.alter, self.retype, self.update]
            rng.choice([self.checkpoint, self.optimize, self.reopen, *changes])()
            self.check()

    def checkpoint(self):
        self.db.sql("CHECKPOINT")

    def optimize(self):
        self.db.sql("OPTIMIZE")

    def reopen(self):
        self.db.close()
        self.db = skipstone.connect(self.folder / "lake", threads=1)

    def alter(self):
        """Drop a column and add it again, with a default whose fields are spelled differently."""
        type_ = self.types["Bb"]
        default = type_.respelled(self.rng).value(self.rng)
        self.both("ALTER TABLE t DROP Bb")
        self.both(f"ALTER TABLE t ADD Bb {type_.sql()} DEFAULT {default}")

    def retype(self):
        """Respell a column's fields. DuckDB may keep the old spelling, so its table is rebuilt."""
        old, new = self.types["a"], self.types["a"].respelled(self.rng)
        self.log.append(f"{old.sql()} to {new.sql()}")
        self.db.sql(f"ALTER TABLE t ALTER a TYPE {new.sql()}")
        self.types["a"] = new
        self.duck.execute(f"CREATE TABLE renewed ({self.columns()}); INSERT INTO renewed FROM t")
        self.duck.execute("DROP TABLE t; ALTER TABLE renewed RENAME TO t")

    def columns(self):
        columns = ", ".join(f"{name} {type_.sql()}" for name, type_ in self.types.items())
        columns = columns.replace("a VARCHAR,", "a VARCHAR COLLATE NOCASE,")
        return f"id INT {'PRIMARY KEY' * self.is_keyed}, zone INT, {columns}"

    def update(self):
        value = self.types["a"].respelled(self.rng).value(self.rng)
        self.both(f"UPDATE t SET a = {value} WHERE id % {self.rng.choice([1, 9])} = 0")

    def write(self, count):
        rng = self.rng
        ways = [self.by_sql, self.by_sql, self.by_parameters, self.by_frame, self.by_frame]
        way = rng.choice([*ways, self.by_file])
        replaces = self.is_keyed and way != self.by_file and rng.random() < 0.5
        first = max(0, self.next_id - count // 2) if replaces else self.next_id
        self.next_id = first + count
        types = [type_.respelled(rng) for type_ in self.types.values()]
        choices = [", ".join(type_.value(rng) for type_ in types) for _ in range(min(count, 4))]
        self.listed = ", ".join(
            f"({id_}, {id_ % 2}, {choices[id_ % len(choices)]})"
            for id_ in range(first, self.next_id)
        )
        self.query = f"FROM (VALUES {self.listed}) v(id, zone, A, bb)"
        self.duck.execute(f"CREATE OR REPLACE TABLE batch AS {self.query}")
        self.log.append(f"{way.__name__} of {count} rows such as {choices}")
        if not way(replaces):
            self.by_sql(replaces)
        self.duck.execute("DELETE FROM t WHERE id IN (SELECT id FROM batch)")
        self.duck.execute("INSERT INTO t FROM batch")

    def by_sql(self, replaces):
        insert = "INSERT OR REPLACE INTO t" if replaces else "INSERT INTO t"
        statements = [
            f"{insert} VALUES {self.listed}",
            f"{insert} {self.query}",
            f"{insert} BY NAME SELECT bb, a, zone, id {self.query}",
            f"MERGE INTO t USING ({self.query}) s USING (id)"
            " WHEN MATCHED THEN UPDATE WHEN NOT MATCHED THEN INSERT",
            f"CREATE OR REPLACE TABLE copied AS {self.query}; {insert} FROM copied",
        ]
        if self.is_keyed:
            update = "ON CONFLICT DO UPDATE SET a = excluded.a, bb = excluded.bb"
            statements.append(f"INSERT INTO t VALUES {self.listed} {update}")
        self.log.append((sql := self.rng.choice(statements))[:60])
        self.db.sql(sql)
        return True

    def by_parameters(self, replaces):
        """Insert the batch as parameters, unless it has a map.

        DuckDB has rules of its own for a dict as a parameter, by which few dicts become maps.
        """
        if not self.carries("python") or any("map" in t.kinds() for t in self.types.values()):
            return False
        rows = self.duck.sql("FROM batch").fetchall()
        insert = f"INSERT {'OR REPLACE' * replaces} INTO t VALUES "
        if self.rng.random() < 0.5:
            self.db.cursor().executemany(insert + "(?, ?, ?, ?)", rows)
        else:
            marks = ", ".join(["(?, ?, ?, ?)"] * len(rows))
            self.db.sql(insert + marks, [value for row in rows for value in row])
        return True

    def by_frame(self, replaces):
        kind = self.rng.choice(["python", "python", "arrow", "arrow", "pandas", "polars"])
        if not self.carries(kind):
            return False
        batch = self.duck.sql("FROM batch")
        if kind == "python":
            data = [self.as_dict(row) for row in batch.fetchall()]
        else:
            data = batch.to_arrow_table()
            data = {
                "arrow": lambda: self.rng.choice([data, data.to_reader()]),
                "pandas": lambda: data.to_pandas(types_mapper=pd.ArrowDtype),
                "polars": lambda: pl.from_arrow(data),
            }[kind]()
        modes = ["append"] * 3 + ["overwrite"] + ["overwrite_partitions"] * self.is_partitioned
        self.log.append(f"{kind} {(mode := 'upsert' if replaces else self.rng.choice(modes))}")
        self.db.write("t", data, mode=mode)
        if mode.startswith("overwrite"):  # each batch has rows for both partitions
            self.duck.execute("DELETE FROM t")
        return True

    def as_dict(self, row):
        """Return the row as a dict, whose names are in a random letter case."""
        case = self.rng.choice([str, str, str.upper])
        values = [
            self.spelled(*each, case) for each in zip(row[2:], self.types.values(), strict=True)
        ]
        return dict(zip(map(case, ["id", "zone", *self.types]), [*row[:2], *values], strict=True))

    def spelled(self, value, type_, case):
        parts = {name.lower(): part for name, part in type_.parts.items()}
        if value is None or not parts:
            return value
        if type_.kind == "struct":
            return {case(n): self.spelled(v, parts[n.lower()], case) for n, v in value.items()}
        if type_.kind == "map":
            return {key: self.spelled(v, parts["item"], case) for key, v in value.items()}
        return [self.spelled(each, parts["item"], case) for each in value]

    def by_file(self, replaces):
        kind = self.rng.choice(["parquet", "json"])
        kinds = set().union(*(type_.kinds() for type_ in self.types.values()))
        # DuckDB matches the fields in such a JSON value by their exact case.
        if not self.carries(kind) or (kind == "json" and kinds >= {"map", "DECIMAL(38,10)"}):
            return False
        self.files += 1
        self.log.append(str(path := self.folder / f"{self.files}.{kind}"))
        if kind == "parquet":
            pq.write_table(self.duck.sql("FROM batch").to_arrow_table(), path)
        else:
            self.duck.execute(f"COPY batch TO '{path}'")
        if self.rng.random() < 0.5:
            self.db.load("t", path)
        else:
            self.db.sql(f"COPY t FROM '{path}'")
        return True


@pytest.mark.parametrize("seed", seeds(24, quick=2))
def test_every_way_to_write_stores_what_duckdb_does(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(new_rows, "ENTRY_ROWS", 40)
    monkeypatch.setattr(new_rows, "KEYED_SCALE", 1)
    monkeypatch.setattr(new_rows, "ENTRY_BYTES", 3000)
    monkeypatch.setattr(new_rows, "_max_entry_bytes", lambda _: 1 << 20)
    run = Run(tmp_path, random.Random(seed))
    try:
        for _ in range(8):
            run.step()
        for finish in (run.reopen, run.checkpoint, run.optimize):
            finish()
            run.check()
        assert run.db.check() == []
    finally:
        run.db.close()


PLACES = "STRUCT(city VARCHAR, near MAP(VARCHAR, STRUCT(km INT)[]))"
OSLO = {"city": "Oslo", "near": {"Sea": [{"km": 1}]}}
SHOUTED = {"CITY": "Oslo", "NEAR": {"Sea": [{"KM": 1}]}}


@pytest.mark.parametrize("file_rows", [1, 1000], ids=["files", "log"])
def test_fields_that_were_stored_in_another_case_are_read(lake, monkeypatch, file_rows):
    """Writers of format 1 stored the spelling that they were given."""
    values = "{'city': 'Oslo', 'near': MAP {'Sea': [{'km': 1}]}}"
    shouted = "{'CITY': 'Oslo', 'NEAR': MAP {'Sea': [{'KM': 1}]}}"
    with monkeypatch.context() as patch, skipstone.connect(lake) as db:
        patch.setattr(storage_encoding, "with_declared_names", lambda stored, _: stored)
        db.sql(f"CREATE TABLE t (p {PLACES}) WITH (file_rows = {file_rows})")
        for value in (shouted, values, shouted):
            db.sql(f"INSERT INTO t VALUES ({value})")
    with skipstone.connect(lake) as db:
        assert db.sql("FROM t").fetchall() == [(OSLO,)] * 3
        db.sql("OPTIMIZE")
        assert db.sql("FROM t").fetchall() == [(OSLO,)] * 3


def test_json_fills_fields_in_any_case_and_loses_none(db, save):
    db.sql(f"CREATE TABLE t (p {PLACES})")
    lines = "\n".join(json.dumps({"p": each}) for each in (OSLO, SHOUTED, {"City": "Rome"}))
    db.load("t", save(lines, "rows.jsonl"))
    db.write("t", pa.table({"p": pa.array([json.dumps(SHOUTED)], pa.json_())}))
    rome = {"city": "Rome", "near": None}
    assert db.sql("FROM t").fetchall() == [(OSLO,), (OSLO,), (rome,), (OSLO,)]
    with pytest.raises(skipstone.DataError, match="miles"):
        db.load("t", save('{"p": {"near": {"Sea": [{"miles": 1}]}}}', "other.jsonl"))


def test_a_dict_that_spells_one_name_twice_is_refused(db):
    db.sql(f"CREATE TABLE t (p {PLACES})")
    for row in ({"p": OSLO, "P": OSLO}, {"p": {"city": "Oslo", "City": "Rome"}}):
        with pytest.raises(skipstone.DataError, match="twice"):
            db.write("t", [row])


def test_a_materialized_view_stores_its_fields_as_it_declares_them(twins):
    twins.run(f"CREATE TABLE t (k INT, p {PLACES})")
    query = "SELECT k, [p] AS places FROM t"
    twins.db.sql(f"CREATE MATERIALIZED VIEW v AS {query}")
    twins.duck.execute(f"CREATE VIEW v AS {query}")
    for key, name in enumerate(["CITY", "city", "City"]):
        twins.run(f"INSERT INTO t VALUES ({key}, CAST({{{name}: 'x', near: NULL}} AS {PLACES}))")
        twins.db.sql("REFRESH MATERIALIZED VIEW v")
        twins.check("SELECT k, CAST(places AS VARCHAR) AS text FROM v")


def test_a_timedelta_in_a_dict_is_a_duration_as_in_arrow(db):
    db.sql("SET TimeZone = 'Europe/Oslo'; CREATE TABLE t (a INTERVAL)")
    db.write("t", [{"a": timedelta(days=2)}])
    db.write("t", pa.table({"a": [timedelta(days=2)]}))
    later = db.sql("SELECT hour(TIMESTAMPTZ '2021-03-27 12:00:00+01' + a) FROM t")
    assert later.fetchall() == [(13,), (13,)]  # the clocks go forward in between
