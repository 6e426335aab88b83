"""The lake at one version."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from skipstone.model.change import Change, Content, Part, key_of
from skipstone.model.cube import Cube, CubeSet
from skipstone.model.deaths import DeadSet, Deaths
from skipstone.model.definitions import Definition, Index, IndexTable, Relation, Schema, Table, View
from skipstone.model.index_tables import index_table
from skipstone.model.layout import Layout
from skipstone.model.log import Entry, Log
from skipstone.model.names import DEFAULT_SCHEMA, fold
from skipstone.model.summary import Summary

_NO_CUBES = CubeSet()


class Definitions:
    """All definitions at one version. Later versions share this object until one changes."""

    def __init__(self, definitions: Iterable[Definition] = ()) -> None:
        self.by_id = {definition.id: definition for definition in definitions}
        self.schemas = {DEFAULT_SCHEMA: Schema("", DEFAULT_SCHEMA)}
        self.relations: dict[tuple[str, str], Relation] = {}
        self.tables: list[Table] = []
        self._indexes: dict[str, list[Index]] = defaultdict(list)
        self._layouts: dict[str, tuple[Layout, ...]] = {}
        self._summaries: dict[str, tuple[Layout, ...]] = {}
        for definition in self.by_id.values():
            if isinstance(definition, Schema):
                self.schemas[fold(definition.name)] = definition
            elif isinstance(definition, Index):
                self._indexes[definition.table_id].append(definition)
            else:
                self.relations[fold(definition.schema), fold(definition.name)] = definition
                if not isinstance(definition, View):
                    self.tables.append(definition)
        self.index_tables: list[IndexTable] = []
        for table in self.tables:
            for shown in filter(None, (index_table(table, each) for each in self.indexes(table))):
                if (
                    self.relations.setdefault((fold(shown.schema), fold(shown.name)), shown)
                    is shown
                ):
                    self.index_tables.append(shown)
        self.relation_names = frozenset(name for _, name in self.relations)

    def table(self, table_id: str) -> Table | None:
        found = self.by_id.get(table_id)
        return found if isinstance(found, Table) else None

    def indexes(self, table: Table) -> Sequence[Index]:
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
class Contents:
    """A table's rows: those of its own cubes and of its log, less the dead.

    `summaries` are by the id of their index, and then by that of their cube.
    """

    table_id: str
    log: Log = field(default_factory=Log)
    dead: DeadSet = field(default_factory=DeadSet)
    layouts: Mapping[str, CubeSet] = field(default_factory=dict)
    summaries: Mapping[str, Mapping[str, Summary]] = field(default_factory=dict)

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

    @property
    def next_row(self) -> int:
        return max(self.own.end_row, self.log.end_row)

    @property
    def live_rows(self) -> int:
        return self.next_row - self.dead.count

    def parts(self) -> list[Content]:
        cubes = (cube for each in self.layouts.values() for cube in each.cubes)
        summaries = (summary for each in self.summaries.values() for summary in each.values())
        return [*cubes, *self.log.entries(), *self.dead.records, *summaries]

    def parts_of_index(self, index_id: str) -> list[Cube | Summary]:
        return [*self.cubes(index_id).cubes, *self.summaries.get(index_id, {}).values()]

    def summaries_of(self, cubes: Iterable[Cube]) -> list[Summary]:
        return [each[c.id] for c in cubes for each in self.summaries.values() if c.id in each]

    def after(self, add: Sequence[Part], remove: Sequence[Part]) -> Contents:
        gone = set(map(key_of, remove))
        log, dead, layouts = self.log, self.dead, self.layouts
        entries = [part for part in add if isinstance(part, Entry)]
        if len(entries) > 1 or any(isinstance(part, Entry) for part in remove):
            log = Log([*(each for each in log.entries() if key_of(each) not in gone), *entries])
        elif entries:
            log = log.plus(entries[0])
        if any(isinstance(part, Deaths) for part in (*add, *remove)):
            kept = (each for each in dead.records if key_of(each) not in gone)
            dead = DeadSet([*kept, *(part for part in add if isinstance(part, Deaths))])
        for id_ in {part.layout_id for part in (*add, *remove) if isinstance(part, Cube)}:
            cubes = [cube for cube in self.cubes(id_).cubes if key_of(cube) not in gone]
            cubes += (part for part in add if isinstance(part, Cube) and part.layout_id == id_)
            layouts = {**layouts, id_: CubeSet(cubes)}
        summaries = self.summaries
        for id_ in {part.index_id for part in (*add, *remove) if isinstance(part, Summary)}:
            found = [each for each in summaries.get(id_, {}).values() if key_of(each) not in gone]
            found += (part for part in add if isinstance(part, Summary) and part.index_id == id_)
            summaries = {**summaries, id_: {each.cube_id: each for each in found}}
        return Contents(self.table_id, log, dead, layouts, summaries)


@dataclass(frozen=True)
class Snapshot:
    version: int = 0
    definitions: Definitions = field(default_factory=Definitions)
    _contents: Mapping[str, Contents] = field(default_factory=dict)

    def contents(self, table: Table) -> Contents:
        return self._contents.get(table.id) or Contents(table.id)

    def parts_of(self, table: Table) -> list[Part]:
        return [table, *self.definitions.indexes(table), *self.contents(table).parts()]

    def after(self, change: Change, version: int) -> Snapshot:
        by_table: dict[str | None, tuple[list[Part], list[Part]]] = defaultdict(lambda: ([], []))
        for side, parts in enumerate((change.add, change.remove)):
            for part in parts:
                table_id = part.table_id if isinstance(part, Content) else None
                by_table[table_id][side].append(part)
        definitions, contents = self.definitions, dict(self._contents)
        for table_id, (add, remove) in by_table.items():
            if table_id is None:
                definitions = _redefined(definitions, add, remove)
            else:
                contents[table_id] = (contents.get(table_id) or Contents(table_id)).after(
                    add, remove
                )
        return Snapshot(version, definitions, contents)


def _redefined(old: Definitions, add: Sequence[Part], remove: Sequence[Part]) -> Definitions:
    """A definition that changes keeps its place in the order."""
    gone = set(map(key_of, remove)) - set(map(key_of, add))
    kept = (each for each in old.by_id.values() if each.id not in gone)
    return Definitions([*kept, *(part for part in add if isinstance(part, Definition))])
