"""Snapshots: the whole state of a lake at one version.

A snapshot never changes, so a transaction is isolated simply by keeping its own. Applying a change
makes a new snapshot, which shares with the old one whatever the change did not touch.

A `Snapshot` holds the `Definitions` of all schemas, tables, views and indexes, and a `TableData`
for each table: the records of its cubes, log, deleted rows and summaries. A materialized view's
rows are in a hidden *backing table*, which has the view's id.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from skipstone.common.identifiers import DEFAULT_SCHEMA, REGISTERED_PREFIX, fold_case
from skipstone.errors import ConflictError
from skipstone.model.schema.constraints import Constraint, ConstraintKind
from skipstone.model.schema.definitions import (
    DefinerView,
    Definition,
    Index,
    IndexTable,
    Relation,
    Schema,
    Table,
    View,
)
from skipstone.model.schema.hive_index_tables import index_table
from skipstone.model.schema.schema_objects import ObjectKind, SchemaObject
from skipstone.model.state.change import Change, DataEntry, MetadataEntry, entry_key, folder_of
from skipstone.model.state.cube import Cube, CubeSet
from skipstone.model.state.deletion_vectors import DeletedRows, DeletionVector
from skipstone.model.state.layout import Layout
from skipstone.model.state.matview_state import Lag, RefreshState, TableState
from skipstone.model.state.summary import Summary
from skipstone.model.state.wal import Log, WalEntry

_NO_CUBES = CubeSet()


class Definitions:
    """All definitions at one version, indexed for lookup.

    Later snapshots share this object until a definition changes, so its identity can key a cache.

    Args:
        unlisted: Materialized views that queries may be rewritten to use, but cannot name.

    Attributes:
        schemas: By case-folded name. The default schema is always there.
        relations: The tables, views and index tables, by case-folded schema and name.
        objects: The sequences, types and macros, by kind and by case-folded schema and name.
        materialized: The materialized views, including the unlisted ones.
        index_tables: The tables through which Hive's form of a summary index is queried.
        external: The external tables.
    """

    def __init__(
        self, definitions: Iterable[Definition] = (), unlisted: Iterable[View] = ()
    ) -> None:
        self.by_id = {definition.id: definition for definition in definitions}
        self.schemas = {DEFAULT_SCHEMA: Schema("", DEFAULT_SCHEMA)}
        self.relations: dict[tuple[str, str], Relation] = {}
        self.objects: dict[tuple[ObjectKind, str, str], SchemaObject] = {}
        self.tables: list[Table] = []
        self.materialized = list(unlisted)
        self._indexes: dict[str, list[Index]] = defaultdict(list)
        self._layouts: dict[str, tuple[Layout, ...]] = {}
        self._summaries: dict[str, tuple[Layout, ...]] = {}
        for definition in self.by_id.values():
            if isinstance(definition, Schema):
                self.schemas[fold_case(definition.name)] = definition
            elif isinstance(definition, Index):
                self._indexes[definition.table_id].append(definition)
            elif isinstance(definition, SchemaObject):
                key = definition.kind, fold_case(definition.schema), fold_case(definition.name)
                self.objects[key] = definition
            else:
                name = fold_case(definition.schema), fold_case(definition.name)
                self.relations[name] = definition
                if not isinstance(definition, View):
                    self.tables.append(definition)
                elif definition.materialization:
                    self.materialized.append(definition)
        self.index_tables: list[IndexTable] = []
        for table in self.tables:
            for shown in filter(None, (index_table(table, each) for each in self.indexes(table))):
                name = fold_case(shown.schema), fold_case(shown.name)
                if self.relations.setdefault(name, shown) is shown:
                    self.index_tables.append(shown)
        self.external = [table for table in self.tables if table.external]
        self.relation_names = frozenset(name for _, name in self.relations)

    @cached_property
    def mentions_s3(self) -> bool:
        """Whether the location of an external table, or the SQL of a view, has an S3 URL."""
        texts = [
            path for table in self.tables if table.external for path in table.external.data_paths
        ]
        texts += (each.sql for each in self.by_id.values() if isinstance(each, View | SchemaObject))
        return any("s3://" in text for text in texts)

    @cached_property
    def has_sequences(self) -> bool:
        """Whether there is a sequence, or a default that draws from one which is gone."""
        columns = (column for table in self.tables for column in table.columns)
        return any(each.progression for each in self.objects.values()) or any(
            REGISTERED_PREFIX in (each.default or "") for each in columns
        )

    @cached_property
    def macros(self) -> list[SchemaObject]:
        kinds = ObjectKind.MACRO, ObjectKind.TABLE_MACRO
        return [each for each in self.objects.values() if each.kind in kinds]

    @cached_property
    def object_names(self) -> frozenset[str]:
        """The case-folded names of the sequences, types and macros."""
        return frozenset(name for _, _, name in self.objects)

    @cached_property
    def foreign_keys(self) -> list[tuple[Table, Constraint]]:
        """Each foreign key, enforced or not, with the table that has it."""
        return [
            (table, each)
            for table in self.tables
            for each in table.constraints
            if each.kind is ConstraintKind.FOREIGN_KEY
        ]

    @cached_property
    def constrained_tables(self) -> list[Table]:
        """The tables that have a constraint or a unique index."""
        return [
            table
            for table in self.tables
            if table.constraints or any(each.is_unique for each in self.indexes(table))
        ]

    def unique_keys(self, table: Table) -> list[tuple[int, ...]]:
        """Return the column ids of the primary key, and of what else keeps plain columns unique."""
        keys = [table.primary_key.column_ids] if table.primary_key else []
        keys += (each.column_ids for each in table.enforced(ConstraintKind.UNIQUE))
        indexes = (e for e in self.indexes(table) if e.is_unique and not e.expression_keys)
        return keys + [tuple(key.column_id for key in each.keys) for each in indexes]

    @cached_property
    def definer_views(self) -> list[DefinerView]:
        return [each for each in self.by_id.values() if isinstance(each, DefinerView)]

    def table(self, table_id: str) -> Table | None:
        """Return the table with this id. For a materialized view, return its backing table."""
        found = self.by_id.get(table_id)
        if isinstance(found, View):
            return found.backing_table
        return found if isinstance(found, Table) else None

    def views_of(self, table: Relation) -> Sequence[View]:
        """Return the materialized views that depend on this table or view."""
        return self._views_by_dependency.get((fold_case(table.schema), fold_case(table.name)), ())

    @cached_property
    def _views_by_dependency(self) -> Mapping[tuple[str, str], Sequence[View]]:
        found = defaultdict(list)
        for view in self.materialized:
            for dependency in view.dependencies:
                found[dependency.schema, dependency.name].append(view)
        return found

    def indexes(self, table: Relation) -> Sequence[Index]:
        return self._indexes.get(table.id, ())

    def layouts(self, table: Table) -> tuple[Layout, ...]:
        """Return the table's own layout, followed by its copies."""
        if table.id not in self._layouts:
            table = self.table(table.id) or table
            copies = (each for each in self.index_layouts(table) if each.is_copy)
            self._layouts[table.id] = (Layout.from_table(table), *copies)
        return self._layouts[table.id]

    def summaries(self, table: Table) -> tuple[Layout, ...]:
        """Return the table's summary indexes."""
        if table.id not in self._summaries:
            found = (each for each in self.index_layouts(table) if each.is_summary)
            self._summaries[table.id] = tuple(found)
        return self._summaries[table.id]

    def index_layouts(self, table: Table) -> list[Layout]:
        """Return the table's copies and summary indexes, in the order of their creation."""
        table = self.table(table.id) or table
        return [Layout.from_index(table, index) for index in self.indexes(table)]


