"""Functions that answer questions about DuckDB's syntax tree, which is nested dicts and lists.

Each answer errs on the safe side: where the tree leaves doubt, the answer is the one that lets a
query skip less data.

The module also has `UnplannableError`, by which any part of the planner gives up on a query.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from skipstone.common.identifiers import fold_case
from skipstone.model.schema.definitions import Column, Table
from skipstone.plan.expr.parameterize import Node

OWN_ROW_ID = "skipstone row id"
"""The name by which UPDATE, DELETE and MERGE read row ids, as a column may be called `rowid`."""

ROWID = "rowid"

DETERMINISTIC_TABLE_FUNCTIONS = frozenset(
    {"range", "generate_series", "unnest", "json_each", "json_tree"}
)
"""The table functions whose rows depend on their arguments alone."""

_DETERMINISTIC_FUNCTIONS = {
    "min",
    "max",
    "count",
    "count_star",
    "unnest",
    "range",
    "generate_series",
}
_NONDETERMINISTIC_KEYS = {"sample", "distinct_on_targets", "limit", "offset", "cte_name"}


class UnplannableError(Exception):
    """The planner cannot rewrite this query with certainty, so it runs as written, on full scans.

    The message is a clause that can follow "since", such as "it calls a macro".
    """


_KEYS_OF_A_PLAIN_STAR = {
    "class",
    "type",
    "query_location",
    "query_location_length",
    "relation_name",
}


def walk(value: Any, into_subqueries: bool = True) -> Iterator[Node]:
    """Yield every node at or below `value`, parents first, but none inside a literal."""
    stack = [value]
    while stack:
        value = stack.pop()
        if isinstance(value, list):
            stack += reversed(value)
        elif isinstance(value, dict):
            yield value
            if "literal" in value:  # not descending into literals keeps a long IN list cheap
                continue
            stack += (
                child
                for key, child in reversed(value.items())
                if isinstance(child, dict | list) and (into_subqueries or key != "subquery")
            )


def name_of(table: Node) -> tuple[str, ...]:
    """Return the name of a BASE_TABLE node, with the qualifiers that were written."""
    return tuple(table["qualified_name"]["path"])


def function_name(table: Node) -> str:
    """Return the case-folded name of the function that a TABLE_FUNCTION node calls."""
    return fold_case(table["function"].get("function_name", ""))


def alias_of(table: Node) -> str:
    """Return the case-folded name by which a query refers to an item of FROM."""
    return fold_case(table["alias"] if "alias" in table else table.get("table_name", ""))


def column_names(expression: Node) -> set[str]:
    """Return every identifier in the expression's column references, qualifiers included."""
    return {fold_case(name) for node in walk(expression) for name in node.get("column_names", ())}


def may_expand(expression: Node) -> bool:
    """Whether an item of the select list may become several columns."""
    return any(
        node.get("class") == "STAR"
        or fold_case(node.get("function_name", "")) in ("unnest", "unlist")
        for node in walk(expression, into_subqueries=False)
    )


def rows_are_independent(select: Node) -> bool:
    """Whether a filter on one of the query's output columns can be applied to its input instead.

    That holds if dropping the input rows with some value of the column only drops the output rows
    with that value. It fails with LIMIT, DISTINCT ON, QUALIFY, a sample, a window function or
    several grouping sets, where one row decides what becomes of others.
    """
    for modifier in select.get("modifiers", ()):
        if modifier["type"] not in ("ORDER_MODIFIER", "DISTINCT_MODIFIER"):
            return False
        if modifier.get("distinct_on_targets"):
            return False
    if select.keys() & {"qualify", "sample"} or len(select.get("group_sets", ())) > 1:
        return False
    expressions = [select.get("select_list"), select.get("having"), select.get("modifiers")]
    return not any(n.get("class") == "WINDOW" for n in walk(expressions, into_subqueries=False))


def is_plain_star(item: Node) -> bool:
    """Whether a select item is `*` or `t.*`, with no clause such as EXCLUDE."""
    return item["class"] == "STAR" and item.keys() <= _KEYS_OF_A_PLAIN_STAR


def is_bare_star(select: Node) -> bool:
    """Whether a query is `SELECT * FROM ... WHERE ...`, so that `*` does not affect its rows."""
    clauses = {"modifiers", "group_expressions", "group_sets", "having", "qualify", "sample"}
    first, *others = select["select_list"]
    groups_by_all = select.get("aggregate_handling") == "FORCE_AGGREGATES"
    is_plain = is_plain_star(first) and "relation_name" not in first
    return is_plain and not (others or groups_by_all or clauses & select.keys())


def orders_by_items(operation: Node) -> bool:
    """Whether DuckDB may match a set operation's ORDER BY against its branches' expressions.

    In `SELECT a + 1 FROM t UNION SELECT b FROM u ORDER BY a + 1`, DuckDB must recognise `a + 1` in
    a select list. An ORDER BY of positions or output names needs no such match.
    """
    first = operation
    while "children" in first:
        first = first["children"][0]
    names = {
        fold_case(item.get("alias") or item.get("column_names", [""])[-1])
        for item in first.get("select_list", ())
    }
    orders = (each for m in operation.get("modifiers", ()) for each in m.get("orders", ()))
    return not all(
        each["class"] in ("CONSTANT", "STAR")
        or fold_case(".".join(each.get("column_names", "."))) in names
        for each in (order["expression"] for order in orders)
    )


