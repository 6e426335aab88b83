"""Key resolution: matches a write's new rows with the table's rows of the same primary key.

This is the only place where the versions of a key meet: readers never see two. One new row takes a
direct lookup, and rows that are few enough to be in memory are looked up in the primary key cache.
More rows, or a table too large for that cache, take a join that can spill. This module also writes
the queries of the rows that result.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from skipstone.common.identifiers import new_id
from skipstone.engine.cursor import EngineCursor
from skipstone.errors import DatabaseError
from skipstone.model.schema.definitions import ROW_ID, SEQUENCES, Column, Table
from skipstone.model.state.cube import Cube, CubeSet
from skipstone.model.state.deletion_vectors import DeletedRows, DeletionVector, id_array, id_set
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import Snapshot, TableData
from skipstone.plan.access_path import FILE_COST
from skipstone.plan.pruning.index_pruning import IndexPruner
from skipstone.plan.pruning.pruning_predicates import (
    InList,
    InRanges,
    Junction,
    PruningCondition,
    all_of,
)
from skipstone.plan.pruning.zone_pruning import RowGroupSelection, select_blocks
from skipstone.sql.codegen.key_expressions import key_text, key_values
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.codegen.storage_encoding import for_arrow_stats, stored_type
from skipstone.table.caches.memtable import MemtableBatch
from skipstone.table.caches.point_lookup import Lookup
from skipstone.table.caches.primary_key_cache import KEY, SEQUENCE, SortedKeys
from skipstone.table.format.column_stats import integer_keys, stats_of
from skipstone.table.format.sort_key_arrays import can_be_summarized, read_sort_keys
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner
from skipstone.table.upsert.merge_policy import OMITTED, MergePolicy
from skipstone.table.upsert.merge_sql import merge_query

if TYPE_CHECKING:
    from skipstone.table.direct.search import Match

_KEY_BYTES = 8  # a guess at the cost of reading one primary key from a file
_OWN_NAME = new_id()  # a name that no column has


class KeyMatches(NamedTuple):
    """Which old and new rows share a key, and which of them lose.

    Say that the last row wins, the old row with id 12 has the key "a", and the new rows have the
    keys "b", "a", "b". Then id 12 is matched and superseded, and position 0 is discarded.

    Attributes:
        matched: The ids of the live rows that share a key with a new row.
        superseded: Those of the matched ids that lose to a new row.
        discarded: The positions of the new rows that lose, to an old row or to another new one.
    """

    matched: BitMap64
    superseded: BitMap64
    discarded: BitMap64


class KeyResolver:
    """Resolves the primary keys of one write against one snapshot of the table.

    The SQL that it returns must run on `cursor`, while the resolver is alive.

    Args:
        new: The incoming rows, with ids from 0. In the returned SQL, their ids follow the table's.
    """

    def __init__(
        self,
        lake: Lake,
        cursor: EngineCursor,
        table: Table,
        snapshot: Snapshot,
        new: MemtableBatch | Cube,
    ) -> None:
        self._lake = lake
        self._cursor = cursor
        self._table = table
        self._table_data = snapshot.table_data(table)
        self._summaries = snapshot.definitions.summaries(table)
        self._new = new
        self._scanner = Scanner(lake, cursor)
        self._selected: list[RowGroupSelection] = []

    def matches(self, policy: MergePolicy, among: range) -> KeyMatches:
        """Resolve the new rows against one another, and the old rows with ids `among` these."""
        if not policy.by_sequence and (found := self.find_lone_key(())) is not None:
            ids = (id_ for each in found for id_ in each.id_list())
            matched = BitMap64(id_ for id_ in ids if id_ in among)
            is_new_lost = matched and not policy.keeps_last
            losers = BitMap64([self._table_data.next_row]) if is_new_lost else matched
            return self._divided(matched, losers)
        selections = self._select(among.start)
        with self.diagnosing():
            if isinstance(self._new, MemtableBatch):
                cache = self._lake.primary_key_cache
                new = cache.keys_of_batch(self._cursor, self._table, self._new)
                if cache.has_room(sum(f.rows for each in selections for f in each.files()), new):
                    return self._look_up(policy, among, new, selections)
            return self._join(policy, among, selections)

    def find_lone_key(self, columns: Sequence[Column]) -> Sequence[Match] | None:
        """Return the old row of the one new row, with these columns, if a direct lookup can."""
        new, lake = self._new, self._lake
        if not (isinstance(new, MemtableBatch) and new.end_row == 1):
            return None
        if not lake.shared.expects_lookups():
            return None
        from skipstone.table.direct.block_cache import fill_of  # slow to import
        from skipstone.table.scan.row_finder import find_key

        fill = partial(fill_of, self._cursor)
        return find_key(
            lake, self._table_data, Layout.from_table(self._table), new.rows, columns, fill
        )

    def survivors(self, discarded: BitMap64) -> str:
        """Return a query of the stored columns of the new rows that are not discarded."""
        deleted = DeletedRows(
            [DeletionVector.from_ids("", discarded.shift(self._table_data.next_row), 1)]
            if discarded
            else []
        )
        return f"SELECT * EXCLUDE ({ROW_ID}) FROM ({self._new_rows(self._all_columns, deleted)})"

    def merged_rows(self, policy: MergePolicy, with_old_rows: bool) -> str:
        """Return a query of a merged row for each new key, with the stored columns and ROW_ID."""
        columns = [*self._all_columns, OMITTED] if policy.optional_ids else self._all_columns
        rows = self._new_rows(columns)
        if with_old_rows:
            old = self._lone_old_row(columns) or self._old_rows(columns, self._select())
            rows = f"{old} UNION ALL {rows}"
        return merge_query(
            self._table, policy, rows, 0 if policy.merges_into_old else self._table_data.next_row
        )

    def candidates(self, projection: Projection) -> str:
        """Return a query of the live rows that have a new key, and of others near them."""
        return self._scan(projection, self._select())

    def key_at(self, position: int) -> str:
        """Return the key of the new row at this position, as text for a message."""
        rows, row_id = (
            self._new_rows(self._table.primary_key_columns),
            self._table_data.next_row + position,
        )
        query = f"SELECT {key_text(self._table)} FROM ({rows}) WHERE {ROW_ID} = {row_id}"
        return str(self._cursor.run(query)[0][0])

    @contextmanager
    def diagnosing(self) -> Iterator[None]:
        """Trace an error in the `with` block to a damaged file, if one is the cause."""
        try:
            yield
        except DatabaseError as error:
            self._lake.diagnose(error, self._selected)

    @property
    def _all_columns(self) -> Sequence[Column]:
        return self._table.stored_columns

    @cached_property
    def _condition(self) -> PruningCondition | None:
        """A pruning condition that holds for every row which has one of the new keys."""
        new, columns = self._new, self._table.primary_key_columns
        if isinstance(new, Cube):
            return all_of(
                InRanges.from_stats(column.id, new.column_stats[column.id]) for column in columns
            )
        return all_of(self._within(column, new.rows[str(column.id)]) for column in columns)

    def _select(self, first_row: int = 0) -> list[RowGroupSelection]:
        """Return the blocks that may have a new key, in the cubes with ids from `first_row`."""
        cubes = (
            self._table_data.own_cubes.tail(first_row) if first_row else self._table_data.own_cubes
        )
        self._selected = select_blocks(cubes, self._condition, self._lake.manifest)
        if self._summaries:
            cache = self._lake.primary_key_cache
            files = (f for each in self._selected for f in each.files())
            unread = sum(f.rows * _KEY_BYTES + FILE_COST for f in files if not cache.has(f))
            if unread and (pruner := self._pruner):
                self._selected = pruner.prune(self._selected, budget=unread)
        return self._selected

    @cached_property
    def _pruner(self) -> IndexPruner | None:
        """A pruner by summaries, to avoid reading the keys of files that have no new key."""
        columns = [each for each in self._table.primary_key_columns if can_be_summarized(each.type)]
        ids = {column.id for column in columns}
        indexes = [each for each in self._summaries if {k.column_id for k in each.keys} <= ids]
        if not indexes or isinstance(self._new, Cube):
            return None
        keys = read_sort_keys(self._cursor, columns, self._new_rows(columns))
        rows = {column.id: each for column, each in zip(columns, keys, strict=True)}
        condition = Junction(False, [InList(rows), *map(InRanges.from_sort_keys, rows, keys)])
        pruner = IndexPruner(
            condition, indexes, self._table_data.summaries, self._lake.summary_reader
        )
        return pruner if pruner.has_probes else None

    def _scan(self, projection: Projection, selections: Sequence[RowGroupSelection]) -> str:
        table, table_data = self._table, self._table_data
        log = self._lake.memtables.slices(table, table_data.log, self._condition)
        lookup = Lookup.from_condition(self._condition, table, table.primary_key_columns[0])
        return self._scanner.scan(projection, table_data.deleted, selections, log, lookup)

    def _within(self, column: Column, values: pa.ChunkedArray) -> PruningCondition | None:
        if (keys := integer_keys(values, column.type)) is not None:
            return InRanges.from_sort_keys(column.id, pa.array(keys))
        if stored_type(column.type) == "UUID":
            query = f"SELECT {for_arrow_stats(column)} FROM ({self._new_rows([column])})"
            values = self._cursor.arrow(query).column(0)
        return InRanges.from_stats(column.id, stats_of(values, column.type))

    def _look_up(
        self,
        policy: MergePolicy,
        among: range,
        new: SortedKeys,
        selections: Sequence[RowGroupSelection],
    ) -> KeyMatches:
        """Find the matches by binary search in the primary key cache."""
        import pyarrow.compute as pc  # slow to import, and most programs do not need it

        next_row, batches = self._table_data.next_row, [new.rows(0, np.arange(0))]
        for keys, first_row in self._cached_keys(among, selections):
            if len(positions := keys.find(new)):
                batches.append(keys.rows(first_row, positions))
        found = pa.concat_batches(batches)
        ids, firsts = np.unique(found[ROW_ID].to_numpy(), return_index=True)
        matched = self._table_data.deleted.live(id_set(ids) & BitMap64(among))
        old = found.take(firsts[ids.searchsorted(id_array(matched))])

        # The old rows come first, and the sort is stable.
        rows = pa.concat_batches([old, new.rows(next_row)])
        by = [(KEY, "ascending"), *[(SEQUENCE, "ascending", "at_start")] * policy.by_sequence]
        rows = rows.take(pc.sort_indices(rows, by))
        keys, ids = rows[KEY], rows[ROW_ID].to_numpy()
        has_next = np.asarray(pc.equal(keys[:-1], keys[1:]), bool)
        return self._divided(
            matched, id_set((ids[:-1] if policy.keeps_last else ids[1:])[has_next])
        )

    def _cached_keys(
        self, among: range, selections: Sequence[RowGroupSelection]
    ) -> Iterator[tuple[SortedKeys, int]]:
        """Yield the keys of each file and memtable batch, with the id that offsets count from."""
        cache, cursor, table = self._lake.primary_key_cache, self._cursor, self._table
        for selection in selections:
            for file in selection.files():
                yield (
                    cache.keys_of_file(cursor, table, selection.cube, file),
                    selection.cube.first_row,
                )
        for batch in self._lake.memtables.batches(self._table_data.log):
            if batch.end_row > among.start:
                yield cache.keys_of_batch(cursor, table, batch), batch.first_row

    def _join(
        self, policy: MergePolicy, among: range, selections: Sequence[RowGroupSelection]
    ) -> KeyMatches:
        """Find the matches in DuckDB, by ranking the old and new rows of each key."""
        table, next_row = self._table, self._table_data.next_row
        sequence = [table.sequence_column] if table.sequence_column and policy.by_sequence else []
        columns = [*table.primary_key_columns, *sequence]
        rows = self._new_rows(columns)
        if selections or self._table_data.log:
            within = f"{ROW_ID} >= {among.start} AND {ROW_ID} < {among.stop}"
            rows = f"{self._old_rows(columns, selections)} WHERE {within} UNION ALL {rows}"
        direction = "DESC NULLS LAST" if policy.keeps_last else "ASC NULLS FIRST"
        order = ", ".join(f"{each} {direction}" for each in (*key_values(sequence), ROW_ID))
        window = f"PARTITION BY {', '.join(key_values(table.primary_key_columns))} ORDER BY {order}"
        ranked = f"SELECT {ROW_ID}, row_number() OVER ({window}) > 1 AS loses FROM ({rows})"
        matched, losers = BitMap64(), BitMap64()
        for batch in self._cursor.batches(f"FROM ({ranked}) WHERE loses OR {ROW_ID} < {next_row}"):
            ids = batch[ROW_ID].to_numpy()
            matched |= id_set(ids[ids < next_row])
            losers |= id_set(ids[np.asarray(batch["loses"], bool)])
        return self._divided(matched, losers)

    def _divided(self, matched: BitMap64, losers: BitMap64) -> KeyMatches:
        """Divide the ids of all losers into superseded old rows and discarded new ones."""
        return KeyMatches(
            matched, losers & matched, (losers - matched).shift(-self._table_data.next_row)
        )

    def _lone_old_row(self, columns: Sequence[Column]) -> str | None:
        """Like `_old_rows`, if a direct lookup finds one."""
        if not (matches := self.find_lone_key(self._all_columns)):
            return None
        from skipstone.table.direct.rows import stored_rows

        rows = stored_rows(matches, self._all_columns)
        return self._scanner.in_memory(Projection.stored(columns), rows)

    def _old_rows(self, columns: Sequence[Column], selections: Sequence[RowGroupSelection]) -> str:
        """Return a query of the live rows that have a new key."""
        table, rows = self._table, self._scan(Projection.stored(columns), selections)
        new_keys = self._new_rows(table.primary_key_columns)
        return f"SELECT * FROM ({rows}) SEMI {_join_on_key(table, new_keys)}"

    def _new_rows(self, columns: Sequence[Column], deleted: DeletedRows | None = None) -> str:
        """Return a query of the new rows, with ids that follow the table's."""
        new, first, deleted = self._new, self._table_data.next_row, deleted or DeletedRows()
        if isinstance(new, MemtableBatch):
            return self._scanner.scan(
                Projection.stored(columns), deleted, [], [MemtableBatch(first, new.rows).whole]
            )
        cube = replace(new, first_row=first, end_row=first + new.rows)
        selections = select_blocks(CubeSet([cube]), None, lambda _: self._lake.manifest(new))
        return self._scanner.scan(Projection.stored(columns), deleted, selections)


