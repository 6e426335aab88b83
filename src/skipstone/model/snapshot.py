"""The lake at one version, and the change that leads to the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from skipstone.model.cube import Cube, CubeSet
from skipstone.model.definitions import Definition, Index, Relation, Schema, Table, View
from skipstone.model.layout import Layout
from skipstone.model.names import DEFAULT_SCHEMA, fold

_NO_CUBES = CubeSet()


@dataclass(frozen=True)
class Change:
    """What one commit does. `manifests` holds, by cube id, those small enough for the catalog."""

    operation: str = ""
    table_id: str | None = None
    rows_added: int = 0
    define: Sequence[Definition] = ()
    undefine: Sequence[str] = ()
    add_cubes: Sequence[Cube] = ()
    remove_cubes: Sequence[Cube] = ()
    manifests: Mapping[str, bytes] = field(default_factory=dict)


class Definitions:
    """All definitions at one version. Later versions share this object until one changes."""

    def __init__(self, definitions: Iterable[Definition] = ()) -> None:
        self.by_id = {definition.id: definition for definition in definitions}
        self.schemas = {DEFAULT_SCHEMA: Schema("", DEFAULT_SCHEMA)}
        self.relations: dict[tuple[str, str], Relation] = {}
        self.tables: list[Table] = []
        self._indexes: dict[str, list[Index]] = defaultdict(list)
        self._layouts: dict[str, tuple[Layout, ...]] = {}
        for definition in self.by_id.values():
            if isinstance(definition, Schema):
                self.schemas[fold(definition.name)] = definition
            elif isinstance(definition, Index):
                self._indexes[definition.table_id].append(definition)
            else:
                self.relations[fold(definition.schema), fold(definition.name)] = definition
                if not isinstance(definition, View):
                    self.tables.append(definition)
        self.relation_names = frozenset(name for _, name in self.relations)

    def indexes(self, table: Table) -> Sequence[Index]:
        return self._indexes.get(table.id, ())

    def layouts(self, table: Table) -> tuple[Layout, ...]:
        """The table's own layout, then its copies."""
        if table.id not in self._layouts:
            copies = (Layout.of_index(table, index) for index in self.indexes(table))
            self._layouts[table.id] = (Layout.of_table(table), *copies)
        return self._layouts[table.id]


@dataclass(frozen=True)
class Snapshot:
    version: int = 0
    definitions: Definitions = field(default_factory=Definitions)
    _cubes: Mapping[str, CubeSet] = field(default_factory=dict)

    def cubes(self, layout_id: str) -> CubeSet:
        return self._cubes.get(layout_id, _NO_CUBES)

    def after(self, change: Change, version: int) -> Snapshot:
        definitions = self.definitions
        if change.define or change.undefine:
            gone = set(change.undefine)
            kept = (each for each in definitions.by_id.values() if each.id not in gone)
            definitions = Definitions([*kept, *change.define])
        removed = {cube.id for cube in change.remove_cubes}
        changed = {
            layout_id: [cube for cube in self.cubes(layout_id).cubes if cube.id not in removed]
            for layout_id in {cube.layout_id for cube in (*change.add_cubes, *change.remove_cubes)}
        }
        for cube in change.add_cubes:
            changed[cube.layout_id].append(cube)
        cubes = {**self._cubes, **{id_: CubeSet(each) for id_, each in changed.items()}}
        return replace(self, version=version, definitions=definitions, _cubes=cubes)
