"""Interleaves writers, transactions and maintenance at random, over storage that fails.

The clock jumps ahead at times, so that writers vacuum by themselves.

The statements come from generators/random_writes.py, and each read is compared with the model of
reference_model.py. All runs in one thread, in an order that the seed decides.
"""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import random_writes
from moving_clock import DAY, HOUR, MovingClock
from reference_model import Model

import skipstone
from skipstone import ConflictError, OperationalError
from skipstone.catalog.catalog import Catalog
from skipstone.catalog.db.connection import UnknownOutcomeError
from skipstone.catalog.versions import checkpoints, version_store
from skipstone.maintain.compaction import policy
from skipstone.store.backend.disk import DiskBackend
from skipstone.store.backend.s3 import S3Backend
from skipstone.store.direct_store import DirectStore
from skipstone.store.staged_store import StagedStore
from skipstone.table.caches import delete_positions
from skipstone.table.writer.cube_writer import CubeWriter
from skipstone.write import row_writer as new_rows

NAMES = ("a", "b")
INJECTED = "injected failure"
MAINTENANCE = ("FLUSH", "MERGE CUBES", "EXTEND INDEX", "REBUILD INDEX")
# The functions into which failures are injected, each as its class or module and its name.
FALLIBLE = [
    *(
        (kind, name)
        for kind in (DirectStore, StagedStore)
        for name in ("create_folder", "make_durable")
    ),
    *((kind, "delete_folders") for kind in (DiskBackend, S3Backend)),
    (CubeWriter, "_add"),
    (version_store, "store"),
]


def shrink_limits(monkeypatch, entry_rows=12, as_if_huge=False):
    """Lower the thresholds, so that a few rows go through every path of writes and compaction.

    Args:
        entry_rows: The most rows that a write may put in the log.
        as_if_huge: Also take the paths of tables that do not fit in memory.
    """
    thresholds = policy.CompactionThresholds(log_entries=4, tail_rows=40, deleted_rows=5)
    monkeypatch.setattr(policy, "THRESHOLDS", thresholds)
    monkeypatch.setattr(new_rows, "ENTRY_ROWS", entry_rows)
    monkeypatch.setattr(new_rows, "ENTRY_BYTES", 2000)
    if as_if_huge:
        monkeypatch.setattr("skipstone.table.caches.primary_key_cache._SHARE", 0)
        monkeypatch.setattr("skipstone.table.caches.row_cache._SHARE", 0)
        monkeypatch.setattr(delete_positions, "SMALL_FILE_ROWS", 0)
        monkeypatch.setattr(delete_positions, "NARROW_ROWS", 8)


def failing(function, kind, fails):
    """Wrap a function so that it raises the error class `kind` whenever `fails()` is true.

    The function does its work before the failure, which is the harder case.
    """

    def call(*arguments):
        result = function(*arguments)
        if fails():
            raise kind(INJECTED)
        return result

    return call


@dataclass
class Writer:
    """One connection of the simulation, with the model's states of its tables, by name.

    Attributes:
        began: The tables as its open transaction found them. None outside a transaction.
        tables: The tables as it sees them now.
    """

    db: skipstone.Connection
    began: dict | None = None
    tables: dict = field(default_factory=dict)