def with_hidden_column(
    lake: Lake, scanner: Scanner, table: Table, table_data: TableData, rows: str
) -> str:
    """Return the query `rows`, with each row's hidden column taken from the live row of its key.

    The hidden column says how old each of a merged row's values is: see `merge_sql.py`.
    """
    assert table.hidden_column
    columns = Projection.stored([*table.primary_key_columns, table.hidden_column])
    selections = select_blocks(table_data.own_cubes, None, lake.manifest)
    old = scanner.scan(
        columns, table_data.deleted, selections, lake.memtables.slices(table, table_data.log)
    )
    items = f'"the rows".* EXCLUDE ({SEQUENCES}), "the keys".{SEQUENCES}'
    return f'SELECT {items} FROM ({rows}) AS "the rows" {_join_on_key(table, old, SEQUENCES)}'


def _join_on_key(table: Table, rows: str, *columns: str) -> str:
    """Return a JOIN clause on the primary key, whose right side also offers these columns."""
    keys = {
        f'"{_OWN_NAME} {i}"': key for i, key in enumerate(key_values(table.primary_key_columns))
    }
    items = ", ".join([*(f"{key} AS {name}" for name, key in keys.items()), *columns])
    same = " AND ".join(f'{key} = "the keys".{name}' for name, key in keys.items())
    return f'JOIN (SELECT {items} FROM ({rows})) AS "the keys" ON {same}'
