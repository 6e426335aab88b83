"""Terms: the expressions of a query, in a form that can move to a table and be printed again.

A term is a column, a constant, a call, or None where the planner does not understand it. A call is
always of something pure: it gives one value a row, which depends on nothing but its arguments and
the settings. A column is its name as written until it is traced to a table.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from skipstone.common.identifiers import Name, fold_case
from skipstone.model.schema.definitions import Column
from skipstone.plan.expr.constants import (
    CONSTANT_FUNCTIONS,
    OPERATORS,
    TYPE_NAME,
    ConstantExpr,
    Piece,
    call_arguments,
    text_operand,
)
from skipstone.plan.expr.parameterize import Node
from skipstone.sql.codegen.projection import input_name
from skipstone.sql.quoting import identifier

FIELD, SLICE, CAST, CASE, COALESCE = "[]", "[:]", "CAST", "CASE", "COALESCE"
"""Names of calls that are no functions. They are in upper case, and functions are not."""

COMPARISONS = {
    "COMPARE_EQUAL": "=",
    "COMPARE_NOTEQUAL": "<>",
    "COMPARE_LESSTHAN": "<",
    "COMPARE_LESSTHANOREQUALTO": "<=",
    "COMPARE_GREATERTHAN": ">",
    "COMPARE_GREATERTHANOREQUALTO": ">=",
    "COMPARE_DISTINCT_FROM": "IS DISTINCT FROM",
    "COMPARE_NOT_DISTINCT_FROM": "IS NOT DISTINCT FROM",
}
_OPERATORS = {
    "COMPARE_IN": "IN",
    "COMPARE_NOT_IN": "NOT IN",
    "OPERATOR_IS_NULL": "IS NULL",
    "OPERATOR_IS_NOT_NULL": "IS NOT NULL",
    "OPERATOR_NOT": "NOT",
    "OPERATOR_COALESCE": COALESCE,
    "CONJUNCTION_AND": "AND",
    "CONJUNCTION_OR": "OR",
    "ARRAY_EXTRACT": FIELD,
    "STRUCT_EXTRACT": FIELD,
}
_SAME = {
    "->>": "json_extract_string", "struct_extract": FIELD, "variant_extract": FIELD,
    "lcase": "lower", "ucase": "upper", "substr": "substring", "datetrunc": "date_trunc",
    "datepart": "date_part", "ceiling": "ceil", "^@": "starts_with", "prefix": "starts_with",
    "suffix": "ends_with", "ifnull": COALESCE, "datediff": "date_diff",
}  # fmt: skip
# So usual that they should not cost a look at DuckDB's list of functions.
_PURE = {
    *OPERATORS,
    *CONSTANT_FUNCTIONS,
    *_SAME,
    "~~",
    "!~~",
    "~~*",
    "contains",
    "starts_with",
    "if",
    "list_value",
}
_AGGREGATES = {"count_star", "count", "sum", "avg", "min", "max"}
_KEEP_NULL = {
    *OPERATORS, *CONSTANT_FUNCTIONS, FIELD, SLICE, CAST, "date_part", "month", "day", "hour",
    "left", "substring", "length", "json_extract_string", "json_extract", "~~*",
    "ends_with", "regexp_matches",
} - {"concat", "||"}  # fmt: skip
_LOGICAL = ("AND", "OR", "NOT")
_MAX_DEPTH = 24


@dataclass(frozen=True)
class FunctionExpr:
    """`form` is the SQL before, between and after the arguments."""

    name: str
    form: tuple[str, ...]
    arguments: tuple[Expr, ...]


Leaf = Name | Column
Expr = Leaf | ConstantExpr | FunctionExpr | None


def call(name: str, arguments: Sequence[Expr]) -> FunctionExpr:
    commas = (", ",) * (len(arguments) - 1)
    if name in ("IN", "NOT IN"):
        form = ("(", f" {name} (", *commas[1:], "))")
    elif name.endswith("BETWEEN"):
        form = ("(", f" {name} ", " AND ", ")")
    elif name.endswith("NULL"):
        form = ("(", f" {name})")
    elif name == FIELD:
        form = ("(", ")[", "]")
    elif name == SLICE:
        form = ("(", ")[", ":", "]")
    elif name == CASE:
        form = ("CASE WHEN ", *((" THEN ", " WHEN ") * (len(commas) // 2))[:-1], " ELSE ", " END")
    elif name in OPERATORS or name in _LOGICAL or name in COMPARISONS.values():
        form = ("(" if commas else f"({name} ", *(f" {name} ",) * len(commas), ")")
    else:
        function = name if name == COALESCE else identifier(name)
        form = (f"{function}(", *commas, ")") if arguments else (f"{function}()",)
    return FunctionExpr(name, form, tuple(arguments))


def cast(expr: Expr, type_text: str) -> FunctionExpr:
    return FunctionExpr(CAST, ("CAST(", f" AS {type_text})"), (expr,))


@dataclass(frozen=True)
class ExprBuilder:
    """`special` may give a function's call, or a subquery, a meaning of its own."""

    operand: Callable[[Node], ConstantExpr | None]
    is_pure: Callable[[str], bool]
    special: Callable[[Node], Expr] = lambda _: None

    def knows(self, function: str) -> bool:
        return function in _PURE or (function not in _AGGREGATES and self.is_pure(function))

    def read(self, node: Node, depth: int = 0) -> Expr:
        if depth > _MAX_DEPTH:
            return None
        if operand := self.operand(node):
            return operand
        expr = self._call(node, depth)
        if not isinstance(expr, FunctionExpr) or expr.name == "row":
            return expr
        is_constant = all(isinstance(each, ConstantExpr) for each in expr.arguments)
        return (
            ConstantExpr(tuple(pieces_of(expr)), reads_clock=reads_clock(expr))
            if is_constant
            else expr
        )

    def _call(self, node: Node, depth: int) -> Expr:
        kind, name = node["class"], _OPERATORS.get(node["type"])

        def each(*nodes: Node) -> list[Expr]:
            return [self.read(child, depth + (name not in _LOGICAL)) for child in nodes]

        if kind == "SUBQUERY":
            return self.special(node)
        if kind == "COLUMN_REF":
            return tuple(node["column_names"])
        if kind in ("OPERATOR", "CONJUNCTION") and name:
            return call(name, each(*node["children"]))
        if kind == "COMPARISON" and node["type"] in COMPARISONS:
            return call(COMPARISONS[node["type"]], each(node["left"], node["right"]))
        if node["type"] == "COMPARE_BETWEEN":
            return call("BETWEEN", each(node["input"], node["lower"], node["upper"]))
        if kind == "CASE":
            checks = (c[part] for c in node["case_checks"] for part in ("when_expr", "then_expr"))
            return call(CASE, each(*checks, node["else_expr"]))
        if node["type"] == "ARRAY_SLICE" and len(node["children"]) == 3:
            value, first, last = node["children"]
            is_open = first.get("function_name") == "list_value"
            start = ConstantExpr(("(1)",), plain="1") if is_open else each(first)[0]
            is_closed = last.get("function_name") != "list_value"
            return call(SLICE, [*each(value), start, *each(last)]) if is_closed else None
        if kind == "CAST" and "type_expr" in node:
            return _cast(node, each(node["child"], *node["type_expr"].get("children", ())))
        if node.get("syntax_type") == "SINGLE_ARROW" and (path := self.operand(node["expr"])):
            return call("json_extract", [*each(node["lhs"]), path])
        if kind == "FUNCTION" and (arguments := plain_arguments(node)) is not None:
            function = fold_case(node["function_name"])
            if (special := self.special(node)) is not None or not self.knows(function):
                return special
            if function == "if" and len(arguments) == 3:
                return call(CASE, each(*arguments))
            return call(_SAME.get(function, function), each(*arguments))
        return None