class Simulation:
    """One random run of three writers on the tables `a` and `b`.

    A fourth connection observes the history, and at times runs maintenance just before a writer's
    commit.

    Attributes:
        trace: Each attempted statement, as the writer's number, the lake's version and the SQL.
        counts: How often each kind of event has happened.
    """

    def __init__(self, folder, seed, monkeypatch):
        self.trace, self.counts = [], Counter()
        self._folder, self._rng, self._model = folder, random.Random(seed), Model()
        self._versions = {0: {}}
        self._vacuumed_at = 0
        self._dropped = {}
        self._failure_rate, self._clock = 0, MovingClock(monkeypatch)
        self._observer, self._is_maintaining = self._connect(), False
        self._writers = [Writer(self._connect()) for _ in range(3)]
        self._patch(monkeypatch)

    def run(self, steps):
        try:
            for _ in range(steps):
                self._step(self._rng.choice(self._writers))
            self._compare_all_versions()
        finally:
            for db in (self._observer, *(writer.db for writer in self._writers)):
                db.close()

    @property
    def _latest(self):
        return self._versions[max(self._versions)]

    def _connect(self):
        return skipstone.connect(self._folder, threads=1)

    def _patch(self, monkeypatch):
        shrink_limits(monkeypatch)
        store = checkpoints.store

        def counted(*arguments):
            self.counts["checkpoints"] += 1
            store(*arguments)

        monkeypatch.setattr(checkpoints, "store", failing(counted, OperationalError, self._fails))
        for owner, name in FALLIBLE:
            monkeypatch.setattr(
                owner, name, failing(getattr(owner, name), OperationalError, self._fails)
            )
        commit = failing(Catalog.commit, UnknownOutcomeError, self._fails)

        def overtaken(catalog, decide):
            if not self._is_maintaining and self._rng.random() < 0.1:
                self._is_maintaining = True
                with suppress(OperationalError):
                    self._observer.sql(self._rng.choice(["CHECKPOINT", "OPTIMIZE"]))
                self._is_maintaining = False
            return commit(catalog, decide)

        monkeypatch.setattr(Catalog, "commit", overtaken)

    def _fails(self):
        return self._rng.random() < self._failure_rate

    def _step(self, writer):
        is_open, choice = writer.began is not None, self._rng.random()
        if not is_open:
            writer.tables = dict(self._latest)
        if choice < 0.25 and is_open:
            self._end(writer)
        elif choice < 0.18:
            writer.db.sql("BEGIN")
            writer.began = dict(writer.tables)
        elif choice < 0.27 and not is_open:
            self._maintain(writer)
        elif choice < 0.29 and not is_open:
            writer.db.close()
            writer.db = self._connect()
        elif choice < 0.33:
            self._pass_time()
        elif choice < 0.48 and writer.tables:
            self._read(writer)
        else:
            self._write(writer)

    def _attempt(self, writer, sql):
        """Run a statement with failures injected.

        Returns its error or None, and the version that the statement itself committed or None.
        """
        before = self._observer.version
        self.trace.append((self._writers.index(writer), before, sql))
        self._failure_rate, error = 0.015, None
        try:
            writer.db.sql(sql)
        except OperationalError as caught:
            assert INJECTED in str(caught) or isinstance(caught, ConflictError), caught
            self.counts[type(error := caught).__name__] += 1
        self._failure_rate = 0
        history = self._observer.sql("SHOW HISTORY").fetchall()
        own = {row[0] for row in history if row[0] > before and row[2] not in MAINTENANCE}
        assert len(own) <= (error is None or isinstance(error, UnknownOutcomeError))
        return error, own.pop() if own else None

    def _record(self, version, changed):
        """Note in the model that a version was committed, with these new states by name."""
        for name, state in changed.items():
            if old := self._latest.get(name):
                self._dropped[name] = None if state and state.identity == old.identity else old
            elif state:
                self._dropped[name] = None
        self._versions[version] = _existing(self._latest | changed)
        self.counts["commits"] += 1

    def _write(self, writer):
        name = self._rng.choice(NAMES)
        sql, state = self._statement(writer, name, writer.tables.get(name))
        error, version = self._attempt(writer, sql.replace("@", name))
        if writer.began is not None:
            assert version is None
            writer.tables = _existing(writer.tables | {name: state})
            if error:
                self._roll_back(writer)
        elif version:
            self._record(version, {name: state})
        else:
            assert not isinstance(error, ConflictError), "an autocommit statement is retried"
            assert error or self._model.is_same(state, writer.tables[name])

    def _statement(self, writer, name, state):
        """Return random SQL for the table, and the table's state after it."""
        rng, model = self._rng, self._model
        if state and rng.random() < 0.1:
            version, then = self._some_version(writer, name)
            if version is not None:
                return f"RESTORE TABLE @ TO VERSION {version}", model.renewed(then)
        if state:
            return rng.choice(random_writes.CHANGES)(rng, model, state)
        if self._dropped.get(name) and writer.began is None and rng.random() < 0.5:
            return "UNDROP TABLE @", self._dropped[name]
        if writer.tables and rng.random() < 0.7:
            source = rng.choice(sorted(writer.tables))
            version, then = self._some_version(writer, source)
            return f"CREATE TABLE @ CLONE {_at(source, version)}", model.cloned(then)
        return random_writes.create(rng, model, None)

    def _end(self, writer):
        if self._rng.random() < 0.2:
            self._roll_back(writer)
            return
        began, writer.began = writer.began, None
        error, version = self._attempt(writer, "COMMIT")
        sides = {n: (began.get(n), writer.tables.get(n), self._latest.get(n)) for n in NAMES}
        if version:
            changed = {name: each for name, each in sides.items() if each[0] != each[1]}
            self._record(
                version, {name: self._model.merged(*each) for name, each in changed.items()}
            )
        elif "the same rows" in str(error):
            assert any(self._model.clash(*each) for each in sides.values())
        elif error is None:
            assert all(self._model.is_same(base, ours) for base, ours, _ in sides.values())

    def _roll_back(self, writer):
        writer.db.sql("ROLLBACK")
        writer.began = None

    def _maintain(self, writer):
        sql = self._rng.choice(["CHECKPOINT", "OPTIMIZE", "VACUUM", "VACUUM RETAIN 0 SECONDS"])
        if "RETAIN" in sql:
            self._compare_all_versions()
            self._vacuumed_at = self._observer.version
            self._dropped.clear()
        assert self._attempt(writer, sql)[1] is None

    def _pass_time(self):
        """Move the clock, so that a later write vacuums: to checkpoint, or at times to expire."""
        if self._rng.random() < 0.1 and all(each.began is None for each in self._writers):
            self._compare_all_versions()
            self._vacuumed_at = self._observer.version
            self._dropped.clear()
            self._clock.advance(8 * DAY)
        else:
            self._clock.advance(self._rng.choice([0.6, 1.5]) * HOUR)

    def _read(self, writer):
        name = self._rng.choice(sorted(writer.tables))
        version, state = self._some_version(writer, name)
        try:
            self._compare(writer.db, _at(name, version), state, random_writes.condition(self._rng))
        except ConflictError as error:
            assert writer.began is not None and "VACUUM" in str(error)
            self._roll_back(writer)

    def _compare(self, db, table, state, condition):
        db.sql("SET use_indexes = " + self._rng.choice(["true", "false", "'always'", "'always'"]))
        result = db.sql(f"FROM {table} WHERE {condition} ORDER BY ALL")
        assert result.fetchall() == self._model.select(state, condition), (table, condition)
        self.counts["reads of copies"] += result.scans[0].source != result.scans[0].table

    def _compare_all_versions(self):
        db = self._observer
        assert [name for (name,) in db.sql("SHOW TABLES")] == sorted(self._latest)
        for name, now in self._latest.items():
            versions = range(self._vacuumed_at, db.version + 1)
            states = {v: state for v in versions if (state := self._state_at(now.identity, v))}
            for version, state in states.items():
                self._compare(db, _at(name, version), state, "true")
                self.counts["versions compared"] += 1
            for _ in range(3):
                first, last = sorted(self._rng.choices(list(states), k=2))
                changes = f"SELECT _change, k, n, s FROM changes('{name}', {first}, {last})"
                expected = self._model.changes(states[first], states[last])
                assert db.sql(f"{changes} ORDER BY ALL").fetchall() == expected, changes
        assert db.check() == []

    def _state_at(self, identity, version):
        tables = self._versions[max(each for each in self._versions if each <= version)]
        return next((state for state in tables.values() if state.identity == identity), None)

    def _some_version(self, writer, name):
        """Return a random retained version, or None for the current one, and the state at it."""
        now = writer.tables[name]
        if writer.began is None and self._rng.random() < 0.6:
            version = self._rng.randint(self._vacuumed_at, self._observer.version)
            if state := self._state_at(now.identity, version):
                return version, state
        return None, now


def _at(table, version):
    return table if version is None else f"{table} AT (VERSION => {version})"


def _existing(tables):
    return {name: state for name, state in tables.items() if state}