@dataclass(frozen=True, eq=False)
class TableData:
    """The stored data of one table at one version.

    The table's rows are those in its own cubes and in its log, less the deleted ones. Copies and
    summaries only make them faster to find.

    Attributes:
        layouts: The cubes of each layout, by the layout's id.
        summaries: The summaries, by the id of their index and then by the id of their cube.
        refresh_state: For the backing table of a materialized view, the point in the history of the
            view's tables that its rows reflect. Otherwise None.
        later_rows: How many of the last row ids belong to later versions, and count as deleted. An
            old version has such ids if it is read through a checkpoint (see undo.py).
    """

    table_id: str
    log: Log = field(default_factory=Log)
    deleted: DeletedRows = field(default_factory=DeletedRows)
    layouts: Mapping[str, CubeSet] = field(default_factory=dict)
    summaries: Mapping[str, Mapping[str, Summary]] = field(default_factory=dict)
    refresh_state: RefreshState | None = None
    later_rows: int = 0

    def cubes(self, layout_id: str) -> CubeSet:
        return self.layouts.get(layout_id, _NO_CUBES)

    @property
    def own_cubes(self) -> CubeSet:
        """The cubes of the table's own layout."""
        return self.cubes(self.table_id)

    @cached_property
    def cubes_before_log(self) -> CubeSet:
        """The table's own cubes that come before the log's first row. Their ids have no gap.

        A large write can put a cube after rows that are still in the log. That cube is left out
        until the log has been flushed.
        """
        if self.log and self.own_cubes.end_row > (first := self.log[0].first_row):
            return CubeSet(cube for cube in self.own_cubes.cubes if cube.end_row <= first)
        return self.own_cubes

    def mergeable_cubes(self, layout_id: str) -> CubeSet:
        """Return the layout's cubes that can be merged with their neighbours."""
        return self.cubes_before_log if layout_id == self.table_id else self.cubes(layout_id)

    @cached_property
    def next_row(self) -> int:
        """The id that the next row will get."""
        return max(self.own_cubes.end_row, self.log.end_row)

    @property
    def live_rows(self) -> int:
        return self.next_row - self.deleted.count

    def entries(self) -> list[DataEntry]:
        """Return all the metadata entries that make up this data."""
        cubes = (cube for each in self.layouts.values() for cube in each.cubes)
        summaries = (summary for each in self.summaries.values() for summary in each.values())
        refresh_state = [self.refresh_state] if self.refresh_state else []
        return [*cubes, *self.log.entries(), *self.deleted.vectors, *summaries, *refresh_state]

    def entries_of_index(self, index_id: str) -> list[Cube | Summary]:
        """Return the cubes of a copy, or the summaries of a summary index."""
        return [*self.cubes(index_id).cubes, *self.summaries.get(index_id, {}).values()]

    def summaries_of(self, cubes: Iterable[Cube]) -> list[Summary]:
        """Return the summaries that any index has for these cubes."""
        return [each[c.id] for c in cubes for each in self.summaries.values() if c.id in each]

    def after(self, add: Sequence[MetadataEntry], remove: Sequence[MetadataEntry]) -> TableData:
        """Return the data with some of the table's entries removed, and others added."""
        if len(add) == 1 and isinstance(add[0], WalEntry) and not remove:  # most small writes
            log = self.log.appended(add[0])
            return TableData(
                self.table_id, log, self.deleted, self.layouts, self.summaries, self.refresh_state
            )
        removed = set(map(entry_key, remove))
        log, deleted, layouts = self.log, self.deleted, self.layouts
        logged = [entry for entry in add if isinstance(entry, WalEntry)]
        if len(logged) > 1 or any(isinstance(entry, WalEntry) for entry in remove):
            log = Log(
                [*(each for each in log.entries() if entry_key(each) not in removed), *logged]
            )
        elif logged:
            log = log.appended(logged[0])
        if any(isinstance(entry, DeletionVector) for entry in (*add, *remove)):
            kept = (each for each in deleted.vectors if entry_key(each) not in removed)
            deleted = DeletedRows(
                [*kept, *(entry for entry in add if isinstance(entry, DeletionVector))]
            )
        for id_ in {entry.layout_id for entry in (*add, *remove) if isinstance(entry, Cube)}:
            cubes = [cube for cube in self.cubes(id_).cubes if entry_key(cube) not in removed]
            cubes += (entry for entry in add if isinstance(entry, Cube) and entry.layout_id == id_)
            layouts = {**layouts, id_: CubeSet(cubes)}
        summaries = self.summaries
        for id_ in {entry.index_id for entry in (*add, *remove) if isinstance(entry, Summary)}:
            found = [
                each for each in summaries.get(id_, {}).values() if entry_key(each) not in removed
            ]
            found += (
                entry for entry in add if isinstance(entry, Summary) and entry.index_id == id_
            )
            summaries = {**summaries, id_: {each.cube_id: each for each in found}}
        state = self.refresh_state
        state = state if state and entry_key(state) not in removed else None
        state = next((entry for entry in add if isinstance(entry, RefreshState)), state)
        return TableData(self.table_id, log, deleted, layouts, summaries, state)


