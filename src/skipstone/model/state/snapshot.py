"""The lake at one version."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from skipstone.common.identifiers import DEFAULT_SCHEMA, fold_case
from skipstone.errors import ConflictError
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
from skipstone.model.state.change import Change, Content, MetadataEntry, key_of
from skipstone.model.state.cube import Cube, CubeSet
from skipstone.model.state.deletion_vectors import DeletedRows, DeletionVector
from skipstone.model.state.layout import Layout
from skipstone.model.state.matview_state import Lag, RefreshState, TableState
from skipstone.model.state.summary import Summary
from skipstone.model.state.wal import Log, WalEntry

_NO_CUBES = CubeSet()


class Definitions:
    """All definitions at one version. Later versions share this object until one changes.

    An `unlisted` materialized view may answer queries, but has no name.
    """

    def __init__(
        self, definitions: Iterable[Definition] = (), unlisted: Iterable[View] = ()
    ) -> None:
        self.by_id = {definition.id: definition for definition in definitions}
        self.schemas = {DEFAULT_SCHEMA: Schema("", DEFAULT_SCHEMA)}
        self.relations: dict[tuple[str, str], Relation] = {}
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
            else:
                self.relations[fold_case(definition.schema), fold_case(definition.name)] = (
                    definition
                )
                if not isinstance(definition, View):
                    self.tables.append(definition)
                elif definition.materialization:
                    self.materialized.append(definition)
        self.index_tables: list[IndexTable] = []
        for table in self.tables:
            for shown in filter(None, (index_table(table, each) for each in self.indexes(table))):
                if (
                    self.relations.setdefault(
                        (fold_case(shown.schema), fold_case(shown.name)), shown
                    )
                    is shown
                ):
                    self.index_tables.append(shown)
        self.external = [table for table in self.tables if table.external]
        self.relation_names = frozenset(name for _, name in self.relations)

    @cached_property
    def names_s3(self) -> bool:
        texts = [path for table in self.tables if table.external for path in table.external.places]
        texts += (each.sql for each in self.by_id.values() if isinstance(each, View))
        return any("s3://" in text for text in texts)

    @cached_property
    def closed_views(self) -> list[DefinerView]:
        return [each for each in self.by_id.values() if isinstance(each, DefinerView)]

    def table(self, table_id: str) -> Table | None:
        """For the id of a materialized view, its store."""
        found = self.by_id.get(table_id)
        if isinstance(found, View):
            return found.store
        return found if isinstance(found, Table) else None

    def views_of(self, table: Relation) -> Sequence[View]:
        """The materialized views that read it."""
        return self._views_by_need.get((fold_case(table.schema), fold_case(table.name)), ())

    @cached_property
    def _views_by_need(self) -> Mapping[tuple[str, str], Sequence[View]]:
        found = defaultdict(list)
        for view in self.materialized:
            for need in view.needs:
                found[need.schema, need.name].append(view)
        return found

    def indexes(self, table: Relation) -> Sequence[Index]:
        return self._indexes.get(table.id, ())

    def layouts(self, table: Table) -> tuple[Layout, ...]:
        """The table's own layout, then its copies."""
        if table.id not in self._layouts:
            table = self.table(table.id) or table
            copies = (each for each in self.index_layouts(table) if each.is_copy)
            self._layouts[table.id] = (Layout.of_table(table), *copies)
        return self._layouts[table.id]

    def summaries(self, table: Table) -> tuple[Layout, ...]:
        if table.id not in self._summaries:
            found = (each for each in self.index_layouts(table) if each.is_summary)
            self._summaries[table.id] = tuple(found)
        return self._summaries[table.id]

    def index_layouts(self, table: Table) -> list[Layout]:
        """Copies and summaries, in the order of their creation."""
        table = self.table(table.id) or table
        return [Layout.of_index(table, index) for index in self.indexes(table)]