def may_repeat_subquery(select: Node) -> bool:
    """Whether DuckDB may have to recognise two subqueries of this SELECT as the same one.

    It must in `SELECT (<subquery>) ... GROUP BY (<subquery>)`, so both have to be rewritten to the
    same text.
    """

    def count(*keys: str) -> int:
        nodes = walk([select.get(key) for key in keys], into_subqueries=False)
        return sum(node.get("class") == "SUBQUERY" for node in nodes)

    is_grouped = "group_sets" in select or select["aggregate_handling"] != "STANDARD_HANDLING"
    total = count("select_list", "group_expressions", "having", "qualify", "modifiers")
    return total > 1 and (is_grouped or count("modifiers") > 0)


def is_deterministic(
    value: Node, is_table: Callable[[Node], bool], is_pure: Callable[[str], bool]
) -> bool:
    """Whether a query or table function certainly gives the same values each time that it runs.

    Args:
        is_table: Whether a BASE_TABLE node names something whose rows stay the same meanwhile.
        is_pure: Whether the function of that name depends only on its arguments and the settings.
    """

    def is_known(node: Node) -> bool:
        if node.get("type") == "BASE_TABLE" and not is_table(node):
            return False
        name = fold_case(node.get("function_name", "min"))  # a node that is no call passes as min
        return (
            node.keys().isdisjoint(_NONDETERMINISTIC_KEYS)
            and not node.get("cte_map", {}).get("map")
            and node.get("class") != "WINDOW"
            and node.get("type") not in ("PIVOT", "SHOW_REF")
            and node.get("ref_type", "CROSS") in ("REGULAR", "NATURAL", "CROSS")
            and not fold_case(node.get("column_names", [""])[0]).startswith(
                ("current_", "localtime")
            )
            and (name in _DETERMINISTIC_FUNCTIONS or is_pure(name))
        )

    return all(map(is_known, walk(value)))


class ReferencedColumns:
    """The columns that a SELECT and its subqueries may read, judged by the names in them.

    Names are not resolved, so the answer may have more columns than are read, but never fewer.
    """

    def __init__(self, select: Node) -> None:
        self._select = select
        self._paths: set[tuple[str, ...]] = set()
        self._starred: set[str] = set()
        for node in walk(select):
            if node.get("class") == "COLUMN_REF":
                self._add(node["column_names"])
            elif node.get("class") == "STAR" and "relation_name" in node:
                self._starred.add(fold_case(node["relation_name"]))
                self._add([node["relation_name"]])  # it may be a struct
            elif node.get("class") in ("FUNCTION", "WINDOW"):
                self._add(node["qualified_name"]["path"][:-1])  # x.lower()
            for name in node.get("using_columns", ()):
                self._add([name])
        own = {key: value for key, value in select.items() if key != "cte_map"}
        self._takes_everything = any(
            node.get("class") == "POSITIONAL_REFERENCE"
            or node.get("ref_type") == "NATURAL"
            or (node.get("class") == "STAR" and "relation_name" not in node)
            for node in walk(own, into_subqueries=False)
        )

    def _add(self, path: list[str]) -> None:
        if path:
            self._paths.add(tuple(map(fold_case, path)))

    def takes_whole_row(self, table: Table, alias: str) -> bool:
        """Whether all the table's columns may be needed, as by `*`, `t.*` or a bare `t`."""
        is_bare = alias not in table.columns_by_name and any(p[-1] == alias for p in self._paths)
        return self._takes_everything or alias in self._starred or is_bare

    def without_plain_stars(self) -> ReferencedColumns:
        others = [each for each in self._select["select_list"] if not is_plain_star(each)]
        return ReferencedColumns(self._select | {"select_list": others})

    def plain_stars(self, table: Table, alias: str) -> list[Node] | None:
        """Return the plain stars that take the table's whole row. None if something else does."""
        if self.without_plain_stars().takes_whole_row(table, alias):
            return None
        stars = filter(is_plain_star, self._select["select_list"])
        return [each for each in stars if fold_case(each.get("relation_name", alias)) == alias]

    def names(self, alias: str) -> set[str]:
        """Return the identifiers that may be columns of the table with this alias.

        In a dotted path, a column is either the first identifier or the one after the alias.
        """
        names = {path[0] for path in self._paths}
        return names | {b for path in self._paths for a, b in pairwise(path) if a == alias}

    def columns(self, table: Table, alias: str) -> tuple[Column, ...]:
        """Return the columns of `table` that may be read, in the table's order."""
        if self.takes_whole_row(table, alias):
            return table.columns
        names = self.names(alias)
        return tuple(column for column in table.columns if fold_case(column.name) in names)

    def id_names(self, table: Table, alias: str) -> tuple[str, ...]:
        """Return the names, such as `rowid`, under which the query may read the table's row ids."""
        return tuple(self.names(alias) & {ROWID, OWN_ROW_ID} - table.columns_by_name.keys())