@dataclass(frozen=True)
class Snapshot:
    """An immutable, consistent view of the lake at one version: its definitions and their data.

    Attributes:
        lineage: A token that all snapshots of one unbroken history share. A catalog that has been
            restored, or has failed over, may use a version number again. So version numbers can be
            compared only within a lineage.
    """

    version: int = 0
    definitions: Definitions = field(default_factory=Definitions)
    _table_data: Mapping[str, TableData] = field(default_factory=dict)
    lineage: object = field(default_factory=object, compare=False)

    def table_data(self, table: Relation) -> TableData:
        return self._table_data.get(table.id) or TableData(table.id)

    def entries_of(self, table: Relation) -> list[MetadataEntry]:
        """Return all metadata entries of a table or view: its definition, indexes and data."""
        return [table, *self.definitions.indexes(table), *self.table_data(table).entries()]

    def state_of(self, table: Table) -> TableState:
        table_data = self.table_data(table)
        later = table_data.later_rows
        return TableState(
            table.id,
            table.generation,
            table_data.next_row - later,
            table_data.deleted.count - later,
        )

    def entries_of_index(self, index: Index) -> list[MetadataEntry]:
        """Return an index's definition, and its cubes or summaries."""
        table = self.definitions.table(index.table_id)
        return [index, *(self.table_data(table).entries_of_index(index.id) if table else ())]

    def folder_ids(self) -> set[str]:
        """Return the ids of all the folders that this version has files in."""
        entries = (entry for each in self._table_data.values() for entry in each.entries())
        return set(filter(None, map(folder_of, entries)))

    def lags(self, view: View) -> list[Lag] | None:
        """Return how far a materialized view is behind each of its tables.

        Return None if the view cannot be brought up to date incrementally: it has no refresh state,
        or one of its tables is gone or has had all its rows replaced.
        """
        refresh_state, lags = self.table_data(view).refresh_state, []
        if refresh_state is None:
            return None
        for table_id, generation, next_row, deleted in refresh_state.states:
            table = self.definitions.table(table_id)
            if table is None or table.generation != generation:
                return None
            now = self.table_data(table)
            lags.append(Lag(now.next_row - next_row, now.deleted.count - deleted, now.live_rows))
        return lags

    def check_ancestor_of(self, latest: Snapshot) -> None:
        """Raise ConflictError unless `latest` continues the history of this snapshot."""
        if latest.lineage is not self.lineage:
            raise ConflictError(
                f"The catalog no longer has version {self.version}, at which this transaction "
                "began: it has failed over or been restored, or that was over two days ago."
            )

    def at(self, version: int) -> Snapshot:
        """Return the same contents under another version number, such as a commit assigns."""
        return Snapshot(version, self.definitions, self._table_data, self.lineage)

    def after(self, change: Change, version: int) -> Snapshot:
        """Return the snapshot that results from the change, numbered `version`."""
        by_table: dict[str | None, tuple[list[MetadataEntry], list[MetadataEntry]]] = defaultdict(
            lambda: ([], [])
        )
        for side, entries in enumerate((change.add, change.remove)):
            for entry in entries:
                table_id = entry.table_id if isinstance(entry, DataEntry) else None
                by_table[table_id][side].append(entry)
        definitions, table_data = self.definitions, dict(self._table_data)
        for table_id, (add, remove) in by_table.items():
            if table_id is None:
                definitions = _redefined(definitions, add, remove)
            else:
                old = table_data.get(table_id) or TableData(table_id)
                table_data[table_id] = old.after(add, remove)
        return Snapshot(version, definitions, table_data, self.lineage)


def _redefined(
    old: Definitions, add: Sequence[MetadataEntry], remove: Sequence[MetadataEntry]
) -> Definitions:
    """Return the definitions after a change. An altered one keeps its place in the order."""
    removed = set(map(entry_key, remove)) - set(map(entry_key, add))
    kept = (each for each in old.by_id.values() if each.id not in removed)
    return Definitions([*kept, *(entry for entry in add if isinstance(entry, Definition))])
