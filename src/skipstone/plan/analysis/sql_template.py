"""SQL templates: the user's text, with holes where the tables and the varying literals stand.

The planner edits the text, and does not print a changed syntax tree, so everything else stays
exactly as it was written. The positions in DuckDB's tree are checked against the text before they
are used. Where they do not fit, the query is unplannable: it runs as written, on full scans.

To *pin* a literal is to give it no hole, so that the template serves only queries with the same
value there. The module also shortens `main.t.a` to `t.a` once the table's name has been replaced.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple

from skipstone.common.identifiers import CATALOG, Name, fold_case
from skipstone.model.schema.definitions import DefinerView, Relation
from skipstone.plan.analysis.query_blocks import QueryBlock, QueryBlockEnd, QueryBlockStart
from skipstone.plan.analysis.table_refs import CountStar, TableRef
from skipstone.plan.analysis.view_hoisting import HoistedView
from skipstone.plan.expr import duckdb_ast
from skipstone.plan.expr.constants import Bindings, Parameter
from skipstone.plan.expr.duckdb_ast import UnplannableError
from skipstone.plan.expr.parameterize import LiteralSlot, Node, SourceText
from skipstone.sql.ast import QUERY_STARTS
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.lexer.tokenizer import Token, TokenReader, tokenize
from skipstone.sql.quoting import identifier


class FileName(NamedTuple):
    """A template part for a file that is named in FROM."""

    path: str

    @property
    def alias(self) -> str:
        """The name by which the query can refer to the file: "sales" for 'data/sales.csv.gz'."""
        return PurePath(self.path).name.lstrip(".").partition(".")[0] or self.path


TemplatePart = (
    str
    | LiteralSlot
    | TableRef
    | CountStar
    | FileName
    | DefinerView
    | QueryBlockStart
    | QueryBlockEnd
    | HoistedView
)
"""A part of a template: fixed text, a hole that each execution fills, or a marker."""

_BEFORE_A_BODY = ("AS MATERIALIZED", "AS NOT MATERIALIZED", "AS")
# The lookahead refuses a call that a bracket or a comment follows: see `count_at`.
_COUNT = re.compile(r"count\s*\(\s*(\*|1|)\s*\)(?!\s*(\)|--|/\*))", re.IGNORECASE)


class SqlTemplate:
    """The edits to one text, each of which replaces a span of it with template parts.

    Edits must not overlap. `parts()` applies them.
    """

    def __init__(self, source: SourceText) -> None:
        self._source = source
        self._edits: dict[tuple[int, int], list[TemplatePart]] = {}
        self._excluded: dict[int, list[str]] = {}  # by the position of the star

    @property
    def edit_count(self) -> int:
        return len(self._edits)

    def references(self) -> Iterator[TableRef]:
        """Yield the table references that have been put into the text so far."""
        for parts in self._edits.values():
            yield from (part for part in parts if isinstance(part, TableRef))

    def replace_table(self, node: Node, parts: list[TemplatePart], default_alias: str) -> None:
        """Put `parts` in the place of a table's name, under `default_alias` if it has no alias."""
        name = duckdb_ast.name_of(node)
        tokens = self._tokens(node, 2 * len(name) + 1)
        if "alias" in node and [token.text for token in tokens[1:2]] == [":"]:  # alias: table
            del tokens[:2]
        _check_spelling(tokens, name)
        alias = "" if "alias" in node else f" AS {identifier(default_alias)}"
        self._edits[tokens[0].start, tokens[2 * len(name) - 2].end] = [" ", *parts, alias + " "]

    def cut_at_clause(self, node: Node, parts: list[TemplatePart]) -> list[TemplatePart]:
        """Remove a table's AT clause, and return the parts that are to stand for the table."""
        reader = self._reader(node)
        reader.next()
        reader.until("AT ( VERSION", "AT ( TIMESTAMP")
        span, arguments = self._cut_call(reader, "AT")
        self._edits[span] = [" "]
        moment = TokenReader(arguments)
        moment.until(">")
        moment.next()
        return _with_parameters(parts, node["at_clause"], moment.until())

    def replace_function(self, node: Node, parts: list[TemplatePart]) -> None:
        """Put `parts` in the place of a call of a table function."""
        name = duckdb_ast.function_name(node)
        alias = "" if "alias" in node else f" AS {identifier(name)}"
        reader = self._reader(node)
        reader.until(f"{name.upper()} (")
        span, arguments = self._cut_call(reader, name.upper())
        self._edits[span] = [" ", *_with_parameters(parts, node, arguments), alias + " "]

    def _cut_call(self, reader: TokenReader, word: str) -> tuple[tuple[int, int], str]:
        """Read `word (...)`, pin its literals, and return its span and the text in the brackets."""
        start = reader.peek().start
        if not reader.accept(f"{word} ("):
            raise UnplannableError(f"DuckDB does not say where {word} stands")
        arguments = reader.until(")")
        end = reader.next().end
        self._source.pin_between(start, end)
        return (start, end), arguments

    def _reader(self, node: Node) -> TokenReader:
        span = self._source.span(node)
        return TokenReader(self._source.text, span[0] if span else len(self._source.text))

    def drop_qualifiers(self, column: Node, count: int) -> None:
        """Remove the first `count` qualifiers from a column reference."""
        tokens = self._tokens(column, 2 * count + 1)
        _check_spelling(tokens, tuple(column["column_names"][: count + 1]))
        self._edits[tokens[0].start, tokens[-1].start] = [" "]

    def exclude(self, star: Node, columns: list[str]) -> None:
        """Leave columns out of a plain star, besides those that already are."""
        tokens = self._tokens(star, 3 if "relation_name" in star else 1)
        if not tokens or (token := tokens[-1]).text != "*":
            raise UnplannableError("it has no SELECT clause")
        excluded = self._excluded.setdefault(token.start, [])
        excluded += columns
        self._edits[token.start, token.end] = [f"* EXCLUDE ({', '.join(excluded)})"]

    def count_at(self, node: Node, is_named: bool) -> tuple[int, int] | None:
        """Return the span of the node if it is a simple count(*), count(1) or count().

        Args:
            is_named: Whether its select item has an alias. If not, an alias will be added after the
                call, so the call must not stand in brackets.
        """
        span = self._source.span(node)
        end = span[1] if span and is_named else len(self._source.text)
        match = span and _COUNT.match(self._source.text, span[0], end)
        return span if match and match.span() == span else None

    def replace_count(self, span: tuple[int, int], reference: TableRef, is_named: bool) -> None:
        """Put a `CountStar` in the place of a count, under the name that DuckDB would give it."""
        text = self._source.text[slice(*span)]
        name = identifier("count(1)" if "1" in text else "count_star()")
        self._source.pin_between(*span)
        self._edits[span] = [CountStar(reference, text), "" if is_named else f" AS {name} "]

    def excerpt(self, node: Node) -> list[TemplatePart | Parameter] | None:
        """Return a subquery with its brackets, or a table function's call, to be run by itself.

        Return None if its extent in the text is not certain.
        """
        return _without_marks(self._excerpt(node))

    def subquery(self, node: Node) -> list[TemplatePart] | None:
        """Return a subquery with its brackets and marks, to stand elsewhere in the statement."""
        parts = self._excerpt(node)
        if parts is None or any(isinstance(each, HoistedView) for each in parts):
            return None
        return [each.as_written if isinstance(each, Parameter) else each for each in parts]

    def _excerpt(self, node: Node) -> list[TemplatePart | Parameter] | None:
        span = self._source.span(node) or (0, 0)
        reader = TokenReader(self._source.text[: span[1]], span[0])
        if "function" not in node:
            reader.until(*(f"( {word}" for word in QUERY_STARTS))
        start = reader.peek().start
        is_call = "function" in node
        if is_call and fold_case(reader.next().text) != duckdb_ast.function_name(node):
            return None
        if not reader.accept("("):
            return None
        reader.until(")")
        end = reader.next().end
        if not is_call and span[1] != end:
            return None
        return self._standalone(start, end, node.get("subquery") or node["function"])

    def cte_body(self, name: str, query: Node) -> list[TemplatePart | Parameter] | None:
        """Return a CTE's query with its brackets, to be run by itself.

        The tree has no position for it, so the text is searched for `name AS (`. Return None unless
        there is exactly one.
        """
        spans, name = [], fold_case(name)
        for token in tokenize(self._source.text):
            if token.kind in ("word", "quoted", "string") and fold_case(token.value) == name:
                reader = TokenReader(self._source.text, token.end)
                if reader.accept("("):
                    reader.until(")")
                    reader.next()
                if any(map(reader.accept, _BEFORE_A_BODY)) and (start := reader.next()).text == "(":
                    reader.until(")")
                    spans.append((start.start, reader.next().end))
        return _without_marks(self._standalone(*spans[0], query)) if len(spans) == 1 else None

    def mark(
        self, span: tuple[int, int], select: Node, query_block: QueryBlock
    ) -> list[TemplatePart | Parameter] | None:
        """Put markers around a query block's text, and return the parts of that text."""
        start, end = span
        text = _without_marks(self._standalone(start, end, {**select, "cte_map": {}}))
        self._edits[start, start] = [QueryBlockStart(query_block)]
        self._edits[end, end] = [QueryBlockEnd(query_block)]
        return text

    def _standalone(
        self, start: int, end: int, query: Node
    ) -> list[TemplatePart | Parameter] | None:
        """Return a span's parts, with holes for parameters. None if a parameter has no position."""
        nodes = [each for each in duckdb_ast.walk(query) if each.get("class") == "PARAMETER"]
        parameters = {self._source.span(n) or (0, 0): [Parameter(n["identifier"])] for n in nodes}
        return None if (0, 0) in parameters else self._between(start, end, parameters)

    def parts(self) -> list[TemplatePart]:
        """Return the whole text, with all the edits applied."""
        return self._between(0, len(self._source.text), {})

    def _between(self, at: int, stop: int, more: Mapping[tuple[int, int], list[Any]]) -> list[Any]:
        """Return the parts of the text from `at` to `stop`, with the edits and `more` applied."""
        slots = {span: [slot] for slot, span in self._source.slot_spans.items()}
        edits: dict[tuple[int, int], list[Any]] = {**self._edits, **slots, **more}
        parts: list[Any] = []
        for start, end in sorted(
            span for span in edits if at <= span[0] < stop or span == (stop, stop)
        ):
            if start < at:
                raise UnplannableError("two of its parts overlap")
            parts += [self._source.text[at:start], *edits[start, end]]
            at = end
        return [*parts, self._source.text[at:stop]]

    def _tokens(self, node: Node, count: int) -> list[Token]:
        span = self._source.span(node)
        return list(islice(tokenize(self._source.text, span[0]), count)) if span else []