@dataclass(frozen=True, eq=False)
class TableData:
    """A table's rows: those of its own cubes and of its log, less the dead.

    `summaries` are by the id of their index, and then by that of their cube. The store of a
    materialized view has a `coverage`.
    """

    table_id: str
    log: Log = field(default_factory=Log)
    deleted: DeletedRows = field(default_factory=DeletedRows)
    layouts: Mapping[str, CubeSet] = field(default_factory=dict)
    summaries: Mapping[str, Mapping[str, Summary]] = field(default_factory=dict)
    refresh_state: RefreshState | None = None

    def cubes(self, layout_id: str) -> CubeSet:
        return self.layouts.get(layout_id, _NO_CUBES)

    @property
    def own(self) -> CubeSet:
        return self.cubes(self.table_id)

    @cached_property
    def base(self) -> CubeSet:
        """The table's own cubes up to the first row of the log, which leave no gap."""
        if self.log and self.own.end_row > (first := self.log[0].first_row):
            return CubeSet(cube for cube in self.own.cubes if cube.end_row <= first)
        return self.own

    def settled(self, layout_id: str) -> CubeSet:
        """The layout's cubes that can be merged with their neighbours."""
        return self.base if layout_id == self.table_id else self.cubes(layout_id)

    @cached_property
    def next_row(self) -> int:
        return max(self.own.end_row, self.log.end_row)

    @property
    def live_rows(self) -> int:
        return self.next_row - self.deleted.count

    def parts(self) -> list[Content]:
        cubes = (cube for each in self.layouts.values() for cube in each.cubes)
        summaries = (summary for each in self.summaries.values() for summary in each.values())
        refresh_state = [self.refresh_state] if self.refresh_state else []
        return [*cubes, *self.log.entries(), *self.deleted.records, *summaries, *refresh_state]

    def parts_of_index(self, index_id: str) -> list[Cube | Summary]:
        return [*self.cubes(index_id).cubes, *self.summaries.get(index_id, {}).values()]

    def summaries_of(self, cubes: Iterable[Cube]) -> list[Summary]:
        return [each[c.id] for c in cubes for each in self.summaries.values() if c.id in each]

    def after(self, add: Sequence[MetadataEntry], remove: Sequence[MetadataEntry]) -> TableData:
        if len(add) == 1 and isinstance(add[0], WalEntry) and not remove:  # most small writes
            log = self.log.plus(add[0])
            return TableData(
                self.table_id, log, self.deleted, self.layouts, self.summaries, self.refresh_state
            )
        gone = set(map(key_of, remove))
        log, deleted, layouts = self.log, self.deleted, self.layouts
        entries = [part for part in add if isinstance(part, WalEntry)]
        if len(entries) > 1 or any(isinstance(part, WalEntry) for part in remove):
            log = Log([*(each for each in log.entries() if key_of(each) not in gone), *entries])
        elif entries:
            log = log.plus(entries[0])
        if any(isinstance(part, DeletionVector) for part in (*add, *remove)):
            kept = (each for each in deleted.records if key_of(each) not in gone)
            deleted = DeletedRows(
                [*kept, *(part for part in add if isinstance(part, DeletionVector))]
            )
        for id_ in {part.layout_id for part in (*add, *remove) if isinstance(part, Cube)}:
            cubes = [cube for cube in self.cubes(id_).cubes if key_of(cube) not in gone]
            cubes += (part for part in add if isinstance(part, Cube) and part.layout_id == id_)
            layouts = {**layouts, id_: CubeSet(cubes)}
        summaries = self.summaries
        for id_ in {part.index_id for part in (*add, *remove) if isinstance(part, Summary)}:
            found = [each for each in summaries.get(id_, {}).values() if key_of(each) not in gone]
            found += (part for part in add if isinstance(part, Summary) and part.index_id == id_)
            summaries = {**summaries, id_: {each.cube_id: each for each in found}}
        refresh_state = (
            self.refresh_state
            if self.refresh_state and key_of(self.refresh_state) not in gone
            else None
        )
        refresh_state = next(
            (part for part in add if isinstance(part, RefreshState)), refresh_state
        )
        return TableData(self.table_id, log, deleted, layouts, summaries, refresh_state)


@dataclass(frozen=True)
class Snapshot:
    """The lake at one version. Version numbers compare only within one `lineage`."""

    version: int = 0
    definitions: Definitions = field(default_factory=Definitions)
    _table_data: Mapping[str, TableData] = field(default_factory=dict)
    lineage: object = field(default_factory=object, compare=False)

    def table_data(self, table: Relation) -> TableData:
        return self._table_data.get(table.id) or TableData(table.id)

    def parts_of(self, table: Relation) -> list[MetadataEntry]:
        return [table, *self.definitions.indexes(table), *self.table_data(table).parts()]

    def state_of(self, table: Table) -> TableState:
        table_data = self.table_data(table)
        return TableState(table.id, table.generation, table_data.next_row, table_data.deleted.count)

    def lags(self, view: View) -> list[Lag] | None:
        """For each table of a materialized view. None unless its rows can be caught up."""
        refresh_state, lags = self.table_data(view).refresh_state, []
        for table_id, generation, next_row, deleted in (
            refresh_state.states if refresh_state else ()
        ):
            table = self.definitions.table(table_id)
            if table is None or table.generation != generation:
                return None
            now = self.table_data(table)
            lags.append(Lag(now.next_row - next_row, now.deleted.count - deleted, now.live_rows))
        return lags if refresh_state else None

    def check_ancestor_of(self, latest: Snapshot) -> None:
        if latest.lineage is not self.lineage:
            raise ConflictError(
                f"The catalog no longer has version {self.version}, at which this transaction "
                "began: it has failed over or been restored, or that was over two days ago."
            )

    def at(self, version: int) -> Snapshot:
        """The same contents under another number, as a commit gives them."""
        return Snapshot(version, self.definitions, self._table_data, self.lineage)

    def after(self, change: Change, version: int) -> Snapshot:
        by_table: dict[str | None, tuple[list[MetadataEntry], list[MetadataEntry]]] = defaultdict(
            lambda: ([], [])
        )
        for side, parts in enumerate((change.add, change.remove)):
            for part in parts:
                table_id = part.table_id if isinstance(part, Content) else None
                by_table[table_id][side].append(part)
        definitions, table_data = self.definitions, dict(self._table_data)
        for table_id, (add, remove) in by_table.items():
            if table_id is None:
                definitions = _redefined(definitions, add, remove)
            else:
                table_data[table_id] = (table_data.get(table_id) or TableData(table_id)).after(
                    add, remove
                )
        return Snapshot(version, definitions, table_data, self.lineage)


def _redefined(
    old: Definitions, add: Sequence[MetadataEntry], remove: Sequence[MetadataEntry]
) -> Definitions:
    """A definition that changes keeps its place in the order."""
    gone = set(map(key_of, remove)) - set(map(key_of, add))
    kept = (each for each in old.by_id.values() if each.id not in gone)
    return Definitions([*kept, *(part for part in add if isinstance(part, Definition))])
