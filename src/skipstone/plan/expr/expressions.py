"""The planner's expression tree, which can be moved from a query to a table, and printed again.

An `Expr` is one of:

    a tuple of names   a column as it was written, before it is traced to a table
    a Column           a column of a table
    a ConstantExpr     anything that reads no column
    a FunctionExpr     a call of a function or an operator
    None               something that the planner does not understand

`ExprBuilder` makes calls only of pure functions: those that give one value for each row, which
depends on nothing but the arguments and the settings.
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
    SqlPart,
    call_arguments,
    string_constant,
)
from skipstone.plan.expr.parameterize import Node
from skipstone.sql.codegen.projection import input_name
from skipstone.sql.quoting import identifier

FIELD, SLICE, CAST, CASE, COALESCE = "[]", "[:]", "CAST", "CASE", "COALESCE"
"""Names for syntax that is not a function. They cannot clash: function names are in lower case."""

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
# Each of these is replaced by its synonym, so that rules need to know only one name.
_SYNONYMS = {
    "->>": "json_extract_string", "struct_extract": FIELD, "variant_extract": FIELD,
    "lcase": "lower", "ucase": "upper", "substr": "substring", "datetrunc": "date_trunc",
    "datepart": "date_part", "ceiling": "ceil", "^@": "starts_with", "prefix": "starts_with",
    "suffix": "ends_with", "ifnull": COALESCE, "datediff": "date_diff",
}  # fmt: skip
# These are so common that it pays not to look them up in DuckDB's list of functions.
# DuckDB calls LIKE "~~", NOT LIKE "!~~" and ILIKE "~~*".
_PURE = {
    *OPERATORS,
    *CONSTANT_FUNCTIONS,
    *_SYNONYMS,
    "~~",
    "!~~",
    "~~*",
    "contains",
    "starts_with",
    "if",
    "list_value",
}
_AGGREGATES = {"count_star", "count", "sum", "avg", "min", "max"}
# A NULL argument makes the result of these NULL.
_PROPAGATE_NULL = {
    *OPERATORS, *CONSTANT_FUNCTIONS, FIELD, SLICE, CAST, "date_part", "month", "day", "hour",
    "left", "substring", "length", "json_extract_string", "json_extract", "~~*",
    "ends_with", "regexp_matches",
} - {"concat", "||"}  # fmt: skip
_LOGICAL = ("AND", "OR", "NOT")
_MAX_DEPTH = 24


@dataclass(frozen=True)
class FunctionExpr:
    """A call of a function or an operator.

    `syntax` is the SQL before, between and after the arguments. For `a + b` it is
    `("(", " + ", ")")`.
    """

    name: str
    syntax: tuple[str, ...]
    arguments: tuple[Expr, ...]


Leaf = Name | Column
Expr = Leaf | ConstantExpr | FunctionExpr | None


def call(name: str, arguments: Sequence[Expr]) -> FunctionExpr:
    """Return a call of the function or operator `name`, with the syntax that prints it."""
    commas = (", ",) * (len(arguments) - 1)
    if name in ("IN", "NOT IN"):
        syntax = ("(", f" {name} (", *commas[1:], "))")
    elif name.endswith("BETWEEN"):
        syntax = ("(", f" {name} ", " AND ", ")")
    elif name.endswith("NULL"):
        syntax = ("(", f" {name})")
    elif name == FIELD:
        syntax = ("(", ")[", "]")
    elif name == SLICE:
        syntax = ("(", ")[", ":", "]")
    elif name == CASE:
        syntax = ("CASE WHEN ", *((" THEN ", " WHEN ") * (len(commas) // 2))[:-1], " ELSE ", " END")
    elif name in OPERATORS or name in _LOGICAL or name in COMPARISONS.values():
        syntax = ("(" if commas else f"({name} ", *(f" {name} ",) * len(commas), ")")
    else:
        function = name if name == COALESCE else identifier(name)
        syntax = (f"{function}(", *commas, ")") if arguments else (f"{function}()",)
    return FunctionExpr(name, syntax, tuple(arguments))


def cast(expr: Expr, type_text: str) -> FunctionExpr:
    return FunctionExpr(CAST, ("CAST(", f" AS {type_text})"), (expr,))


@dataclass(frozen=True)
class ExprBuilder:
    """Builds an `Expr` from a node of DuckDB's syntax tree.

    Attributes:
        constant: Returns a node as a constant, or None if it is not one.
        is_pure: Whether DuckDB's function of that name is pure.
        special: Is offered each subquery and function call first, and may return an expression to
            stand for it.
    """

    constant: Callable[[Node], ConstantExpr | None]
    is_pure: Callable[[str], bool]
    special: Callable[[Node], Expr] = lambda _: None

    def is_pure_scalar(self, function: str) -> bool:
        """Whether the function is known to be pure, and is no aggregate."""
        return function in _PURE or (function not in _AGGREGATES and self.is_pure(function))

    def read(self, node: Node, depth: int = 0) -> Expr:
        """Return the node's expression, with None for each part that is not understood.

        A call whose arguments are all constant becomes a constant. `row(...)` does not, so that its
        members can still be compared one by one.
        """
        if depth > _MAX_DEPTH:
            return None
        if constant := self.constant(node):
            return constant
        expr = self._call(node, depth)
        if not isinstance(expr, FunctionExpr) or expr.name == "row":
            return expr
        is_constant = all(isinstance(each, ConstantExpr) for each in expr.arguments)
        return (
            ConstantExpr(tuple(sql_parts(expr)), reads_clock=reads_clock(expr))
            if is_constant
            else expr
        )

    def _call(self, node: Node, depth: int) -> Expr:
        kind, name = node["class"], _OPERATORS.get(node["type"])

        def build(*nodes: Node) -> list[Expr]:
            return [self.read(child, depth + (name not in _LOGICAL)) for child in nodes]

        if kind == "SUBQUERY":
            return self.special(node)
        if kind == "COLUMN_REF":
            return tuple(node["column_names"])
        if kind in ("OPERATOR", "CONJUNCTION") and name:
            return call(name, build(*node["children"]))
        if kind == "COMPARISON" and node["type"] in COMPARISONS:
            return call(COMPARISONS[node["type"]], build(node["left"], node["right"]))
        if node["type"] == "COMPARE_BETWEEN":
            return call("BETWEEN", build(node["input"], node["lower"], node["upper"]))
        if kind == "CASE":
            checks = (c[part] for c in node["case_checks"] for part in ("when_expr", "then_expr"))
            return call(CASE, build(*checks, node["else_expr"]))
        if node["type"] == "ARRAY_SLICE" and len(node["children"]) == 3:
            value, first, last = node["children"]
            is_open = first.get("function_name") == "list_value"
            start = ConstantExpr(("(1)",), atom="1") if is_open else build(first)[0]
            is_closed = last.get("function_name") != "list_value"
            return call(SLICE, [*build(value), start, *build(last)]) if is_closed else None
        if kind == "CAST" and "type_expr" in node:
            return _cast(node, build(node["child"], *node["type_expr"].get("children", ())))
        if node.get("syntax_type") == "SINGLE_ARROW" and (path := self.constant(node["expr"])):
            return call("json_extract", [*build(node["lhs"]), path])
        if kind == "FUNCTION" and (arguments := simple_call_arguments(node)) is not None:
            function = fold_case(node["function_name"])
            if (special := self.special(node)) is not None or not self.is_pure_scalar(function):
                return special
            if function == "if" and len(arguments) == 3:
                return call(CASE, build(*arguments))
            return call(_SYNONYMS.get(function, function), build(*arguments))
        return None


def simple_call_arguments(function: Node) -> list[Node] | None:
    """Return what `call_arguments` does, but None for a call with DISTINCT, FILTER or ORDER BY."""
    if function.keys() & {"distinct", "filter", "export_state"}:
        return None
    return None if "orders" in function.get("order_bys", ()) else call_arguments(function)


def _cast(node: Node, arguments: list[Expr]) -> FunctionExpr | None:
    """Return the cast of `arguments[0]`. The other arguments are sizes, as in DECIMAL(9, 2)."""
    name, sizes = node["type_expr"]["type_name"], arguments[1:]
    if fold_case(name) == "list" and len(sizes) == 1:
        item = node["type_expr"]["children"][0]
        is_simple = "children" not in item and TYPE_NAME.fullmatch(item.get("type_name", ""))
        return (
            cast(arguments[0], f"{item['type_name']}[]")
            if is_simple and "try_cast" not in node
            else None
        )
    if not TYPE_NAME.fullmatch(name) or not all(isinstance(each, ConstantExpr) for each in sizes):
        return None
    opening = "TRY_CAST(" if node.get("try_cast") else "CAST("
    rest = (f" AS {name}(", *[", "] * (len(sizes) - 1), "))") if sizes else (f" AS {name})",)
    return FunctionExpr(CAST, (opening, *rest), tuple(arguments))


def subexpressions(expr: Expr) -> Iterator[Expr]:
    """Yield the expression and every expression within it, outer ones first."""
    yield expr
    for argument in expr.arguments if isinstance(expr, FunctionExpr) else ():
        yield from subexpressions(argument)


def columns_in(expr: Expr) -> list[Any]:
    """Return each mention of a column in the expression, traced or not."""
    return [part for part in subexpressions(expr) if isinstance(part, tuple | Column)]


def is_understood(expr: Expr) -> bool:
    """Whether the planner understands all of the expression: no part of it is None."""
    return all(part is not None for part in subexpressions(expr))


def reads_clock(expr: Expr) -> bool:
    return any(isinstance(part, ConstantExpr) and part.reads_clock for part in subexpressions(expr))


def propagates_null(expr: Expr, may_be_list: bool = True) -> bool:
    """Whether the expression is certainly NULL on a row in which all its columns are NULL.

    `a * 2` is, and `coalesce(a, 0)` is not. Nor is `a + b` if it `may_be_list`, since `+` also
    concatenates lists, and then ignores a NULL.

    Args:
        may_be_list: False if the expression's value is known not to be a list.
    """
    if isinstance(expr, FunctionExpr):
        is_strict = expr.name in _PROPAGATE_NULL and not (
            may_be_list and expr.name in ("+", "date_add")
        )
        may_be_list = may_be_list or expr.name not in (*OPERATORS, "date_add")
        return is_strict and any(propagates_null(each, may_be_list) for each in expr.arguments)
    return isinstance(expr, tuple | Column)


def substituted(expr: Expr, new: Callable[[Any], Expr]) -> Expr:
    """Return the expression with each column replaced by what `new` returns for it."""
    if isinstance(expr, FunctionExpr):
        return FunctionExpr(
            expr.name, expr.syntax, tuple(substituted(a, new) for a in expr.arguments)
        )
    return new(expr) if isinstance(expr, tuple | Column) else expr


def replaced(expr: Expr, old: Expr, new: Expr) -> Expr:
    """Return the expression with `new` in the place of the very object `old`."""
    if expr is old:
        return new
    if isinstance(expr, FunctionExpr):
        return FunctionExpr(
            expr.name, expr.syntax, tuple(replaced(a, old, new) for a in expr.arguments)
        )
    return expr


def with_fields(expr: Expr, names: Sequence[str]) -> Expr:
    """Return the access to a nested field: for `a` and ["b", "c"], that is `a['b']['c']`."""
    for name in names:
        expr = call(FIELD, [expr, string_constant(name)])
    return expr


def sql_by_name(column: Column) -> str:
    return identifier(column.name)


def sql_by_id(column: Column) -> str:
    return input_name(column.id)


def sql_parts(expr: Expr, column_sql: Callable[[Column], str] = sql_by_name) -> Iterator[SqlPart]:
    """Yield the SQL of an expression that is fully understood, and whose columns are traced.

    Args:
        column_sql: Returns the SQL that stands for a column.
    """
    if isinstance(expr, FunctionExpr):
        for text, argument in zip(expr.syntax, expr.arguments, strict=False):
            yield text
            yield from sql_parts(argument, column_sql)
        yield expr.syntax[-1]
    elif isinstance(expr, ConstantExpr):
        yield from expr.parts
    else:
        assert isinstance(expr, Column)
        yield column_sql(expr)
