"""Checks that a change of the lake keeps its CHECK, UNIQUE and FOREIGN KEY constraints.

The check compares the snapshots before and after, so it holds for every way of writing, and sees
rows as they are once merged. It reads the rows that were added or removed, and others only by their
keys. A new constraint, or a table whose rows were all replaced, is checked in full.

A few rows in the log are first tried by direct lookups. Those can only pass a change: any doubt,
and every error, is left to a query.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
from pyroaring import BitMap64

from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.errors import IntegrityError
from skipstone.model.schema.constraints import Constraint, ConstraintKind
from skipstone.model.schema.definitions import Column, Table
from skipstone.model.state.snapshot import Definitions, Snapshot
from skipstone.plan.pruning.prunable_fields import Evaluator
from skipstone.sql.codegen.key_expressions import comparable_value
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.codegen.row_expressions import readable
from skipstone.sql.quoting import identifier
from skipstone.table.lake import Lake
from skipstone.write.key_scans import KeyScans, entries_from, ids_with_key

_FEW_ROWS = 16


@dataclass(frozen=True)
class Key:
    """Columns or expressions of a table, whose values are compared as one.

    Attributes:
        columns: For an expression, the column of its index.
        values: SQL for each, over the table's columns.
        inputs: The table's columns that those read.
    """

    columns: tuple[Column, ...]
    values: tuple[str, ...]
    inputs: tuple[Column, ...]

    @staticmethod
    def of(table: Table, ids: Sequence[int]) -> Key:
        columns = tuple(table.columns_by_id[each] for each in ids)
        return Key(columns, tuple(identifier(each.name) for each in columns), columns)

    @property
    def ids(self) -> list[int]:
        return [each.id for each in self.columns]

    def of_rows(self, rows: str) -> str:
        """Return a query of the rows' keys that have no NULL, with the columns k0, k1 and so on."""
        items = ", ".join(f"{value} AS k{at}" for at, value in enumerate(self.values))
        tests = " AND ".join(f"k{at} IS NOT NULL" for at in range(len(self.values)))
        return f"FROM (SELECT {items} FROM ({rows})) WHERE {tests}"

    def comparable(self, side: str) -> list[str]:
        """Return SQL for each part of a key from `of_rows`, to which no collation applies."""
        return [comparable_value(f"{side}.k{at}", c.type) for at, c in enumerate(self.columns)]


def unique_keys(definitions: Definitions, table: Table) -> dict[str, Key]:
    """Return the keys of the table's UNIQUE constraints and unique indexes, by description."""
    keys = {
        f'unique constraint "{each.name}"': Key.of(table, each.column_ids)
        for each in table.enforced(ConstraintKind.UNIQUE)
    }
    for index in (each for each in definitions.indexes(table) if each.is_unique):
        computed = {e.column.id: readable(e.sql, table.columns) for e in index.expression_keys}
        columns = tuple(index.key_columns(table))
        values = tuple(computed.get(each.id) or identifier(each.name) for each in columns)
        inputs = tuple(each for each in table.columns if each.id in index.input_ids)
        keys[f'unique index "{index.name}"'] = Key(columns, values, inputs)
    return keys


def check_constraints(
    lake: Lake,
    engine: Engine,
    evaluator: Evaluator,
    before: Snapshot,
    after: Snapshot,
    checked_on: Snapshot | None = None,
) -> None:
    """Raise IntegrityError if `after` breaks a constraint. `before` keeps all that it has.

    Args:
        checked_on: An earlier version on which the same operations have passed. Tables that others
            have left alone since then are not checked again.
    """
    for table in after.definitions.constrained_tables:
        ids = {table.id, *(each.parent_id for each in table.constraints if each.parent_id)}
        if _are_same(before, after, ids) or (checked_on and _are_same(checked_on, before, ids)):
            continue
        with engine.cursor() as cursor:
            _TableCheck(lake, evaluator, cursor, before, after, table).run()


def _are_same(one: Snapshot, other: Snapshot, table_ids: set[str]) -> bool:
    """Whether these tables have the same definitions, indexes and rows in both snapshots."""
    for id_ in table_ids:
        table = one.definitions.table(id_)
        if one.definitions is not other.definitions and (
            table != other.definitions.table(id_)
            or (table and one.definitions.indexes(table) != other.definitions.indexes(table))
        ):
            return False
        if table and one.state_of(table) != other.state_of(table):
            return False
    return True