def plain_arguments(function: Node) -> list[Node] | None:
    """None also for a call with DISTINCT, FILTER or ORDER BY."""
    if function.keys() & {"distinct", "filter", "export_state"}:
        return None
    return None if "orders" in function.get("order_bys", ()) else call_arguments(function)


def _cast(node: Node, arguments: list[Expr]) -> FunctionExpr | None:
    """The arguments after the first are the type's sizes."""
    name, sizes = node["type_expr"]["type_name"], arguments[1:]
    if fold_case(name) == "list" and len(sizes) == 1:
        item = node["type_expr"]["children"][0]
        is_plain = "children" not in item and TYPE_NAME.fullmatch(item.get("type_name", ""))
        return (
            cast(arguments[0], f"{item['type_name']}[]")
            if is_plain and "try_cast" not in node
            else None
        )
    if not TYPE_NAME.fullmatch(name) or not all(isinstance(each, ConstantExpr) for each in sizes):
        return None
    opening = "TRY_CAST(" if node.get("try_cast") else "CAST("
    rest = (f" AS {name}(", *[", "] * (len(sizes) - 1), "))") if sizes else (f" AS {name})",)
    return FunctionExpr(CAST, (opening, *rest), tuple(arguments))


def parts_of(expr: Expr) -> Iterator[Expr]:
    """The term and all within it, outer ones first."""
    yield expr
    for argument in expr.arguments if isinstance(expr, FunctionExpr) else ():
        yield from parts_of(argument)


