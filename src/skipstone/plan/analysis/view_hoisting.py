"""View hoisting: keeps the names in a view's text from binding to the query around it.

A view's text is inlined as a subquery, and DuckDB lets a subquery see the columns of the items to
its left and of the enclosing queries. It looks there for a name that the view's own tables lack,
and in HAVING, QUALIFY and a few other places even before the view's own aliases.

A CTE at the start of the statement sees no such column, so a view that is at risk is hoisted:

    FROM t, v   becomes   WITH "..." AS NOT MATERIALIZED (FROM (<text of v>)) FROM t, "..." AS v

A CTE takes DuckDB longer to plan, so the views that are not at risk stay in place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from skipstone.common.identifiers import fold_case
from skipstone.plan.analysis.table_refs import TableRef
from skipstone.plan.expr.duckdb_ast import UnplannableError
from skipstone.plan.expr.parameterize import Node
from skipstone.sql.lexer.tokenizer import TokenReader, tokenize
from skipstone.sql.quoting import identifier

Binds = Callable[[str], bool]
"""Says whether DuckDB accepts a query, without running it."""


class HoistedView(NamedTuple):
    """A template part that marks the start or the end of a view that is to become a CTE."""

    view_id: str
    is_start: bool


def marked(view_id: str, parts: list[Any]) -> list[Any]:
    """Return a view's parts between the markers that `hoisted` looks for."""
    return [HoistedView(view_id, True), *parts, HoistedView(view_id, False)]


def leftmost_tables(query: Node) -> set[int]:
    """Return the Python `id` of each table node from whose place no outer column is visible."""
    found, pending = set(), [query]
    while pending:
        node = pending.pop()
        pending += (each["value"]["query_node"] for each in node.get("cte_map", {}).get("map", ()))
        match node.get("type"):
            case "BASE_TABLE":
                found.add(id(node))
            case "SELECT_NODE":
                pending.append(node["from_table"])
            case "SET_OPERATION_NODE":
                pending += node["children"]
            case "JOIN":
                pending.append(node["left"])
            case "SUBQUERY":
                pending.append(node["subquery"]["node"])
    return found


def ignores_outer_columns(subquery: str, binds: Binds) -> bool:
    """Return whether the subquery binds, and takes no column from a query around it.

    DuckDB judges: it is offered a column for every word of the subquery, across a FULL JOIN, where
    using one is an error. For `a.b`, the column `a` is a struct with the field `b`.
    """
    tokens = list(tokenize(subquery))
    fields: dict[str, set[str]] = {
        fold_case(each.value): set() for each in tokens if each.kind in ("word", "quoted")
    }
    for first, dot, second in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if dot.text == "." and {first.kind, second.kind} <= {"word", "quoted"}:
            fields[fold_case(first.value)].add(fold_case(second.value))
    columns = ", ".join(f"{_null(own)} AS {identifier(name)}" for name, own in fields.items())
    return binds(f"SELECT 1 FROM (SELECT {columns}) FULL JOIN {subquery} ON true")


def _null(fields: Iterable[str]) -> str:
    members = ", ".join(f"{identifier(name)}: NULL" for name in sorted(fields))
    return f"{{{members}}}" if members else "NULL"


def hoisted(parts: list[Any], root: Node) -> list[Any]:
    """Move the marked views of a whole statement into CTEs, each before those that read it."""
    ctes: dict[str, list[Any]] = {}
    stack: list[list[Any]] = [[]]
    for part in parts:
        if not isinstance(part, HoistedView):
            stack[-1].append(part)
        elif part.is_start:
            stack.append([])
        else:
            body = stack.pop()
            references = [each for each in body if isinstance(each, TableRef)]
            # Both copies of a repeated subquery must have the same text, and so the same CTE.
            if any(each.is_repeated for each in references):
                raise UnplannableError("it repeats a subquery whose view could see the outer query")
            # Each mention of a table is pruned by its own filter, and so needs its own CTE.
            name = identifier(f"skipstone view {part.view_id} {len(ctes) if references else ''}")
            ctes.setdefault(name, [f"{name} AS NOT MATERIALIZED (FROM ", *body, ")"])
            stack[-1].append(name)
    [rest] = stack
    if not ctes:
        return rest
    listed = [part for cte in ctes.values() for part in (", ", *cte)][1:]
    return _with_ctes(listed, rest, root)


def _with_ctes(ctes: list[Any], parts: list[Any], root: Node) -> list[Any]:
    """Return the statement with these CTEs at its start, before any of its own."""
    if root.get("from_table", {}).get("type") == "SHOW_REF":
        raise UnplannableError("it describes a view that could see the outer query")
    if not root.get("cte_map", {}).get("map"):
        return ["WITH ", *ctes, " ", *parts]
    reader = TokenReader(start := parts[0])  # a query can have only one WITH
    while reader.accept("("):
        pass
    if not reader.accept("WITH"):
        raise UnplannableError("DuckDB does not say where WITH stands")
    reader.accept("RECURSIVE")
    at = reader.peek().start
    return [start[:at], " ", *ctes, ", ", start[at:], *parts[1:]]