def _previous(before: Snapshot, table: Table) -> Table | None:
    """Return the table as it was, unless it is new or all its rows were replaced."""
    old = before.definitions.table(table.id)
    return old if old and old.generation == table.generation else None


@dataclass
class _TableCheck:
    """The check of one table's constraints."""

    lake: Lake
    evaluator: Evaluator
    cursor: EngineCursor
    before: Snapshot
    after: Snapshot
    table: Table

    def run(self) -> None:
        table, old = self.table, _previous(self.before, self.table)
        data = self.after.table_data(table)
        if not data.live_rows:
            return
        first_new = self.before.table_data(table).next_row if old else 0
        had = old.constraints if old else ()

        def start(held: bool) -> int | None:
            """Return the id from which rows must be checked, or None if there are none."""
            return 0 if not held else first_new if first_new < data.next_row else None

        for check in table.enforced(ConstraintKind.CHECK):
            if (first := start(check in had)) is not None:
                self._check_condition(check, first)
        old_keys = unique_keys(self.before.definitions, old) if old else {}
        for name, key in unique_keys(self.after.definitions, table).items():
            if (first := start(key in old_keys.values())) is not None:
                self._check_unique(name, key, first)
        for foreign_key in table.enforced(ConstraintKind.FOREIGN_KEY):
            parent = self.after.definitions.table(foreign_key.parent_id or table.id)
            assert parent is not None
            has_held = foreign_key in had and _previous(self.before, parent) is not None
            if (first := start(has_held)) is not None:
                self._check_references(foreign_key, parent, first)
            if has_held:
                self._check_removed_keys(foreign_key, parent)

    @cached_property
    def _scans(self) -> KeyScans:
        return KeyScans(self.lake, self.after, self.evaluator, self.cursor)

    def _check_condition(self, check: Constraint, first_row: int) -> None:
        table, condition = self.table, readable(check.sql, self.table.columns)
        columns = [table.columns_by_id[each] for each in check.column_ids] or table.columns[:1]
        rows = self._scans.rows_from(table, columns, first_row)
        if self.cursor.run(
            f"SELECT 1 FROM ({rows}) WHERE NOT CAST(({condition}) AS BOOLEAN) LIMIT 1"
        ):
            raise IntegrityError(
                f'Constraint Error: CHECK constraint "{check.name}" failed on table '
                f'"{table.name}": {condition}'
            )

    def _check_unique(self, name: str, key: Key, first_row: int) -> None:
        if self._are_new_directly(key, first_row):
            return
        scans, table, data = self._scans, self.table, self.after.table_data(self.table)
        keys = f"({key.of_rows(scans.rows_from(table, key.inputs, first_row))}) AS a"
        if first_row:
            new, count = f"FROM {keys}", data.next_row - first_row
            near = scans.rows_with_keys(table, Projection(key.inputs), key.columns, new, count)
            keys = f"({key.of_rows(near)}) AS a"
            if count < data.live_rows // 4:  # or the join would cost more than it saves
                keys += f" SEMI JOIN ({new}) AS b ON {_equal(key, key)}"
        parts = ", ".join(key.comparable("a"))
        query = f"SELECT {parts} FROM {keys} GROUP BY ALL HAVING count(*) > 1"
        if shown := self._first_key(key, query):
            raise IntegrityError(
                f'Constraint Error: Duplicate key "{shown}" violates {name} of "{table.name}".'
            )

    def _check_references(self, foreign_key: Constraint, parent: Table, first_row: int) -> None:
        """Check that the parent has the key of each row from this id on."""
        own, theirs = self._keys(foreign_key, parent)
        if self._exist_directly(own, parent, theirs, first_row):
            return
        wanted = own.of_rows(self._scans.rows_from(self.table, own.inputs, first_row))
        count = self.after.table_data(self.table).next_row - first_row
        missing = self._not_in(parent, theirs, own, wanted, count)
        if shown := self._first_key(theirs, f"SELECT {', '.join(own.comparable('a'))} {missing}"):
            raise IntegrityError(
                f'Constraint Error: The key "{shown}" is not in "{parent.name}", which violates '
                f'the foreign key "{foreign_key.name}" of "{self.table.name}".'
            )

    def _check_removed_keys(self, foreign_key: Constraint, parent: Table) -> None:
        """Check that no row refers to a key which the parent has lost."""
        then, now = self.before.table_data(parent), self.after.table_data(parent)
        if now.deleted.count == then.deleted.count:
            return
        added = (each.ids for each in now.deleted.vectors if each not in then.deleted.vectors)
        ids = then.deleted.live(BitMap64().union(*added))
        if not (ids := ids[: ids.range_cardinality(0, then.next_row)]):
            return
        own, theirs = self._keys(foreign_key, parent)
        removed = theirs.of_rows(self._scans.rows_with_ids(then, theirs.inputs, ids))
        with self.cursor.scratch_table() as lost:
            missing = self._not_in(parent, theirs, theirs, removed, len(ids))
            [(count,)] = self.cursor.run(f"CREATE TEMP TABLE {lost} AS SELECT a.* {missing}")
            if not count:  # as after an update of other columns
                return
            near = self._scans.rows_with_keys(
                self.table, Projection(own.inputs), own.columns, f"FROM {lost}", count
            )
            shown = self._first_key(
                theirs,
                f"SELECT {', '.join(own.comparable('a'))} FROM ({own.of_rows(near)}) AS a "
                f"SEMI JOIN {lost} AS b ON {_equal(own, theirs)}",
            )
        if shown:
            raise IntegrityError(
                f'Constraint Error: The key "{shown}" of "{parent.name}" is still referred to, by '
                f'the foreign key "{foreign_key.name}" of "{self.table.name}".'
            )

    def _keys(self, foreign_key: Constraint, parent: Table) -> tuple[Key, Key]:
        own = Key.of(self.table, foreign_key.column_ids)
        return own, Key.of(parent, foreign_key.parent_column_ids)

    def _not_in(self, table: Table, key: Key, wanted_key: Key, wanted: str, count: int) -> str:
        """Return a FROM clause of those of the `wanted` keys that the table lacks, as `a`."""
        near = self._scans.rows_with_keys(table, Projection(key.inputs), key.columns, wanted, count)
        present = key.of_rows(near)
        return f"FROM ({wanted}) AS a ANTI JOIN ({present}) AS b ON {_equal(wanted_key, key)}"

    def _first_key(self, key: Key, query: str) -> str | None:
        """Return the first row of a query of comparable keys, as text for a message."""
        texts = (
            f"decode(#{at})" if column.type.id == "varchar" else f"CAST(#{at} AS VARCHAR)"
            for at, column in enumerate(key.columns, 1)
        )
        for row in self.cursor.run(f"SELECT {', '.join(texts)} FROM ({query} LIMIT 1)"):
            return ", ".join(f"{c.name}: {text}" for c, text in zip(key.columns, row, strict=True))
        return None

    def _few_keys(self, key: Key, first_row: int) -> list[list[pa.ChunkedArray]] | None:
        """Return the keys without a NULL of the rows from this id on, if one log entry has all."""
        data = self.after.table_data(self.table)
        if data.next_row - first_row > _FEW_ROWS or key.columns != key.inputs:
            return None
        entries = entries_from(data, first_row)
        if [(each.first_row, each.end_row) for each in entries] != [(first_row, data.next_row)]:
            return None
        rows, names = self.lake.read_wal_entry(entries[0]), list(map(str, key.ids))
        if not set(names) <= set(rows.column_names):
            return None
        keys = ([rows[name].slice(at, 1) for name in names] for at in range(rows.num_rows))
        return [each for each in keys if not any(part.null_count for part in each)]

    def _are_new_directly(self, key: Key, first_row: int) -> bool:
        """Whether direct lookups show that the new rows' keys are in no other row."""
        old = _previous(self.before, self.table)
        if not (old and first_row) or (keys := self._few_keys(key, first_row)) is None:
            return False
        deleted = self.after.table_data(self.table).deleted
        for values in keys:
            ids = ids_with_key(self.lake, self.cursor, self.before, old, key.ids, values)
            if ids is None or (ids and deleted.live(BitMap64(ids))):
                return False
        return len(keys) < 2 or len({tuple(part[0] for part in each) for each in keys}) == len(keys)

    def _exist_directly(self, own: Key, parent: Table, theirs: Key, first_row: int) -> bool:
        """Whether direct lookups find the new rows' keys in the parent."""
        are_alike = [each.type for each in own.columns] == [each.type for each in theirs.columns]
        if not are_alike or (keys := self._few_keys(own, first_row)) is None:
            return False
        return all(
            ids_with_key(self.lake, self.cursor, self.after, parent, theirs.ids, values)
            for values in keys
        )


def _equal(a: Key, b: Key) -> str:
    pairs = zip(a.comparable("a"), b.comparable("b"), strict=True)
    return " AND ".join(f"{one} = {other}" for one, other in pairs)
