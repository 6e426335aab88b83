"""The constant side of a comparison: how it is recognised, and how it gets its value."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from skipstone.common.identifiers import fold_case
from skipstone.errors import ProgrammingError
from skipstone.plan.expr.parameterize import LiteralSlot, Node, SourceText, unquote
from skipstone.sql.lexer.parameters import used_in
from skipstone.sql.quoting import identifier, literal

UNTYPED = ""
"""The type of a string literal, which takes the type of what it is compared with."""

# Functions whose value depends only on their arguments and the settings.
OPERATORS = frozenset({"+", "-", "*", "/", "//", "%", "||"})
CONSTANT_FUNCTIONS = frozenset({
    "abs", "ceil", "concat", "date_add", "date_trunc", "datetrunc", "epoch", "epoch_ms", "floor",
    "from_hex", "last_day", "lower", "make_date", "make_time", "make_timestamp", "md5", "pow",
    "power", "round", "strftime", "strptime", "time_bucket", "timezone", "to_days", "to_hours",
    "to_microseconds", "to_milliseconds", "to_minutes", "to_months", "to_quarters", "to_seconds",
    "to_timestamp", "to_weeks", "to_years", "trim", "trunc", "unhex", "upper", "year",
})  # fmt: skip
# These are constant within one DuckDB transaction.
_CLOCK_FUNCTIONS = frozenset({"now", "today", "get_current_timestamp", "transaction_timestamp"})
CLOCK_WORDS = frozenset({"current_date", "current_timestamp", "localtimestamp"})

_PLAIN_TYPES = (str, bytes, int, float, Decimal, dt.date, dt.timedelta, type(None))

ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
TYPE_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_ ]*")
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,38}(\.[0-9]{1,38})?")


class Constant(NamedTuple):
    """A value as DuckDB prints it, and the name of its type. `text` is None for NULL."""

    type: str
    text: str | None


class Parameter(NamedTuple):
    name: str


Piece = str | LiteralSlot | Parameter


@dataclass(frozen=True)
class ConstantExpr:
    """A constant expression, as pieces of SQL.

    `plain` is set for the usual ones, whose value needs no statement: a literal (after `sign`),
    a parameter, or DATE '...' (then `is_date`).
    """

    pieces: tuple[Piece, ...]
    plain: Piece | None = None
    sign: str = ""
    is_date: bool = False
    reads_clock: bool = False


def read_operand(node: Node, source: SourceText) -> ConstantExpr | None:
    """None unless the expression is surely constant."""

    def joined(
        opening: str, nodes: list[Node], separator: str, closing: str
    ) -> ConstantExpr | None:
        pieces: list[Piece] = [opening]
        reads_clock = False
        for i, child in enumerate(nodes):
            if (part := read_operand(child, source)) is None:
                return None
            pieces += [separator if i else "", *part.pieces]
            reads_clock |= part.reads_clock
        return ConstantExpr((*pieces, closing), reads_clock=reads_clock)

    match node["class"]:
        case "CONSTANT":
            return _literal(node, source)
        case "PARAMETER":
            parameter = Parameter(node["identifier"])
            return ConstantExpr((parameter,), plain=parameter)
        case "COLUMN_REF" if len(names := node["column_names"]) == 1:
            if fold_case(names[0]) in CLOCK_WORDS:
                return ConstantExpr((names[0],), reads_clock=True)
        case "CAST" if "type_expr" in node and not node.get("try_cast"):
            name, sizes = node["type_expr"]["type_name"], node["type_expr"].get("children", [])
            child = read_operand(node["child"], source)
            type_ = joined(f"{name}(", sizes, ", ", ")") if sizes else ConstantExpr((name,))
            if child and type_ and TYPE_NAME.fullmatch(name):
                is_date = fold_case(name) == "date" and not child.is_date
                pieces = ("CAST(", *child.pieces, " AS ", *type_.pieces, ")")
                plain = child.plain if is_date else None
                return ConstantExpr(pieces, plain, child.sign, is_date, child.reads_clock)
        case "FUNCTION" if (arguments := call_arguments(node)) is not None:
            name = fold_case(node["function_name"])
            if name in OPERATORS and len(arguments) in (1, 2):
                return joined(
                    "(" if len(arguments) == 2 else f"({name} ", arguments, f" {name} ", ")"
                )
            if name in CONSTANT_FUNCTIONS:
                return joined(f"{identifier(name)}(", arguments, ", ", ")")
            if name in _CLOCK_FUNCTIONS and not arguments:
                return ConstantExpr((f"{name}()",), reads_clock=True)
    return None


def call_arguments(function: Node) -> list[Node] | None:
    """None for anything but a plain call: `x.f()` and named arguments move them about."""
    arguments = function.get("arguments", [])
    if len(function["qualified_name"]["path"]) > 1 or any(len(each) > 1 for each in arguments):
        return None
    return [argument["expression"] for argument in arguments]


def text_operand(text: str) -> ConstantExpr:
    return ConstantExpr((f"({literal(text)})",), plain=literal(text))


def _literal(node: Node, source: SourceText) -> ConstantExpr | None:
    if freed := source.slot(node):
        slot, sign = freed
        return ConstantExpr((f"({sign}", slot, ")"), plain=slot, sign=sign)
    kind, text = node.get("literal", {}).get("kind"), node.get("literal", {}).get("text", "")
    if kind == "STRING" and "\0" not in text:
        return text_operand(text)
    if kind in ("INTEGER", "NUMERIC", "BOOLEAN"):
        return ConstantExpr((f"({text})",), plain=text)
    return ConstantExpr(("NULL",), plain="NULL") if kind and kind.startswith("NULL") else None


Evaluate = Callable[[Sequence[str], dict[str, Any] | None], Sequence[tuple[str, str | None]]]


class Bindings:
    """The literals and parameters of one run of a query. DuckDB evaluates what is not plain."""

    def __init__(
        self,
        literals: Sequence[str],
        params: Sequence[Any] | dict[str, Any] | None,
        evaluate: Evaluate,
    ) -> None:
        self._literals = literals
        self._evaluate = evaluate
        named = params.items() if isinstance(params, dict) else enumerate(params or (), 1)
        self._params = {_own_name(str(name)): value for name, value in named}

    def constants(self, operands: Sequence[ConstantExpr]) -> list[Constant]:
        plain = [self._plain(operand) for operand in operands]
        rest = [operand for operand, value in zip(operands, plain, strict=True) if value is None]
        computed = iter(self.converted(rest, "{}") if rest else ())
        return [value or next(computed) for value in plain]

    def converted(self, operands: Sequence[ConstantExpr], conversion: str) -> list[Constant]:
        """Each operand's value after a conversion, which is SQL with {} for the operand."""
        expressions = [conversion.replace("{}", self.sql(each.pieces)) for each in operands]
        params = self.params_of(",".join(expressions))
        return [Constant(*pair) for pair in self._evaluate(expressions, params)]

    def sql(self, pieces: Iterable[Piece]) -> str:
        """With this run's literals. `params_of` gives the parameters that it needs."""
        return "".join(
            piece
            if isinstance(piece, str)
            else self._literals[piece.number]
            if isinstance(piece, LiteralSlot)
            else f"${_own_name(piece.name)} "
            for piece in pieces
        )

    def params_of(self, sql: str) -> dict[str, Any] | None:
        try:
            return used_in(sql, self._params)
        except KeyError as lacking:
            raise ProgrammingError(f"No value was given for the parameter {lacking}.") from None

    def _plain(self, operand: ConstantExpr) -> Constant | None:
        plain = operand.plain
        if plain is None:
            return None
        if isinstance(plain, Parameter):
            constant = _of_python(self._params.get(_own_name(plain.name)))
        else:
            text = self._literals[plain.number] if isinstance(plain, LiteralSlot) else plain
            constant = _of_literal(operand.sign + text)
        if constant and operand.is_date:
            is_iso = constant.type == UNTYPED and ISO_DATE.fullmatch(constant.text or "")
            return Constant("DATE", constant.text) if is_iso else None
        return constant


