"""Finds the blocks of one text, and marks those that a materialized view may replace."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from skipstone.common.identifiers import Name, fold_case
from skipstone.model.schema.definitions import View
from skipstone.model.state.snapshot import Definitions
from skipstone.plan.analysis.query_block_builder import OTHER_SOURCE, BlockReader, NoBlockError
from skipstone.plan.analysis.query_blocks import QueryBlock
from skipstone.plan.analysis.sql_template import SqlTemplate
from skipstone.plan.expr.expressions import ExprBuilder
from skipstone.plan.expr.parameterize import Node, SourceText
from skipstone.sql.lexer.tokenizer import Token, tokenize

_SET_OPERATIONS = frozenset({"UNION", "EXCEPT", "INTERSECT"})
_MODIFIERS = frozenset({"ORDER", "LIMIT", "OFFSET", "FETCH"})
_OF_THE_PLACE = (
    "query_location",
    "query_location_length",
    "identifier",
    "cte_map",
    "named_param_map",
)


@dataclass
class Blocks:
    """Those of a statement, inner ones first. `obstacles` say why other SELECTs are none: for
    each view's own by its id, and for the first of the rest by "".

    Unless it `marks` them, none will be replaced.
    """

    definitions: Definitions
    marks: bool = True
    found: list[QueryBlock] = field(default_factory=list)
    obstacles: dict[str, str] = field(default_factory=dict)


def _views_for(definitions: Definitions, block: QueryBlock) -> list[View]:
    """Those that read only its tables, and there all its columns. The others need no analysis."""
    wanted = {
        (fold_case(table.schema), fold_case(table.name)): {
            fold_case(column.name) for column in block.columns if column.table_id == table.id
        }
        for table in block.tables.values()
    }

    def may_serve(view: View) -> bool:
        return all(
            wanted[key] <= {*need.columns} if key in wanted else not need.columns
            for need in view.needs
            for key in [(need.schema, need.name)]
        )

    views = {view.id: view for each in block.tables.values() for view in definitions.views_of(each)}
    return [view for view in views.values() if may_serve(view)]


class BlockFinder:
    """It must be told the `sources` of a SELECT before the SELECT itself."""

    def __init__(
        self,
        blocks: Blocks,
        template: SqlTemplate,
        source: SourceText,
        parse: Callable[[str], Node | None],
        exprs: ExprBuilder,
        unqualified: Callable[[Name], Name],
    ) -> None:
        self.sources: dict[int, QueryBlock | None] = {}
        self._blocks = blocks
        self._template = template
        self._source = source
        self._parse = parse
        self._reader = partial(BlockReader, exprs, source, unqualified, self.sources)

    def find(self, select: Node, view: View | None, may_change: bool) -> QueryBlock | None:
        """`view` is the one whose whole query it is."""
        try:
            block = self._reader().read(select)
        except NoBlockError as why:
            obstacles, owner = self._blocks.obstacles, view.id if view else ""
            if obstacles.get(owner, OTHER_SOURCE) == OTHER_SOURCE:  # it says the least
                obstacles[owner] = str(why)
            return None
        block.view_id = view.id if view else ""
        self._blocks.found.append(block)
        block.views = _views_for(self._blocks.definitions, block)
        if self._blocks.marks and may_change and block.views:
            spans = (span for span in self._spans(select) if self._is_at(select, span))
            if span := next(spans, None):
                block.text = self._template.mark(span, select, block)
        return block

    def _spans(self, select: Node) -> Iterator[tuple[int, int]]:
        """The tree has no place for a SELECT, so it is looked for around its first table."""
        first = select["from_table"]
        while first["type"] == "JOIN":
            first = first["left"]
        tokens, place = list(tokenize(self._source.text)), self._source.span(first)
        depth, starts = 0, []
        for at in reversed(range(sum(token.start < place[0] for token in tokens) if place else 0)):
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
        found = self._parse(self._source.text[slice(*span)])
        return found is not None and _bare(found) == _bare(select)


def _end_of(tokens: list[Token], stops: frozenset[str]) -> int:
    depth, end = 0, 0
    for token in tokens:
        depth += (token.keyword == "(") - (token.keyword == ")")
        if depth < 0 or (not depth and token.keyword in stops) or token.keyword == ";":
            break
        end = token.end
    return end


def _bare(value: Any) -> Any:
    """Without what depends on the text around it."""
    if isinstance(value, dict):
        return {key: _bare(each) for key, each in value.items() if key not in _OF_THE_PLACE}
    return list(map(_bare, value)) if isinstance(value, list) else value