def _without_marks(parts: list[Any] | None) -> list[Any] | None:
    return parts and [e for e in parts if not isinstance(e, QueryBlockStart | QueryBlockEnd)]


def render_without_rows(parts: Iterable[Any], bindings: Bindings | None = None) -> str:
    """Render the query with a stand-in for each table, so that DuckDB can bind it with no files.

    `bindings` is needed if the parts have literal slots or parameters.
    """
    texts = []
    for part in parts:
        if isinstance(part, TableRef):
            columns = tuple(replace(c, fill=None) for c in part.columns or part.table.columns[:1])
            projection = Projection(columns, part.id_names)
            texts.append(f"(SELECT {projection.items(projection.fill_values(()), '0')})")
        elif isinstance(part, DefinerView):
            texts.append(f"({part.sql})")
        elif isinstance(part, CountStar):
            texts.append(part.text)
        elif not isinstance(part, QueryBlockStart | QueryBlockEnd | HoistedView):
            texts.append(bindings.sql([part]) if bindings else part)
    return "".join(texts)


def _with_parameters(table: list[TemplatePart], cut: Node, text: str) -> list[TemplatePart]:
    """Return the table's parts, with a filter that mentions any parameters of the cut-out `text`.

    The filter does nothing, but the statement keeps all its parameters, in their order.
    """
    if not any(node.get("class") == "PARAMETER" for node in duckdb_ast.walk(cut)):
        return table
    return ["(FROM ", *table, f" WHERE true OR row({text}\n) IS NULL)"]