def fingerprint(params: dict[str, Any] | None) -> object:
    """A key for a cache. Values whose text may be cut short equal no others."""
    is_plain = all(isinstance(value, _PLAIN_TYPES) for value in (params or {}).values())
    return repr(params) if is_plain else object()


def _own_name(parameter: str) -> str:
    return f"p_{fold_case(parameter)}"


def _of_literal(text: str) -> Constant | None:
    if text[0] == "'":
        return Constant(UNTYPED, unquote(text))
    if len(text) < 38 and (number := _PLAIN_NUMBER.fullmatch(text)):
        return Constant("DECIMAL" if number[1] else "INTEGER", text)
    if text in ("true", "false"):
        return Constant("BOOLEAN", text)
    return Constant(UNTYPED, None) if text == "NULL" else None


def _of_python(value: object) -> Constant | None:
    kind = type(value)
    if value is None or isinstance(value, str):
        return Constant(UNTYPED, value)
    if kind in (int, bool):
        return _of_literal(str(value).lower()) if abs(value) < 2**63 else None  # type: ignore[arg-type]
    if kind is Decimal:
        return _of_literal(str(value))
    if kind is float and value == value:
        return Constant("DOUBLE", repr(value))
    if kind is dt.date:
        return Constant("DATE", str(value))
    if isinstance(value, dt.datetime) and kind is dt.datetime and value.tzinfo is None:
        return Constant("TIMESTAMP", str(value))
    return None
