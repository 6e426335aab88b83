"""Constant expressions: how one is recognised in a query, and how it gets its value.

Analysis is cached for all queries that differ only in their literals, so it records a constant as
SQL with holes (`ConstantExpr`). Each execution fills the holes from its `Bindings`, and gets a
`Constant`.
"""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

from skipstone.common.identifiers import fold_case
from skipstone.errors import ProgrammingError
from skipstone.plan.expr.parameterize import LiteralSlot, Node, SourceText, unquote
from skipstone.sql.lexer.parameters import values_used_in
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

_TYPES_WITH_FULL_REPR = (str, bytes, int, float, Decimal, dt.date, dt.timedelta, type(None))

ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
TYPE_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_ ]*")
_SIMPLE_NUMBER = re.compile(r"-?[0-9]{1,38}(\.[0-9]{1,38})?")
_INTEGER_BITS = {"INTEGER": 32, "BIGINT": 64}
_COMMON_CASTS = {
    **{each.lower(): each for each in ("BIGINT", "DATE", "INTEGER", "UUID", "VARCHAR")},
    "int": "INTEGER",
    "text": "VARCHAR",
}
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
_SMALL_SUM = re.compile(r"\(\(([0-9]{1,9})\) ([+-]) \(([0-9]{1,9})\)\)")
_MAX_ITEMS = 1024
_MINUTE, _MICROSECOND = dt.timedelta(minutes=1), dt.timedelta(microseconds=1)


class Constant(NamedTuple):
    """A constant's value as DuckDB prints it, and the name of its type. `text` is None for NULL."""

    type: str
    text: str | None


class Parameter(NamedTuple):
    """A parameter of the query, by its name or its number as text."""

    name: str

    @property
    def as_written(self) -> str:
        """Its SQL under the statement's own name for it."""
        return f"${self.name} "


SqlPart = str | LiteralSlot | Parameter
"""A part of some SQL: fixed text, or a hole that each execution fills."""


@dataclass(frozen=True)
class ConstantExpr:
    """An expression that reads no column, as SQL with holes for its literals and parameters.

    Attributes:
        parts: The SQL.
        atom: The literal (its slot, or else its SQL) or parameter, if the expression is no more
            than that, perhaps with a sign or a cast to a common type. Such a constant can usually
            be evaluated without DuckDB.
        sign: "-" if a minus stands before the atom.
        cast: The type that the atom is cast to, as in `DATE '2024-01-31'`, or "".
        reads_clock: Whether it has `now()` or the like, which is constant only within one DuckDB
            transaction.
    """

    parts: tuple[SqlPart, ...]
    atom: SqlPart | None = None
    sign: str = ""
    cast: str = ""
    reads_clock: bool = False


def parse_constant(node: Node, source: SourceText) -> ConstantExpr | None:
    """Return the node as a `ConstantExpr`, or None unless it is certainly constant."""

    def joined(
        opening: str, nodes: list[Node], separator: str, closing: str
    ) -> ConstantExpr | None:
        parts: list[SqlPart] = [opening]
        reads_clock = False
        for i, child in enumerate(nodes):
            if (constant := parse_constant(child, source)) is None:
                return None
            parts += [separator if i else "", *constant.parts]
            reads_clock |= constant.reads_clock
        return ConstantExpr((*parts, closing), reads_clock=reads_clock)

    match node["class"]:
        case "CONSTANT":
            return _literal(node, source)
        case "PARAMETER":
            parameter = Parameter(node["identifier"])
            return ConstantExpr((parameter,), atom=parameter)
        case "COLUMN_REF" if len(names := node["column_names"]) == 1:
            if fold_case(names[0]) in CLOCK_WORDS:
                return ConstantExpr((names[0],), reads_clock=True)
        case "CAST" if "type_expr" in node and not node.get("try_cast"):
            name, sizes = node["type_expr"]["type_name"], node["type_expr"].get("children", [])
            child = parse_constant(node["child"], source)
            type_ = joined(f"{name}(", sizes, ", ", ")") if sizes else ConstantExpr((name,))
            if child and type_ and TYPE_NAME.fullmatch(name):
                cast = "" if sizes or child.cast else _COMMON_CASTS.get(fold_case(name), "")
                parts = ("CAST(", *child.parts, " AS ", *type_.parts, ")")
                atom = child.atom if cast else None
                return ConstantExpr(parts, atom, child.sign, cast, child.reads_clock)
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
    """Return a call's arguments in order, or None if the call does not show that order.

    It does not with a qualified name, since `x.f()` may mean `f(x)`, or with named arguments.
    """
    arguments = function.get("arguments", [])
    if len(function["qualified_name"]["path"]) > 1 or any(len(each) > 1 for each in arguments):
        return None
    return [argument["expression"] for argument in arguments]