def _check_spelling(tokens: list[Token], name: tuple[str, ...]) -> None:
    """Raise UnplannableError unless the tokens spell the name. Only then is a position trusted."""
    written = [fold_case(token.value) for token in tokens[: 2 * len(name) - 1]]
    if written[::2] != list(map(fold_case, name)) or written[1::2] != ["."] * (len(name) - 1):
        raise UnplannableError(f'DuckDB does not say where "{name[-1]}" stands')


class QualifierRemover:
    """Removes the schema and the catalog from references to the columns of replaced tables.

    Once `main.t` has become `(...) AS t`, the column `main.t.a` no longer binds, and must become
    `t.a`. Every node of the query must be passed to `observe` before any table is replaced.
    """

    def __init__(self, template: SqlTemplate) -> None:
        self._template = template
        self._aliases: dict[str, set[object]] = defaultdict(set)
        self._columns: list[Node] = []
        self._prefixes: dict[str, list[Name]] = {}

    def observe(self, node: Node) -> None:
        """Note the node if it is a qualified column, or gives a name to an item of FROM."""
        kind = node.get("type")
        if kind == "BASE_TABLE":
            self._note_table(node)
        elif kind == "COLUMN_REF" and len(node["column_names"]) > 1:
            self._columns.append(node)
        elif kind in ("SUBQUERY", "TABLE_FUNCTION", "PIVOT", "JOIN") and "alias" in node:
            self._aliases[fold_case(node["alias"])].add(id(node))
        elif kind == "TABLE_FUNCTION":
            self._aliases[duckdb_ast.function_name(node)].add(id(node))

    def drop_for(self, relation: Relation) -> None:
        """Shorten the references to the columns of a replaced table or view that has no alias."""
        name, schema = fold_case(relation.name), fold_case(relation.schema)
        self._prefixes[name] = [(CATALOG, schema, name), (schema, name), (CATALOG, name)]
        for column in self._columns:
            parts = tuple(map(fold_case, column["column_names"]))
            if (extra := len(parts) - len(self.unqualified(parts))) and parts[extra] == name:
                is_shared = len(self._aliases[name]) > 1 or self._aliases[parts[0]]
                if is_shared or extra + 1 == len(parts):
                    raise UnplannableError(f'"{relation.name}" is named in several ways')
                self._template.drop_qualifiers(column, extra)

    def unqualified(self, name: Name) -> Name:
        """Return the name without the catalog and the schema of a table that has been replaced."""
        for table in map(fold_case, name[1:3]):
            for prefix in self._prefixes.get(table, ()):
                if tuple(map(fold_case, name[: len(prefix)])) == prefix:
                    return name[len(prefix) - 1 :]
        return name

    def are_dropped_in(self, expression: Node) -> bool:
        """Whether some column reference in the expression loses a qualifier."""
        names = (tuple(node.get("column_names", ())) for node in duckdb_ast.walk(expression))
        return any(self.unqualified(name) != name for name in names)

    def _note_table(self, table: Node) -> None:
        """Note a table's alias. Mentions of one qualified name count as one, as they read alike."""
        name = tuple(map(fold_case, duckdb_ast.name_of(table)))
        is_qualified = len(name) > 1 and "alias" not in table
        self._aliases[duckdb_ast.alias_of(table)].add(name if is_qualified else id(table))
        if "alias" not in table and len(name) == 1:  # it may be a file
            self._aliases[FileName(name[0]).alias].add(id(table))
