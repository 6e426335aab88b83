"""Resolves the names of tables, views and schemas as one connection sees them.

A temporary object hides one of the lake. A name with no schema is then looked up along the
connection's search path, and last in `main`. Letter case is ignored.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from skipstone.common.identifiers import (
    CATALOG,
    DEFAULT_SCHEMA,
    HIVE_DEFAULT,
    TEMP,
    Name,
    fold_case,
)
from skipstone.errors import ProgrammingError, did_you_mean
from skipstone.model.schema.definitions import IndexTable, Relation, Table, View
from skipstone.model.schema.schema_objects import ObjectKind, SchemaObject
from skipstone.model.state.snapshot import Definitions


@dataclass(frozen=True)
class TempObjects:
    """The temporary tables, views and macros of one connection, by case-folded name.

    The objects themselves live in the connection's DuckDB, and end with the connection. An instance
    is false if the connection has no such object and no variable.

    Attributes:
        relations: The names of the temporary tables and views.
        indexes: The table of each index on a temporary table.
        has_variables: Whether any variable has been set with SET VARIABLE.
        clock_functions: The functions, such as `now`, by which the column defaults of the temporary
            tables may read the time.
    """

    relations: frozenset[str] = frozenset()
    views: Mapping[str, View] = field(default_factory=dict)
    indexes: Mapping[str, str] = field(default_factory=dict)
    macros: frozenset[str] = frozenset()
    has_variables: bool = False
    clock_functions: frozenset[str] = frozenset()

    @property
    def names(self) -> frozenset[str]:
        return self.relations | self.macros

    def __bool__(self) -> bool:
        return bool(self.names or self.has_variables)


@dataclass(frozen=True, eq=False)
class Namespace:
    """The names that one connection can use.

    They are looked up as in DuckDB: among temporary objects, then along the search path, and then
    in the schema `main`.
    """

    definitions: Definitions
    search_path: tuple[str, ...] = ()
    temp_objects: TempObjects = field(default_factory=TempObjects)

    @cached_property
    def macro_names(self) -> frozenset[str]:
        """The case-folded names of all macros, of the lake and temporary."""
        return self.temp_objects.macros | {fold_case(each.name) for each in self.definitions.macros}

    def is_temporary(self, name: Name) -> bool:
        """Whether the name refers to a temporary table or view."""
        *qualifiers, last = map(fold_case, name)
        return last in self.temp_objects.relations and qualifiers in (
            [],
            [TEMP],
            [DEFAULT_SCHEMA],
            [TEMP, DEFAULT_SCHEMA],
        )

    def find(self, name: Name) -> Relation | None:
        """Return the lake's table or view of this name, even if a temporary one hides it."""
        for schema in self._schemas(name):
            if relation := self.definitions.relations.get((schema, fold_case(name[-1]))):
                return relation
        return None

    def find_object(self, kind: ObjectKind, name: Name) -> SchemaObject | None:
        """Return the lake's sequence, type or macro of this name."""
        keys = ((kind, schema, fold_case(name[-1])) for schema in self._schemas(name))
        return next(filter(None, map(self.definitions.objects.get, keys)), None)

    def object(self, kind: ObjectKind, name: Name) -> SchemaObject:
        """Like `find_object`, but raise if there is none."""
        if (found := self.find_object(kind, name)) is None:
            others = (each.name for each in self.definitions.objects.values() if each.kind is kind)
            hint = did_you_mean(name[-1], others)
            raise ProgrammingError(
                f'{kind.noun.capitalize()} "{".".join(name)}" does not exist.{hint}'
            )
        return found

    def table(self, name: Name) -> Table:
        """Return the lake's table of this name, or raise an error that says what it is instead."""
        shown = ".".join(name)
        if self.is_temporary(name):
            raise ProgrammingError(f'"{shown}" is temporary; this needs a table of the lake.')
        relation = self.find(name)
        if isinstance(relation, View):
            raise ProgrammingError(f'"{shown}" is a view; this needs a table.')
        check_not_index_table(relation)
        if relation is None:
            hint = did_you_mean(name[-1], (table.name for table in self.definitions.tables))
            raise ProgrammingError(f'Table "{shown}" does not exist.{hint}')
        return relation

    def schema_for_new(self, name: Name) -> str:
        """Return the name of the schema in which an object of this name would be created."""
        schemas = self.definitions.schemas
        if found := [schemas[each] for each in self._schemas(name) if each in schemas]:
            return found[0].name
        shown = ".".join(name[:-1])
        hint = did_you_mean(shown, (schema.name for schema in schemas.values()))
        raise ProgrammingError(f'Schema "{shown}" does not exist.{hint}')

    def _schemas(self, name: Name) -> tuple[str, ...]:
        """Return the case-folded names of the schemas to search for the name, in order."""
        qualifiers = tuple(map(fold_case, name[:-1]))
        if qualifiers[:1] == (CATALOG,):
            qualifiers = qualifiers[1:]
        if not qualifiers:
            return (*self.search_path, DEFAULT_SCHEMA)
        if qualifiers == (HIVE_DEFAULT,):
            return (DEFAULT_SCHEMA,)
        return qualifiers if len(qualifiers) == 1 else ()


def is_index_table(relation: Relation) -> bool:
    """Whether the relation is the table through which Hive's form of an index is queried."""
    return (
        relation.index is not None
        if isinstance(relation, View)
        else isinstance(relation, IndexTable)
    )


def check_not_index_table(relation: Relation | None) -> None:
    """Raise ProgrammingError for an index's table, which cannot be changed directly."""
    if relation and is_index_table(relation):
        raise ProgrammingError(
            f'"{relation.name}" is the table of an index. It can only be queried, and goes with '
            "DROP INDEX."
        )