def leaves(expr: Expr) -> list[Any]:
    return [part for part in parts_of(expr) if isinstance(part, tuple | Column)]


def is_whole(expr: Expr) -> bool:
    return all(part is not None for part in parts_of(expr))


def reads_clock(expr: Expr) -> bool:
    return any(isinstance(part, ConstantExpr) and part.reads_clock for part in parts_of(expr))


def keeps_null(expr: Expr, of_lists: bool = True) -> bool:
    """Whether it is surely NULL where all its columns are. The sum of lists is not.

    `of_lists` is false for a term that is known to be no list.
    """
    if isinstance(expr, FunctionExpr):
        is_strict = expr.name in _KEEP_NULL and not (of_lists and expr.name in ("+", "date_add"))
        of_lists = of_lists or expr.name not in (*OPERATORS, "date_add")
        return is_strict and any(keeps_null(each, of_lists) for each in expr.arguments)
    return isinstance(expr, tuple | Column)


def substituted(expr: Expr, new: Callable[[Any], Expr]) -> Expr:
    """With what `new` gives for each column."""
    if isinstance(expr, FunctionExpr):
        return FunctionExpr(
            expr.name, expr.form, tuple(substituted(a, new) for a in expr.arguments)
        )
    return new(expr) if isinstance(expr, tuple | Column) else expr


def replaced(expr: Expr, old: Expr, new: Expr) -> Expr:
    if expr is old:
        return new
    if isinstance(expr, FunctionExpr):
        return FunctionExpr(
            expr.name, expr.form, tuple(replaced(a, old, new) for a in expr.arguments)
        )
    return expr


def with_fields(expr: Expr, names: Sequence[str]) -> Expr:
    for name in names:
        expr = call(FIELD, [expr, text_operand(name)])
    return expr


def by_name(column: Column) -> str:
    return identifier(column.name)


def by_id(column: Column) -> str:
    return input_name(column.id)


def pieces_of(expr: Expr, column_sql: Callable[[Column], str] = by_name) -> Iterator[Piece]:
    """For a whole term whose columns have been traced."""
    if isinstance(expr, FunctionExpr):
        for text, argument in zip(expr.form, expr.arguments, strict=False):
            yield text
            yield from pieces_of(argument, column_sql)
        yield expr.form[-1]
    elif isinstance(expr, ConstantExpr):
        yield from expr.pieces
    else:
        assert isinstance(expr, Column)
        yield column_sql(expr)
