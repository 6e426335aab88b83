"""A query's shape: all that is known of it before its literals and parameters are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from skipstone.errors import NotSupportedError
from skipstone.model.definitions import Column, Table, View
from skipstone.model.names import fold
from skipstone.model.namespace import Namespace
from skipstone.plan.analysis import Analysis, Findings, Parse
from skipstone.plan.literals import Slot, SourceText, SplitQuery
from skipstone.plan.predicates import Predicate, group, tests_in
from skipstone.plan.scopes import Reference
from skipstone.plan.template import Piece, UnclearError
from skipstone.sql.encoding import select_list
from skipstone.sql.tokens import names_in

TAKES_TABLE_NAMES = frozenset({"query", "query_table", "histogram", "histogram_values"})
"""DuckDB's functions that read a table which the syntax tree does not show."""

_USES_ANOTHER_CURSOR = "json_execute_serialized_sql"
_MAX_SKELETONS = 512
_MAX_VARIANTS = 16
_MAX_CACHED_LENGTH = 64 << 10


@dataclass(frozen=True)
class Use:
    """What one table reference needs."""

    table: Table
    columns: tuple[Column, ...]
    predicate: Predicate[Column] | None
    keeps_order: bool

    @cached_property
    def column_ids(self) -> tuple[int, ...]:
        return tuple(column.id for column in self.columns)

    @cached_property
    def select_list(self) -> str:
        return select_list(self.columns)


@dataclass
class Shape:
    """`uses` has an item for each Reference among the pieces, in order.

    If the query is `unclear` (this says why), it runs as written, and `uses` lists every table
    that it might read. `pinned` holds the literals that may not vary.
    """

    pieces: list[Piece]
    uses: list[Use] = field(default_factory=list)
    pinned: Mapping[int, str] = field(default_factory=dict)
    unclear: str = ""
    changes_names: bool = False
    is_private: bool = False
    fits_arrow: bool | None = None

    @cached_property
    def reads_clock(self) -> bool:
        tests = (test for use in self.uses for test in tests_in(use.predicate))
        return any(operand.reads_clock for test in tests for operand in test.operands)


class Shapes:
    """The shapes of recent queries, which hold for as long as the namespace does."""

    def __init__(self, namespace: Namespace, is_file: Callable[[str], bool]) -> None:
        self.namespace = namespace
        self._is_file = is_file
        self._cache: dict[tuple[object, ...], list[Shape]] = {}

    def find(self, query: SplitQuery) -> Shape | None:
        literals = query.literals
        for shape in self._cache.get(query.skeleton, ()):
            if all(literals[number] == text for number, text in shape.pinned.items()):
                return shape
        return None

    def analyse(self, query: SplitQuery, parse: Parse) -> Shape:
        shape = self._analyse(query, parse)
        varying = {piece.number for piece in shape.pieces if isinstance(piece, Slot)}
        shape.pinned = {n: text for n, text in enumerate(query.literals) if n not in varying}
        if len(query.text) <= _MAX_CACHED_LENGTH:
            if len(self._cache) >= _MAX_SKELETONS:
                self._cache = dict(list(self._cache.items())[_MAX_SKELETONS // 2 :])
            variants = self._cache.get(query.skeleton, [])
            self._cache[query.skeleton] = [shape, *variants[: _MAX_VARIANTS - 1]]
        return shape

    def unclear(self, text: str, why: str) -> Shape:
        """The shape of a statement that DuckDB runs as written."""
        return self._unclear(text, self._names(text), why)

    def _analyse(self, query: SplitQuery, parse: Parse) -> Shape:
        names = self._names(query.text)
        private = self.namespace.private
        if self._hides_tables(names):
            return self._unclear(query.text, names, "it calls a macro or names a table in a string")
        mentions_data = names & self.namespace.definitions.relation_names or names & {
            *private.views
        }
        if not mentions_data and not any(map(self._is_file, names)):
            return Shape([query.text], is_private=bool(private))
        findings = Findings(self.namespace, parse, self._is_file)
        try:
            pieces, _ = Analysis(SourceText(query.text, query), findings).run()
        except UnclearError as why:
            return self._unclear(query.text, names, str(why))
        except RecursionError:
            return self._unclear(query.text, names, "it nests too deeply")
        return Shape(
            _joined(pieces),
            [_use(piece) for piece in pieces if isinstance(piece, Reference)],
            changes_names=findings.changes_names,
            is_private=bool(private) and (not findings.reads_only_lake or "getvariable" in names),
        )

    def _unclear(self, text: str, names: set[str], why: str) -> Shape:
        tables = self.namespace.definitions.tables
        if not self._hides_tables(names):
            tables = [table for table in tables if fold(table.name) in names]
        uses = [Use(table, table.columns, None, keeps_order=True) for table in tables]
        return Shape([text], uses, unclear=why, is_private=True)

    def _hides_tables(self, names: set[str]) -> bool:
        return bool(names & TAKES_TABLE_NAMES or names & self.namespace.private.macros)

    def _names(self, text: str) -> set[str]:
        """The names in the text, and in every view that it may read."""
        names = names_in(text)
        relations = self.namespace.definitions.relations.values()
        views = [each for each in relations if isinstance(each, View)]
        views += self.namespace.private.views.values()
        while named := [view for view in views if fold(view.name) in names]:
            views = [view for view in views if fold(view.name) not in names]
            names.update(*(names_in(view.sql) for view in named))
        if _USES_ANOTHER_CURSOR in names:
            raise NotSupportedError(f"{_USES_ANOTHER_CURSOR} cannot read the lake. Use query().")
        return names


def _use(reference: Reference) -> Use:
    predicate = group(False, reference.predicates)
    return Use(reference.table, reference.columns, predicate, reference.keeps_order)


def _joined(pieces: Iterable[Piece]) -> list[Piece]:
    joined: list[Piece] = []
    for piece in pieces:
        if isinstance(piece, str) and joined and isinstance(joined[-1], str):
            joined[-1] += piece
        else:
            joined.append(piece)
    return joined
