"""Finds the query blocks of a text, and marks those that a materialized view may replace.

A query block is a SELECT that only joins, filters and groups tables of the lake. The text is a
statement's query, or a view's. A mark is a pair of markers in the text's template (the text with
holes, which each execution fills). It is set only around a span that parses to the very same
SELECT.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from skipstone.common.identifiers import Name, fold_case
from skipstone.model.schema.definitions import View
from skipstone.model.state.snapshot import Definitions
from skipstone.plan.analysis.query_block_builder import (
    OTHER_SOURCE,
    NotAQueryBlockError,
    QueryBlockBuilder,
)
from skipstone.plan.analysis.query_blocks import QueryBlock
from skipstone.plan.analysis.sql_template import SqlTemplate
from skipstone.plan.expr.expressions import ExprBuilder
from skipstone.plan.expr.parameterize import Node, SourceText
from skipstone.sql.lexer.tokenizer import Token, tokenize

_SET_OPERATIONS = frozenset({"UNION", "EXCEPT", "INTERSECT"})
_MODIFIERS = frozenset({"ORDER", "LIMIT", "OFFSET", "FETCH"})
_CONTEXT_KEYS = (
    "query_location",
    "query_location_length",
    "identifier",
    "cte_map",
    "named_param_map",
)


@dataclass
class QueryBlocks:
    """The query blocks of one statement, its views included.

    Attributes:
        marks: Whether their texts are marked in the template. If not, none can be replaced.
        found: The query blocks, inner ones first.
        obstacles: Why other SELECTs are not query blocks. A view's whole query is listed under the
            view's id, and the first of the rest under "". A specific reason replaces
            `OTHER_SOURCE`.
    """

    definitions: Definitions
    marks: bool = True
    found: list[QueryBlock] = field(default_factory=list)
    obstacles: dict[str, str] = field(default_factory=dict)


def _views_for(definitions: Definitions, query_block: QueryBlock) -> list[View]:
    """Return the materialized views that may serve the query block, by their dependencies alone.

    Such a view reads all the query block's columns in the tables that they share, and no column of
    another table. The other views then need no analysis. Of a table that is joined several times,
    only the first occurrence counts.
    """
    wanted = {
        (fold_case(table.schema), fold_case(table.name)): {
            fold_case(column.name)
            for column in query_block.columns
            if column.occurrence == table.id
        }
        for table in query_block.tables.values()
    }

    def may_serve(view: View) -> bool:
        return all(
            wanted[key] <= {*dependency.columns} if key in wanted else not dependency.columns
            for dependency in view.dependencies
            for key in [(dependency.schema, dependency.name)]
        )

    views = {
        view.id: view for each in query_block.tables.values() for view in definitions.views_of(each)
    }
    return [view for view in views.values() if may_serve(view)]


class QueryBlockFinder:
    """Finds the query blocks of one text, as the analyzer reaches each SELECT.

    Attributes:
        sources: The query block of each item of FROM and of each subquery, or None, by the `id` of
            its node. The analyzer must fill in those of a SELECT before it calls `find`.
    """

    def __init__(
        self,
        query_blocks: QueryBlocks,
        template: SqlTemplate,
        source: SourceText,
        parse: Callable[[str], Node | None],
        exprs: ExprBuilder,
        unqualified: Callable[[Name], Name],
    ) -> None:
        self.sources: dict[int, QueryBlock | None] = {}
        self._query_blocks = query_blocks
        self._template = template
        self._source = source
        self._parse = parse
        self._new_builder = partial(
            QueryBlockBuilder, exprs, source, unqualified, self.sources, template.subquery
        )

    def find(
        self, select: Node, view: View | None, may_change: bool, use: str
    ) -> QueryBlock | None:
        """Record and return the SELECT's query block, or record why it is none.

        Args:
            view: The view whose whole query the SELECT is, if any.
            may_change: Whether the SELECT's text may be replaced.
            use: As for `QueryBlockBuilder`.
        """
        try:
            query_block = self._new_builder(use).read(select)
        except NotAQueryBlockError as why:
            obstacles, owner = self._query_blocks.obstacles, view.id if view else ""
            if obstacles.get(owner, OTHER_SOURCE) == OTHER_SOURCE:  # the vaguest reason gives way
                obstacles[owner] = str(why)
            return None
        query_block.view_id = view.id if view else ""
        self._query_blocks.found.append(query_block)
        query_block.views = _views_for(self._query_blocks.definitions, query_block)
        if self._query_blocks.marks and may_change and query_block.views:
            spans = (span for span in self._spans(select) if self._is_at(select, span))
            if span := next(spans, None):
                query_block.text = self._template.mark(span, select, query_block)
        return query_block

    def _spans(self, select: Node) -> Iterator[tuple[int, int]]:
        """Yield guesses at the SELECT's span in the text.

        The tree has no position for a SELECT, so it is looked for around its first table.
        """
        first = select["from_table"]
        while first["type"] == "JOIN":
            first = first["left"]
        tokens, table_span = list(tokenize(self._source.text)), self._source.span(first)
        depth, starts = 0, []
        for at in reversed(
            range(sum(token.start < table_span[0] for token in tokens) if table_span else 0)
        ):
            keyword = tokens[at].keyword
            depth = max(0, depth + (keyword == ")") - (keyword == "("))
            if not depth and keyword in ("SELECT", "FROM"):
                starts.append(at)
                if keyword == "SELECT":
                    break
        stops = _SET_OPERATIONS if "modifiers" in select else _SET_OPERATIONS | _MODIFIERS
        for at in (*starts[-1:], *starts[:1]):
            yield tokens[at].start, _end_of(tokens[at:], stops)

    def _is_at(self, select: Node, span: tuple[int, int]) -> bool:
        """Whether the text in the span parses to this very SELECT."""
        found = self._parse(self._source.text[slice(*span)])
        return found is not None and _without_context(found) == _without_context(select)


def _end_of(tokens: list[Token], stops: frozenset[str]) -> int:
    """Return where the query that starts with these tokens ends."""
    depth, end = 0, 0
    for token in tokens:
        depth += (token.keyword == "(") - (token.keyword == ")")
        if depth < 0 or (not depth and token.keyword in stops) or token.keyword == ";":
            break
        end = token.end
    return end


def _without_context(value: Any) -> Any:
    """Return a syntax tree without the keys that depend on the text around it."""
    if isinstance(value, dict):
        return {
            key: _without_context(each) for key, each in value.items() if key not in _CONTEXT_KEYS
        }
    return list(map(_without_context, value)) if isinstance(value, list) else value