def string_constant(text: str) -> ConstantExpr:
    """Return the string literal with this value."""
    return ConstantExpr((f"({literal(text)})",), atom=literal(text))


def _literal(node: Node, source: SourceText) -> ConstantExpr | None:
    if slot_and_sign := source.slot(node):
        slot, sign = slot_and_sign
        return ConstantExpr((f"({sign}", slot, ")"), atom=slot, sign=sign)
    kind, text = node.get("literal", {}).get("kind"), node.get("literal", {}).get("text", "")
    if kind == "STRING" and "\0" not in text:
        return string_constant(text)
    if kind in ("INTEGER", "NUMERIC", "BOOLEAN"):
        return ConstantExpr((f"({text})",), atom=text)
    return ConstantExpr(("NULL",), atom="NULL") if kind and kind.startswith("NULL") else None


Evaluate = Callable[[Sequence[str], dict[str, Any] | None], Sequence[tuple[str, str | None]]]
"""Has DuckDB evaluate SQL expressions with these parameters. Returns each one's type and text."""


class Bindings:
    """The values of a query's literals and parameters in one execution.

    Simple constants are evaluated in Python, which saves a statement. DuckDB evaluates the rest.

    Args:
        literals: The text of each literal, in the order of `LiteralSlot.number`.
    """

    def __init__(
        self,
        literals: Sequence[str],
        params: Sequence[Any] | dict[str, Any] | None,
        evaluate: Evaluate,
    ) -> None:
        self._literals = literals
        self._evaluate = evaluate
        named = params.items() if isinstance(params, dict) else enumerate(params or (), 1)
        self._params = {_internal_name(str(name)): value for name, value in named}

    def constants(self, operands: Sequence[ConstantExpr]) -> list[Constant]:
        """Return the value of each operand. Those that need DuckDB are evaluated in one call."""
        known = [self._evaluate_in_python(operand) for operand in operands]
        if None not in known:
            return known  # type: ignore[return-value]
        rest = [operand for operand, value in zip(operands, known, strict=True) if value is None]
        computed = iter(self.converted(rest, "{}"))
        return [value or next(computed) for value in known]

    def converted(self, operands: Sequence[ConstantExpr], conversion: str) -> list[Constant]:
        """Return each operand's value after a conversion, such as "CAST({} AS DATE)"."""
        expressions = [conversion.replace("{}", self.sql(each.parts)) for each in operands]
        params = self.params_of(",".join(expressions))
        return [Constant(*pair) for pair in self._evaluate(expressions, params)]

    def sql(self, parts: Iterable[SqlPart]) -> str:
        """Render SQL with this execution's literals. Run it with the parameters of `params_of`."""
        return "".join(
            part
            if isinstance(part, str)
            else self._literals[part.number]
            if isinstance(part, LiteralSlot)
            else f"${_internal_name(part.name)} "
            for part in parts
        )

    def params_of(self, sql: str) -> dict[str, Any] | None:
        """Return the parameters that SQL from `sql()` uses."""
        try:
            return values_used_in(sql, self._params)
        except KeyError as missing:
            raise ProgrammingError(f"No value was given for the parameter {missing}.") from None

    def _evaluate_in_python(self, operand: ConstantExpr) -> Constant | None:
        """Return the operand's value, or None if it takes DuckDB to work that out."""
        atom = operand.atom
        if atom is None:
            return _small_sum(self.sql(operand.parts))
        if isinstance(atom, Parameter):
            constant = _from_python(self._params.get(_internal_name(atom.name)))
        else:
            text = self._literals[atom.number] if isinstance(atom, LiteralSlot) else atom
            constant = _from_literal(operand.sign + text)
        return _cast(constant, operand.cast) if constant and operand.cast else constant

    def items(self, operand: ConstantExpr) -> list[Constant] | None:
        """Return the items of a parameter that is a short list of simple values of one type."""
        assert isinstance(operand.atom, Parameter)
        values = self._params.get(_internal_name(operand.atom.name))
        if type(values) is not list or len(values) > _MAX_ITEMS or len(set(map(type, values))) > 1:
            return None
        found = list(filter(None, map(_from_python, values)))
        return found if len(found) == len(values) else None

    def instants(self, operands: Sequence[ConstantExpr]) -> list[int] | None:
        """Return microseconds since 1970, if each operand is a parameter with a zoned datetime."""
        found = []
        for each in operands:
            if each.cast or not isinstance(each.atom, Parameter):
                return None
            value = self._params.get(_internal_name(each.atom.name))
            if type(value) is not dt.datetime or (offset := value.utcoffset()) is None:
                return None
            if offset % _MINUTE or not 1900 < value.year < 9999:  # DuckDB may read it otherwise
                return None
            found.append((value - _EPOCH) // _MICROSECOND)
        return found


def params_cache_key(params: dict[str, Any] | None) -> object:
    """Return a cache key for these parameters.

    The key is their repr. But that of a value such as an array may be abbreviated, so with such a
    value the key is a new object, which equals no other key.
    """
    has_full_repr = all(
        isinstance(value, _TYPES_WITH_FULL_REPR) for value in (params or {}).values()
    )
    return repr(params) if has_full_repr else object()


@lru_cache(maxsize=1024)
def _internal_name(parameter: str) -> str:
    """Return a parameter's name in the planner's SQL, which may use any subset of them."""
    return f"p_{fold_case(parameter)}"


def _cast(constant: Constant, type_: str) -> Constant | None:
    """Return the constant as one of `_COMMON_CASTS`, if that certainly leaves its text as it is."""
    if (text := constant.text) is None:
        return None
    if bits := _INTEGER_BITS.get(type_):
        is_same = constant.type == "INTEGER" and abs(int(text)) < 2 ** (bits - 1)
        return Constant(type_, str(int(text))) if is_same else None
    is_same = constant.type == type_ or (constant.type == UNTYPED and type_ == "VARCHAR")
    is_iso = constant.type == UNTYPED and type_ == "DATE" and ISO_DATE.fullmatch(text)
    return Constant(type_, text) if is_same or is_iso else None


def _small_sum(sql: str) -> Constant | None:
    """Return the value of a text such as `((1200) + (11))`, whose INTEGER cannot overflow."""
    if match := _SMALL_SUM.fullmatch(sql):
        return Constant("INTEGER", str(int(match[1]) + int(match[2] + match[3])))
    return None


def _from_literal(text: str) -> Constant | None:
    """Return the value of a literal's text, or None if it is not a simple one."""
    if text[0] == "'":
        return Constant(UNTYPED, unquote(text))
    if len(text) < 38 and (number := _SIMPLE_NUMBER.fullmatch(text)):
        return Constant("DECIMAL" if number[1] else "INTEGER", text)
    if text in ("true", "false"):
        return Constant("BOOLEAN", text)
    return Constant(UNTYPED, None) if text == "NULL" else None


def _from_python(value: object) -> Constant | None:
    """Return the value of a parameter, or None if it is not a simple one."""
    kind = type(value)
    if value is None or isinstance(value, str):
        return Constant(UNTYPED, value)
    if kind in (int, bool):
        return _from_literal(str(value).lower()) if abs(value) < 2**63 else None  # type: ignore[arg-type]
    if kind is Decimal:
        return _from_literal(str(value))
    if kind is float and value == value:
        return Constant("DOUBLE", repr(value))
    if kind is UUID:
        return Constant("UUID", str(value))
    if kind is dt.date:
        return Constant("DATE", str(value))
    if isinstance(value, dt.datetime) and kind is dt.datetime and value.tzinfo is None:
        return Constant("TIMESTAMP", str(value))
    return None
